"""Accuracy by task, in percent. It keeps a row for each image, and no matrix of all classes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

from cba_lightning.common.errors import UserError
from cba_lightning.contract.mask import keep_classes
from cba_lightning.datasets.images import ImageSet
from cba_lightning.models.classifier import Predictor
from cba_lightning.stream.tasks import Task


class TaskAccuracy:
    """Class- and task-incremental accuracy on each task for which it is shown images.

    Args:
        tasks: The tasks, which say what classes each of them has.
        scored: The task of each image, in the order in which the images come. By default, an image
            belongs to the task of its class.
        device: Where the logits and the labels are.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        scored: np.ndarray | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.scored = scored
        task_of = [task.index for task in tasks for _ in task.classes]
        self.task_of = torch.tensor(task_of, device=device)
        self.rows: list[Tensor] = []  # (B, 3): the label, the prediction, and that within its task
        self.confidences: list[Tensor] = []  # (B,): the highest probability
        self.has_nan = torch.tensor(False, device=device)

    def update(self, logits: Tensor, labels: Tensor, kept: Tensor | None = None) -> None:
        """Add logits (B, C) and true labels (B,). Only the `kept` classes (C,) are predicted."""
        if logits.shape != (expected := (len(labels), len(self.task_of))):
            raise UserError(
                f"The predictor must give a score for each image and class, of shape {expected}, "
                f"and not {tuple(logits.shape)}."
            )
        logits = keep_classes(logits, kept)
        within_task = logits.masked_fill(self.task_of != self.task_of[labels, None], -torch.inf)
        self.rows.append(torch.stack([labels, logits.argmax(1), within_task.argmax(1)], dim=1))
        self.confidences.append(logits.softmax(dim=1).amax(dim=1))
        self.has_nan |= logits.isnan().any()

    def compute(self) -> dict[str, list[float]]:
        """Each task's accuracies. In `class_balanced`, each class of a task weighs the same."""
        labels, predicted, within_task = self._columns()
        scored = self.task_of.cpu().numpy()[labels] if self.scored is None else self.scored
        _, tasks, sizes = np.unique(scored, return_inverse=True, return_counts=True)

        def pooled(right: np.ndarray) -> list[float]:
            return (100 * np.bincount(tasks, weights=right) / sizes).tolist()

        return {
            "class_il": pooled(predicted == labels),
            "task_il": pooled(within_task == labels),
            "class_balanced": _class_balanced(tasks, labels, predicted == labels),
        }

    def confusion_cells(self) -> list[list[int]]:
        """The confusion matrix's cells that are not zero: true class, predicted class and count."""
        pairs, counts = np.unique(self._columns()[:2].T, axis=0, return_counts=True)
        return np.c_[pairs, counts].tolist()

    def calibration_error(self) -> float:
        """The expected calibration error of the top class, in 15 equal bins."""
        labels, predicted, _ = self._columns()
        # A confidence of exactly 1 would get a bin of its own.
        confidences = torch.cat(self.confidences).cpu().double().clamp(max=1 - 1e-12)
        right = torch.from_numpy(predicted == labels).long()
        return 100 * float(binary_calibration_error(confidences, right, n_bins=15))

    def old_as_new(self, task: Task) -> float | None:
        """The share of old classes' images that are predicted as a class of `task`."""
        labels, predicted, _ = self._columns()
        old = predicted[labels < task.classes.start]
        as_new = (old >= task.classes.start) & (old < task.classes.stop)
        return 100 * int(as_new.sum()) / len(old) if task.index and task.classes else None

    def _columns(self) -> np.ndarray:
        return torch.cat(self.rows).cpu().numpy().T


def _class_balanced(tasks: np.ndarray, labels: np.ndarray, right: np.ndarray) -> list[float]:
    """For each task, the mean of its classes' accuracies. Each argument has a value per image."""
    classes = labels.max() + 1
    pairs, pair_of, sizes = np.unique(
        tasks * classes + labels, return_inverse=True, return_counts=True
    )
    hits = np.bincount(pair_of[right], minlength=len(pairs))
    by_task: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for task, hit, size in np.c_[pairs // classes, hits, sizes].tolist():
        by_task[task].append((hit, size))
    means = []
    for own in by_task.values():
        # The shares are added as whole numbers over one denominator, and so rounded only once.
        common = math.lcm(*(size for _, size in own))
        means.append(100 * sum(hit * common // size for hit, size in own) / (common * len(own)))
    return means


def evaluate(
    predictors: Mapping[str, Predictor],
    images: ImageSet,
    tasks: Sequence[Task],
    test_tasks: np.ndarray,
    batch_size: int,
    kept: Tensor | None = None,
) -> dict[str, TaskAccuracy]:
    """Evaluate each predictor. Those that differ only in their heads share their forward passes.

    Args:
        predictors: The predictors by name. All but the first must be snapshots.
        images: The test images.
        tasks: The tasks, which say what classes each of them has.
        test_tasks: The task of each test image.
        batch_size: The number of images in a forward pass.
        kept: Which classes (C,) may be predicted. By default, all may.
    """
    scores = {name: TaskAccuracy(tasks, test_tasks, images.device) for name in predictors}
    by_features = defaultdict(list)
    for name, predictor in predictors.items():
        body = tuple(part for part in predictor.children() if part is not predictor.head)
        by_features[body].append(name)
    for first, *others in by_features.values():
        network = predictors[first].folded()
        heads = {first: network.head} | {name: predictors[name].head for name in others}
        for pixels, labels in images.batches(batch_size):
            features = network.features(pixels)
            for name, head in heads.items():
                scores[name].update(head(features), labels, kept)
    return scores
