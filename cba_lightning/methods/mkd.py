"""ER with momentum knowledge distillation (Michel et al., 2024), as its authors' code has it.

The teacher sees a view, and the network matches its logits on both the view and the plain images.
The paper's Eq. 3 swaps the roles of the two.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.teacher import Teacher
from cba_lightning.contract.traits import Traits
from cba_lightning.models.backbones import drop_caches
from cba_lightning.models.classifier import Classifier


@dataclass(eq=False)
class MKD(Method):
    traits = Traits(capture="once")

    rate: float = setting(0.01, "how fast the teacher follows the model", above=0, below=1)
    weight: float = setting(5.5, "weight of the distillation", least=0)
    temperature: float = setting(4.0, "distillation temperature", needs="method.weight", above=0)

    def setup(self) -> None:
        self.teacher = Teacher(self.model, batch_statistics=True)
        with torch.no_grad():
            torch._foreach_zero_(self._learned(self.teacher.network))
            self._follow()

    def batches(self, step: Step) -> Batches:
        if (draw := step.draw(augment=False)) is None:
            return {}
        plain = draw.join(step.stream(augment=False))
        view = step.view(plain)
        view.extras["teacher_logits"] = self.teacher(view.images)
        return {"view": view, "plain": plain}

    def loss(self, outputs: Outputs) -> Terms:
        view = outputs["view"]
        target = (view.extras["teacher_logits"].detach() / self.temperature).log_softmax(dim=1)
        # The teacher's logits are not adapted, so they are compared with raw logits.
        logits = torch.cat([view.raw_logits, outputs["plain"].raw_logits]) / self.temperature
        divergence = F.kl_div(
            logits.log_softmax(dim=1), target.repeat(2, 1), reduction="batchmean", log_target=True
        )
        return {
            "ce": F.cross_entropy(view.logits, view.labels),
            "distil": self.weight * self.temperature**2 * divergence,
        }

    def after_step(self, step: Step, outputs: Outputs) -> None:
        step.offer()
        if outputs:
            self._follow()

    def _follow(self) -> None:
        # This is the authors' bias correction. It is nearly 1, so the teacher starts near zero.
        correction = 1 - self.rate ** max(1, self.buffer.offered // 100)
        own = self._learned(self.teacher.network)
        torch._foreach_mul_(own, 1 - self.rate)
        torch._foreach_add_(own, self._learned(self.model), alpha=self.rate / correction)

    def predictor(self) -> Classifier:
        mean = self.model.snapshot()
        torch._foreach_lerp_(self._learned(mean), self._learned(self.teacher.network), 0.5)
        drop_caches(mean)
        return mean

    def _learned(self, copy: Classifier) -> list[Tensor]:
        """Those weights of a copy that the model learns. A frozen backbone must stay whole."""
        pairs = zip(copy.parameters(), self.model.parameters(), strict=True)
        return [weight for weight, original in pairs if original.requires_grad]
