"""Counts right and wrong predictions by task, in percent. Memory follows the images alone."""

from collections.abc import Sequence
from fractions import Fraction
from statistics import mean

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from cba_lightning.stream.tasks import Task


class TaskAccuracy(Metric):
    """Class- and task-incremental accuracy on each task for which it is shown images."""

    full_state_update = False
    rows: list[Tensor]  # (B, 3): the label, the prediction, and the prediction within its task
    has_nan: Tensor
    task_of: Tensor

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()
        self.tasks = tasks
        task_of = torch.tensor([task.index for task in tasks for _ in task.classes])
        self.register_buffer("task_of", task_of)
        self.add_state("rows", [], dist_reduce_fx="cat")
        self.add_state("has_nan", torch.tensor(False), dist_reduce_fx="max")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """logits: (B, C); labels: (B,)."""
        within_task = logits.masked_fill(self.task_of != self.task_of[labels, None], -torch.inf)
        self.rows.append(torch.stack([labels, logits.argmax(1), within_task.argmax(1)], dim=1))
        self.has_nan |= logits.isnan().any()

    def compute(self) -> dict[str, list[float]]:
        """In `class_balanced`, each class of a task weighs the same."""
        labels, predicted, within_task = self._columns()
        total, right, right_in_task = (
            np.bincount(counted, minlength=len(self.task_of))
            for counted in (labels, labels[predicted == labels], labels[within_task == labels])
        )
        shown = [task.new for task in self.tasks if total[task.new].any()]

        def pooled(counts: np.ndarray) -> list[float]:
            return [100 * int(counts[own].sum()) / int(total[own].sum()) for own in shown]

        def balanced(own: slice) -> float:
            pairs = zip(right[own].tolist(), total[own].tolist(), strict=True)
            return float(100 * mean(Fraction(hits, count) for hits, count in pairs if count))

        return {
            "class_il": pooled(right),
            "task_il": pooled(right_in_task),
            "class_balanced": list(map(balanced, shown)),
        }

    def confusion_cells(self) -> list[list[int]]:
        """True class, predicted class and count, wherever that is not zero."""
        pairs, counts = np.unique(self._columns()[:2].T, axis=0, return_counts=True)
        return np.c_[pairs, counts].tolist()

    def old_as_new(self, task: Task) -> float | None:
        """The share of old classes' images that are predicted as a class of `task`."""
        labels, predicted, _ = self._columns()
        old = predicted[labels < task.classes.start]
        as_new = (old >= task.classes.start) & (old < task.classes.stop)
        return 100 * int(as_new.sum()) / len(old) if task.index else None

    def _columns(self) -> np.ndarray:
        return dim_zero_cat(self.rows).cpu().numpy().T
