"""Muon (Jordan et al., 2024) for convolution filters, with AdamW for all other parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """PyTorch's Muon takes only matrices, so it is given views of the filters as (out, rest)."""

    def __init__(
        self,
        params: Iterable[nn.Parameter],
        lr: float = 0.02,
        momentum: float = 0.9,
        ns_steps: int = 5,
        adamw_lr: float = 0.001,
        weight_decay: float = 0.0,
    ) -> None:
        weights = list(params)
        super().__init__(weights, {})
        self._matrices = {
            weight: _as_matrix(weight.detach(), like=weight)
            for weight in weights
            if weight.ndim == 4
        }
        others = [weight for weight in weights if weight.ndim != 4]
        # As groups, which unlike plain lists may be empty: a frozen backbone trains no filters.
        self._parts: dict[str, torch.optim.Optimizer] = {
            "filters": torch.optim.Muon(
                [{"params": list(self._matrices.values())}],
                lr,
                weight_decay,
                momentum,
                ns_steps=ns_steps,
            ),
            "others": torch.optim.AdamW(
                [{"params": others}], adamw_lr, weight_decay=weight_decay, fused=True
            ),
        }

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for weight, matrix in self._matrices.items():
            matrix.grad = None if weight.grad is None else _as_matrix(weight.grad, like=weight)
        for part in self._parts.values():
            part.step()
        self._parts["filters"].zero_grad()  # Or the views would keep the gradients' memory.
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state_dict[name])


def _as_matrix(filters: Tensor, like: Tensor) -> Tensor:
    """Columns in the order of `like`'s memory, which Muon's update does not depend on."""
    ordered = filters if like.is_contiguous() else filters.permute(0, 2, 3, 1)
    return ordered.view(len(filters), -1)
