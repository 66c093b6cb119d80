"""The paper's augmentation, for a whole batch at once, with each image's own randomness."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.hardware import to_device

Augmentation = Callable[[Tensor, np.random.Generator], Tensor]  # uint8 (B, 3, H, W) to the same


def unaugmented(images: Tensor, rng: np.random.Generator) -> Tensor:
    return images.clone()  # A method may change a batch in place, and the buffer must not see it.


@dataclass(frozen=True)
class CropAndFlip:
    """Pad with black, crop back to size at a random place, and mirror half of the images."""

    padding: int
    flip: bool

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """uint8 (B, 3, H, W) to a new tensor of the same kind, in one gather."""
        count, _, height, width = images.shape
        top, left = rng.integers(2 * self.padding + 1, size=(2, count, 1))
        rows, columns = top + np.arange(height), left + np.arange(width)
        if self.flip:
            columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
        index = (np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :])
        padded = F.pad(images, [self.padding] * 4).permute(0, 2, 3, 1)
        return padded[tuple(to_device(part, images.device) for part in index)].permute(0, 3, 1, 2)
