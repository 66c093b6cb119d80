"""RAR (Zhang et al., 2022) as the CBA paper runs it: DER++ with RandAugment, and one update."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from cba_lightning.data.randaugment import rand_augment
from cba_lightning.methods.der import DER


class RAR(DER):
    def __init__(
        self,
        logit_weight: float = 0.2,
        label_weight: float = 0.5,
        operations: int = 1,
        magnitude: int = 14,
    ) -> None:
        super().__init__(logit_weight, label_weight)
        self.operations = operations
        self.magnitude = magnitude

    def augment(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        images = replace(self.context.augmentation, flip=False)(images, rng)
        for _ in range(self.operations):
            images = rand_augment(images, self.magnitude, rng)
        return images
