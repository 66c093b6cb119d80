"""RandAugment (Cubuk et al., 2020) with torchvision's operations and strengths.

torchvision draws one operation for a whole batch. Here each image draws its own, and the images
that drew alike are transformed together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from cba_lightning.device.transfer import to_device

Operation = Callable[[Tensor], Tensor]
LEVELS = 30


def unchanged(images: Tensor) -> Tensor:
    return images


def operations(magnitude: int, side: int) -> list[tuple[Operation, Operation]]:
    """RandAugment's 14 operations, each with either sign. Only AutoAugment inverts an image."""
    named = named_operations(magnitude, LEVELS, side)
    return [pair for name, pair in named.items() if name != "Invert"]


@cache
def named_operations(
    magnitude: int, levels: int, side: int
) -> dict[str, tuple[Operation, Operation]]:
    """Each operation under torchvision's name, with either sign. An unsigned one is listed twice.

    Args:
        magnitude: The operations' strength, from 0 to `levels`.
        levels: The highest magnitude.
        side: The side of the square images that they will be given.
    """

    def strength(weakest: float, strongest: float) -> float:
        return float(torch.linspace(weakest, strongest, levels + 1)[magnitude])

    shear, angle = math.degrees(math.atan(strength(0, 0.3))), strength(0, 30)
    shift, change = int(strength(0, 150 / 331 * side)), strength(0, 0.9)

    def affine(translate: list[int], shear: list[float], **centre: list[int]) -> Operation:
        move = partial(F.affine, angle=0.0, translate=translate, scale=1.0, shear=shear, **centre)
        return _as_gather(move, side)

    signed: dict[str, Callable[[int], Operation]] = {
        "ShearX": lambda sign: affine([0, 0], [sign * shear, 0.0], center=[0, 0]),
        "ShearY": lambda sign: affine([0, 0], [0.0, sign * shear], center=[0, 0]),
        "TranslateX": lambda sign: affine([sign * shift, 0], [0.0, 0.0]),
        "TranslateY": lambda sign: affine([0, sign * shift], [0.0, 0.0]),
        "Rotate": lambda sign: _as_gather(partial(F.rotate, angle=sign * angle), side),
        "Brightness": lambda sign: partial(
            F.adjust_brightness, brightness_factor=1 + sign * change
        ),
        "Color": lambda sign: partial(F.adjust_saturation, saturation_factor=1 + sign * change),
        "Contrast": lambda sign: partial(F.adjust_contrast, contrast_factor=1 + sign * change),
        "Sharpness": lambda sign: partial(_sharpened, factor=1 + sign * change),
    }
    unsigned: dict[str, Operation] = {
        "Identity": unchanged,
        "Posterize": partial(F.posterize, bits=round(strength(8, 4))),
        "Solarize": partial(F.solarize, threshold=255 * strength(1, 0)),
        "AutoContrast": F.autocontrast,
        "Equalize": F.equalize,
        "Invert": F.invert,
    }
    pairs = {name: (make(1), make(-1)) for name, make in signed.items()}
    return pairs | {name: (same, same) for name, same in unsigned.items()}


def _as_gather(move: Operation, side: int) -> Operation:
    """Turn an operation that only moves pixels into a lookup, which never waits for a GPU."""
    numbered = torch.arange(1.0, side * side + 1, dtype=torch.float32).view(1, 1, side, side)
    sources_on = cache(partial(to_device, move(numbered).flatten().long()))  # 0 is outside.

    def gathered(images: Tensor) -> Tensor:
        with_black = torch.nn.functional.pad(images.flatten(2), (1, 0))
        return with_black[:, :, sources_on(images.device)].view(images.shape)

    return gathered


def _sharpened(images: Tensor, factor: float) -> Tensor:
    """Move away from a smoothed copy, or towards it if `factor` is below 1. The border stays."""
    pixels = images.float()
    weights = pixels.new_full((3, 1, 3, 3), 1 / 13)
    weights[:, :, 1, 1].fill_(5 / 13)
    smooth, inside = torch.conv2d(pixels, weights, groups=3).round(), pixels[:, :, 1:-1, 1:-1]
    inside.add_(smooth - inside, alpha=1 - factor)
    return pixels.clamp(0, 255).byte()


@dataclass(frozen=True)
class RandomOperation:
    """One random operation for each image. The images are square."""

    magnitude: int

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        table = [one for pair in operations(self.magnitude, images.shape[-1]) for one in pair]
        drawn = rng.integers(len(table), size=len(images))
        return apply_each([table[number] for number in drawn], images)


def apply_each(chosen: Sequence[Operation], images: Tensor) -> Tensor:
    """Apply to each image the operation at its position, in one call for each distinct one."""
    rows_of: dict[Operation, list[int]] = {}
    for row, operation in enumerate(chosen):
        rows_of.setdefault(operation, []).append(row)
    grouped = np.array([row for rows in rows_of.values() for row in rows], dtype=np.int64)
    sent = to_device(grouped, images.device).split([len(rows) for rows in rows_of.values()])
    result = torch.empty_like(images)
    for operation, rows in zip(rows_of, sent, strict=True):
        result[rows] = operation(images[rows].contiguous())
    return result
