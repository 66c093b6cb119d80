"""Reservoir sampling (Vitter, 1985): every item offered so far is equally likely to be held."""

import numpy as np
from torch import Tensor

from cba_lightning.memory.buffer import Buffer


def offer(buffer: Buffer, rng: np.random.Generator, **values: Tensor) -> None:
    """Offer a batch, with the outcome of offering its items one by one."""
    positions = buffer.offered + np.arange(len(values["labels"]))
    slots = np.where(positions < buffer.capacity, positions, rng.integers(positions + 1))
    # A batched write may resolve a repeated slot differently for each field. The last item wins.
    overwritten = np.triu(slots[:, None] == slots, k=1).any(axis=1)
    rejected = overwritten | (slots >= buffer.capacity)
    buffer.write(np.where(rejected, buffer.spare_slot, slots), **values)
    buffer.offered += len(positions)
    buffer.filled = min(buffer.offered, buffer.capacity)
