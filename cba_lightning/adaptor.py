"""The Continual Bias Adaptor (Wang et al., ICCV 2023). Needs only torch, so it fits any loop.

B: images in a batch; C: classes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

Head = Callable[[Tensor], Tensor]
HeadLoss = Callable[[Head], Tensor]


class BiasAdaptor(nn.Module):
    """`F = z + g(softmax(z))`, with the optimiser that trains `g`.

    Outside `outer_step` the offset is a constant: no gradient reaches `g`, or `z` through it.
    """

    def __init__(
        self, classes: int, width: int = 256, lr: float = 0.001, virtual_lr: float = 0.03
    ) -> None:
        super().__init__()
        self.hidden = nn.Linear(classes, width)
        self.output = nn.Linear(width, classes)
        for layer in (self.hidden, self.output):
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.virtual_lr = virtual_lr
        self.optimizer = torch.optim.Adam(self.parameters(), lr=lr)
        self.requires_grad_(False)

    def forward(self, logits: Tensor) -> Tensor:
        """Raw logits (B, C) to adapted logits (B, C)."""
        return logits + self.output(self.hidden(logits.detach().softmax(dim=1)).relu())

    def outer_step(self, head: nn.Module, train_loss: HeadLoss, buffer_loss: HeadLoss) -> Tensor:
        """Move `g` so that an SGD step on `train_loss` would lower `buffer_loss`, and return that.

        Each loss takes a function from features to raw logits. `train_loss` passes them through
        this adaptor, `buffer_loss` does not. The head and its gradients are left as they were.
        """
        weights = _detached_weights(head)
        self.requires_grad_(True)
        try:
            gradients = _gradients(train_loss, head, weights, create_graph=True)
            virtual = {name: weights[name] - self.virtual_lr * gradients[name] for name in weights}
            loss = buffer_loss(_with_weights(head, virtual))
            self.optimizer.zero_grad()
            loss.backward(inputs=list(self.parameters()))
        finally:
            self.requires_grad_(False)
        self.optimizer.step()
        return loss.detach()

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


def gradient_alignment(
    head: nn.Module, train_loss: HeadLoss, buffer_loss: HeadLoss
) -> tuple[Tensor, Tensor]:
    """Theorem 1's inner product of the two losses' gradients on the head, and their cosine."""
    weights = _detached_weights(head)
    train, buffer = (
        torch.cat([gradient.flatten() for gradient in _gradients(loss, head, weights).values()])
        for loss in (train_loss, buffer_loss)
    )
    return train @ buffer, torch.cosine_similarity(train, buffer, dim=0)


def _detached_weights(head: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach().requires_grad_() for name, weight in head.named_parameters()}


def _with_weights(head: nn.Module, weights: dict[str, Tensor]) -> Head:
    return lambda features: functional_call(head, weights, (features,))


def _gradients(
    loss: HeadLoss, head: nn.Module, weights: dict[str, Tensor], create_graph: bool = False
) -> dict[str, Tensor]:
    value = loss(_with_weights(head, weights))
    gradients = torch.autograd.grad(value, list(weights.values()), create_graph=create_graph)
    return dict(zip(weights, gradients, strict=True))
