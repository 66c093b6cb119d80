"""Averaged GEM (Chaudhry et al., 2019), in the form of Mai et al.'s survey.

The paper draws only from earlier tasks, and knows the task at test time. The survey does neither.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step, Update
from cba_lightning.contract.traits import Traits


class AGEM(Method):
    traits = Traits(
        boundaries=True,
        capture="once",
        refuses_cba="it projects the backbone's gradient, which the outer step does not have",
    )

    def batches(self, step: Step) -> Batches:
        # The paper draws only from earlier tasks. The survey's code draws from the whole buffer.
        stream, draw = step.stream(), step.draw() if self.task.index else None
        if draw is not None:
            draw.alone = True
        return {"stream": stream, "reference": draw}

    def loss(self, outputs: Outputs) -> Terms:
        return {"stream": F.cross_entropy(outputs["stream"].logits, outputs["stream"].labels)}

    def before_update(self, update: Update) -> None:
        """Remove the part of the gradient that would raise the draw's loss."""
        if (draw := update.outputs.get("reference")) is None:
            return
        loss = F.cross_entropy(draw.logits, draw.labels)
        reference = _flat(*torch.autograd.grad(loss, update.weights, materialize_grads=True))
        gradients = [weight.grad for weight in update.weights if weight.grad is not None]
        agreement = _flat(*gradients) @ reference
        # `where` stands for an `if`, which would make the host wait for a GPU.
        share = torch.where(agreement < 0, agreement / (reference @ reference), 0)
        parts = (share * reference).split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.sub_(part.view(gradient.shape))


def _flat(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
