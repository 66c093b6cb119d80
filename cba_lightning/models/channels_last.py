"""Puts a backbone into the channels-last layout, which its convolutions run fastest in."""

from functools import partial

import torch
from torch import Tensor, nn

# This many fp32 channels fill one vector register with AVX-512.
_NARROW = 16


def to_channels_last(backbone: nn.Module) -> nn.Module:
    for layer in backbone.modules():
        # In this layout, the CPU's backward pass of a narrow, strided 1x1 convolution corrupts
        # memory (seen with torch 2.14 and AVX2). Taking the strides first gives the same values.
        if (
            isinstance(layer, nn.Conv2d)
            and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
            and layer.stride != (1, 1)
            and layer.in_channels < _NARROW
        ):
            layer.register_forward_pre_hook(partial(subsample, layer.stride))
            layer.stride = (1, 1)
    return backbone.to(memory_format=torch.channels_last)


def subsample(stride: tuple[int, ...], layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :, :: stride[0], :: stride[1]]
