import pytest
import torch
from torch.nn import functional as F

from cba_lightning.models.winograd import MIN_CHANNELS, Conv3x3


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("size", [(4, 4), (8, 8), (16, 12), (4, 8)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
def test_values_and_gradients_are_those_of_the_direct_convolution(size, layout, dtype, error):
    torch.manual_seed(0)
    layer = Conv3x3(MIN_CHANNELS, 24).to(dtype=dtype, memory_format=layout)
    images = torch.randn(3, MIN_CHANNELS, *size, dtype=dtype).contiguous(memory_format=layout)
    upstream = torch.randn(3, 24, *size, dtype=dtype)
    inputs = (images.requires_grad_(), layer.weight)

    fast, direct = layer(images), F.conv2d(images, layer.weight, padding=1)
    assert "Winograd" in fast.grad_fn.name()
    ours = (fast, *torch.autograd.grad(fast, inputs, upstream))
    theirs = (direct, *torch.autograd.grad(direct, inputs, upstream))
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual - expected).norm() / expected.norm() < error


@pytest.mark.parametrize(("side", "stride"), [(6, 1), (8, 2), (1, 1)])
def test_other_shapes_are_convolved_directly(side, stride):
    layer = Conv3x3(MIN_CHANNELS, 4, stride)
    images = torch.randn(2, MIN_CHANNELS, side, side)
    assert torch.equal(layer(images), F.conv2d(images, layer.weight, None, stride, padding=1))
