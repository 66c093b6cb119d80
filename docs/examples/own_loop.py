"""DER-CBA in a loop of one's own: no Lightning, no Hydra, and no list of the tasks to come."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from cba_lightning import BiasAdaptor, Learner, Task
from cba_lightning.methods.der import DER

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = (pixels * 15).byte().view(-1, 1, 8, 8)
train, test = torch.randperm(len(labels)).split(1400)

learner = Learner(
    DER(),
    nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU()),
    classes=10,
    image_shape=(1, 8, 8),
    buffer=50,
    adaptor=BiasAdaptor(classes=10),
)
optimizer = torch.optim.SGD(learner.trained, lr=0.2)

for index in range(5):
    task = Task(index, range(2 * index, 2 * index + 2))
    for rows in train[labels[train] // 2 == index].split(10):
        learner.learn(images[rows], labels[rows], task, optimizer)

predicted = learner.method.predictor().snapshot()(images[test]).argmax(dim=1)
print(f"Accuracy {100 * (predicted == labels[test]).float().mean():.1f}")
