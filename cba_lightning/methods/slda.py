"""Streaming linear discriminant analysis (Hayes and Kanan, 2020), shrunk as in RanDumb."""

import torch
from torch import Tensor, nn

from cba_lightning.common.errors import UserError
from cba_lightning.methods.base import Batches, Method, Outputs, Terms
from cba_lightning.methods.step import Step
from cba_lightning.methods.traits import Traits
from cba_lightning.models.backbones import Frozen
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.feature_heads import gaussian_head


class SLDA(Method):
    traits = Traits(buffer=None, head="unused", capture="once")

    counts: Tensor
    sums: Tensor
    products: Tensor

    def setup(self) -> None:
        self._start_sums(self.context.feature_size)

    def batches(self, step: Step) -> Batches:
        return {"stream": step.stream()}

    def loss(self, outputs: Outputs) -> Terms:
        return {}

    def after_step(self, step: Step, outputs: Outputs) -> None:
        self._add(outputs["stream"].features, step.labels)

    def predictor(self) -> Classifier:
        return self.model.with_head(self._discriminant())

    def _start_sums(self, size: int) -> None:
        backbone, classes = self.model.backbone, self.context.classes
        if backbone.state_dict() and not isinstance(backbone, Frozen):
            raise UserError("SLDA sums features that must not change. Give backbone.frozen=true.")
        shapes = {"counts": (classes,), "sums": (classes, size), "products": (size, size)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def _add(self, features: Tensor, labels: Tensor) -> None:
        features = features.double()
        self.counts.index_add_(0, labels, features.new_ones(len(features)))
        self.sums.index_add_(0, labels, features)
        self.products.addmm_(features.T, features)

    def _discriminant(self) -> nn.Linear:
        count, size = float(self.counts.sum()), len(self.products)
        means = self.sums / self.counts.clamp(min=1)[:, None]
        covariance = (self.products - self.sums.T @ means) / count
        variance, square = float(covariance.diagonal().mean()), float(covariance.square().mean())
        # With one image a class, all that is left is rounding, and the nearest mean decides.
        if variance <= 1e-12 * float(self.products.diagonal().mean()) / count:
            variance, shrinkage = 1.0, 1.0
        else:  # This is Chen et al.'s oracle approximating shrinkage.
            above, below = square + variance**2, (count + 1) * (square - variance**2 / size)
            shrinkage = above / max(above, below)
        covariance *= 1 - shrinkage
        covariance.diagonal().add_(shrinkage * variance)
        return gaussian_head(means, covariance, self.counts > 0)
