"""The metrics, in percent. This module does not import torch, so the report can use it.

`matrix[i][j]` is the accuracy on task j after training task i. An entry of `METRICS`, with a field
of its name in `Result`, is stored, printed, logged and offered by the report. Those that are also
in `FROM_MATRIX` are properties of `Result`, and so are neither stored nor printed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from math import inf
from statistics import fmean
from typing import Any

Matrix = list[list[float]]


@dataclass(frozen=True)
class Scores:
    """What the evaluator has measured of the run's prediction so far."""

    matrix: Matrix
    own_matrix: Matrix  # Of the method's own prediction, which the anytime curve also scores.
    task_il_matrix: Matrix
    anytime: list[dict[str, Any]]
    confusion_cells: list[list[int]]  # true class, predicted class, count
    seen_curve: list[list[float]] | None = None  # stream images, accuracy; None unless asked for
    calibration_error: float | None = None
    # For each task, the class-IL and task-IL accuracy that was gained on it before it began.
    transfers: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Metric:
    """`of` computes the metric, and `best` picks the best of several values."""

    title: str
    of: Callable[[Scores], float | None]
    best: Callable[[Iterable[float]], float] = max
    logged_as: str | None = None
    is_often_acc: bool = False  # Such a metric is printed only where it differs from ACC.


METRICS = {
    "acc": Metric("ACC", lambda scores: fmean(scores.matrix[-1])),
    "fm": Metric("FM", lambda scores: forgetting(scores.matrix), min),
    "bwt": Metric("BWT", lambda scores: backward_transfer(scores.matrix)),
    "anytime_acc": Metric("anytime", lambda scores: anytime_accuracy(scores.anytime)),
    "worst_case_acc": Metric(
        "worst case", lambda scores: worst_case_accuracy(scores.anytime, scores.own_matrix)
    ),
    "task_il_acc": Metric(
        "task-IL", lambda scores: fmean(scores.task_il_matrix[-1]), logged_as="task_il"
    ),
    "balanced_acc": Metric(
        "class-balanced", lambda scores: class_balanced(scores.confusion_cells), is_often_acc=True
    ),
    "pooled_acc": Metric(
        "pooled", lambda scores: pooled(scores.confusion_cells), is_often_acc=True
    ),
    "ece": Metric("ECE", lambda scores: scores.calibration_error, min),
    "fwt": Metric("FWT", lambda scores: forward_transfer(scores.transfers, 0)),
    "task_il_fwt": Metric("task-IL FWT", lambda scores: forward_transfer(scores.transfers, 1)),
    "a_auc": Metric(
        "A_AUC",
        lambda scores: fmean(y for _, y in scores.seen_curve) if scores.seen_curve else None,
    ),
    "a_last": Metric(
        "A_last",
        lambda scores: None if scores.seen_curve is None else pooled(scores.confusion_cells),
    ),
    "mean_task_end_acc": Metric("task-end ACC", lambda scores: mean_at_task_ends(scores.matrix)),
    "learning_acc": Metric("learning ACC", lambda scores: learning_accuracy(scores.matrix)),
    "relative_fm": Metric("relative FM", lambda scores: relative_forgetting(scores.matrix), min),
}


def summarise(matrix: Matrix) -> dict[str, float | None]:
    """ACC, FM and BWT. The last two are None until there is an earlier row to compare with."""
    return {"acc": fmean(matrix[-1]), "fm": forgetting(matrix), "bwt": backward_transfer(matrix)}


def forgetting(matrix: Matrix) -> float | None:
    """The mean, over earlier tasks, of the drop from a task's best accuracy to its final one."""
    if len(matrix) == 1:
        return None
    best, final = _best_of_each_task(matrix), matrix[-1]
    return fmean(best[j] - final[j] for j in range(len(matrix[-2])))


def backward_transfer(matrix: Matrix) -> float | None:
    """The mean, over earlier tasks, of the rise from a task's first accuracy to its final one."""
    first: list[float] = []
    for row in matrix[:-1]:
        first += row[len(first) :]
    return fmean(matrix[-1][j] - first[j] for j in range(len(first))) if first else None


def _best_of_each_task(matrix: Matrix) -> list[float]:
    return list(map(max, zip_longest(*matrix, fillvalue=-inf)))


def mean_at_task_ends(matrix: Matrix) -> float | None:
    """The average incremental accuracy of Rebuffi et al. (2017): the mean of the rows' means."""
    return fmean(map(fmean, matrix)) if _has_row_for_each_task(matrix) else None


def learning_accuracy(matrix: Matrix) -> float | None:
    """The mean of each task's accuracy just after it was learned (Riemer et al., 2019)."""
    return fmean(row[-1] for row in matrix) if _has_row_for_each_task(matrix) else None


def relative_forgetting(matrix: Matrix) -> float | None:
    """The share of its best accuracy that a task has lost by the end (Wang et al., 2024).

    Unlike FM, it is averaged over all tasks, including the last, which has lost nothing.
    """
    if len(matrix) == 1 or not _has_row_for_each_task(matrix):
        return None
    best, final = _best_of_each_task(matrix)[:-1], matrix[-1]
    if not all(best):  # A share of zero is undefined.
        return None
    return 100 * sum(1 - final[j] / best[j] for j in range(len(best))) / len(matrix)


def _has_row_for_each_task(matrix: Matrix) -> bool:
    """Joint training, for one, has only the last row."""
    return all(len(row) == number for number, row in enumerate(matrix, start=1))


FROM_MATRIX = {
    "mean_task_end_acc": mean_at_task_ends,
    "learning_acc": learning_accuracy,
    "relative_fm": relative_forgetting,
}


def forward_transfer(transfers: Sequence[Sequence[float]], kind: int) -> float | None:
    return fmean(task[kind] for task in transfers) if transfers else None


def class_balanced(cells: Sequence[Sequence[int]]) -> float:
    sizes: Counter[int] = Counter()
    for true, _, count in cells:
        sizes[true] += count
    return 100 * sum(n / sizes[true] for true, said, n in cells if true == said) / len(sizes)


def pooled(cells: Sequence[Sequence[int]]) -> float:
    return 100 * sum(n for true, said, n in cells if true == said) / sum(n for *_, n in cells)


def anytime_accuracy(curve: Sequence[dict[str, Any]]) -> float | None:
    return fmean(point["acc"] for point in curve) if curve else None


def worst_case_accuracy(curve: Sequence[dict[str, Any]], matrix: Matrix) -> float | None:
    """The mean, over finished tasks, of their lowest accuracy during or after a later task."""
    if not curve or len(matrix) == 1:
        return None
    # Each of these lists has the accuracies of the tasks that were finished before it was measured.
    during_tasks = [point["tasks"][: point["task"]] for point in curve]
    after_tasks = [row[: len(previous)] for previous, row in pairwise(matrix)]
    lowest = list(map(min, zip_longest(*during_tasks, *after_tasks, fillvalue=inf)))
    return fmean(lowest[: len(matrix[-2])])
