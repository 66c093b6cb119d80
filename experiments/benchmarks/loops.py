"""Two baselines in plain fp32 PyTorch, on torchvision's ResNet-18 with the paper's stem."""

import copy
import random

import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import transforms

CLASSES, BATCH, RATE = 100, 32, 0.03


def resnet18(device: torch.device) -> nn.Module:
    network = torchvision.models.resnet18(num_classes=CLASSES)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network.to(device)


class BareLoop:
    """Only the forward and backward passes and the update, on ready tensors, without CBA."""

    def __init__(self, der: bool, device: torch.device) -> None:
        self.network = resnet18(device)
        self.optimizer = torch.optim.SGD(self.network.parameters(), RATE)
        self.batches = torch.randn(3 if der else 2, BATCH, 3, 32, 32, device=device)
        self.labels = torch.randint(CLASSES, (BATCH,), device=device)

    def step(self, adapt: bool) -> None:
        losses = [F.cross_entropy(self.network(images), self.labels) for images in self.batches]
        self.optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        self.optimizer.step()


class PlainLoop:
    """The procedure as one would first write it: transforms for each image, and an outer step
    that repeats the passes on a copy of the network."""

    def __init__(self, der: bool, cba: bool, device: torch.device) -> None:
        self.der, self.cba, self.device = der, cba, device
        self.network = resnet18(device)
        self.optimizer = torch.optim.SGD(self.network.parameters(), RATE)
        layers = nn.Linear(CLASSES, 256), nn.ReLU(), nn.Linear(256, CLASSES)
        self.adaptor = nn.Sequential(*layers).to(device)
        self.adam = torch.optim.Adam(self.adaptor.parameters(), 0.01)
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.5] * 3, [0.25] * 3),
            ]
        )
        pixels = torch.randint(256, (500, 32, 32, 3), dtype=torch.uint8).numpy()
        self.items = [
            (Image.fromarray(image), random.randrange(CLASSES), torch.zeros(CLASSES))
            for image in pixels
        ]

    def draw(self) -> list[Tensor]:
        images, labels, logits = zip(*random.sample(self.items, BATCH), strict=True)
        augmented = torch.stack([self.transform(image) for image in images])
        return [t.to(self.device) for t in (augmented, torch.tensor(labels), torch.stack(logits))]

    def train_loss(self, network: nn.Module, batches: list[list[Tensor]]) -> Tensor:
        logits = [network(images) for images, _, _ in batches]
        if self.cba:
            logits = [z + self.adaptor(z.detach().softmax(dim=1)) for z in logits]
        stream, replay = (F.cross_entropy(logits[i], batches[i][1]) for i in (0, 1))
        if not self.der:
            return stream + replay
        return stream + 0.5 * replay + 0.2 * F.mse_loss(logits[2], batches[2][2])

    def outer_step(self, batches: list[list[Tensor]]) -> None:
        virtual = copy.deepcopy(self.network)
        head = [virtual.fc.weight, virtual.fc.bias]
        gradients = torch.autograd.grad(self.train_loss(virtual, batches), head, create_graph=True)
        weight, bias = (w - RATE * gradient for w, gradient in zip(head, gradients, strict=True))
        virtual.fc = nn.Identity()
        images, labels, _ = self.draw()
        loss = F.cross_entropy(F.linear(virtual(images), weight, bias), labels)
        if self.der:
            images, _, logits = self.draw()
            loss = loss + F.mse_loss(F.linear(virtual(images), weight, bias), logits)
        self.adam.zero_grad()
        loss.backward(inputs=list(self.adaptor.parameters()))
        self.adam.step()

    def step(self, adapt: bool) -> None:
        batches = [self.draw() for _ in range(3 if self.der else 2)]
        if self.cba and adapt:
            self.outer_step(batches)
        loss = self.train_loss(self.network, batches)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        loss.item()
