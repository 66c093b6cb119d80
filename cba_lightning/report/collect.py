"""Finds run folders, and keeps of each result what a report needs."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cba_lightning.errors import UserError
from cba_lightning.evaluation.metrics import METRICS, Matrix
from cba_lightning.runs.identity import defining_settings, method_label
from cba_lightning.runs.result import FILE_NAME, Result, load_result
from cba_lightning.runs.run_folder import STATUS_FILE, RunFolder

Settings = dict[str, str]


@dataclass(frozen=True)
class Run:
    """`settings` are the defining ones as text, with the method's label and without the seed."""

    folder: Path
    seed: int
    settings: Settings
    figures: dict[str, float | None]
    matrix: Matrix
    anytime: np.ndarray  # (points, 2): images seen, accuracy
    confusion: np.ndarray  # (cells, 3): true class, predicted class, count
    classes: tuple[str, ...]
    readouts: dict[str, dict[str, float | None]]
    images: tuple[int, int]
    code: dict[str, str]
    finished: str
    strictly_online: bool
    precision: str | None
    device: str


@dataclass(frozen=True)
class Problem:
    folder: Path
    state: str
    detail: str


def collect(roots: Sequence[Path]) -> tuple[list[Run], list[Problem]]:
    """The finished runs under `roots`, and what is the matter with the others."""
    runs: dict[tuple[Any, ...], Run] = {}
    problems = []
    for folder in _run_folders(roots):
        try:
            if not (folder / FILE_NAME).exists():
                problems.append(_unfinished(folder))
                continue
            run = _condense(folder, load_result(folder))
        except UserError as error:
            problems.append(Problem(folder, "unreadable", str(error)))
        except (OSError, KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            problems.append(Problem(folder, "unreadable", f"{type(error).__name__}: {error}"))
        else:
            key = run.seed, *sorted(run.settings.items()), *sorted(run.code.items())
            if (other := runs.setdefault(key, run)) is not run:
                runs[key], older = (run, other) if run.finished > other.finished else (other, run)
                detail = f"Counted once, as {runs[key].folder}."
                problems.append(Problem(older.folder, "duplicate", detail))
    return list(runs.values()), problems


def as_setting(value: Any) -> str:
    """As it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(as_setting, value))}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value)


def _run_folders(roots: Sequence[Path]) -> Iterator[Path]:
    visited = set()
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. Give the folder that holds the runs.")
        for folder, subfolders, files in os.walk(root, followlinks=True):
            real = os.path.realpath(folder)
            is_run = FILE_NAME in files or STATUS_FILE in files
            if is_run and real not in visited:
                yield Path(folder)
            descend = not is_run and real not in visited
            subfolders[:] = sorted(name for name in subfolders if descend and name[0] != ".")
            visited.add(real)


def _unfinished(folder: Path) -> Problem:
    status = json.loads((folder / STATUS_FILE).read_bytes())
    if status["state"] == "failed":
        return Problem(folder, "failed", str(status["message"]))
    if RunFolder(folder).busy:
        return Problem(folder, "unfinished", "Still running.")
    return Problem(folder, "unfinished", "Stopped. The same command resumes it.")


def _condense(folder: Path, result: Result) -> Run:
    settings = {key: as_setting(value) for key, value in defining_settings(result.config).items()}
    seed = int(settings.pop("seed"))
    settings["method"] = method_label(result.config)
    settings["data"] = settings.pop("data.name")
    settings["data.fingerprint"] = result.data_fingerprint[:12]
    figures = {
        **{name: getattr(result, name) for name in METRICS},
        "seconds_per_task": result.seconds["train"] / len(result.classes_per_task),
        **{f"seconds_{name}": value for name, value in result.seconds.items()},
        **result.cost,
    }
    final = result.accuracy_matrix[-1]
    defined = [value for value in figures.values() if value is not None]
    if not all(map(math.isfinite, [result.acc, *defined, *final])):
        raise ValueError("a figure is not a number")
    confusion = np.array(result.confusion_cells, dtype=np.int64)
    if len(final) != len(result.classes_per_task) or confusion[:, :2].max() >= len(result.classes):
        raise ValueError("a matrix does not fit the run's classes")
    return Run(
        folder,
        seed,
        settings,
        figures,
        result.accuracy_matrix,
        anytime=np.array([[point["images"], point["acc"]] for point in result.anytime or []]),
        confusion=confusion.astype(np.min_scalar_type(confusion.max())),
        classes=tuple(result.classes),
        readouts={
            name: {"acc": scores["acc"], "fm": scores["fm"]}
            for name, scores in (result.readouts or {}).items()
        },
        images=(result.images["train"], result.images["test"]),
        code=dict(result.code),
        finished=str(result.finished_at or ""),
        strictly_online=result.strictly_online,
        precision=result.environment["precision"],
        device=f"{result.environment['device']}, {result.environment['precision']}",
    )
