"""The bare loop: only the passes and the update, on ready, channels-last tensors."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock

CLASSES, BATCH, WIDTH, RATE = 100, 32, 64, 0.03


def resnet18(device: torch.device, width: int = WIDTH) -> nn.Module:
    """Of torchvision's blocks, with the paper's stem."""
    stem = nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)
    blocks = [BasicBlock(width, width), BasicBlock(width, width)]
    for narrow, wide in pairwise(width * times for times in (1, 2, 4, 8)):
        shortcut = nn.Sequential(nn.Conv2d(narrow, wide, 1, 2, bias=False), nn.BatchNorm2d(wide))
        blocks += BasicBlock(narrow, wide, 2, shortcut), BasicBlock(wide, wide)
    body = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(OrderedDict(body=body, fc=nn.Linear(8 * width, CLASSES))).to(device)


class BareLoop:
    def __init__(self, network: nn.Module, side: int, bf16: bool = False) -> None:
        self.network = network
        self.optimizer = torch.optim.SGD(network.parameters(), RATE)
        self.side, self.bf16 = side, bf16

    def batch(self, count: int) -> Tensor:
        """Random images. They are drawn before the clock starts."""
        return torch.randn(count, self.side, self.side, 3).permute(0, 3, 1, 2)

    def step(self, trained: Tensor, only_forward: Tensor) -> None:
        with torch.autocast("cpu", torch.bfloat16, self.bf16):
            if len(only_forward):
                with torch.no_grad():
                    self.network.eval()(only_forward)
            if not len(trained):
                return
            loss = F.cross_entropy(self.network.train()(trained), torch.arange(len(trained)) % 2)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
