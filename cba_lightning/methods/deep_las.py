"""Our own method: ER-LAS with smoothed labels, and with a further head on each later stage.

The smoothing covers the classes in the pass. A further head reads the mean and the maximum of each
channel. A backbone without convolutional stages gets one, on its final features. The main head
predicts, and CBA adapts it.
"""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.er_las import ERLAS

log = logging.getLogger(__name__)


@dataclass(eq=False)
class DeepLAS(ERLAS):
    traits = Traits(capture="once", needs_replay=False)

    stage_weight: float = setting(0.5, "weight of each further head's loss", least=0)
    smoothing: float = setting(0.2, "label smoothing, over the batch's classes", least=0, below=1)

    def setup(self) -> None:
        shapes = self.context.stage_shapes[1:]
        self.has_maps = bool(shapes) and all(len(shape) == 3 for shape in shapes)
        sizes = [2 * shape[0] for shape in shapes] if self.has_maps else [self.context.feature_size]
        if not self.has_maps:
            log.warning(
                "This backbone has no convolutional stages, so deep_las's further head reads the "
                "final features."
            )
        self.heads = nn.ModuleList(nn.Linear(size, self.context.classes) for size in sizes)

    def batches(self, step: Step) -> Batches:
        joined = step.stream().join(step.draw())
        joined.stages = self.has_maps
        return {"joined": joined}

    def loss(self, outputs: Outputs) -> Terms:
        joined = outputs["joined"]
        members = self.members(joined)
        prior, present = self.prior(members), members.amax(dim=0)
        targets = members.lerp(present / present.sum(), self.smoothing)
        pooled = map(_pooled, joined.stages[1:]) if self.has_maps else [joined.features]
        further = [
            F.cross_entropy(head(_standardised(features)) + prior, targets)
            for head, features in zip(self.heads, pooled, strict=True)
        ]
        return {
            "joined": F.cross_entropy(joined.logits + prior, targets),
            "stages": self.stage_weight * torch.stack(further).sum(),
        }


def _pooled(maps: Tensor) -> Tensor:
    return torch.cat([maps.mean(dim=(2, 3)), maps.amax(dim=(2, 3))], dim=1)


def _standardised(features: Tensor) -> Tensor:
    """Standardise by the batch's statistics alone, since these heads never predict."""
    variance, mean = torch.var_mean(features, dim=0, correction=0)
    return (features - mean) * (variance + 1e-5).rsqrt()
