"""The bare loop: only the passes and the update, in fp32 on ready tensors, without CBA."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn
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
    def __init__(
        self, der: bool, device: torch.device, width: int = WIDTH, batch: int = BATCH
    ) -> None:
        self.network = resnet18(device, width)
        self.optimizer = torch.optim.SGD(self.network.parameters(), RATE)
        self.batches = torch.randn(3 if der else 2, batch, 3, 32, 32, device=device)
        self.labels = torch.randint(CLASSES, (batch,), device=device)

    def step(self) -> None:
        losses = [F.cross_entropy(self.network(images), self.labels) for images in self.batches]
        self.optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        self.optimizer.step()
