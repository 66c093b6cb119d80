"""Time each feature beside its floor, on the CPU of a Linux machine, and record the measurements.

A floor is the plain code that does only the work which the feature cannot avoid.
"""

import argparse
import re
import sys
import tempfile
import time
import traceback
from datetime import date
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import cba_lightning
from cba_lightning.common.files import write_json
from cba_lightning.device import hardware
from experiments.benchmarks import record


def this_machine(tiny: bool) -> dict[str, Any]:
    """All that two measurements must share to stand on one page."""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    # A virtual machine may give one name to several generations of a processor.
    details = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    details.append(torch.backends.cpu.get_cpu_capability())
    return {
        "processor": f"{facts.get('model name', 'CPU')} ({', '.join(details)})",
        "threads": torch.get_num_threads(),
        "native_bf16": hardware.has_native_bf16(torch.device("cpu")),
        "torch": torch.__version__.partition("+")[0],
        "release": cba_lightning.__version__,
        "tiny": tiny,
    }


def measure(name: str, tiny: bool, stored: dict[str, Any], file: Path) -> None:
    """Replace the group's rows, and write the file after each."""
    group = stored["groups"][name] = {"day": str(date.today()), "finished": False, "rows": []}
    write_json(file, stored)
    with tempfile.TemporaryDirectory() as scratch:
        for row in import_module(f"{__package__}.{name}").rows(Path(scratch), tiny):
            print(" | ".join(row.cells()), flush=True)
            rounded = row._replace(ours=round(row.ours, 6), floor=round(row.floor, 6))
            group["rows"].append(rounded._asdict())
            write_json(file, stored)
    group["finished"] = True
    write_json(file, stored)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(record.GROUPS)} (all)")
    parser.add_argument("--output", type=Path, default=record.FILE, help="the JSON file")
    parser.add_argument("--tiny", action="store_true", help="only try the rows, on tiny inputs")
    options = parser.parse_args(argv)
    if unknown := set(options.groups) - set(record.GROUPS):
        parser.error(f"{min(unknown)} is not one of {', '.join(record.GROUPS)}.")
    if options.tiny and options.output == record.FILE:
        parser.error("--tiny measures nothing that the docs should show. Give an --output.")
    machine = this_machine(options.tiny)
    stored = record.read(options.output) if options.groups else {"groups": {}}
    if stored["groups"] and stored["machine"] != machine:
        parser.error(
            f"{options.output} was measured with {stored['machine']}, and this is {machine}. "
            "Name no group, to measure them all again, or give another --output."
        )
    stored["machine"], failed = machine, []
    hardware.keep_freed_memory()  # The command does so too. The floors in this process share it.
    for name in options.groups or record.GROUPS:
        start = time.perf_counter()
        try:
            measure(name, options.tiny, stored, options.output)
        except Exception:  # The other groups are still worth having.
            traceback.print_exc()
            failed.append(name)
        print(f"The group {name} took {time.perf_counter() - start:.0f} s.", flush=True)
    if failed:
        sys.exit(f"These groups did not finish: {' '.join(failed)}")


if __name__ == "__main__":
    main()
