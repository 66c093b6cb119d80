"""Dark Experience Replay++ (Buzzega et al., 2020): replay past logits as well as labels.

The logits are stored as they were before the update. With CBA, the MSE compares adapted logits. The
outer loss is the unweighted sum of an MSE on raw logits and a cross-entropy, on two draws.
"""

from dataclasses import dataclass

from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits


@dataclass(eq=False)
class DER(Method):
    traits = Traits(capture="once")

    logit_weight: float = setting(0.2, "weight of the MSE on stored logits", least=0)
    label_weight: float = setting(0.5, "weight of the cross-entropy on replayed labels", least=0)

    def setup(self) -> None:
        # With CBA, `loss` compares adapted logits and `outer_loss` raw ones, so both are stored.
        self.buffer.add_field("logits", [self.context.classes])
        self.buffer.add_field("raw_logits", [self.context.classes])

    def batches(self, step: Step) -> Batches:
        return {"stream": step.stream(), "logit_replay": step.draw(), "replay": step.draw()}

    def loss(self, outputs: Outputs) -> Terms:
        terms = {"stream": F.cross_entropy(outputs["stream"].logits, outputs["stream"].labels)}
        if "replay" in outputs:
            past, replay = outputs["logit_replay"], outputs["replay"]
            terms["logits"] = self.logit_weight * F.mse_loss(past.logits, past.extras["logits"])
            terms["replay"] = self.label_weight * F.cross_entropy(replay.logits, replay.labels)
        return terms

    def after_step(self, step: Step, outputs: Outputs) -> None:
        step.offer(logits=outputs["stream"].logits, raw_logits=outputs["stream"].raw_logits)

    def outer_batches(self, step: Step) -> Batches:
        return {"logit_replay": step.draw(), "replay": step.draw()}

    def outer_loss(self, outputs: Outputs) -> Terms:
        past, replay = outputs["logit_replay"], outputs["replay"]
        return {
            "logits": F.mse_loss(past.raw_logits, past.extras["raw_logits"]),
            "replay": F.cross_entropy(replay.raw_logits, replay.labels),
        }
