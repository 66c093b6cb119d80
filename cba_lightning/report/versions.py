"""Runs whose code, or whose named files, have been edited since."""

from collections.abc import Sequence
from dataclasses import replace

from cba_lightning.report.collect import Run
from cba_lightning.runs.identity import ADDED
from cba_lightning.runs.source_digest import digest


def outdated(runs: Sequence[Run]) -> set[int]:
    """The positions of the runs that a newer version of their method has replaced."""
    newest_code: dict[object, dict[str, str]] = {}
    newest_digest: dict[object, str] = {}
    found = set()
    for index, run in sorted(enumerate(runs), key=lambda pair: pair[1].finished, reverse=True):
        # Another class or another file is another setting, and no newer version.
        is_old = newest_code.setdefault(_classes_and_files(run), run.code) != run.code
        for name, value in run.code.items():
            part = run.settings["method.name"], name, run.settings.get(name)
            is_old |= newest_digest.setdefault(part, value) != value
        if is_old:
            found.add(index)
    return found


def labelled(runs: Sequence[Run], old: set[int]) -> list[Run]:
    """All of them, with the setting `version` to keep their rows apart."""

    def version(index: int, run: Run) -> str:
        return f"older-{digest(sorted(run.code.items()))[:6]}" if index in old else "newest"

    return [
        replace(run, settings=run.settings | {"version": version(index, run)})
        for index, run in enumerate(runs)
    ]


def _classes_and_files(run: Run) -> frozenset[tuple[str, str]]:
    return frozenset(
        (key, value)
        for key, value in run.settings.items()
        if key.endswith("_target_") or key == "method.name" or key in run.code
        if not key.startswith("cba.") or value != ADDED["cba._target_"]
    )
