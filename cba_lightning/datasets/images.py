"""Labelled images, held as one uint8 tensor that any number of subsets share."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cba_lightning.datasets.pixels.origin import copied_from
from cba_lightning.device.transfer import to_device


@dataclass(frozen=True)
class ImageSet:
    """Some labelled images, such as a task's or the buffer's. No pixel is copied until `load`.

    Attributes:
        labels: The label of each of its images, on the host.
    """

    pixels: Tensor  # uint8 (N, 3, H, W), shared with other sets.
    rows: np.ndarray  # The rows of `pixels` that belong to this set.
    labels: np.ndarray
    device: torch.device  # Where `load` puts the images.

    @classmethod
    def of(cls, pixels: Tensor, labels: np.ndarray) -> Self:
        return cls(pixels, np.arange(len(labels)), labels, pixels.device)

    def __len__(self) -> int:
        """`len(images)` is the number of images."""
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        """`images[which]` is a subset, chosen by positions or by a mask."""
        return replace(self, rows=self.rows[which], labels=self.labels[which])

    def of_classes(self, classes: range) -> Self:
        """The subset whose labels lie in this range."""
        return self[(self.labels >= classes.start) & (self.labels < classes.stop)]

    def load(self) -> tuple[Tensor, Tensor]:
        """The images and labels, on the device."""
        images = self.pixels[to_device(self.rows, self.pixels.device)]
        images = copied_from(self.pixels, to_device(images, self.device), self.rows)
        return images, to_device(self.labels, self.device)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Load the images and labels in order, `size` at a time."""
        for start in range(0, len(self), size):
            yield self[start : start + size].load()

    def to(self, device: torch.device) -> Self:
        """Serve on `device`, and keep the pixels there too when they leave room to train."""
        fits = device.type == "cuda" and self.pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 4
        return replace(self, pixels=self.pixels.to(device) if fits else self.pixels, device=device)


@dataclass(frozen=True)
class Dataset:
    """Two subsets of one tensor. `mean` and `std` are per channel, for pixels scaled to 0..1.

    For each row of the tensor, `domain_of` and `group_of` give the numbers of its domain and its
    group, and `originals` gives the first row among it and its copies.
    """

    train: ImageSet
    test: ImageSet
    classes: list[str]
    mean: list[float]
    std: list[float]
    fingerprint: str
    notes: list[str]
    unreadable: list[str]
    test_is_held_out: bool = False  # By `data.test_share`.
    domains: list[str] = field(default_factory=list)
    domain_of: np.ndarray | None = None
    originals: np.ndarray | None = None
    test_copies: int = 0
    group_of: np.ndarray | None = None

    def groups(self, images: ImageSet) -> np.ndarray | None:
        """One number for all images that a hold-out keeps together. None if it may part any."""
        if self.group_of is not None:  # Groups that share a copy have been merged.
            return self.group_of[images.rows]
        if self.originals is None:
            return None
        originals = self.originals[images.rows]
        return originals if len(np.unique(originals)) < len(originals) else None
