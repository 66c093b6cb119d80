"""Folds eval-mode BatchNorm into the convolution before it, which saves a pass over each map."""

from itertools import pairwise

from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

from cba_lightning.models.batchnorm import SplitBatchNorm2d


def fold_batchnorm(network: nn.Module) -> list[nn.Conv2d]:
    """Change the network in place, and return the convolutions that took a layer in.

    Only the built-in backbones' layers are folded: in others, the order of two modules does not
    say that one feeds the other.
    """
    folded = []
    for sequence in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (layer, norm) in enumerate(pairwise(list(sequence))):
            if isinstance(layer, nn.Conv2d) and isinstance(norm, SplitBatchNorm2d):
                assert norm.running_mean is not None
                assert norm.running_var is not None
                layer.weight, layer.bias = fuse_conv_bn_weights(
                    layer.weight,
                    layer.bias,
                    norm.running_mean,
                    norm.running_var,
                    norm.eps,
                    norm.weight,
                    norm.bias,
                )
                sequence[index + 1] = nn.Identity().eval()
                folded.append(layer)
    return folded
