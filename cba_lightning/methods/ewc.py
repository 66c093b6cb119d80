"""EWC++ (Chaudhry et al., 2018): a penalty holds the weights that mattered to earlier tasks.

Without a buffer it follows Mai et al.'s survey, and with one it follows i-Blurry (Koh et al.,
2022). Both square the gradient of a batch's whole loss, where a true Fisher would square each
image's gradient without the penalty.

The survey's form penalises all weights, and scales the Fisher to 0..1. It moves the Fisher after
every `period` updates of a task, so a shorter task does not move it. i-Blurry's form penalises only
the backbone, and moves the Fisher after each update.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cba_lightning.common.errors import UserError
from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms, cross_entropies
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits
from cba_lightning.stream.batches import TaskData


class Record(nn.Module):
    """What is kept for one tensor of weights, in its shape."""

    sum: Tensor
    fisher: Tensor
    importance: Tensor
    anchor: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        for name in ("sum", "fisher", "importance", "anchor"):
            self.register_buffer(name, torch.zeros_like(weight))


@dataclass(eq=False)
class EWC(Method):
    traits = Traits(capture="once", maskable=True, needs_replay=False)

    strength: float | None = setting(
        None, "weight of the penalty; by default 1, or 100 with a buffer", least=0
    )
    rate: float | None = setting(
        None,
        "share of a new estimate in the Fisher; by default 0.9, or 0.5 with a buffer",
        above=0,
        most=1,
    )
    period: int = setting(50, "updates between estimates of the Fisher, without a buffer", least=1)

    def setup(self) -> None:
        self.replays, self.updates = self.buffer.capacity > 0, 0
        strength, rate = (100.0, 0.5) if self.replays else (1.0, 0.9)
        self._strength = strength if self.strength is None else self.strength
        self._rate = rate if self.rate is None else self.rate
        penalised = self.model.backbone if self.replays else self.model
        weights = [weight for weight in penalised.parameters() if weight.requires_grad]
        if not weights:
            raise UserError(
                "With a buffer, EWC++ penalises only the backbone, and this one is frozen. Use "
                "backbone.frozen=false, buffer=0 or method=er."
            )
        self.pairs = [(weight, Record(weight)) for weight in weights]
        self.records = nn.ModuleList(record for _, record in self.pairs)

    def batches(self, step: Step) -> Batches:
        return {"joined": step.stream().join(step.draw())}

    def loss(self, outputs: Outputs) -> Terms:
        drifts = [(one.importance * (w - one.anchor).square()).sum() for w, one in self.pairs]
        return cross_entropies(outputs) | {"penalty": self._strength * torch.stack(drifts).sum()}

    def start_task(self, data: TaskData, rng: np.random.Generator) -> None:
        if not self.replays:
            self.updates = 0

    def after_update(self, outputs: Outputs) -> None:
        self.updates += 1
        for weight, record in self.pairs:
            if weight.grad is None:
                continue
            if not self.replays:
                if self.updates % self.period == 0:
                    record.fisher.lerp_(record.sum / self.period, self._rate)
                    record.sum.zero_()
                record.sum.addcmul_(weight.grad, weight.grad)
            elif self.updates > 1:  # i-Blurry's estimate starts as the second update's square.
                record.fisher.lerp_(weight.grad.square(), self._rate if self.updates > 2 else 1.0)

    @torch.no_grad()
    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        least, most = torch.cat([record.fisher.flatten() for _, record in self.pairs]).aminmax()
        for weight, record in self.pairs:
            record.anchor.copy_(weight)
            record.importance.copy_(record.fisher)
            if not self.replays:
                record.importance.sub_(least).div_(most - least + 1e-32)

    def get_extra_state(self) -> int:
        return self.updates

    def set_extra_state(self, state: int) -> None:
        self.updates = state
