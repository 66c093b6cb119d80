"""A copy of the classifier that gives targets, and never learns by gradient."""

from typing import Self

import torch
from torch import Tensor, nn

from cba_lightning.models.backbones import drop_caches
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
        drop_caches(self.network)

    @torch.no_grad()
    def move_towards(self, model: Classifier, weight: float) -> None:
        """Update a running average. Only with `batch_statistics` do BatchNorm's stay its own."""
        torch._foreach_lerp_(list(self.network.parameters()), list(model.parameters()), weight)
        if self.batch_statistics:
            return
        for own, followed in zip(self.network.buffers(), model.buffers(), strict=True):
            # An infinite mask has no average.
            is_average = own.is_floating_point()
            own.copy_(
                torch.where(own == followed, own, own.lerp(followed, weight))
                if is_average
                else followed
            )
        drop_caches(self.network)
