"""CLIB (Koh et al., 2022): learns only from a buffer that keeps the images that helped most.

The authors' code also redraws the head's biases and resets its rate at each new class. We do
neither. Their growing head is otherwise our fixed one under `mask=seen`.

They add the mean importance where a running average would subtract it, so importances keep growing.
We follow them. The curve `method/rate_factor` shows how the learning rate alternates.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.stats import ttest_ind
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms, cross_entropies
from cba_lightning.contract.mask import keep_classes
from cba_lightning.contract.step import Step
from cba_lightning.contract.traits import Traits
from cba_lightning.device.transfer import to_device
from cba_lightning.memory.policies import Offer, Policy

GAIN, WARM_UP, SIGNIFICANCE = 0.1, 20, 0.05
# Each slot has an importance, and its CE at the last measurement and at the last switch of the
# rate. A CE is NaN if the image has come since.
FIELDS = ("importance", "measured", "at_switch")


@dataclass(eq=False)
class CLIB(Method):
    traits = Traits(capture="once", maskable=True)

    period: int = setting(1, "updates between measurements of the whole buffer", least=1)
    factor: float = setting(0.95, "the low learning rate over the high one", above=0, most=1)
    switch: int = setting(10, "measured steps between changes of the rate", least=1)
    history: int = setting(10, "records of each rate that are compared", least=2)

    def build_policy(self) -> Policy:
        return LeastImportantLeaves()

    def setup(self) -> None:
        for name in FIELDS:
            self.buffer.add_field(name, (), torch.float64)
        self.rates = Rates(self.factor, self.history)
        self.times_drawn = nn.Buffer(torch.zeros(self.buffer.size, dtype=torch.int64))
        self.seen = nn.Buffer(torch.zeros(self.context.classes, dtype=torch.bool))
        self.stored_steps = self.updates = self.measured_steps = 0

    def batches(self, step: Step) -> Batches:
        if self.stored_steps <= step.index:  # This is the step's first update.
            self.stored_steps = step.index + 1
            self.seen.index_fill_(0, step.labels, True)
            unknown = torch.full_like(step.labels, torch.nan, dtype=torch.float64)
            step.offer(**{name: unknown.clone() for name in FIELDS})
        return {"replay": step.draw()}

    def loss(self, outputs: Outputs) -> Terms:
        return cross_entropies(outputs)

    def rate_factor(self) -> float:
        return self.rates.in_use()

    def after_update(self, outputs: Outputs) -> None:
        self.times_drawn[outputs["replay"].slots] += 1
        self.updates += 1
        if self.updates % self.period == 0:
            self._measure(kept=None if outputs["replay"].kept is None else self.seen)

    def _measure(self, kept: Tensor | None) -> None:
        """Credit the fall in the buffer's loss to the images that were drawn meanwhile."""
        slots = to_device(self.buffer.filled, self.seen.device)
        logits = keep_classes(self.model.head(self.model.features_of(self.buffer.contents())), kept)
        losses = F.cross_entropy(logits, self.buffer.labels[slots], reduction="none")
        importance, times = self._field("importance"), self.times_drawn[slots]
        mean = (importance * times).sum() / times.sum()
        # A running average would subtract the mean. The authors add it, so importances grow.
        gain = GAIN * (_fall(self._field("measured"), losses) + mean / times.sum())
        self.buffer.update(slots, importance=importance + gain * (times > 0), measured=losses)
        self.times_drawn.zero_()

    def after_step(self, step: Step, outputs: Outputs) -> None:
        self.log("rate_factor", self.rate_factor())
        if self.updates % self.period:
            return
        self.measured_steps += 1
        if self.measured_steps % self.switch == 0:
            losses = self._field("measured")
            if self.measured_steps > max(WARM_UP, self.switch):
                self.rates.record(_fall(self._field("at_switch"), losses).item())
            self.buffer.update(self.buffer.filled, at_switch=losses)
            self.rates.change()

    def _field(self, name: str) -> Tensor:
        """One field of the filled slots."""
        return self.buffer.get_buffer(name)[to_device(self.buffer.filled, self.seen.device)]

    def get_extra_state(self) -> list[int]:
        return [self.stored_steps, self.updates, self.measured_steps]

    def set_extra_state(self, state: list[int]) -> None:
        self.stored_steps, self.updates, self.measured_steps = state


def _fall(earlier: Tensor, later: Tensor) -> Tensor:
    """The mean fall in CE of the images that were measured both times, or 0 without any."""
    return (earlier - later).nanmean().nan_to_num()


class LeastImportantLeaves(Policy):
    """Stores every image, at the cost of the least important one of the largest class."""

    def slots(self, offer: Offer) -> np.ndarray:
        held, importance = offer.held.copy(), offer.stored["importance"].cpu().numpy().copy()
        slots = np.empty(len(offer.labels), dtype=np.int64)
        for row, label in enumerate(offer.labels):
            if (held < 0).any():
                slot, by_default = held.argmin(), 0.0
            else:
                sizes = np.bincount(np.append(held, label))
                classes = np.unique(held)  # A class without a slot has none to give.
                largest = np.flatnonzero(held == classes[sizes[classes].argmax()])
                slot, by_default = largest[importance[largest].argmin()], importance.mean()
            held[slot] = -1
            importance[slot] = importance[held == label].mean() if label in held else by_default
            held[slot], slots[row] = label, slot
        offer.fields["importance"].copy_(
            to_device(importance[slots], offer.fields["labels"].device)
        )
        return slots


class Rates(nn.Module):
    """Alternates between a high and a low rate, and moves both towards the one that does better."""

    def __init__(self, factor: float, history: int) -> None:
        super().__init__()
        self.factor, self.history = factor, history
        self.high, self.is_low = 1.0, False
        self.falls: tuple[list[float], list[float]] = ([], [])  # The high rate's, then the low's.

    def in_use(self) -> float:
        return self.high * self.factor if self.is_low else self.high

    def record(self, fall: float) -> None:
        falls = self.falls[self.is_low]
        falls[:] = [*falls, fall][-self.history :]

    def change(self) -> None:
        of_high, of_low = self.falls
        if len(of_high) == len(of_low) == self.history:
            p_value = ttest_ind(of_low, of_high, equal_var=False, alternative="greater").pvalue
            if p_value < SIGNIFICANCE or p_value > 1 - SIGNIFICANCE:
                self.high *= self.factor if p_value < SIGNIFICANCE else 1 / self.factor
                self.falls = ([], [])
                return
        self.is_low = not self.is_low

    def get_extra_state(self) -> list[Any]:
        return [self.high, self.is_low, *map(list, self.falls)]

    def set_extra_state(self, state: list[Any]) -> None:
        self.high, self.is_low, of_high, of_low = state
        self.falls = (list(of_high), list(of_low))
