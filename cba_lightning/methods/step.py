"""What a method is handed in a training step, and what it hands back.

B: images in a batch; D: features; C: classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cba_lightning.memory import reservoir
from cba_lightning.memory.buffer import Buffer


@dataclass
class Batch:
    """One pass through the backbone, with batch statistics of its own.

    images: pixels (B, 3, H, W), from 0 to 255.
    extras: one more row per image under each name, such as stored logits or a teacher's output.
    split: in a joined batch, where the second part starts.
    passes: how many times the batch counts in BatchNorm's running statistics.
    """

    images: Tensor
    labels: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    split: int | None = None
    passes: int = 1

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Tensor | slice) -> Self:
        extras = {name: value[which] for name, value in self.extras.items()}
        return replace(
            self, images=self.images[which], labels=self.labels[which], extras=extras, split=None
        )

    def join(self, other: "Batch | None") -> "Batch":
        """Both batches in one pass, with the extras that both have."""
        if other is None:
            return replace(self, split=len(self))
        shared = [name for name in self.extras if name in other.extras]
        return Batch(
            torch.cat([self.images, other.images]),
            torch.cat([self.labels, other.labels]),
            {name: torch.cat([self.extras[name], other.extras[name]]) for name in shared},
            split=len(self),
        )


@dataclass(frozen=True)
class Output:
    """A batch and what the network made of it.

    features: (B, D).
    raw_logits: (B, C), the head's own.
    logits: (B, C), the ones to train on. They are the raw logits unless the run adapts them.
    """

    batch: Batch
    features: Tensor
    raw_logits: Tensor
    logits: Tensor

    @property
    def labels(self) -> Tensor:
        return self.batch.labels

    @property
    def extras(self) -> dict[str, Tensor]:
        return self.batch.extras


@dataclass(frozen=True)
class Step:
    """The stream batch, unaugmented, and the means to make batches.

    index: the number of stream batches before this one.
    rng: for draws, and for any other random choice that the method makes.
    """

    images: Tensor
    labels: Tensor
    index: int
    rng: np.random.Generator
    draw_size: int
    _buffer: Buffer
    _augment: Callable[[Tensor, np.random.Generator], Tensor]
    _stream_rng: np.random.Generator
    _buffer_rng: np.random.Generator

    def stream(self) -> Batch:
        """The stream batch, freshly augmented."""
        return Batch(self._augment(self.images, self._stream_rng), self.labels)

    def draw(self, size: int | None = None, augment: bool = True) -> Batch | None:
        """Distinct random items of the buffer; None while it is empty."""
        if not len(self._buffer):
            return None
        return self.read(self._buffer.sample(size or self.draw_size, self.rng), augment)

    def read(self, slots: np.ndarray, augment: bool = True) -> Batch:
        """The given buffer slots. Their further fields are the batch's extras."""
        fields = self._buffer.read(slots)
        images, labels = fields.pop("images"), fields.pop("labels")
        return Batch(self.augment(images) if augment else images, labels, fields)

    def augment(self, images: Tensor) -> Tensor:
        return self._augment(images, self.rng)

    def offer(self, **fields: Tensor) -> None:
        """Offer the stream batch to the reservoir, with a value for each further field."""
        reservoir.offer(
            self._buffer, self._buffer_rng, images=self.images, labels=self.labels, **fields
        )
