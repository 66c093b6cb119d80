"""A copy of the classifier that gives targets, and never learns by gradient."""

from typing import Self

import torch
from torch import Tensor, nn

from cba_lightning.models.classifier import Classifier


class Teacher(nn.Module):
    """Keeps its mode whatever is done to its owner's: eval, or train with `batch_statistics`."""

    def __init__(self, model: Classifier, batch_statistics: bool = False) -> None:
        super().__init__()
        self.network = model.snapshot()
        self.batch_statistics = batch_statistics
        self.train()

    def train(self, mode: bool = True) -> Self:
        return super().train(self.batch_statistics)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        return self.network.features(images)

    def copy_from(self, model: Classifier) -> None:
        self.network.load_state_dict(model.state_dict())

    @torch.no_grad()
    def move_towards(self, model: Classifier, weight: float) -> None:
        """Update a running average of the parameters. BatchNorm's statistics stay its own."""
        torch._foreach_lerp_(list(self.network.parameters()), list(model.parameters()), weight)
