"""Experience Replay (Chaudhry et al., 2019)."""

from cba_lightning.methods.base import Batches, Method, Outputs, Terms, cross_entropies
from cba_lightning.methods.batches import Step
from cba_lightning.methods.traits import Traits


class ER(Method):
    traits = Traits(capture="once")

    def batches(self, step: Step) -> Batches:
        return {"stream": step.stream(), "replay": step.draw()}

    def loss(self, outputs: Outputs) -> Terms:
        return cross_entropies(outputs)
