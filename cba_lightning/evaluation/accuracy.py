"""Counts right and wrong predictions by task, in percent."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import multiclass_confusion_matrix

from cba_lightning.stream.tasks import Task


class TaskAccuracy(Metric):
    """Class- and task-incremental accuracy on each task for which it is shown images."""

    full_state_update = False
    confusion: Tensor  # (C, C): true class by predicted class
    task_il_confusion: Tensor
    has_nan: Tensor
    task_of: Tensor

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()
        self.tasks = tasks
        task_of = torch.tensor([task.index for task in tasks for _ in task.classes])
        self.register_buffer("task_of", task_of)
        for name in ("confusion", "task_il_confusion"):
            counts = torch.zeros(len(task_of), len(task_of), dtype=torch.int64)
            self.add_state(name, counts, dist_reduce_fx="sum")
        self.add_state("has_nan", torch.tensor(False), dist_reduce_fx="max")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """logits: (B, C); labels: (B,)."""
        other_task = self.task_of != self.task_of[labels, None]
        within_task = logits.masked_fill(other_task, -torch.inf)
        for counts, scores in ((self.confusion, logits), (self.task_il_confusion, within_task)):
            counts += multiclass_confusion_matrix(
                scores.argmax(dim=1), labels, len(self.task_of), validate_args=False
            )
        self.has_nan |= logits.isnan().any()

    def compute(self) -> dict[str, list[float]]:
        return {
            "class_il": self._per_task(self.confusion.cpu()),
            "task_il": self._per_task(self.task_il_confusion.cpu()),
        }

    def _per_task(self, confusion: Tensor) -> list[float]:
        right, total = confusion.diagonal(), confusion.sum(dim=1)
        return [
            100 * int(right[task.new].sum()) / count
            for task in self.tasks
            if (count := int(total[task.new].sum()))
        ]

    def old_as_new(self, task: Task) -> float | None:
        """The share of old classes' images that are predicted as a class of `task`."""
        old = self.confusion[task.old]
        return 100 * int(old[:, task.new].sum()) / int(old.sum()) if task.index else None
