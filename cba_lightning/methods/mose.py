"""MOSE (Yan et al., 2024): every stage is an expert, and the last is distilled from the others.

A built-in ResNet gets Kaiming's initialisation. CBA adapts the last stage's head.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Outputs, Terms
from cba_lightning.contract.step import Batch, Output, Step
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.contrast import supervised_contrast
from cba_lightning.methods.task_replay import TaskReplay
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.experts import Experts, branches_for
from cba_lightning.models.feature_heads import fit_to_buffer, unit_mean_head
from cba_lightning.models.resnet import ResNet
from cba_lightning.stream.augment import join_images


@dataclass(eq=False)
class MOSE(TaskReplay):
    traits = Traits(boundaries=True, capture="once")

    temperature: float = setting(0.07, "temperature of the contrastive loss", above=0)
    projection_size: int = setting(128, "outputs of each projection", least=1)
    replay_weight: float = setting(2.0, "weight of the loss over all classes", least=0)
    current_share: float = setting(
        22 / 64, "share of a draw from the current task", least=0, most=1
    )
    draw_per_class: int = setting(7, "limit on a draw's size, per class seen", least=1)
    predict: str = setting(
        "last", "predict from the last stage, or from all", choices=("last", "moe")
    )

    def setup(self) -> None:
        super().setup()
        size, classes = self.context.feature_size, self.context.classes
        self.branches = branches_for(self.context.stage_shapes, size)
        self.heads = nn.ModuleList(nn.Linear(size, classes) for _ in self.branches)
        experts = range(len(self.branches) + 1)
        self.projections = nn.ModuleList(nn.Linear(size, self.projection_size) for _ in experts)
        self.student = nn.Linear(size, size)
        # Only a built-in ResNet is initialised anew, because another backbone may be pretrained.
        trunk = self.model.backbone.modules() if isinstance(self.model.backbone, ResNet) else ()
        for layer in (*trunk, *self.branches.modules()):
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def batches(self, step: Step) -> Batches:
        seen, new = self.seen.add(step.host_labels), self.seen_in_task.add(step.host_labels)
        if not len(self.buffer):
            return {}
        size, is_later = step.draw_size, self.task.index > 0
        stream, replay = step.stream(augment=False), None
        count = round(self.current_share * size) if is_later else size
        current = stream.join(self.draw_current(step, count))
        if is_later:
            taken = min(len(stream), size * new // seen)
            count = min(size - taken, self.draw_per_class * seen)
            replay = stream[:taken].join(self.draw_earlier(step, count))
        rows = _four_views(step, current).join(_four_views(step, replay) if replay else None)
        rows.stages = True
        allowed = step.send(self.seen_in_task.mask | (not is_later))
        rows.extras["allowed"] = allowed.repeat(len(rows), 1)
        return {"rows": rows}

    def loss(self, outputs: Outputs) -> Terms:
        rows = outputs["rows"]
        early = [branch(maps) for branch, maps in zip(self.branches, rows.stages, strict=False)]
        logits = [*(head(f) for head, f in zip(self.heads, early, strict=True)), rows.logits]
        contrasts = [
            supervised_contrast(project(features), rows.labels, self.temperature)
            for project, features in zip(self.projections, [*early, rows.features], strict=True)
        ]
        student = F.normalize(self.student(rows.features), dim=1)
        # The norm is taken over the whole batch, as in the authors' code.
        distances = [(student - F.normalize(f.detach(), dim=1)).norm() for f in early]
        parts = {
            "contrastive": contrasts,
            "ce": [self._cross_entropy(own, rows) for own in logits],
            "distil": distances,
        }
        return {name: torch.stack(terms).sum() for name, terms in parts.items()}

    def _cross_entropy(self, logits: Tensor, rows: Output) -> Tensor:
        split, labels = rows.batch.split, rows.labels
        limited = logits[:split].masked_fill(~rows.extras["allowed"][:split], -torch.inf)
        loss = F.cross_entropy(limited, labels[:split])
        if split == len(labels):
            return loss
        return loss + self.replay_weight * F.cross_entropy(logits[split:], labels[split:])

    def predictor(self) -> Classifier:
        model, fit = self.model, unit_mean_head
        if self.predict == "moe":
            model = model.with_backbone(Experts(model.backbone, self.branches))
            fit = partial(unit_mean_head, parts=len(self.projections))
        return fit_to_buffer(model, self.buffer, self.context.classes, fit)


def _four_views(step: Step, batch: Batch) -> Batch:
    images = torch.cat([batch.images, batch.images.flip(3)])
    return Batch(join_images(images, step.augment(images)), batch.labels.repeat(4))
