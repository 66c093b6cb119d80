"""OnlineClassifier's calls, and its memory: python -m experiments.benchmarks.online [OVERRIDES]

The images are random, and each call of the long loop brings one, of ten classes in turn.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

from cba_lightning import OnlineClassifier


def resident_mb() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--calls", type=int, default=0, help="of the long loop")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    classifier = OnlineClassifier(*arguments.overrides)
    images = rng.integers(256, size=(40, 240, 320, 3), dtype=np.uint8)
    classifier.partial_fit(images, np.arange(40) % 10)
    calls = {
        "partial_fit": lambda: classifier.partial_fit(images[0], 0),
        "predict after it": lambda: classifier.predict(images[1]),
        "predict again": lambda: classifier.predict(images[1]),
    }
    turns = [{name: milliseconds(call) for name, call in calls.items()} for _ in range(9)]
    for name in calls:
        print(f"{name}: {median(turn[name] for turn in turns):.0f} ms")
    for index in range(1, arguments.calls + 1):
        classifier.partial_fit(rng.integers(256, size=(32, 32, 3), dtype=np.uint8), index % 10)
        if index % 100 == 0:
            classifier.predict(images[1])
        if index % (arguments.calls // 5) == 0:
            print(f"after {index:,} calls: {resident_mb():.1f} MB")


if __name__ == "__main__":
    main()
