"""The augmentation of the papers that learn prompts on a pretrained ViT.

It ends in AutoAugment (Cubuk et al., 2019) with torchvision's policies and operations.
torchvision's own class draws from torch's global generator, and only once for a whole batch, so
the choices are made here. B: images; H, W: their height and width.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from torch import Tensor
from torchvision.transforms import AutoAugment, AutoAugmentPolicy

from cba_lightning.device.transfer import to_device
from cba_lightning.stream.augment import CropAndFlip, resized
from cba_lightning.stream.randaugment import Operation, apply_each, named_operations, unchanged
from cba_lightning.stream.resized_crop import positions, resampled

LEVELS = 9  # A policy gives each operation a magnitude from 0 to 9.
# A policy is a list of pairs of stages. A stage has an operation's name, chance and magnitude.
Stage = tuple[str, float, int | None]


@dataclass(frozen=True)
class ResizeAndAutoAugment:
    """Resize to the backbone's input, then crop, flip and apply AutoAugment.

    Args:
        image_size: The side of the images that it returns. A run passes its `data.size`.
        padding: Black pixels that are added at that size, before a random crop back to it.
        flip: Whether to mirror half of the images.
        policy: "cifar10", "imagenet" or "svhn", or "none" to leave AutoAugment out.
        per_image: If false, all images of a batch get the same random choices.
        crop_share: If below 1, a random square with this share of the side first fills the image.
    """

    image_size: int
    padding: int
    flip: bool
    policy: str
    per_image: bool = True
    crop_share: float = 1.0

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        images = self._cropped_and_flipped(resized(images, self.image_size), rng)
        if self.policy == "none":
            return images
        if self.per_image:
            chosen = [self._choose_operations(rng) for _ in range(len(images))]
        else:
            chosen = [self._choose_operations(rng)] * len(images)
        for operations in zip(*chosen, strict=True):
            images = apply_each(operations, images)
        return images

    def _cropped_and_flipped(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        shape = images.shape
        if not self.per_image:  # As the channels of one image, they all get the same crop and flip.
            images = images.flatten(0, 1)[None]
        if self.crop_share < 1:
            images = self._zoomed(images, rng)
        return CropAndFlip(self.padding, self.flip)(images, rng).reshape(shape).contiguous()

    def _zoomed(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        count, side = len(images), self.image_size
        kept = round(self.crop_share * side)
        corners = rng.integers(side - kept + 1, size=(count, 2))
        boxes = np.c_[corners, np.full((count, 2), kept)]
        crops = positions(boxes, np.zeros(count, dtype=bool), side, side)
        return resampled(images, to_device(crops.astype(np.float32), images.device)).round().byte()

    def _choose_operations(self, rng: np.random.Generator) -> list[Operation]:
        """Draw a pair of the policy. Each of its stages applies by chance, with a random sign."""
        pairs = _pairs_of(self.policy)
        chosen = []
        for name, chance, magnitude in pairs[rng.integers(len(pairs))]:
            with_either_sign = named_operations(magnitude or 0, LEVELS, self.image_size)[name]
            chosen.append(with_either_sign[rng.integers(2)] if rng.random() < chance else unchanged)
        return chosen


@cache
def _pairs_of(policy: str) -> list[tuple[Stage, Stage]]:
    return AutoAugment(AutoAugmentPolicy(policy)).policies
