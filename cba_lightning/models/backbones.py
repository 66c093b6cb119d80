"""Tools that work on any backbone."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from cba_lightning.common.errors import UserError


class Frozen(nn.Module):
    """A backbone that neither learns nor leaves eval mode."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.normalization = getattr(network, "normalization", None)
        self.stage_names = [f"network.{name}" for name in getattr(network, "stage_names", ())]

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)


def feature_size_of(backbone: nn.Module, image_shape: Sequence[int]) -> int:
    """Count the features with a trial pass, which leaves the backbone in eval mode."""
    weight = next(backbone.parameters(), torch.empty(0))
    images = weight.new_zeros(2, *image_shape).contiguous(memory_format=torch.channels_last)
    name = f"The backbone {type(backbone).__name__}"
    try:
        with torch.no_grad():
            features = backbone.eval()(images)
    except (RuntimeError, AssertionError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        side = image_shape[-1]
        raise UserError(f"{name} fails on channels-last images of {side} px: {reason}") from error
    if not isinstance(features, Tensor) or features.ndim != 2:
        given = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(f"{name} must return features of shape (images, size), not {given}.")
    return features.shape[1]


def drop_caches(network: nn.Module) -> None:
    """Call this after changing weights: timm caches attention biases until a layer trains again."""
    for layer in network.modules():
        if type(layer).train is not nn.Module.train and not layer.training:
            layer.train()
            layer.eval()
