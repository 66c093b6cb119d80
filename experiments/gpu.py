"""The CUDA tests, then the benchmark, in eight minutes. Needs no network and no installation.

Each stage has its own processes and time limit, so that one failure costs only its own figures.
This file imports nothing that may have to come from `--wheels`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "experiments/gpu.json"
FORMAT = 1
SECONDS = {"wheels": 25, "tests": 180, "plain": 60, "eager": 60, "graphs": 55, "shared": 90}
Command = list[str | Path]


def run_stage(commands: list[Command], seconds: float, scratch: Path) -> dict[str, Any]:
    """Run them side by side. The result has a `failure` unless all of them succeed in time."""
    paths = [str(ROOT), str(scratch / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    threads = max(1, (os.cpu_count() or 1) // len(commands))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    environment.setdefault("OMP_NUM_THREADS", str(threads))
    started, failure = time.monotonic(), None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with ExitStack() as stack:
            options = {"stdout": log, "stderr": log, "cwd": ROOT, "start_new_session": True}
            processes = [subprocess.Popen(one, env=environment, **options) for one in commands]
            for process in processes:
                stack.callback(_end, process)
            try:
                statuses = [one.wait(started + seconds - time.monotonic()) for one in processes]
                failure = next((f"exit status {status}" for status in statuses if status), None)
            except subprocess.TimeoutExpired:
                failure = f"not done in {seconds} s"
        log.seek(0)
        details = {"failure": failure, "log": log.read()[-4000:]} if failure else {}
    return {"seconds": round(time.monotonic() - started, 1), **details}


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _test_outcomes(report: Path) -> dict[str, Any]:
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    kinds = {case.attrib["name"]: {child.tag for child in case} for case in cases}
    return {
        "passed": sum(not tags for tags in kinds.values()),
        "failed": [name for name, tags in kinds.items() if tags & {"failure", "error"}],
    }


def _commands(options: argparse.Namespace, scratch: Path) -> dict[str, list[Command]]:
    python: Command = [sys.executable, "-m"]
    commands = {}
    if options.wheels:
        install = ("pip", "install", "--no-index", "--no-deps", "--no-compile", "--target")
        wheels = options.wheels.resolve().glob("*.whl")
        commands["wheels"] = [[*python, *install, scratch / "site", *wheels]]
    tests = ("tests/gpu/test_cuda.py", "tests/gpu/test_graphs.py", "-k", options.k)
    flags = ("-n", "auto", "--maxprocesses=8", "--tb=short", f"--junitxml={scratch}/tests.xml")
    commands["tests"] = [[*python, "pytest", *tests, *flags]]
    timed: Command = [*python, "experiments.benchmarks.gpu_run", *["--stand-in"] * options.stand_in]
    for stage in ("plain", "eager", "graphs", "shared"):
        seeds = range(options.seeds if stage == "shared" else 1)
        commands[stage] = [[*timed, stage, str(n), scratch / f"{stage}-{n}.json"] for n in seeds]
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RECORD, help="the JSON file")
    parser.add_argument("--wheels", type=Path, help="a folder of the wheels that Python lacks")
    parser.add_argument("--seeds", type=int, default=4, help="how many share the card")
    parser.add_argument("-k", default="", help="only the tests that match, as in pytest")
    parser.add_argument("--stand-in", action="store_true", help="a rehearsal, with no GPU")
    options = parser.parse_args()
    record: dict[str, Any] = {"format": FORMAT, "stages": {}}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name, commands in _commands(options, scratch).items():
            stage = run_stage(commands, SECONDS[name], scratch)
            if name == "tests":
                stage |= _test_outcomes(scratch / "tests.xml")
            elif files := sorted(scratch.glob(f"{name}-*.json")):
                stage["runs"] = [json.loads(file.read_text()) for file in files]
            record["stages"][name] = stage
            options.output.write_text(json.dumps(record, indent=1) + "\n")
            print(f"{name}: {stage.get('failure', 'done')}, {stage['seconds']} s", flush=True)
    print(f"Wrote {options.output}")
    sys.exit(any("failure" in stage for stage in record["stages"].values()))


if __name__ == "__main__":
    main()
