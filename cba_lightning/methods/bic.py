"""BiC (Wu et al., 2019): distillation, then a scale and a shift fitted to the newest logits.

The fit uses some held-out old images and as many new ones. A task that can spare no image gets no
correction. Only the latest correction is used, and none during a task.

We depart from the CBA authors' code in three ways:

- Each class weighs the same in the fit. Their fit leaves much of the bias after many tasks.
- The held-out logits are computed once, without augmentation.
- A task's quota is filled from its own images, and not from its stream with the buffer mixed in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.teacher import Teacher
from cba_lightning.contract.traits import Traits
from cba_lightning.datasets.images import ImageSet
from cba_lightning.methods import exemplars
from cba_lightning.stream.batches import Mix, TaskData
from cba_lightning.stream.tasks import Task

_CORRECTION_BATCH = 32


class CorrectedHead(nn.Linear):
    """A linear head with a scale and a shift on each logit, which are 1 and 0 during a task."""

    scale: Tensor
    shift: Tensor

    def __init__(self, feature_size: int, classes: int) -> None:
        super().__init__(feature_size, classes)
        self.register_buffer("scale", torch.ones(classes))
        self.register_buffer("shift", torch.zeros(classes))

    def correct(self, classes: slice, scale: float, shift: float) -> None:
        self.scale[classes], self.shift[classes] = scale, shift

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.scale + self.shift


@dataclass(eq=False)
class BiC(Method):
    traits = Traits(buffer="per_task", tasks="disjoint", offline=True, capture="each_task")

    temperature: float = setting(2.0, "distillation temperature", above=0)
    held_out: float = setting(
        0.1, "share of the buffer held out to fit the correction", above=0, below=1
    )
    correction_epochs: int = setting(250, "epochs of fitting the correction", least=0)
    correction_lr: float = setting(
        0.001, "learning rate of the correction", needs="method.correction_epochs", above=0
    )
    balance_classes: bool = setting(
        True,
        "weigh all classes equally in fitting the correction",
        needs="method.correction_epochs",
    )

    def build_head(self, feature_size: int, tasks: Sequence[Task]) -> nn.Module:
        return CorrectedHead(feature_size, tasks[-1].classes.stop)

    @property
    def head(self) -> CorrectedHead:
        assert isinstance(self.model.head, CorrectedHead)
        return self.model.head

    def setup(self) -> None:
        self.previous = Teacher(self.model)

    def mixes(self, task_images: Sequence[ImageSet]) -> list[Mix]:
        """Hold out the buffer's last slots, which are a random part because it is kept shuffled."""
        sizes, mixes = [len(images) for images in task_images], [Mix()]
        for index in range(1, len(sizes)):
            filled = exemplars.slots_filled(self.buffer.capacity, sizes[:index])
            held = self._held_out_of(filled)
            # A small task gives up no larger a share of its images than the buffer does.
            mixes.append(Mix(filled - held, withheld=min(held, int(sizes[index] * self.held_out))))
        return mixes

    def _held_out_of(self, filled: int) -> int:
        return max(1, int(filled * self.held_out))

    def start_task(self, data: TaskData, rng: np.random.Generator) -> None:
        self.head.correct(slice(None), scale=1, shift=0)

    def batches(self, step: Step) -> Batches:
        batch = step.stream()
        if self.task.index:
            batch.extras["previous_logits"] = self.previous(batch.images)
        return {"stream": batch}

    def loss(self, outputs: Outputs) -> Terms:
        output, task, temperature = outputs["stream"], self.task, self.temperature
        labelled = F.cross_entropy(output.logits[:, task.seen], output.labels)
        if not task.index:
            return {"stream": labelled}
        targets = (output.extras["previous_logits"][:, task.old] / temperature).softmax(dim=1)
        distilled = F.cross_entropy(output.logits[:, task.old] / temperature, targets)
        weight = 1 / (task.index + 1)
        return {
            "stream": (1 - weight) * labelled,
            "distillation": weight * temperature**2 * distilled,
        }

    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        # Fitted to old images alone, the correction would only suppress the new classes.
        if len(data.withheld):
            held = self.buffer.contents()[-self._held_out_of(len(self.buffer)) :]
            self._fit_correction([held, data.withheld], rng)
        self.previous.copy_from(self.model)

        # Exemplars come from the task's own images. The authors' code also samples the old images
        # that were mixed into its stream.
        images = replace(
            data.images,
            rows=np.concatenate([data.images.rows, data.withheld.rows]),
            labels=np.concatenate([data.images.labels, data.withheld.labels]),
        )
        groups = [task.classes for task in self.context.tasks[: data.task.index + 1]]
        exemplars.refill(self.buffer, groups, images, exemplars.at_random(rng))
        self.buffer.replace(**self.buffer.read(rng.permutation(len(self.buffer))))

    def _fit_correction(self, held_out: Sequence[ImageSet], rng: np.random.Generator) -> None:
        # Logits are computed once: the authors' code augments the images anew in each epoch.
        with torch.no_grad():
            features = torch.cat([self.model.features_of(images) for images in held_out])
            logits = self.head(features)[:, self.task.seen].cpu()
        labels = torch.from_numpy(np.concatenate([images.labels for images in held_out]))
        old, new = logits[:, self.task.old], logits[:, self.task.new]
        weights = _balancing(labels, self.task) if self.balance_classes else torch.ones(len(labels))
        correction = torch.tensor([1.0, 0.0], requires_grad=True)
        optimizer = torch.optim.Adam([correction], self.correction_lr)
        for _ in range(self.correction_epochs):
            for rows in torch.from_numpy(rng.permutation(len(labels))).split(_CORRECTION_BATCH):
                scale, shift = correction
                corrected = torch.cat([old[rows], scale * new[rows] + shift], dim=1)
                losses = F.cross_entropy(corrected, labels[rows], reduction="none")
                optimizer.zero_grad()
                (weights[rows] * losses).mean().backward()
                optimizer.step()
        self.head.correct(self.task.new, *correction.tolist())


def _balancing(labels: Tensor, task: Task) -> Tensor:
    """A weight for each image, 1 on average, under which every class counts the same.

    A small held-out set misses classes. Their share goes to the other old, or the other new,
    classes, since the ratio of old to new is what the correction learns.
    """
    weights = 1 / labels.bincount()[labels]
    is_old = labels < task.classes.start
    weights[is_old] *= task.classes.start / weights[is_old].sum()
    weights[~is_old] *= len(task.classes) / weights[~is_old].sum()
    return weights / weights.mean()
