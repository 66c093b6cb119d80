"""The adaptor in a plain PyTorch replay loop, without Lightning or Hydra: the `# CBA` lines."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from cba_lightning import BiasAdaptor  # CBA

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
train, test = torch.randperm(len(labels)).split(1400)

backbone, head = nn.Sequential(nn.Linear(64, 128), nn.ReLU()), nn.Linear(128, 10)
optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], lr=0.2)
adaptor = BiasAdaptor(classes=10, lr=0.001, virtual_lr=0.2)  # CBA
buffer: list[int] = []


def draw() -> torch.Tensor:
    return torch.tensor(buffer, dtype=torch.long)[torch.randperm(len(buffer))[:10]]


def learn(batch: torch.Tensor, adapt: bool) -> None:
    batches = [(backbone(pixels[rows]), labels[rows]) for rows in (batch, draw()) if len(rows)]

    def train_loss(head):
        return sum(cross_entropy(adaptor(head(h)), y) for h, y in batches)  # CBA

    if adapt:  # CBA
        rows = draw()  # CBA
        with torch.no_grad():  # CBA
            h = backbone(pixels[rows])  # CBA
        adaptor.outer_step(head, train_loss, lambda f: cross_entropy(f(h), labels[rows]))  # CBA

    optimizer.zero_grad()
    train_loss(head).backward()
    optimizer.step()


seen = 0
for task in range(5):
    for step, batch in enumerate(train[labels[train] // 2 == task].split(10)):
        learn(batch, adapt=task > 0 and step % 5 == 0)
        for row in batch.tolist():  # a reservoir of 50
            seen += 1
            if len(buffer) < 50:
                buffer.append(row)
            elif (slot := int(torch.randint(seen, ()))) < 50:
                buffer[slot] = row

accuracy = (head(backbone(pixels[test])).argmax(dim=1) == labels[test]).float().mean()
print(f"Accuracy {100 * accuracy:.1f}")
