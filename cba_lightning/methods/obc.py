"""Online Bias Correction (Chrysakis and Moens, 2023), from a second-hand description.

The network trains as in ER. A second head learns from the buffer alone, and only it predicts.

Four choices are ours:

- The second head starts as a copy of the first.
- ER's own loss is not smoothed.
- The extra pass moves BatchNorm's running statistics.
- The stream batch is offered to the buffer last.

The second head ignores the run's optimiser and scheduler. CBA adapts the first head.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Outputs
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.er import ER
from cba_lightning.models.classifier import Classifier


@dataclass(eq=False)
class OBC(ER):
    traits = Traits(capture="once")

    head_draw: int = setting(50, "images in a draw for the predicting head", least=1)
    head_lr: float = setting(0.1, "learning rate of the predicting head's SGD", above=0)
    smoothing: float = setting(0.5, "label smoothing of the predicting head", least=0, below=1)

    def setup(self) -> None:
        # Without gradients, this head stays out of the run's optimiser.
        self.predicting_head = copy.deepcopy(self.model.head).requires_grad_(False)

    def after_step(self, step: Step, outputs: Outputs) -> None:
        if (draw := step.draw(self.head_draw)) is not None:
            self._train_head(self.model.features(draw.images), draw.labels)
        step.offer()

    def _train_head(self, features: Tensor, labels: Tensor) -> None:
        """Take one step of plain SGD on features (B, D)."""
        head = self.predicting_head
        with torch.enable_grad():
            logits = head.requires_grad_()(features)
            loss = F.cross_entropy(logits, labels, label_smoothing=self.smoothing)
            gradients = torch.autograd.grad(loss, list(head.parameters()))
        for weight, gradient in zip(head.parameters(), gradients, strict=True):
            weight.requires_grad_(False).sub_(gradient, alpha=self.head_lr)
        self.log("head_loss", loss)

    def predictor(self) -> Classifier:
        return self.model.with_head(self.predicting_head)
