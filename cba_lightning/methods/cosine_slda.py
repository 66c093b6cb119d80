"""Streaming LDA that compares directions, and allows for classes that have few images so far.

A mean of few images is noisy, and so lies far from every image. LDA therefore seldom predicts a
class that the stream has only just begun. C: classes; D: features.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.calibration import HeldOut
from cba_lightning.methods.slda import SLDA, whiten
from cba_lightning.models.feature_heads import linear_head

# Factoring in fp32 takes half the time and memory. With a smaller ridge than this, relative to the
# features' mean variance, its rounding would show in the scores.
LEAST_RIDGE_FOR_FP32 = 3e-3


@dataclass(eq=False)
class CosineSLDA(SLDA):
    traits = Traits(buffer=None, head="unused", capture="once")

    ridge: float = setting(3.0, "the covariance's ridge, if each class has one image", above=0)
    few: float = setting(50.0, "a class with far fewer images gets a higher score", least=0)

    def _discriminant(self) -> nn.Linear:
        means, seen, counts = self._means(), self.counts > 0, self.counts.clamp(min=1)
        # A noisy mean is mostly noise along the directions of low variance, which whitening
        # magnifies. So the ridge grows with the noise of the means.
        factor = self._factor(means, self.ridge * float((1 / counts[seen]).mean()))
        centre = means[seen].mean(dim=0)
        directions = self._boosts(counts)[:, None] * F.normalize(whiten(means - centre, factor))
        # This folds the whitening of an image's features into the weight (C, D).
        weight = torch.linalg.solve_triangular(
            factor, directions.to(factor), upper=False, left=False
        )
        weight *= self._scale(means, factor, 1 / float(self.counts.sum()))
        return linear_head(weight, -weight.double() @ centre, seen)

    def _factor(self, means: Tensor, ridge: float) -> Tensor:
        """The Cholesky factor of the covariance, with `ridge` times the mean variance added."""
        dtype = torch.float32 if ridge >= LEAST_RIDGE_FOR_FP32 else torch.float64
        covariance = self._covariance(means, dtype)
        covariance.diagonal().add_(ridge * (self._typical_variance(means) or 1.0))
        return torch.linalg.cholesky(covariance)

    def _held_out_scores(self, held: HeldOut) -> Tensor:
        return self._boosts(held.counts) * held.products / held.squares.clamp(min=1e-24).sqrt()

    def _boosts(self, counts: Tensor) -> Tensor:
        """Noise turns a mean away from its class's images, which lowers all their cosines."""
        return (1 + self.few / counts) ** 0.25
