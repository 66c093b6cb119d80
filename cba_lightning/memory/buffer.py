"""The replay buffer: storage alone. Which items it keeps is a policy's choice."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cba_lightning.data.images import ImageSet
from cba_lightning.hardware import to_device


class Buffer(nn.Module):
    """Preallocated slots of unaugmented uint8 images, their labels and any further fields.

    The first `len(buffer)` slots are filled. `most_items` bounds what can ever be offered, so that
    a capacity far above it costs no memory.
    """

    images: Tensor
    labels: Tensor

    def __init__(
        self, capacity: int, image_shape: Sequence[int], most_items: int | None = None
    ) -> None:
        super().__init__()
        self.capacity = capacity
        # Rejected items are written here, which keeps every write the same shape.
        self.spare_slot = capacity if most_items is None else min(capacity, most_items)
        self.filled = 0
        self.offered = 0
        self.add_field("images", image_shape, torch.uint8)
        self.add_field("labels", (), torch.int64)

    def __len__(self) -> int:
        return self.filled

    def add_field(
        self, name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> None:
        """Store one more tensor of this shape with each image."""
        self.register_buffer(name, torch.zeros(self.spare_slot + 1, *shape, dtype=dtype))

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Distinct filled slots: `count` of them, or all when fewer are filled."""
        return rng.choice(self.filled, min(count, self.filled), replace=False)

    def read(self, slots: np.ndarray) -> dict[str, Tensor]:
        index = to_device(slots, self.labels.device)
        return {name: field[index] for name, field in self.named_buffers()}

    def contents(self) -> ImageSet:
        """The filled slots. Reads the labels on the host, so it is not for use in every step."""
        return ImageSet.of(self.images, self.labels[: self.filled].cpu().numpy().copy())

    def write(self, slots: np.ndarray, **values: Tensor) -> None:
        fields = dict(self.named_buffers())
        if values.keys() != fields.keys():
            raise ValueError(f"The buffer stores {sorted(fields)}, but was given {sorted(values)}.")
        index = to_device(slots, self.labels.device)
        for name, value in values.items():
            fields[name][index] = value.detach()

    def replace(self, **values: Tensor) -> None:
        """Hold exactly these items, in this order."""
        count = len(values["labels"])
        if count > self.spare_slot:
            raise ValueError(f"{count} items do not fit into {self.spare_slot} slots.")
        self.write(np.arange(count), **values)
        self.filled = count

    def get_extra_state(self) -> list[int]:
        return [self.filled, self.offered]

    def set_extra_state(self, state: list[int]) -> None:
        self.filled, self.offered = state
