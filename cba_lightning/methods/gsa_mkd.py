"""GSA with momentum knowledge distillation (Michel et al., 2024), as its authors' code has it.

They run GSA in a form of their own, and add the whole loss of their ER+MKD on a further draw.

That form draws with replacement. It makes one view of each image, with a flip of its own and a
padded crop that the whole batch shares.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.contract.base import Batches, Outputs, Terms
from cba_lightning.contract.step import Batch, Step
from cba_lightning.contract.traits import Traits
from cba_lightning.device.transfer import to_device
from cba_lightning.methods.gsa import GSA
from cba_lightning.methods.mkd import MKD
from cba_lightning.models.classifier import Classifier
from cba_lightning.stream.strong import Strong


@dataclass(eq=False)
class GSAWithMKD(GSA, MKD):
    """GSA's batches take the run's augmentation, and MKD's view is always a strong one."""

    traits = Traits(boundaries=True, capture="once")
    draws_with_replacement = True

    def setup(self) -> None:
        GSA.setup(self)
        MKD.setup(self)

    def batches(self, step: Step) -> Batches:
        of_gsa = GSA.batches(self, step)  # It counts the classes, even if no update follows.
        return {**of_gsa, **MKD.batches(self, step)} if len(self.buffer) else {}

    def _rows(self, step: Step, batch: Batch, again: bool = False) -> Batch:
        """This form has one view of each image, and never augments it again."""
        return Batch(self.context.augmentation(batch.images, step.rng), batch.labels)

    def augment(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        return Strong(flip=True)(images, rng)

    def loss(self, outputs: Outputs) -> Terms:
        return GSA.loss(self, outputs) | MKD.loss(self, outputs)

    def after_step(self, step: Step, outputs: Outputs) -> None:
        GSA.after_step(self, step, outputs)
        if outputs:
            self._follow()

    def predictor(self) -> Classifier:
        return MKD.predictor(self)


@dataclass(frozen=True)
class SharedCropAndFlip:
    """Pad with black, crop the whole batch at one random place, and mirror half of the images."""

    padding: int
    flip: bool

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        count, _, height, width = images.shape
        top, left = rng.integers(2 * self.padding + 1, size=2)
        crops = F.pad(images, [self.padding] * 4)[:, :, top : top + height, left : left + width]
        mirrored = (rng.random((count, 1, 1, 1)) < 0.5) & self.flip
        return torch.where(to_device(mirrored, images.device), crops.flip(3), crops)
