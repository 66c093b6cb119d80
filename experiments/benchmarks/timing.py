"""The seconds of a call, and the seconds and memory of a process."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

# A process inherits the peak memory of the one that starts it, so this small one stands between.
_STARTER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def in_turns(turns: int, *calls: Callable[[], object]) -> list[float]:
    """Each call's median seconds. By taking turns, they all meet any change in the machine."""
    times = [[seconds(call) for call in calls] for _ in range(turns)]
    return [median(of_call) for of_call in zip(*times, strict=True)]


def python(*arguments: object) -> Cost:
    """Run Python with these arguments, from its start to its exit."""
    words = [sys.executable, "-S", "-c", _STARTER, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.run(words, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    if process.returncode:
        raise RuntimeError(process.stderr[-4000:])
    return Cost(time.perf_counter() - start, float(process.stdout))


def command(*words: object) -> Cost:
    return python("-m", "cba_lightning", *words)


@cache
def start_up(libraries: str) -> float:
    """The seconds that a command's floor spends on starting Python and importing its libraries."""
    return python("-c", f"import {libraries}").seconds
