"""Streaming linear discriminant analysis (Hayes and Kanan, 2020), shrunk as in RanDumb."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cba_lightning.common.errors import UserError
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.calibration import FeatureSample, HeldOut, fitted_scale, held_out
from cba_lightning.models.backbones import Frozen
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.feature_heads import gaussian_head

_BLOCK_ROWS = 256


class SLDA(Method):
    traits = Traits(buffer=None, head="unused", capture="once")

    counts: Tensor
    sums: Tensor
    products: Tensor  # It is symmetric, so only its `_lower_blocks` are kept up to date.

    def setup(self) -> None:
        self._start_sums(self.context.feature_size)

    def batches(self, step: Step) -> Batches:
        return {"stream": step.stream()}

    def loss(self, outputs: Outputs) -> Terms:
        return {}

    def after_step(self, step: Step, outputs: Outputs) -> None:
        self._add(outputs["stream"].features, step)

    def predictor(self) -> Classifier:
        return self.model.with_head(self._discriminant())

    def _start_sums(self, size: int) -> None:
        backbone, classes = self.model.backbone, self.context.classes
        if backbone.state_dict() and not isinstance(backbone, Frozen):
            raise UserError("SLDA sums features that must not change. Give backbone.frozen=true.")
        shapes = {"counts": (classes,), "sums": (classes, size), "products": (size, size)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self.sample = FeatureSample(size)

    def _add(self, features: Tensor, step: Step) -> None:
        self.sample.add(features, step.labels, step.rng)
        features, labels = features.double(), step.labels
        self.counts.index_add_(0, labels, features.new_ones(len(features)))
        self.sums.index_add_(0, labels, features)
        for rows, columns in _lower_blocks(len(self.products)):
            self.products[rows, columns].addmm_(features[:, rows].T, features[:, columns])

    def _means(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1)[:, None]

    def _covariance(self, means: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """The covariance within the classes. It is rounded to `dtype` only after the difference."""
        count, covariance = self.counts.sum(), torch.empty_like(self.products, dtype=dtype)
        for rows, columns in _lower_blocks(len(covariance)):
            scatter = self.products[rows, columns] - self.sums[:, rows].T @ means[:, columns]
            covariance[rows, columns] = block = (scatter / count).to(dtype)
            covariance[columns, rows] = block.T
        return covariance

    def _typical_variance(self, means: Tensor) -> float:
        """The features' mean variance. It is 0 with one image a class, where rounding is all."""
        squares = float(self.products.trace())
        scatter = squares - float((self.sums * means).sum())
        values = float(self.counts.sum()) * len(self.products)
        return scatter / values if scatter > 1e-12 * squares else 0.0

    def _discriminant(self) -> nn.Linear:
        count, size, means = float(self.counts.sum()), len(self.products), self._means()
        covariance = self._covariance(means)
        if variance := self._typical_variance(means):
            # This is Chen et al.'s oracle approximating shrinkage.
            square = float(covariance.square().mean())
            above, below = square + variance**2, (count + 1) * (square - variance**2 / size)
            shrinkage = above / max(above, below)
        else:  # The nearest mean decides.
            variance, shrinkage = 1.0, 1.0
        covariance *= 1 - shrinkage
        covariance.diagonal().add_(shrinkage * variance)
        factor = torch.linalg.cholesky_ex(covariance).L  # A run reports NaN in its own way.
        scale = self._scale(means, factor, (1 - shrinkage) / count)
        return gaussian_head(
            scale * torch.cholesky_solve(means.T, factor).T, means, self.counts > 0
        )

    def _held_out_scores(self, held: HeldOut) -> Tensor:
        """The scores of `_discriminant`, up to a constant for each image."""
        return held.products - held.squares / 2

    def _scale(self, means: Tensor, factor: Tensor, weight: float) -> float:
        """The factor that calibrates the scores. It changes no predicted label.

        Args:
            means: The mean of each class.
            factor: The Cholesky factor of the shrunk covariance.
            weight: The factor by which an image's squared residual enters that covariance.
        """
        (features, labels), seen = self.sample.contents(), self.counts > 0
        if not len(labels) or seen.sum() < 2:
            return 1.0
        held = held_out(
            whiten(features - means[labels], factor),
            (seen.cumsum(dim=0) - 1)[labels],
            whiten(means[seen] - means[seen].mean(dim=0), factor),
            self.counts[seen],
            weight,
        )
        return fitted_scale(self._held_out_scores(held), held.labels)


def whiten(rows: Tensor, factor: Tensor) -> Tensor:
    """Whiten `rows` (N, D) by the Cholesky factor of a covariance, in that factor's precision."""
    return torch.linalg.solve_triangular(factor.T, rows.to(factor), upper=True, left=False).to(rows)


def _lower_blocks(size: int) -> Iterator[tuple[slice, slice]]:
    """The rows and the columns of blocks that cover the lower triangle of a square matrix."""
    for start in range(0, size, _BLOCK_ROWS):
        yield slice(start, start + _BLOCK_ROWS), slice(start + _BLOCK_ROWS)
