"""ER-ACE (Caccia et al., 2022): new images do not push down the classes absent from their batch.

The stream batch's softmax covers its own classes. Until the last class has come, it also covers the
highest label seen and all labels above it, as in the CBA authors' code.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.contract.base import Batches, Method, Outputs, Terms, cross_entropies
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits


class ERACE(Method):
    traits = Traits(boundaries=True, capture="once")

    highest_label: Tensor

    def setup(self) -> None:
        self.register_buffer("highest_label", torch.tensor(0))

    def batches(self, step: Step) -> Batches:
        batches = {"stream": step.stream(), "replay": step.draw() if self.task.index else None}
        self.highest_label.clamp_(min=step.labels.max())
        return batches

    def loss(self, outputs: Outputs) -> Terms:
        if "replay" not in outputs:
            return cross_entropies(outputs)
        stream, replay = outputs["stream"], outputs["replay"]
        classes = torch.arange(self.context.classes, device=stream.labels.device)
        present = (stream.labels[:, None] == classes).any(dim=0)
        # As in the authors' code, the highest label seen stays in with the classes still to come.
        to_come = (classes >= self.highest_label) & (self.highest_label < len(classes) - 1)
        logits = stream.logits.masked_fill(~(present | to_come), torch.finfo(torch.float32).min)
        return {
            "stream": F.cross_entropy(logits, stream.labels),
            "replay": F.cross_entropy(replay.logits, replay.labels),
        }
