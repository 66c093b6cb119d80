"""iCaRL (Rebuffi et al., 2017): sigmoid distillation, herded exemplars, nearest-mean prediction.

We depart from the CBA authors' code in three ways:

- We sum the loss over the classes, because their mean hardly learns at the paper's rate.
- We take the true class mean, where they repeatedly halve the means of batches.
- Herding and class means use the eval-mode features of unaugmented images, and only filled slots.
  They count an empty slot as a black image of class 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.teacher import Teacher
from cba_lightning.contract.traits import Traits
from cba_lightning.datasets.images import ImageSet
from cba_lightning.methods import exemplars
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.feature_heads import euclidean_mean_head, fit_to_buffer
from cba_lightning.stream.batches import Mix, TaskData


@dataclass(eq=False)
class ICaRL(Method):
    traits = Traits(buffer="per_class", tasks="disjoint", offline=True, capture="each_task")

    sum_classes: bool = setting(True, "sum the loss over classes; false takes the authors' mean")

    def setup(self) -> None:
        self.previous = Teacher(self.model)
        # This is true only from a task's end to the next step, so no checkpoint needs it.
        self._has_exemplars_of_all = False

    def mixes(self, task_images: Sequence[ImageSet]) -> list[Mix]:
        return exemplars.whole_buffer_mixes(self.buffer.capacity, task_images)

    def start_task(self, data: TaskData, rng: np.random.Generator) -> None:
        self._has_exemplars_of_all = False

    def batches(self, step: Step) -> Batches:
        batch = step.stream()
        if self.task.index:
            batch.extras["previous_logits"] = self.previous(batch.images)
        return {"stream": batch}

    def loss(self, outputs: Outputs) -> Terms:
        output, task = outputs["stream"], self.task
        logits = output.logits[:, task.seen]
        classes = torch.arange(task.classes.stop, device=logits.device)
        targets = (output.labels[:, None] == classes).to(logits.dtype)
        if task.index:
            targets[:, task.old] = output.extras["previous_logits"][:, task.old].sigmoid()
        mean = F.binary_cross_entropy_with_logits(logits, targets)
        # Summed, a logit's gradient is probability minus target, as in a softmax cross-entropy,
        # so the same rate suits both. The authors' mean divides it by the classes seen.
        return {"stream": mean * len(classes) if self.sum_classes else mean}

    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        self.previous.copy_from(self.model)
        herding = exemplars.by_herding(self.previous.network.features_of)
        exemplars.refill(self.buffer, exemplars.each_class(data.task), data.images, herding)
        self._has_exemplars_of_all = True

    def predictor(self) -> Classifier | None:
        if not self._has_exemplars_of_all:
            return None
        # These means are exact. The authors' code averages batch means by repeated halving.
        return fit_to_buffer(self.model, self.buffer, self.context.classes, euclidean_mean_head)
