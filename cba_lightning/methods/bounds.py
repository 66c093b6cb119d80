"""The two bounds: no defence against forgetting, and nothing to forget."""

from cba_lightning import traits
from cba_lightning.methods.base import Batches, Method, Outputs, Terms, cross_entropies
from cba_lightning.methods.step import Step


class SGD(Method):
    traits = traits.NO_REPLAY

    def batches(self, step: Step) -> Batches:
        return {"stream": step.stream()}

    def loss(self, outputs: Outputs) -> Terms:
        return cross_entropies(outputs)


class Joint(SGD):
    traits = traits.JOINT
