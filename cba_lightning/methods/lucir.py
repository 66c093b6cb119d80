"""LUCIR (Hou et al., 2019): a cosine head, feature distillation, and a margin for old classes.

We depart from the CBA authors' code in three ways:

- The tuning's learning rate falls to a tenth after half of its epochs, and not after 10 steps.
- We tune by cross-entropy alone, on features that are computed once. They augment and pass the
  buffer in each epoch. They also keep the margin, which silences the new classes on a buffer of
  mostly old images.
- Herding and class means use the eval-mode features of unaugmented images, and only filled slots.
  They count an empty slot as a black image of class 0.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.teacher import Teacher
from cba_lightning.contract.traits import Traits
from cba_lightning.datasets.images import ImageSet
from cba_lightning.methods import exemplars
from cba_lightning.models.batchnorm import frozen_statistics
from cba_lightning.stream.batches import Mix, TaskData
from cba_lightning.stream.tasks import Task

_TUNING_BATCH = 32
_LossOfSlots = Callable[[np.ndarray], Tensor]


class CosineHead(nn.Module):
    """Each task's rows are a parameter of their own, so that no optimiser moves the frozen ones."""

    def __init__(self, feature_size: int, tasks: Sequence[Task]) -> None:
        super().__init__()
        weight = nn.Linear(feature_size, tasks[-1].classes.stop).weight.detach()
        self.rows = nn.ParameterList(weight[task.new].clone() for task in tasks)
        self.scale = nn.Parameter(torch.tensor(1.0))

    @property
    def weight(self) -> Tensor:
        return torch.cat(list(self.rows))

    def train_only(self, task: Task) -> None:
        for index, rows in enumerate(self.rows):
            rows.requires_grad_(index == task.index)

    def cosines(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) @ F.normalize(self.weight, dim=1).T

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.cosines(features)


@dataclass(eq=False)
class LUCIR(Method):
    traits = Traits(
        buffer="per_class", head="cosine", tasks="disjoint", offline=True, capture="each_task"
    )

    feature_weight: float = setting(5.0, "weight of the feature distillation", least=0)
    margin: float = setting(0.5, "margin of an old class's cosine over others", least=0)
    rivals: int = setting(2, "how many other cosines the margin applies to", least=1)
    tuning_epochs: int = setting(20, "epochs of tuning the head after each task", least=0)
    tuning_lr: float = setting(
        0.01, "first learning rate of the head's tuning", needs="method.tuning_epochs", above=0
    )
    plain_tuning: bool = setting(
        True, "tune without the authors' margin and augmentation", needs="method.tuning_epochs"
    )

    def build_head(self, feature_size: int, tasks: Sequence[Task]) -> nn.Module:
        return CosineHead(feature_size, tasks)

    @property
    def head(self) -> CosineHead:
        assert isinstance(self.model.head, CosineHead)
        return self.model.head

    def setup(self) -> None:
        self.previous = Teacher(self.model)

    def mixes(self, task_images: Sequence[ImageSet]) -> list[Mix]:
        return exemplars.whole_buffer_mixes(self.buffer.capacity, task_images)

    @torch.no_grad()
    def start_task(self, data: TaskData, rng: np.random.Generator) -> None:
        """Point each new row at its class's mean features, with the old rows' mean length."""
        task = data.task
        if not task.index:
            return
        network = self.model.snapshot()
        sums = torch.zeros_like(self.head.weight)
        for images, labels in data.images.batches(100):
            directions = F.normalize(network.features(self.augment(images, rng)), dim=1)
            sums.index_add_(0, labels, directions)
        length = self.head.weight[task.old].norm(dim=1).mean()
        self.head.rows[task.index].copy_(length * F.normalize(sums[task.new], dim=1))

    def batches(self, step: Step) -> Batches:
        self.head.train_only(self.task)
        batch = step.stream()
        if self.task.index:
            batch.extras["previous_features"] = self.previous.features(batch.images)
        return {"stream": batch}

    def loss(self, outputs: Outputs) -> Terms:
        output = outputs["stream"]
        terms = self._head_terms(output.features, output.logits, output.labels)
        if self.task.index:
            kept = F.cosine_similarity(output.features, output.extras["previous_features"])
            terms["features"] = self.feature_weight * math.sqrt(self.task.index) * (1 - kept).mean()
        return terms

    def _head_terms(self, features: Tensor, logits: Tensor, labels: Tensor) -> Terms:
        terms = {"stream": F.cross_entropy(logits, labels)}
        if self.task.index:
            cosines, first_new = self.head.cosines(features), self.task.classes.start
            outside_old = cosines[:, first_new:]
            rivals = outside_old.topk(min(self.rivals, outside_old.shape[1])).values
            shortfall = (self.margin - (cosines.gather(1, labels[:, None]) - rivals)).relu()
            is_old = labels < first_new
            terms["margin"] = (shortfall.mean(dim=1) * is_old).sum() / is_old.sum().clamp(min=1)
        return terms

    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        herding = exemplars.by_herding(self.model.snapshot().features_of)
        exemplars.refill(self.buffer, exemplars.each_class(data.task), data.images, herding)
        self._tune_head(rng)
        self.previous.copy_from(self.model)

    def _tune_head(self, rng: np.random.Generator) -> None:
        """Train the new rows and the scale on the balanced buffer."""
        learned = [self.head.rows[self.task.index], self.head.scale]
        optimizer = torch.optim.SGD(learned, self.tuning_lr)
        stored = self.buffer.contents()
        loss_of = self._plain_loss(stored) if self.plain_tuning else self._authors_loss(stored, rng)
        for epoch in range(self.tuning_epochs):
            # The authors' code lowers the rate after 10 steps, where 10 epochs were meant.
            if epoch == math.ceil(self.tuning_epochs / 2):
                optimizer.param_groups[0]["lr"] /= 10
            order = rng.permutation(len(stored))
            for start in range(0, len(order), _TUNING_BATCH):
                optimizer.zero_grad()
                loss_of(order[start : start + _TUNING_BATCH]).backward(inputs=learned)
                optimizer.step()

    def _plain_loss(self, stored: ImageSet) -> _LossOfSlots:
        """Cross-entropy alone, on features that are encoded once.

        The margin pushes the new rows away from old images, and is hardly ever satisfied. The
        buffer has too few new images to pull them back, so the new classes would go unpredicted.
        """
        features, labels = self.model.features_of(stored), self.buffer.labels
        return lambda slots: F.cross_entropy(self.head(features[slots]), labels[slots])

    def _authors_loss(self, stored: ImageSet, rng: np.random.Generator) -> _LossOfSlots:
        """The training loss, less the feature distillation, which has no gradient on the head."""

        def loss_of(slots: np.ndarray) -> Tensor:
            images, labels = stored[slots].load()
            with torch.no_grad(), frozen_statistics(self.model):
                features = self.model.features(self.augment(images, rng))
            terms = self._head_terms(features, self.head(features), labels)
            return torch.stack(list(terms.values())).sum()

        return loss_of
