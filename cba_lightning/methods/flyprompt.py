"""FlyPrompt (ICLR 2026): experts take turns on the stream, and a ridge regression chooses one.

As in the authors' code, each expert trains on an equal share of the stream. A continued run goes on
with the last expert. The regression's matrix is in float64, and solving it briefly takes three
times its memory. The saved predictor does not hold it, and returns log-probabilities.

The run's FLOPs count each query as a pass with prompts, which overstates them a little.

B: images in a batch; D: the ViT's width; E: experts; M: the projection's columns; C: classes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cba_lightning.common.errors import UserError
from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Outputs
from cba_lightning.contract.mask import keep_classes
from cba_lightning.contract.prompting import PromptMethod, take, with_expert
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.promptable import PromptableViT


class Experts(nn.Module):
    """Prompts each image with its `expert` (B,), or by default with the one that is in training."""

    def __init__(self, vit: PromptableViT, experts: int, blocks: int, length: int) -> None:
        super().__init__()
        self.vit, self.current = vit, 0
        self.experts = nn.init.uniform_(vit.new_tokens(experts, blocks, length), 0, 1)

    def forward(self, images: Tensor, expert: Tensor | None = None) -> Tensor:
        prompts = self.experts[self.current] if expert is None else take(self.experts, expert)
        by_block = dict(enumerate((prompts + self.vit.class_position).unbind(dim=-3)))
        return self.vit.norm(self.vit(images, appended=by_block)[:, 0])


class Query(nn.Module):
    def __init__(self, vit: PromptableViT) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, images: Tensor) -> Tensor:
        return self.vit.query(images)


def expanded(queries: Tensor, projection: Tensor) -> Tensor:
    """Random features (B, M). They are in float64, because the regression is ill-conditioned."""
    return (queries.double() @ projection.double()).relu()


class Routed(nn.Module):
    """The backbone at test time. `router` (M, E) chooses, and the features are (B, D + E)."""

    projection: Tensor
    router: Tensor

    def __init__(self, experts: Experts, projection: Tensor, router: Tensor) -> None:
        super().__init__()
        self.experts = experts
        self.register_buffer("projection", projection)
        self.register_buffer("router", router)

    def forward(self, images: Tensor) -> Tensor:
        scores = expanded(self.experts.vit.query(images), self.projection) @ self.router.double()
        expert = scores.argmax(dim=1)
        return with_expert(self.experts(images, expert), expert, scores.shape[1])


class Averages(nn.Module):
    """Two running averages of the head for each expert: weight (E, 2, C, D) and bias (E, 2, C)."""

    weight: Tensor
    bias: Tensor

    def __init__(self, head: nn.Module, experts: int) -> None:
        super().__init__()
        for name, own in head.named_parameters():
            self.register_buffer(name, own.detach().expand(experts, 2, *own.shape).clone())

    def move_towards(self, head: nn.Module, expert: int, decays: tuple[float, float]) -> None:
        for name, own in head.named_parameters():
            for average, decay in zip(self.get_buffer(name)[expert], decays, strict=True):
                average.lerp_(own.detach(), 1 - decay)


class Ensemble(nn.Module):
    """The log of each class's highest probability, under the head and its expert's averages."""

    seen: Tensor

    def __init__(self, head: nn.Module, averages: Averages, seen: Tensor) -> None:
        super().__init__()
        self.head, self.averages = head, averages
        self.register_buffer("seen", seen)

    def forward(self, features: Tensor) -> Tensor:
        weight, bias = self.averages.weight, self.averages.bias
        tokens, experts = features.split([weight.shape[-1], len(weight)], dim=1)
        of_all = torch.einsum("bd,eacd->beac", tokens, weight) + bias
        averaged = torch.einsum("be,beac->bac", experts, of_all)
        logits = torch.cat([self.head(tokens)[:, None], averaged], dim=1)  # (B, 3, C)
        return keep_classes(logits, self.seen).log_softmax(dim=2).amax(dim=1)


@dataclass(eq=False)
class FlyPrompt(PromptMethod):
    traits = Traits(
        maskable=True,
        needs_replay=False,
        refuses_cba="it predicts with averages of its head, which the outer step does not judge",
    )

    experts: int = setting(5, "prompts, which are trained one after another", least=1)
    expert_images: int | None = setting(None, "stream images for each; else equal shares", least=1)
    blocks: int = setting(5, "first blocks, which take an expert's prompt", least=1)
    length: int = setting(20, "an expert prompt's tokens in each block", least=1)
    columns: int = setting(10_000, "random features from which the router chooses", least=1)
    ridge: float = setting(10_000.0, "the ridge of the router's regression", above=0)
    fast_decay: float = setting(0.9, "decay of the head's fast average", least=0, most=1)
    slow_decay: float = setting(0.99, "decay of the head's slow average", least=0, most=1)

    def build_backbone(self, backbone: nn.Module) -> nn.Module:
        return Experts(PromptableViT(backbone), self.experts, self.blocks, self.length)

    @property
    def _prompts(self) -> Experts:
        return self.model.backbone  # type: ignore[return-value]

    def setup(self) -> None:
        super().setup()
        length = self.context.stream_length
        self.share = self.expert_images or (length and max(1, length // self.experts))
        self.streamed = 0
        self.averages = Averages(self.model.head, self.experts)
        self.projection = nn.Buffer(torch.randn(self.context.feature_size, self.columns))
        # NumPy's zeros take no memory until written, so loading a predictor costs none for this.
        self.gram = nn.Buffer(torch.from_numpy(np.zeros((self.columns, self.columns))))
        self.sums = nn.Buffer(torch.zeros(self.columns, self.experts, dtype=torch.float64))

    def batches(self, step: Step) -> Batches:
        if not self.share:
            raise UserError(
                "FlyPrompt divides the stream among its experts, and this stream's length is not "
                "known. Give method.expert_images, the number of images for each expert."
            )
        while self._prompts.current < min(self.streamed // self.share, self.experts - 1):
            self._begin_next_expert()
        return super().batches(step)

    @torch.no_grad()
    def _begin_next_expert(self) -> None:
        prompts = self._prompts
        prompts.current += 1
        prompts.experts[prompts.current] = prompts.experts[: prompts.current].mean(dim=0)
        self.averages.move_towards(self.model.head, prompts.current, decays=(0, 0))

    def after_update(self, outputs: Outputs) -> None:
        decays = self.fast_decay, self.slow_decay
        self.averages.move_towards(self.model.head, self._prompts.current, decays)

    def after_step(self, step: Step, outputs: Outputs) -> None:
        queries = self.model.with_backbone(Query(self._prompts.vit)).features(step.images)
        features = expanded(queries, self.projection)
        self.gram.addmm_(features.T, features)
        self.sums[:, self._prompts.current] += features.sum(dim=0)
        self.streamed += len(features)
        step.offer()

    def predictor(self) -> Classifier:
        """The predictor holds the solved router, and not the Gram matrix."""
        backbone = Routed(self._prompts, self.projection, self._router())
        head = Ensemble(self.model.head, self.averages, self.seen)
        return self.model.with_backbone(backbone).with_head(head)

    def _router(self) -> Tensor:
        if not self.sums[:, 1:].any():  # Only the first expert has had images, and it wins a tie.
            return torch.zeros_like(self.sums)
        matrix = self.gram.clone()
        matrix.diagonal().add_(self.ridge)
        matrix = torch.linalg.cholesky(matrix)
        return torch.cholesky_solve(self.sums, matrix)

    def get_extra_state(self) -> dict[str, int | None]:
        return {"expert": self._prompts.current, "streamed": self.streamed, "share": self.share}

    def set_extra_state(self, state: dict[str, int]) -> None:
        self._prompts.current = state["expert"]
        self.streamed, self.share = state["streamed"], state["share"]
