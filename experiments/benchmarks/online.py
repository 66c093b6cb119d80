"""The calls of `OnlineClassifier` with its default backbone, beside streaming LDA on timm."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor

from cba_lightning import OnlineClassifier
from experiments.benchmarks.inputs import ON_THE_CPU
from experiments.benchmarks.record import Row
from experiments.benchmarks.timing import in_turns

TINY_BACKBONE = ("backbone.pretrained=false", "+backbone.depth=1", "data.size=28")


class PlainClassifier:
    """It predicts with the head that it last solved for. Random weights are as fast as any."""

    def __init__(self, tiny: bool) -> None:
        side, depth = (28, 1) if tiny else (224, 12)
        network = timm.create_model("vit_small_patch14_dinov2", img_size=side, depth=depth)
        self.network, self.side = network.eval().requires_grad_(False), side
        self.products = torch.eye(network.num_features, dtype=torch.float64)
        self.sums = torch.zeros(10, network.num_features, dtype=torch.float64)
        self.head: Tensor | None = None

    def features(self, images: np.ndarray) -> Tensor:
        squares = [ImageOps.fit(Image.fromarray(one), (self.side, self.side)) for one in images]
        return self.network(torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2) / 255).double()

    def partial_fit(self, images: np.ndarray, labels: np.ndarray) -> None:
        features, self.head = self.features(images), None
        self.products.addmm_(features.T, features)
        self.sums.index_add_(0, torch.from_numpy(labels), features)

    def predict(self, images: np.ndarray) -> Tensor:
        if self.head is None:
            self.head = torch.linalg.solve(self.products, self.sums.T)
        return (self.features(images) @ self.head).argmax(dim=1)


def rows(scratch: Path, tiny: bool) -> Iterator[Row]:
    ours, floor = OnlineClassifier(*ON_THE_CPU, *TINY_BACKBONE * tiny), PlainClassifier(tiny)
    images = np.random.default_rng(0).integers(256, size=(32, 240, 320, 3), dtype=np.uint8)
    labels = np.arange(len(images)) % 10
    ours.partial_fit(images[:20], labels[:20])
    for count, turns in [(1, 1)] if tiny else [(1, 15), (32, 2)]:
        fits = [partial(one.partial_fit, images[:count], labels[:count]) for one in (ours, floor)]
        predictions = [partial(one.predict, images[:count]) for one in (ours, floor)]
        # Only the first prediction after learning solves for the head, which one image shows.
        names = ["`partial_fit`", "`predict` after it", "`predict` again"][: 3 if count == 1 else 2]
        times = in_turns(turns, *fits, *predictions * (len(names) - 1))
        for name, *pair in zip(names, times[::2], times[1::2], strict=True):
            yield Row(name, "1 image" if count == 1 else f"{count} images", *pair)
