"""Muon (Jordan et al., 2024) for convolution filters, with AdamW for all other parameters.

The update is `torch.optim.Muon`'s on each filter flattened to (out, rest). That class takes more
arithmetic, and computes in bf16 even where that is emulated and takes longer than the whole step.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cba_lightning import hardware

_CONSTANT, _LINEAR, _QUADRATIC = 3.4445, -4.7750, 2.0315


class Muon(torch.optim.Optimizer):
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
        self.lr, self.momentum, self.ns_steps = lr, momentum, ns_steps
        self.weight_decay = weight_decay
        self._momenta = {weight: torch.zeros_like(weight) for weight in weights if weight.ndim == 4}
        others = [weight for weight in weights if weight.ndim != 4]
        self._adamw = torch.optim.AdamW(
            [{"params": others}], adamw_lr, weight_decay=weight_decay, fused=True
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self._move_filters()
        self._adamw.step()
        return loss

    @torch.no_grad()
    def _move_filters(self) -> None:
        by_shape = defaultdict(list)
        for weight, average in self._momenta.items():
            if weight.grad is not None:
                average.lerp_(weight.grad, 1 - self.momentum)
                # The columns' order does not matter, and this one is channels-last memory's.
                nesterov = weight.grad.lerp(average, self.momentum).permute(0, 2, 3, 1)
                bf16 = hardware.has_native_bf16(weight.device)
                by_shape[weight.shape].append((weight, nesterov.bfloat16() if bf16 else nesterov))
        for alike in by_shape.values():
            weights, directions = zip(*alike, strict=True)
            stacked = torch.stack(directions)
            matrices = orthogonalised(stacked.flatten(2), self.ns_steps)
            rate = self.lr * math.sqrt(max(1, matrices.shape[1] / matrices.shape[2]))
            updates = matrices.reshape_as(stacked).permute(0, 1, 4, 2, 3)
            if self.weight_decay:
                torch._foreach_mul_(weights, 1 - self.lr * self.weight_decay)
            torch._foreach_add_(weights, updates.unbind(), alpha=-rate)

    def state_dict(self) -> dict[str, Any]:
        return {"filters": list(self._momenta.values()), "others": self._adamw.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for average, saved in zip(self._momenta.values(), state_dict["filters"], strict=True):
            average.copy_(saved)
        self._adamw.load_state_dict(state_dict["others"])


def orthogonalised(matrices: Tensor, steps: int) -> Tensor:
    """Newton-Schulz steps on (N, rows, columns), which bring singular values close to 1.

    Each step multiplies X by a polynomial of its Gram matrix X X'. So the steps can run on that
    small square matrix, and the wide X is multiplied once, by the product of the polynomials.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, steps).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    at_once = _steps_per_gram_matrix(matrices)
    for done in range(0, steps, at_once):
        matrices = _newton_schulz(matrices, min(steps - done, at_once))
    return matrices


def _steps_per_gram_matrix(matrices: Tensor) -> int:
    """Each step magnifies its rounding errors twelvefold. In bf16 only large ones are worth it."""
    if matrices.dtype != torch.bfloat16:
        return 5
    return 3 if matrices.shape[1] >= 256 else 1


def _newton_schulz(matrices: Tensor, steps: int) -> Tensor:
    # A step's factor is `_CONSTANT * I + rest`. Forming that sum would round the diagonal coarsely.
    times_factor = partial(torch.baddbmm, beta=_CONSTANT)
    gram = matrices @ matrices.mT
    rest = torch.baddbmm(gram, gram, gram, beta=_LINEAR, alpha=_QUADRATIC)
    if steps == 1:
        return times_factor(matrices, rest, matrices)
    product = rest.clone()
    product.diagonal(dim1=1, dim2=2).add_(_CONSTANT)
    for _ in range(steps - 1):
        half = times_factor(gram, gram, rest)
        gram = times_factor(half, rest, half)
        rest = torch.baddbmm(gram, gram, gram, beta=_LINEAR, alpha=_QUADRATIC)
        product = times_factor(product, rest, product)
    return product @ matrices
