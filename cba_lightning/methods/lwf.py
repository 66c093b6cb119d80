"""Learning without Forgetting (Li and Hoiem, 2016), in the form of Mai et al.'s survey.

The paper distils only the old classes, and the survey's code all of them.
"""

from dataclasses import dataclass

import numpy as np
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.teacher import Teacher
from cba_lightning.contract.traits import Traits
from cba_lightning.stream.batches import TaskData


@dataclass(eq=False)
class LwF(Method):
    traits = Traits(buffer=None, capture="each_task", maskable=True)

    temperature: float = setting(2.0, "temperature of the distillation", above=0)

    def setup(self) -> None:
        self.previous = Teacher(self.model, batch_statistics=True)

    def batches(self, step: Step) -> Batches:
        stream = step.stream()
        if self.task.index:
            stream.extras["teacher_logits"] = self.previous(stream.images)
        return {"stream": stream}

    def loss(self, outputs: Outputs) -> Terms:
        stream, earlier_tasks = outputs["stream"], self.task.index
        terms = {"stream": F.cross_entropy(stream.logits, stream.labels)}
        if earlier_tasks:
            # The paper distils only the old classes. The survey's code distils all of them.
            targets = (stream.extras["teacher_logits"] / self.temperature).softmax(dim=1)
            distance = F.cross_entropy(stream.raw_logits / self.temperature, targets)
            terms["distillation"] = earlier_tasks * self.temperature**2 * distance
        return {name: term / (earlier_tasks + 1) for name, term in terms.items()}

    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        self.previous.copy_from(self.model)
