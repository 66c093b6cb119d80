"""Builds whichever backbone the settings name, and finds out how many features it gives."""

import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn

from cba_lightning.config.targets import build, locate
from cba_lightning.errors import UserError


class Frozen(nn.Module):
    """A backbone that neither learns nor leaves eval mode."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.normalization = getattr(network, "normalization", None)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)


def build_backbone(options: dict[str, Any], side: int) -> tuple[nn.Module, int]:
    """The backbone and its feature size. A constructor that takes `image_size` is given `side`."""
    parameters = inspect.signature(locate("backbone", options["_target_"])).parameters
    sized = {"image_size": side} if "image_size" in parameters.keys() - options.keys() else {}
    backbone = build("backbone", options, **sized)
    name = f"backbone={options['name']}"
    if not isinstance(backbone, nn.Module):
        raise UserError(f"{name} is a {type(backbone).__name__}, not a torch.nn.Module.")
    images = torch.zeros(2, 3, side, side).contiguous(memory_format=torch.channels_last)
    try:
        with torch.no_grad():
            features = backbone.eval()(images)
    except (RuntimeError, AssertionError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} fails on channels-last images of {side} px: {reason}") from error
    if not isinstance(features, Tensor) or features.ndim != 2:
        given = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(f"{name} must return features of shape (images, size), not {given}.")
    return Frozen(backbone) if options.get("frozen") else backbone, features.shape[1]
