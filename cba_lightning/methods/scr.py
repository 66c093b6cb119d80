"""Supervised Contrastive Replay (Mai et al., 2021).

In the review, the authors' code counts the plain images twice in BatchNorm's running statistics. We
count them once.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.contrast import supervised_contrast
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.feature_heads import fit_to_buffer, unit_mean_head
from cba_lightning.stream.batches import TaskData


@dataclass(eq=False)
class SCR(Method):
    traits = Traits(head="unused", capture="once")

    temperature: float = setting(0.1, "temperature of the contrastive loss", above=0)
    projection_size: int = setting(128, "outputs of the projection", least=1)
    review_lr: float = setting(0.01, "learning rate of the review; 0 skips it", least=0)
    review_batch_size: int = setting(
        100, "images in a batch of the review", needs="method.review_lr", least=1
    )

    @property
    def needs_boundaries(self) -> bool:
        return self.review_lr > 0

    def setup(self) -> None:
        size = self.context.feature_size
        self.projection = nn.Sequential(
            nn.Linear(size, size), nn.ReLU(), nn.Linear(size, self.projection_size)
        )

    def batches(self, step: Step) -> Batches:
        if (draw := step.draw(augment=False)) is None:
            return {}
        plain = draw.join(step.stream(augment=False))
        return {"plain": plain, "view": step.view(plain)}

    def loss(self, outputs: Outputs) -> Terms:
        features = [output.features for output in outputs.values()]
        return {"contrastive": self._contrast(features, outputs["plain"].labels)}

    def _contrast(self, views: list[Tensor], labels: Tensor) -> Tensor:
        points = self.projection(torch.cat(views))
        return supervised_contrast(points, labels.repeat(len(views)), self.temperature)

    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        if not self.review_lr:
            return
        weights = [*self.model.backbone.parameters(), *self.projection.parameters()]
        optimizer = torch.optim.SGD(weights, self.review_lr)
        stored, size = self.buffer.contents(), self.review_batch_size
        shuffled = stored[rng.permutation(len(stored))[: len(stored) // size * size]]
        for images, labels in shuffled.batches(size):
            # The authors' code counts the plain images twice in BatchNorm's running statistics.
            passes = self.model.encode_apart([images, self.augment(images, rng)], [1, 1])
            optimizer.zero_grad()
            self._contrast([features for features, _ in passes], labels).backward()
            optimizer.step()

    def predictor(self) -> Classifier:
        return fit_to_buffer(self.model, self.buffer, self.context.classes, unit_mean_head)
