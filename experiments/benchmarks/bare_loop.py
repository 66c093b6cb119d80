"""The bare loop: only the passes and the update, in fp32 on ready tensors, without CBA."""

import torch
import torchvision
from torch import nn
from torch.nn import functional as F

CLASSES, BATCH, RATE = 100, 32, 0.03


def resnet18(device: torch.device) -> nn.Module:
    """torchvision's, with the paper's stem."""
    network = torchvision.models.resnet18(num_classes=CLASSES)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network.to(device)


class BareLoop:
    def __init__(self, der: bool, device: torch.device) -> None:
        self.network = resnet18(device)
        self.optimizer = torch.optim.SGD(self.network.parameters(), RATE)
        self.batches = torch.randn(3 if der else 2, BATCH, 3, 32, 32, device=device)
        self.labels = torch.randint(CLASSES, (BATCH,), device=device)

    def step(self) -> None:
        losses = [F.cross_entropy(self.network(images), self.labels) for images in self.batches]
        self.optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        self.optimizer.step()
