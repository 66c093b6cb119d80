"""Long streams: the feature cache, `cosine_slda` on wide features, and a thousand tasks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from experiments.benchmarks.bare_loop import CLASSES, RATE
from experiments.benchmarks.inputs import ON_THE_CPU, noise, run_on
from experiments.benchmarks.online import TINY_BACKBONE, PlainClassifier
from experiments.benchmarks.record import Row
from experiments.benchmarks.timing import command, python, seconds, start_up

# It runs in a process of its own, so that its memory can be measured.
_PLAIN_SLDA = """import torch
stream, test = torch.randn({train}, {size}), torch.randn({test}, {size})
products, sums = torch.eye({size}).double(), torch.zeros({classes}, {size}).double()
for part in stream.chunk({evaluations}):
    products.addmm_(part.double().T, part.double())
    sums.index_add_(0, torch.arange(len(part)) % {classes}, part.double())
    head = torch.cholesky_solve(sums.T, torch.linalg.cholesky(products))
    (test @ head.float()).argmax(dim=1)"""


def rows(scratch: Path, tiny: bool) -> Iterator[Row]:
    yield from _feature_cache(scratch, tiny)
    # These are about as wide as ViT-B's last block, and as all its twelve.
    for sizes in [(4, 200, 2)] if tiny else [(16, 10_000, 50), (58, 2000, 2)]:
        yield from _cosine_slda(scratch, *sizes)
    for tasks in (5,) if tiny else (100, 1000):
        settings = ("method=sgd", "backbone=convnet", "backbone.width=2", "augment=none")
        stream = (f"stream.tasks={tasks}", "stream.batch_size=10", "wandb.mode=disabled")
        dataset = noise(10 * tasks, 2 * tasks, classes=2 * tasks, side=4)
        ours = seconds(run_on, dataset, *settings, *stream, *ON_THE_CPU)
        size = f"{tasks:,} tasks, {2 * tasks:,} classes"
        yield Row("`sgd` by `run`", size, ours, seconds(_many_tasks, tasks))


def _feature_cache(scratch: Path, tiny: bool) -> Iterator[Row]:
    """The first seed passes the images through DINOv2, and the second finds their features."""
    pixels = np.random.default_rng(0).integers(256, size=(300, 32, 32, 3), dtype=np.uint8)
    np.savez(file := scratch / "cached.npz", x=pixels, y=np.arange(len(pixels)) % 10)
    words = (
        *("experiment=pretrained", "data=arrays", f"data.root='{file}'", f"data.cache='{scratch}'"),
        *("wandb.mode=disabled", f"out='{scratch}/runs'", *ON_THE_CPU, *TINY_BACKBONE * tiny),
    )
    plain = PlainClassifier(tiny)
    passes = sum(seconds(plain.features, batch) for batch in np.split(pixels, 10))
    first, second = (command(*words, f"seed={seed}").seconds for seed in (0, 1))
    yield Row("`slda` on DINOv2, at first", "300 images", first, start_up("timm") + passes)
    yield Row("from the feature cache", "", second, start_up("torch"))


def _cosine_slda(scratch: Path, side: int, train: int, evaluations: int) -> Iterator[Row]:
    """The pixels serve as the features, so these cost as little as cached ones do."""
    file, size, test = scratch / f"{side}.npz", 3 * side**2, min(train, 1000)
    pixels = np.random.default_rng(0).integers(256, size=(train + test, side, side, 3), dtype="u1")
    y_train, y_test = (np.arange(count) % CLASSES for count in (train, test))
    np.savez(file, x_train=pixels[:train], y_train=y_train, x_test=pixels[train:], y_test=y_test)
    ours = command(
        *("data=arrays", f"data.root='{file}'", f"data.cache='{scratch}'", f"data.size={side}"),
        *("method=cosine_slda", "backbone=custom", "backbone._target_=torch.nn.Flatten"),
        *("stream.tasks=1", "eval.every=0", f"eval.every_images={train // evaluations}"),
        *("wandb.mode=disabled", f"out='{scratch}/runs'", *ON_THE_CPU),
    )
    sizes = {"train": train, "test": test, "size": size, "evaluations": evaluations}
    floor = python("-c", _PLAIN_SLDA.format(**sizes, classes=CLASSES))
    described = f"{size:,} features, {evaluations} evaluations"
    yield Row("`cosine_slda` by the command", described, ours.seconds, floor.seconds)
    yield Row("its peak memory", "", ours.megabytes, floor.megabytes, "MB")


def _many_tasks(tasks: int) -> None:
    """After each task's one step, score a test image of each class so far, 100 at a time."""
    network = nn.Sequential(
        *(nn.Conv2d(3, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.ReLU()),
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64, 2 * tasks)),
    )
    optimizer, test = torch.optim.SGD(network.parameters(), RATE), torch.randn(2 * tasks, 3, 4, 4)
    matrix = []
    for seen in range(2, 2 * tasks + 1, 2):
        optimizer.zero_grad()
        F.cross_entropy(network.train()(test[:10]), seen - 1 - torch.arange(10) % 2).backward()
        optimizer.step()
        network.eval()
        with torch.no_grad():
            predicted = torch.cat([network(one).argmax(dim=1) for one in test[:seen].split(100)])
        matrix.append((predicted == torch.arange(seen)).view(-1, 2).float().mean(dim=1).tolist())
