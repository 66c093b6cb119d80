"""The Continual Bias Adaptor (Wang et al., ICCV 2023). It needs only torch, so it fits any loop.

docs/cba.md has the formulas, and quotes `forward` and `outer_step`.

B: images in a batch; C: classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

if TYPE_CHECKING:
    from cba_lightning.stream.tasks import Task

Head = Callable[[Tensor], Tensor]
HeadLoss = Callable[[Head], Tensor | None]  # None means that there is no loss in this step.


class Adaptor(nn.Module, ABC):
    """Adds a learned offset to the logits, and owns the optimiser that trains it.

    Implement `offset`. Outside `outer_step` the offset is a constant: no gradient reaches its
    weights, and none flows through it to the logits.

    Args:
        lr: The learning rate of Adam, which trains the adaptor.
        virtual_lr: The learning rate of the virtual SGD step on the head, in the outer step.

    Attributes:
        task: The task that the present step belongs to. The learner sets it before every step.
    """

    task: "Task"

    def __init__(self, lr: float = 0.001, virtual_lr: float = 0.03) -> None:
        super().__init__()
        self.lr, self.virtual_lr = lr, virtual_lr

    @abstractmethod
    def offset(self, logits: Tensor) -> Tensor:
        """Return what to add (B, C) to the raw `logits` (B, C), which arrive detached."""

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        # A fused Adam counts its steps on the GPU, so a CUDA graph can hold it.
        on_gpu = all(weight.is_cuda for weight in self.parameters())
        return torch.optim.Adam(self.parameters(), lr=self.lr, fused=on_gpu or None)

    def forward(self, logits: Tensor) -> Tensor:
        """Return the adapted logits (B, C), which are the raw `logits` plus the offset."""
        return logits + self.offset(logits.detach())

    def outer_step(
        self, head: nn.Module, train_loss: HeadLoss, buffer_loss: HeadLoss
    ) -> Tensor | None:
        """Train the offset, so that an SGD step on `train_loss` would lower `buffer_loss`.

        Each loss is given a function from features to raw logits, to use in place of `head`.

        Args:
            head: The classifier's head. Its weights and their gradients are left as they were.
            train_loss: The method's loss, with the logits passed through this adaptor.
            buffer_loss: The loss on a draw from the buffer, without the adaptor.

        Returns:
            The buffer loss. If either loss returns None, nothing is learned and this is None too.
        """
        weights = _detached_weights(head)
        self.requires_grad_(True)
        try:
            if (inner := _with_weights(train_loss, head, weights)) is None:
                return None
            gradients = _gradients(inner, weights, create_graph=True)
            virtual = {name: weights[name] - self.virtual_lr * gradients[name] for name in weights}
            if (loss := _with_weights(buffer_loss, head, virtual)) is None:
                return None
            self.optimizer.zero_grad()
            loss.backward(inputs=list(self.parameters()))
        finally:
            self.requires_grad_(False)
        self.optimizer.step()
        return loss.detach()

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        # The state may come from another device, where Adam is fused or is not.
        fused = {"fused": self.optimizer.defaults["fused"]}
        counted = {n: one | {"step": one["step"].cpu()} for n, one in state["state"].items()}
        groups = [group | fused for group in state["param_groups"]]
        self.optimizer.load_state_dict({"state": counted, "param_groups": groups})

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        if earlier := vars(self).pop("optimizer", None):
            # Loading puts the state where the weights now are.
            self.set_extra_state(earlier.state_dict())
        return self


class BiasAdaptor(Adaptor):
    """The paper's adaptor. Its offset is an MLP of the softmax of the logits.

    Args:
        classes: The number of logits.
        width: The number of the MLP's hidden units.
        lr: The rate of the Adam that trains the MLP.
        virtual_lr: The learning rate of the virtual SGD step on the head, in the outer step.
    """

    capture = "once"

    def __init__(
        self, classes: int, width: int = 256, lr: float = 0.001, virtual_lr: float = 0.03
    ) -> None:
        super().__init__(lr, virtual_lr)
        self.hidden = nn.Linear(classes, width)
        self.output = nn.Linear(width, classes)
        for layer in (self.hidden, self.output):
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.requires_grad_(False)

    def offset(self, logits: Tensor) -> Tensor:
        return self.output(self.hidden(logits.softmax(dim=1)).relu())


def gradient_alignment(
    head: nn.Module, train_loss: HeadLoss, buffer_loss: HeadLoss
) -> tuple[Tensor, Tensor]:
    """Theorem 1's inner product of the two losses' gradients on the head, and their cosine."""
    weights = _detached_weights(head)

    def flat_gradient(loss: HeadLoss) -> Tensor:
        value = _with_weights(loss, head, weights)
        assert value is not None
        return torch.cat([part.flatten() for part in _gradients(value, weights).values()])

    train, buffer = flat_gradient(train_loss), flat_gradient(buffer_loss)
    return train @ buffer, torch.cosine_similarity(train, buffer, dim=0)


def _detached_weights(head: nn.Module) -> dict[str, Tensor]:
    """Detached copies of the weights that a real step would move."""
    learned = ((name, weight) for name, weight in head.named_parameters() if weight.requires_grad)
    return {name: weight.detach().requires_grad_() for name, weight in learned}


class _LossOfHead(nn.Module):
    """Runs a whole loss inside `functional_call`, since a loss may read the head's weights."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, loss: HeadLoss) -> Tensor | None:
        return loss(self.head)


def _with_weights(loss: HeadLoss, head: nn.Module, weights: dict[str, Tensor]) -> Tensor | None:
    named = {f"head.{name}": weight for name, weight in weights.items()}
    return functional_call(_LossOfHead(head), named, (loss,))


def _gradients(
    loss: Tensor, weights: dict[str, Tensor], create_graph: bool = False
) -> dict[str, Tensor]:
    gradients = torch.autograd.grad(
        loss, list(weights.values()), create_graph=create_graph, materialize_grads=True
    )
    return dict(zip(weights, gradients, strict=True))
