"""Gradient Self-Adaptation (Guo et al., 2023), as its authors' code has it.

Their code stops training the head after the first task, apparently by mistake. Here it goes on
learning, as it does in the later papers that ran GSA again.

Their class weights, which we follow, differ from the paper's Eq. 13.

Their code also makes four unused passes, three of them on plain images, which move BatchNorm's
running statistics. We leave those out.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Outputs, Terms
from cba_lightning.contract.step import Batch, Output, Step
from cba_lightning.contract.traits import Traits
from cba_lightning.device.transfer import to_device
from cba_lightning.methods.task_replay import TaskReplay
from cba_lightning.models.classifier import Classifier
from cba_lightning.stream.batches import TaskData


@dataclass(eq=False)
class GSA(TaskReplay):
    """Separates the task's own classes on the batch `new`, and all classes on the batch `mixed`.

    For each class, `positive` sums the gradients that have raised its logit, and `negative` those
    that have lowered it. Their ratio sets the class's weight in the loss on `mixed`.
    """

    traits = Traits(boundaries=True, capture="once")

    mixed_weight: float = setting(2.0, "weight of the loss over old and new classes", least=0)
    current_share: float = setting(
        22 / 64, "share of a draw from the current task", least=0, most=1
    )
    unweighted_steps: int = setting(5, "first steps of a task, without class weights", least=0)

    def setup(self) -> None:
        super().setup()
        classes = self.context.classes
        self.positive = nn.Buffer(torch.zeros(classes))
        self.negative = nn.Buffer(torch.zeros(classes))
        # This is a tensor because the loss reads it, and a CUDA graph would freeze a number.
        self.steps_in_task = nn.Buffer(torch.tensor(0))

    def start_task(self, data: TaskData, rng: np.random.Generator) -> None:
        super().start_task(data, rng)
        self.steps_in_task.zero_()

    def batches(self, step: Step) -> Batches:
        seen = self.seen.add(step.host_labels)
        self.seen_in_task.add(step.host_labels)
        size, new_seen = step.draw_size, int(self.seen.mask[self.task.new].sum())

        current = self.draw_current(step, round(self.current_share * size))
        new = step.stream(augment=False).join(current)
        # `mixed` gives old and new classes about the same number of images each.
        earlier = self.draw_earlier(step, size * (seen - new_seen) // seen)
        mixed = new[: size * new_seen // seen].join(earlier)

        batches = {"new": _among(step, self._rows(step, new, again=True), self._task_classes())}
        if len(self.buffer) and len(mixed):
            batches["mixed"] = _among(step, self._rows(step, mixed), self._known_classes())
        return batches

    def _rows(self, step: Step, batch: Batch, again: bool = False) -> Batch:
        """A view of each image, and the mirror image of another. `again` augments both twice."""
        images = torch.cat([step.augment(batch.images), step.augment(batch.images).flip(3)])
        return Batch(step.augment(images) if again else images, batch.labels.repeat(2))

    def _task_classes(self) -> np.ndarray:
        """A mask of the task's classes, and of any others that a blurry stream has put into it."""
        mask = self.seen_in_task.mask.copy()
        mask[self.task.new] = True
        return mask

    def _known_classes(self) -> np.ndarray:
        """A mask of the old and new classes, and of any later ones that have come early."""
        mask = self.seen.mask.copy()
        mask[self.task.seen] = True
        return mask

    def loss(self, outputs: Outputs) -> Terms:
        new = outputs["new"]
        terms = {"new": F.cross_entropy(_allowed_logits(new), new.labels)}
        if (mixed := outputs.get("mixed")) is not None:
            losses = F.cross_entropy(_allowed_logits(mixed), mixed.labels, reduction="none")
            weights = self._class_weights(mixed)[mixed.labels]
            terms["mixed"] = self.mixed_weight * (weights * losses).mean()
        return terms

    def _class_weights(self, mixed: Output) -> Tensor:
        """The weights include the present step, whose sums are only stored in `after_step`."""
        positive, negative = _logit_gradients(mixed)
        ratio = (self.positive + positive) / (self.negative + negative)
        # A class that has had no rival has 0 / 0. The paper's Eq. 13 lacks the "- 1".
        weights = 2 * torch.sigmoid(ratio.nan_to_num(nan=1) - 1)
        return weights.masked_fill(self.steps_in_task < self.unweighted_steps, 1)

    def after_step(self, step: Step, outputs: Outputs) -> None:
        if "mixed" in outputs:
            positive, negative = _logit_gradients(outputs["mixed"])
            self.positive.add_(positive)
            self.negative.add_(negative)
        self.steps_in_task.add_(1)
        super().after_step(step, outputs)

    def predictor(self) -> Classifier:
        known = to_device(self._known_classes(), self.positive.device)
        return self.model.with_head(LimitedHead(self.model.head, known))


class LimitedHead(nn.Module):
    """A head under which only the classes of a mask can win."""

    def __init__(self, head: nn.Module, allowed: Tensor) -> None:
        super().__init__()
        self.head, self.allowed = head, nn.Buffer(allowed)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(features).masked_fill(~self.allowed, torch.finfo(torch.float32).min)


def _among(step: Step, batch: Batch, classes: np.ndarray) -> Batch:
    """Limit the batch's softmax to a mask of classes."""
    batch.extras["allowed"] = step.send(classes).repeat(len(batch), 1)
    return batch


def _allowed_logits(output: Output) -> Tensor:
    return output.logits.masked_fill(~output.extras["allowed"], -torch.inf)


def _logit_gradients(output: Output) -> tuple[Tensor, Tensor]:
    """How much cross-entropy raises each logit in its class's rows, and lowers it in the others."""
    probabilities = _allowed_logits(output).detach().softmax(dim=1)
    classes = torch.arange(probabilities.shape[1], device=probabilities.device)
    is_own = output.labels[:, None] == classes
    return ((1 - probabilities) * is_own).sum(dim=0), (probabilities * ~is_own).sum(dim=0)
