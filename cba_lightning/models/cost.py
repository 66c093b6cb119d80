"""Counts the images that pass through a backbone and through every copy made of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor, nn

from cba_lightning.models.promptable import PromptableViT


def counted_parts(backbone: nn.Module) -> list[nn.Module]:
    """The modules whose calls count as passes. A prompted backbone may call its ViT twice."""
    return [part for part in backbone.modules() if isinstance(part, PromptableViT)] or [backbone]


class PassCounter:
    """A forward hook. Copies of the backbone, such as teachers, share this one counter."""

    def __init__(self) -> None:
        self.counts = {"forward": 0, "backward": 0}
        self._counting = True

    def __call__(self, backbone: nn.Module, inputs: Any, features: Tensor) -> None:
        if self._counting:
            self.counts["forward"] += len(features)
            if features.requires_grad:
                features.register_hook(self._count_backward)

    def _count_backward(self, gradient: Tensor) -> None:
        self.counts["backward"] += len(gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._counting = False
        try:
            yield
        finally:
            self._counting = True
