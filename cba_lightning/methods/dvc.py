"""Dual View Consistency (Gu et al., 2022), with its choice of the draw by gradient size.

As in the authors' code, the views' jitter always applies, and a whole batch shares one set of
random choices. With CBA, only the cross-entropy has the adaptor's offset.

A *pair* is one batch of B plain images followed by their B views. C: classes.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Batch, Step
from cba_lightning.contract.traits import Traits
from cba_lightning.device.transfer import to_device
from cba_lightning.models.batchnorm import frozen_statistics
from cba_lightning.models.classifier import Classifier
from cba_lightning.stream.strong import FACTOR, HUE_TURN, Strong, as_plan, transformed

FLOOR = 2.2e-16


@dataclass(eq=False)
class DVC(Method):
    traits = Traits(capture="once")

    candidates: int | None = setting(None, "images to choose from; by default five draws", least=1)
    agreement: float = setting(4.0, "weight of the agreement with the joint softmax", least=0)
    width: int = setting(128, "hidden units of the MLP that gives the joint logits", least=1)
    virtual_lr: float = setting(0.1, "learning rate of the virtual SGD step", above=0)

    def setup(self) -> None:
        classes = self.context.classes
        self.joint = nn.Sequential(
            nn.Linear(2 * classes, self.width), nn.ReLU(), nn.Linear(self.width, classes)
        )

    def batches(self, step: Step) -> Batches:
        stream = step.stream(augment=False).join(step.stream())
        plain = step.draw(self.candidates or 5 * step.draw_size, augment=False)
        if plain is None:
            return {"stream": stream}
        candidates = plain.join(step.view(plain))
        chosen = self.rise(stream, candidates).topk(min(step.draw_size, len(plain))).indices
        replay = candidates[torch.cat([chosen, chosen + len(plain)])]
        # The virtual step's pass has already counted in BatchNorm's running statistics.
        return {"stream": replace(stream, passes=0), "replay": replay}

    def rise(self, stream: Batch, candidates: Batch) -> Tensor:
        """How far each candidate's gradient size (B,) would rise after a step on the stream."""
        sizes = GradientSizes(self.model)
        weights = {name: w for name, w in sizes.named_parameters() if w.requires_grad}
        logits = self.model(stream.images)
        loss = torch.stack([*self._terms(logits, logits, stream.labels).values()]).sum()
        gradients = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
        with torch.no_grad():
            before = sizes(candidates)
            moved = torch._foreach_add([*weights.values()], gradients, alpha=-self.virtual_lr)
            with frozen_statistics(self.model):
                after = functional_call(sizes, dict(zip(weights, moved, strict=True)), candidates)
        return after - before

    def loss(self, outputs: Outputs) -> Terms:
        each = [self._terms(one.logits, one.raw_logits, one.labels) for one in outputs.values()]
        return {name: torch.stack([terms[name] for terms in each]).sum() for name in each[0]}

    def _terms(self, logits: Tensor, raw_logits: Tensor, labels: Tensor) -> Terms:
        """The terms of a pair's logits (2B, C). Only the cross-entropy has CBA's offset."""
        plain, view = raw_logits.chunk(2)
        joint = self.joint(torch.cat([plain, view], dim=1))
        softmaxes = torch.stack([plain, view, joint]).softmax(dim=2)  # (3, B, C)
        means = softmaxes.mean(dim=1).clamp(min=FLOOR)
        return {
            "ce": F.cross_entropy(logits, labels),
            "balance": (means * means.log()).sum(dim=1).mean(),
            "agreement": self.agreement * (softmaxes[:2] - softmaxes[2]).abs().mean(),
        }


class GradientSizes(nn.Module):
    """Maps a pair to the L1 norm (B,) of each plain image's gradient on the head's weights."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, pair: Batch) -> Tensor:
        features, labels = self.model.features(pair.images).chunk(2)[0], pair.labels.chunk(2)[0]
        right = self.model.head(features).softmax(dim=1).gather(1, labels[:, None]).squeeze(1)
        # The softmax minus the one-hot label has an L1 norm of twice the missing probability.
        return features.abs().sum(dim=1) * 2 * (1 - right)


class SharedStrong(Strong):
    """The authors' views: `strong` with one set of choices for a batch, and always a jitter."""

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        count, _, height, width = images.shape
        jitter = np.c_[rng.uniform(*FACTOR, (1, 3)), rng.uniform(*HUE_TURN, 1)]
        choices = replace(self.choose(1, height, width, rng), amounts=jitter)
        plan = as_plan(choices, height, width).repeat(count, axis=0)
        return transformed(images, to_device(plan, images.device))
