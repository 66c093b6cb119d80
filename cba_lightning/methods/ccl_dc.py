"""ER with collaborative learning and a distillation chain (Wang et al., 2024).

Two peers learn from the same images. Each is taught by what the other makes of a harder view.

The paper gives ER's own loss twice the weight that its code and ours do.

The run's `augment` makes the view `strong`, and does not change the chain. CBA adapts both peers'
cross-entropies, and takes its virtual step on the first one's head.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Batch, Output, Step
from cba_lightning.contract.traits import Traits
from cba_lightning.models.classifier import Classifier, Predictor
from cba_lightning.stream.crop_grey import CropAndGrey
from cba_lightning.stream.randaugment import LEVELS, operations

# A peer passes the views in this order, which matters to BatchNorm's running statistics.
VIEWS = ("strong", "view3", "plain", "view1", "view2")
# Each link names a peer's own view, and the other peer's view that teaches it.
CHAIN = (("plain", "view1"), ("view1", "view2"), ("view2", "view3"), ("view3", "view3"))
_crop_and_flip = CropAndGrey(flip=True, least_area=0.6, grey_chance=0)


@dataclass(eq=False)
class CCLDC(Method):
    traits = Traits(capture="once")

    ce_weight: float = setting(0.5, "weight of each view's cross-entropy", least=0)
    distil_weight: float = setting(2.0, "weight of each distillation term", least=0)
    temperature: float = setting(
        4.0, "distillation temperature", needs="method.distil_weight", above=0
    )
    operations: int = setting(3, "RandAugment's operations from one view to the next", least=0)
    magnitude: int = setting(
        15, "RandAugment's strength", needs="method.operations", least=0, most=LEVELS
    )

    def setup(self) -> None:
        self.peer = self.new_model()

    def batches(self, step: Step) -> Batches:
        if (draw := step.draw(augment=False)) is None:
            return {}
        plain = draw.join(step.stream(augment=False))
        images = {"plain": plain.images, "strong": step.augment(plain.images)}
        images["view1"] = _crop_and_flip(plain.images, step.rng)
        images["view2"] = self._rand_augment(images["view1"], step.rng)
        images["view3"] = self._rand_augment(images["view2"], step.rng)
        first = {f"{view}_1": Batch(images[view], plain.labels) for view in VIEWS}
        second = {f"{view}_2": first[f"{view}_1"].through(self.peer) for view in VIEWS}
        return first | second

    def _rand_augment(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """Unlike RAR's, each operation and its sign are drawn once for the whole batch."""
        table = operations(self.magnitude, images.shape[-1])
        for _ in range(self.operations):
            with_either_sign = table[rng.integers(len(table))]
            images = with_either_sign[rng.integers(2)](images.contiguous())
        # A CUDA graph is kept for each layout, so the layout must not depend on the operations.
        return images.contiguous()

    def loss(self, outputs: Outputs) -> Terms:
        terms = {}
        for peer, other in ((1, 2), (2, 1)):
            own = {view: outputs[f"{view}_{peer}"] for view in VIEWS}
            # The paper gives ER's own loss, on `strong`, the weight 1. The code treats all alike.
            errors = [F.cross_entropy(output.logits, output.labels) for output in own.values()]
            links = [self._distil(own[view], outputs[f"{hard}_{other}"]) for view, hard in CHAIN]
            terms[f"ce_{peer}"] = self.ce_weight * torch.stack(errors).sum()
            terms[f"distil_{peer}"] = self.distil_weight * torch.stack(links).sum()
        return terms

    def _distil(self, student: Output, teacher: Output) -> Tensor:
        predicted = (student.raw_logits / self.temperature).log_softmax(dim=1)
        target = (teacher.raw_logits.detach() / self.temperature).log_softmax(dim=1)
        divergence = F.kl_div(predicted, target, reduction="batchmean", log_target=True)
        return self.temperature**2 * divergence

    def predictor(self) -> Predictor:
        return BothPeers(self.model, self.peer)


class BothPeers(Predictor):
    """Predicts the mean of two networks' logits. Readouts get their features side by side."""

    def __init__(self, first: Classifier, second: Classifier) -> None:
        super().__init__()
        self.first, self.second = first.with_head(nn.Identity()), second.with_head(nn.Identity())
        self.head = _MeanOfHeads(first.head, second.head)

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([self.first(images), self.second(images)], dim=1)


class _MeanOfHeads(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, features: Tensor) -> Tensor:
        of_first, of_second = features.chunk(2, dim=1)
        return (self.first(of_first) + self.second(of_second)) / 2
