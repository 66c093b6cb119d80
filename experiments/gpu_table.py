"""The docs' table of what `experiments.gpu` recorded."""

from statistics import fmean
from typing import Any

HEADER = ["DER-CBA", "Precision", "Steps", "Training, s", "A step, ms", "Plain / this", "Peak MB"]
_NAMES = {"plain": "Plain loop", "eager": "Eager", "graphs": "Graphs", "shared": "Side by side"}


def caption(stages: dict[str, Any]) -> str:
    runs = [run for stage in stages.values() for run in stage.get("runs", ())]
    machine = "{device}, torch {torch}.".format(**runs[0]) if runs else "No run finished."
    tests = stages["tests"]
    ending = f" Their stage failed: {tests['failure']}." if "failure" in tests else ""
    return f"{machine} CUDA tests: {tests['passed']} passed, {len(tests['failed'])} failed.{ending}"


def rows(stages: dict[str, Any]) -> list[list[str]]:
    """Runs that share the card count as one, which takes the steps of them all."""
    table, plain = [], None
    for key, name in _NAMES.items():
        if failure := stages.get(key, {"failure": "not run"}).get("failure"):
            table.append([name, failure, *[""] * (len(HEADER) - 2)])
            continue
        runs = stages[key]["runs"]
        steps = sum(run["steps"] for run in runs)
        seconds = max(run["seconds"]["train"] for run in runs)
        if key == "plain":
            plain = seconds / steps
        table.append(
            [
                f"{name}, {len(runs)} seeds" if key == "shared" else name,
                runs[0]["precision"],
                f"{steps:,}",
                f"{seconds:.1f}",
                f"{1000 * seconds / steps:.1f}",
                f"{plain * steps / seconds:.1f}" if plain else "",
                f"{fmean(run['peak_memory_mb'] for run in runs):,.0f}",
            ]
        )
    return table
