"""CLS-ER (Arani et al., 2022): replay, guided by a fast and a slow average of the network.

We depart from the CBA authors' code in two ways:

- They pass the draw twice. One pass with a BatchNorm momentum of 0.19 has the same outcome.
- CBA's virtual step shares the training draw, where theirs has its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms, cross_entropies
from cba_lightning.contract.step import Batch, Step
from cba_lightning.contract.teacher import Teacher
from cba_lightning.contract.traits import Traits
from cba_lightning.models.classifier import Classifier


@dataclass(eq=False)
class CLSER(Method):
    traits = Traits(capture="once")

    consistency_weight: float = setting(0.1, "weight of the MSE on teacher logits", least=0)
    plastic_probability: float = setting(
        0.9, "chance that a step updates the fast average", least=0, most=1
    )
    stable_probability: float = setting(
        0.7, "chance that a step updates the slow average", least=0, most=1
    )
    decay: float = setting(0.999, "decay of both averages", least=0, most=1)
    predict: str = setting("working", "the network that is scored", choices=("working", "stable"))

    def setup(self) -> None:
        self.plastic = Teacher(self.model, batch_statistics=True)
        self.stable = Teacher(self.model, batch_statistics=True)

    def batches(self, step: Step) -> Batches:
        stream, replay = step.stream(), step.draw()
        if replay is not None:
            replay.extras["teacher_logits"] = self._teacher_logits(replay)
            replay.passes = 2  # The authors' code passes the draw through the network twice.
        return {"stream": stream, "replay": replay}

    def _teacher_logits(self, batch: Batch) -> Tensor:
        """For each image, the logits of the teacher that is surer of its true class."""
        stable, plastic = self.stable(batch.images), self.plastic(batch.images)
        stable_trust, plastic_trust = (
            logits.softmax(dim=1).gather(1, batch.labels[:, None]) for logits in (stable, plastic)
        )
        return torch.where(stable_trust > plastic_trust, stable, plastic)

    def loss(self, outputs: Outputs) -> Terms:
        terms = cross_entropies(outputs)
        if replay := outputs.get("replay"):
            # The teachers' logits are not adapted, so they are compared with raw logits.
            distance = F.mse_loss(replay.raw_logits, replay.extras["teacher_logits"])
            terms["consistency"] = self.consistency_weight * distance
        return terms

    def after_step(self, step: Step, outputs: Outputs) -> None:
        step.offer()
        decay = min(1 - 1 / (step.index + 2), self.decay)
        chances = {self.plastic: self.plastic_probability, self.stable: self.stable_probability}
        for teacher, chance in chances.items():
            if step.rng.random() < chance:
                teacher.move_towards(self.model, 1 - decay)

    def predictor(self) -> Classifier:
        return self.stable.network if self.predict == "stable" else self.model
