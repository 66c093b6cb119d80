"""The plain loop: the paper's procedure as one would first write it, in fp32.

It transforms each image on its own, and its outer step repeats the passes on a copy of the network.
As a program it makes a whole run on an image folder, and takes the arguments of `whole_run`.
"""

import copy
import random
import sys

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import transforms
from torchvision.datasets import ImageFolder

from experiments.benchmarks.bare_loop import BATCH, CLASSES, RATE, WIDTH, resnet18

PERIOD = 5
Labelled = tuple[Image.Image, int]
NORMALISE = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)])
AUGMENT = transforms.Compose(
    [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), NORMALISE]
)


class PlainLoop:
    def __init__(
        self, method: str, slots: int, device: torch.device, width: int = WIDTH, batch: int = BATCH
    ) -> None:
        self.der, self.cba, self.device = method.startswith("der"), method.endswith("_cba"), device
        self.network, self.draw_size = resnet18(device, width), batch
        self.optimizer = torch.optim.SGD(self.network.parameters(), RATE)
        layers = nn.Linear(CLASSES, 256), nn.ReLU(), nn.Linear(256, CLASSES)
        self.adaptor = nn.Sequential(*layers).to(device)
        self.adam = torch.optim.Adam(self.adaptor.parameters(), 0.01)
        self.buffer: list[tuple[Image.Image, int, Tensor, Tensor]] = []
        self.slots, self.seen = slots, 0

    def batch(self, items: list[tuple]) -> list[Tensor]:
        images, labels, *stored = zip(*items, strict=True)
        fields = torch.stack([AUGMENT(image) for image in images]), torch.tensor(labels)
        return [field.to(self.device) for field in (*fields, *map(torch.stack, stored))]

    def draws(self) -> list[list[Tensor]]:
        count = (2 if self.der else 1) if self.buffer else 0
        return [self.batch(random.sample(self.buffer, self.draw_size)) for _ in range(count)]

    def adapted(self, raw: Tensor) -> Tensor:
        return raw + self.adaptor(raw.detach().softmax(dim=1)) if self.cba else raw

    def train_loss(self, raw: list[Tensor], batches: list[list[Tensor]]) -> Tensor:
        logits = [self.adapted(z) for z in raw]
        terms = [
            F.cross_entropy(z, batch[1]) for z, batch in zip(logits, batches[:2], strict=False)
        ]
        if len(batches) < 3:
            return torch.stack(terms).sum()
        return terms[0] + 0.5 * terms[1] + 0.2 * F.mse_loss(logits[2], batches[2][2])

    def outer_step(self, batches: list[list[Tensor]]) -> None:
        virtual = copy.deepcopy(self.network)
        head = [virtual.fc.weight, virtual.fc.bias]
        loss = self.train_loss([virtual(batch[0]) for batch in batches], batches)
        gradients = torch.autograd.grad(loss, head, create_graph=True)
        weight, bias = (w - RATE * gradient for w, gradient in zip(head, gradients, strict=True))
        virtual.fc = nn.Identity()
        draws = self.draws()
        logits = [F.linear(virtual(draw[0]), weight, bias) for draw in draws]
        loss = F.cross_entropy(logits[0], draws[0][1])
        if self.der:
            loss = loss + F.mse_loss(logits[1], draws[1][3])
        self.adam.zero_grad()
        loss.backward(inputs=list(self.adaptor.parameters()))
        self.adam.step()

    def step(self, stream: list[Labelled], adapt: bool) -> float:
        batches = [self.batch(stream), *self.draws()]
        if self.cba and adapt:
            self.outer_step(batches)
        raw = [self.network(batch[0]) for batch in batches]
        loss = self.train_loss(raw, batches)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        logits = self.adapted(raw[0]).detach(), raw[0].detach()
        for item, *stored in zip(stream, *logits, strict=True):
            self.seen += 1
            if len(self.buffer) < self.slots:
                self.buffer.append((*item, *stored))
            elif (slot := random.randrange(self.seen)) < self.slots:
                self.buffer[slot] = (*item, *stored)
        return loss.item()

    @torch.no_grad()
    def accuracy(self, items: list[Labelled]) -> float:
        self.network.eval()
        right = 0
        for start in range(0, len(items), 100):
            images, labels = zip(*items[start : start + 100], strict=True)
            logits = self.network(torch.stack(list(map(NORMALISE, images))).to(self.device))
            right += int((logits.argmax(dim=1).cpu() == torch.tensor(labels)).sum())
        self.network.train()
        return right / len(items)


def whole_run(folder: str, method: str, tasks: int, slots: int, width: int = WIDTH) -> None:
    loop = PlainLoop(method, slots, torch.device("cpu"), width)
    train, test = (list(ImageFolder(f"{folder}/{split}")) for split in ("train", "test"))
    for task in range(tasks):
        stream = [item for item in train if item[1] * tasks // CLASSES == task]
        random.shuffle(stream)
        for step in range(len(stream) // BATCH):
            loop.step(stream[step * BATCH :][:BATCH], adapt=task > 0 and step % PERIOD == 0)
        loop.accuracy([item for item in test if item[1] * tasks // CLASSES <= task])


def main() -> None:
    folder, method, *numbers = sys.argv[1:]
    whole_run(folder, method, *map(int, numbers))


if __name__ == "__main__":
    main()
