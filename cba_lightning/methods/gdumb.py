"""GDumb (Prabhu et al., 2020), in the form of Mai et al.'s survey.

The stream only fills the buffer. At each task's end, a network learns from the buffer alone.

The paper trains much longer than the survey, and uses CutMix. The survey's code draws new initial
weights for each task, where we return to the same ones.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits
from cba_lightning.memory.policies import REJECT, Offer, Policy
from cba_lightning.stream.batches import TaskData


@dataclass(eq=False)
class GDumb(Method):
    traits = Traits(
        capture="once",
        refuses_cba="it takes no step on the stream, and only those steps are adapted",
    )

    epochs: int = setting(30, "passes over the buffer after each task", least=1)
    batch_size: int = setting(10, "images in a batch from the buffer", least=1)
    lr: float = setting(0.1, "learning rate of GDumb's own SGD", above=0)
    weight_decay: float = setting(0.0, "weight decay of GDumb's own SGD", least=0)
    clip: float = setting(10.0, "the highest norm of the gradients", above=0)

    def build_policy(self) -> Policy:
        return GreedySampler(self.buffer.capacity)

    def setup(self) -> None:
        # Every task starts from these weights. A continued run could not make them again if they
        # are pretrained, because it does not read the backbone's files.
        self.untrained = self.model.snapshot()

    def batches(self, step: Step) -> Batches:
        return {}

    def loss(self, outputs: Outputs) -> Terms:
        return {}

    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        self.model.load_state_dict(self.untrained.state_dict())
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.SGD(weights, self.lr, weight_decay=self.weight_decay)
        stored = self.buffer.contents()
        size = min(self.batch_size, len(stored))
        for _ in range(self.epochs):
            shuffled = stored[rng.permutation(len(stored))[: len(stored) // size * size]]
            for images, labels in shuffled.batches(size):
                loss = F.cross_entropy(self.model(self.augment(images, rng)), labels)
                loss.backward()
                nn.utils.clip_grad_norm_(weights, self.clip)
                optimizer.step()
                optimizer.zero_grad()
                self.log("buffer_loss", loss)


class GreedySampler(Policy):
    """Keeps an image while its class is short of an equal share, at the largest class's cost."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.classes: list[int] = []  # These are in the order of their first images.

    def slots(self, offer: Offer) -> np.ndarray:
        held, slots = offer.held.copy(), np.full(len(offer.labels), REJECT)
        for row, label in enumerate(offer.labels.tolist()):
            if label not in self.classes:
                self.classes.append(label)
            elif np.count_nonzero(held == label) >= self.capacity // len(self.classes):
                continue
            slots[row] = self._free_slot(held, offer.rng)
            held[slots[row]] = label
        return slots

    def _free_slot(self, held: np.ndarray, rng: np.random.Generator) -> int:
        """An empty slot, or else a random one of the largest class, the earliest among equals."""
        if (held < 0).any():
            return int(held.argmin())
        sizes = np.bincount(held, minlength=max(self.classes) + 1)
        largest = self.classes[sizes[self.classes].argmax()]
        return rng.choice(np.flatnonzero(held == largest))

    def get_extra_state(self) -> list[int]:
        return list(self.classes)

    def set_extra_state(self, state: list[int]) -> None:
        self.classes = list(state)
