"""Control over what a forward pass does to BatchNorm's running statistics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def tracking_layers(network: nn.Module) -> list[_BatchNorm]:
    return [
        layer
        for layer in network.modules()
        if isinstance(layer, _BatchNorm) and layer.track_running_stats and layer.training
    ]


@contextmanager
def frozen_statistics(network: nn.Module) -> Iterator[None]:
    """Normalise by batch statistics, and leave the running ones as they are."""
    # Restoring the statistics afterwards would break a backward pass that is still pending.
    layers = tracking_layers(network)
    for layer in layers:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True


@contextmanager
def counted(network: nn.Module, times: int) -> Iterator[None]:
    """Make one pass move the running statistics as far as `times` identical passes would."""
    layers = tracking_layers(network) if times != 1 else []
    momenta = {layer: layer.momentum for layer in layers if layer.momentum is not None}
    for layer, momentum in momenta.items():
        layer.momentum = 1 - (1 - momentum) ** times
    try:
        yield
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum


class SplitBatchNorm2d(nn.BatchNorm2d):
    """Inside `split`, takes several batches joined, and treats each as if it had come alone."""

    sizes: Sequence[int] = ()
    passes: Sequence[int] = ()

    def forward(self, input: Tensor) -> Tensor:
        if not self.sizes or not self.training:
            return super().forward(input)
        normalised = []
        for part, times in zip(input.split(list(self.sizes)), self.passes, strict=True):
            with counted(self, times):
                normalised.append(super().forward(part))
        return torch.cat(normalised)


@contextmanager
def split(network: nn.Module, sizes: Sequence[int], passes: Sequence[int]) -> Iterator[None]:
    """Give the sizes of the joined batches, and how many times each is `counted`."""
    layers = [layer for layer in network.modules() if isinstance(layer, SplitBatchNorm2d)]
    for layer in layers:
        layer.sizes, layer.passes = sizes, passes
    try:
        yield
    finally:
        for layer in layers:
            layer.sizes = layer.passes = ()
