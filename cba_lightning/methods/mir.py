"""Maximally Interfered Retrieval (Aljundi et al., 2019), in the form of Mai et al.'s survey.

Unlike the survey's, our virtual step has a pass of its own. So the candidates move BatchNorm's
running statistics before the stream batch does.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.step import Batch, Step
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.er import ER
from cba_lightning.models.batchnorm import frozen_statistics


@dataclass(eq=False)
class MIR(ER):
    traits = Traits(capture="once")

    candidates: int | None = setting(None, "images to choose from; by default five draws", least=1)
    virtual_lr: float = setting(0.03, "learning rate of the virtual SGD step", above=0)

    def _choose_replay(self, step: Step, stream: Batch) -> Batch | None:
        candidates = step.draw(self.candidates or 5 * step.draw_size)
        if candidates is None:
            return None
        rise = self.interference(stream, candidates)
        return candidates[rise.topk(min(step.draw_size, len(candidates))).indices]

    def interference(self, stream: Batch, candidates: Batch) -> Tensor:
        """How far each candidate's loss would rise after an SGD step on the stream batch."""
        model = self.model
        weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        with frozen_statistics(model):
            loss = F.cross_entropy(model(stream.images), stream.labels)
            gradients = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
            with torch.no_grad():
                moved = torch._foreach_add([*weights.values()], gradients, alpha=-self.virtual_lr)
                virtual = dict(zip(weights, moved, strict=True))
                after = functional_call(model, virtual, candidates.images)
        # As in the authors' code, this pass moves BatchNorm's running statistics.
        with torch.no_grad():
            before = model(candidates.images)
        losses = (F.cross_entropy(z, candidates.labels, reduction="none") for z in (after, before))
        return torch.sub(*losses)
