"""The paper's augmentation, for a whole batch at once, with each image's own randomness."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.transfer import to_device

Augmentation = Callable[[Tensor, np.random.Generator], Tensor]  # uint8 (B, 3, H, W) to the same


class Planned(ABC):
    """An augmentation whose random choices are one array, which can travel with a step's others."""

    @abstractmethod
    def plan(self, count: int, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
        """On the host: a row of choices for each image."""

    @abstractmethod
    def apply(self, images: Tensor, plan: Tensor) -> Tensor:
        """uint8 (B, 3, H, W) to a new tensor of the same kind."""

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        count, _, height, width = images.shape
        return self.apply(images, to_device(self.plan(count, height, width, rng), images.device))


class Unaugmented(Planned):
    def plan(self, count: int, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros((count, 1))

    def apply(self, images: Tensor, plan: Tensor) -> Tensor:
        return images.clone()  # A method may change a batch in place, unseen by the buffer.


@dataclass(frozen=True)
class CropAndFlip(Planned):
    """Pad with black, crop back to size at a random place, and mirror half of the images."""

    padding: int
    flip: bool

    def plan(self, count: int, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
        """The image's number, then the rows and the columns to take."""
        top, left = rng.integers(2 * self.padding + 1, size=(2, count, 1))
        rows, columns = top + np.arange(height), left + np.arange(width)
        if self.flip:
            columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
        return np.concatenate([np.arange(count)[:, None], rows, columns], axis=1)

    def apply(self, images: Tensor, plan: Tensor) -> Tensor:
        numbers, rows, columns = plan.split([1, *images.shape[2:]], dim=1)
        padded = F.pad(images, [self.padding] * 4).permute(0, 2, 3, 1)
        return padded[numbers[:, None], rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
