"""Mask and Visual Prompt tuning (Moon et al., ICCV 2023), as the authors' code computes it.

In that code, the query is taken before the last block, and the focal weight scales the whole batch
and not each image. Unlike the other prompt methods, MVP does not add the class token's position
embedding to its prompts.

B: images in a batch; D: the ViT's width; E: experts; C: classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Outputs, Terms
from cba_lightning.contract.prompting import with_expert
from cba_lightning.contract.step import Output
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.dualprompt import DualPrompts, DualSizes
from cba_lightning.models.promptable import PromptableViT
from cba_lightning.stream.tasks import Task


class CountedPrompts(DualPrompts):
    """An expert seems further away the more images it has had. The features are (B, D + E)."""

    counts: Tensor

    def __init__(self, vit: PromptableViT, sizes: DualSizes) -> None:
        super().__init__(vit, sizes)
        for weight in (self.keys, self.general, self.experts):
            nn.init.normal_(weight)
        self.register_buffer("counts", torch.zeros(sizes.experts, dtype=torch.int64))

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            query = self.vit(images, depth=self.vit.depth - 1)[:, 0]
        expert = (self.distance(query, self.keys) * (self.counts + 1)).argmin(dim=1)
        tokens = self.vit(images, appended=dict(enumerate(self.prompts_of(expert))))
        return with_expert(self.vit.norm(tokens[:, 0]), expert, len(self.keys))


class GatedHead(nn.Linear):
    """A linear head whose logits are scaled by the gates of each image's expert."""

    def __init__(self, width: int, experts: int, classes: int) -> None:
        super().__init__(width, classes)
        self.gates = nn.Parameter(-torch.ones(experts, classes))

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The class tokens (B, D), and the one-hot experts (B, E)."""
        return features[:, : self.in_features], features[:, self.in_features :].detach()

    def gates_of(self, experts: Tensor) -> Tensor:
        return 2 * torch.sigmoid(experts @ self.gates)

    def forward(self, input: Tensor) -> Tensor:
        tokens, experts = self.split(input)
        return super().forward(tokens) * self.gates_of(experts)


@dataclass(eq=False)
class MVP(DualSizes):
    traits = Traits(
        maskable=True,
        needs_replay=False,
        refuses_cba="its loss computes logits of its own, from rescaled features",
    )

    alpha: float = setting(0.5, "share of the loss that the focal weight scales", least=0, most=1)
    gamma: float = setting(2.0, "exponent of the focal weight", needs="method.alpha", least=0)
    margin: float = setting(0.5, "the least by which a feature is divided", above=0)

    def build_backbone(self, backbone: nn.Module) -> nn.Module:
        return CountedPrompts(PromptableViT(backbone), self)

    def build_head(self, feature_size: int, tasks: Sequence[Task]) -> nn.Module:
        return GatedHead(feature_size - self.experts, self.experts, tasks[-1].classes.stop)

    @property
    def _parts(self) -> tuple[CountedPrompts, GatedHead]:
        return self.model.backbone, self.model.head  # type: ignore[return-value]

    def loss(self, outputs: Outputs) -> Terms:
        joined = outputs["joined"]
        return {"focal": self._focal(joined), "contrastive": self._contrastive(joined)}

    def _focal(self, output: Output) -> Tensor:
        """The paper's gradient similarity-based focal loss, with its adaptive feature scaling."""
        _, head = self._parts
        (tokens, experts), labels = head.split(output.features), output.labels
        with torch.no_grad():
            one_hot = labels[:, None] == torch.arange(head.out_features, device=labels.device)
            errors = (output.logits.softmax(dim=1) - one_hot.int()) * head.gates_of(experts)
            by_label = errors[:, labels].T  # Entry i, j is image j's error at image i's class.
            # These are gradients of the head's row for each image's class: its own and the batch's.
            own, mean = by_label.diagonal()[:, None] * tokens, by_label @ tokens / len(labels)
            ignored = (1 - F.cosine_similarity(own, mean)).clamp(min=0)
            scale = 1 + self.margin - F.cosine_similarity(head.weight[labels], tokens)
        logits = output.masked(head(torch.cat([tokens / scale[:, None], experts], dim=1)))
        # As in the authors' code, one weight scales the whole batch, and not each image.
        weight = 1 - self.alpha + self.alpha * ignored.pow(self.gamma).mean()
        return weight * F.cross_entropy(logits, labels)

    def _contrastive(self, output: Output) -> Tensor:
        """Draws each chosen key towards its query, and pushes it away from the other keys."""
        prompts, head = self._parts
        (distances,), (_, experts) = output.stages, head.split(output.features)
        to_query = (experts * distances).sum(dim=1)  # (B,)
        to_keys = experts @ prompts.distance(prompts.keys, prompts.keys)  # (B, E)
        # As in the authors' code, each image's distances are divided by every image's count.
        masses = (experts * (prompts.counts + 1)).sum(dim=1)
        apart, near = ((d[..., None] / masses).exp().mean() for d in (to_keys, to_query))
        return -torch.log(apart / (apart + near) + 1e-6)

    def after_update(self, outputs: Outputs) -> None:
        prompts, head = self._parts
        _, experts = head.split(outputs["joined"].features)
        prompts.counts += experts.sum(dim=0).long()
