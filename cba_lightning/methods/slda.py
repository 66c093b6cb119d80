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

    def _means_and_covariance(self) -> tuple[Tensor, Tensor]:
        """The mean of each class, and the covariance within the classes."""
        means = self.sums / self.counts.clamp(min=1)[:, None]
        return means, (self.products - self.sums.T @ means).div_(float(self.counts.sum()))

    def _typical_variance(self, covariance: Tensor) -> float:
        """The features' mean variance. It is 0 with one image a class, where rounding is all."""
        variance = float(covariance.diagonal().mean())
        rounding = 1e-12 * float(self.products.diagonal().mean() / self.counts.sum())
        return variance if variance > rounding else 0.0

    def _discriminant(self) -> nn.Linear:
        count, size = float(self.counts.sum()), len(self.products)
        means, covariance = self._means_and_covariance()
        if variance := self._typical_variance(covariance):
            # This is Chen et al.'s oracle approximating shrinkage.
            square = float(covariance.square().mean())
            above, below = square + variance**2, (count + 1) * (square - variance**2 / size)
            shrinkage = above / max(above, below)
        else:  # The nearest mean decides.
            variance, shrinkage = 1.0, 1.0
        covariance *= 1 - shrinkage
        covariance.diagonal().add_(shrinkage * variance)
        return gaussian_head(means, covariance, self.counts > 0)
