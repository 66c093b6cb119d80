"""ASER (Shim et al., 2021), in its mean variant and in the form of Mai et al.'s survey.

We follow the survey's code, with its two extra passes that only move BatchNorm's running
statistics. Each step passes up to four times `per_class` images of each class, without gradients.

An image's Shapley value is what it adds to a nearest-neighbour vote on a judge's label. An *item*
is a buffer slot, or the number of slots plus a row of the stream batch.

J: judges; N: candidates; D: features.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Method, Outputs, Terms, cross_entropies
from cba_lightning.contract.step import Batch, Step
from cba_lightning.contract.traits import Traits
from cba_lightning.datasets.images import ImageSet
from cba_lightning.datasets.pixels.origin import concatenated
from cba_lightning.memory.policies import REJECT, Offer, Policy


@dataclass(eq=False)
class ASER(Method):
    traits = Traits(capture="once", maskable=True)

    neighbours: int = setting(3, "neighbours in the vote that the values are for", least=1)
    per_class: int = setting(2, "slots of each class in a balanced sample", least=1)

    def build_policy(self) -> Policy:
        return MostValuableStay(self.values, self.per_class, self.context.classes)

    @torch.no_grad()
    def batches(self, step: Step) -> Batches:
        # As in the authors' code, two extra passes do nothing but move BatchNorm's statistics.
        stream = step.stream()
        self.model.features(stream.images)
        if (draw := self._choose_replay(step)) is None:
            return {"joined": stream}
        self.model.features(draw.images)
        return {"joined": draw.join(stream)}

    def _choose_replay(self, step: Step) -> Batch | None:
        if self.buffer.offered <= self.buffer.capacity or not len(self.buffer):
            return step.draw()
        candidates, scores = self.replay_scores(step)
        return step.read(candidates[np.argsort(-scores, kind="stable")[: step.draw_size]])

    def replay_scores(self, step: Step) -> tuple[np.ndarray, np.ndarray]:
        """Some slots, and how far each helps other stored images and contradicts the new ones."""
        held = self.buffer.held_labels().copy()
        candidates = balanced_sample(held, self.per_class, step.rng)
        held[candidates] = -1
        stored = balanced_sample(held, self.per_class, step.rng)
        judges = np.r_[stored, len(held) + np.arange(len(step.host_labels))]
        values = self.values(step.images, step.host_labels, judges, candidates)
        to_stored, to_stream = np.split(values, [len(stored)])
        return candidates, to_stored.sum(axis=0) / max(len(stored), 1) - to_stream.mean(axis=0)

    def values(
        self, images: Tensor, labels: np.ndarray, judges: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        """The values (J, N) of items to other items, given the stream's images and labels."""
        held = self.buffer.held_labels()
        items = np.unique(np.r_[judges, candidates, len(held) + np.arange(len(labels))])
        pixels = concatenated([self.buffer.read(items[: -len(labels)])["images"], images])
        labels = np.r_[held, labels][items]
        features = self.model.features_of(ImageSet.of(pixels, labels)).cpu().numpy()
        j, n = items.searchsorted(judges), items.searchsorted(candidates)
        return shapley_values(features[j], labels[j], features[n], labels[n], self.neighbours)

    def loss(self, outputs: Outputs) -> Terms:
        return cross_entropies(outputs)


class MostValuableStay(Policy):
    """Once the buffer is full, new images compete with some stored ones by their total value."""

    def __init__(self, values: Callable[..., np.ndarray], per_class: int, classes: int) -> None:
        super().__init__()
        self.values, self.per_class, self.classes = values, per_class, classes

    def slots(self, offer: Offer) -> np.ndarray:
        labels, held, rng = offer.labels, offer.held.copy(), offer.rng
        size, slots = len(held), np.full(len(labels), REJECT)
        empty = np.flatnonzero(held < 0)[: len(labels)]
        filling, competing = np.split(np.arange(len(labels)), [len(empty)])
        item_in = np.arange(size)
        slots[filling], held[empty], item_in[empty] = empty, labels[filling], size + filling
        if not len(competing):
            return slots

        few = rng.uniform(0, 1 / self.classes) * size
        rare = competing[np.bincount(held, minlength=self.classes)[labels[competing]] < few]
        sample = balanced_sample(held, self.per_class, rng)
        others = np.setdiff1d(np.arange(size), sample)
        stored = rng.choice(others, min(self.per_class * self.classes, len(others)), replace=False)
        judges = np.r_[item_in[sample], size + rare]
        candidates = np.r_[item_in[stored], size + competing]
        totals = self.values(offer.fields["images"], labels, judges, candidates).sum(axis=0)

        kept, dropped = np.split(np.argsort(-totals, kind="stable"), [len(stored)])
        entering = competing[kept[kept >= len(stored)] - len(stored)]
        slots[entering] = stored[dropped[dropped < len(stored)]]
        return slots


def balanced_sample(held: np.ndarray, per_class: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `per_class` random slots of each class. `held` has each slot's label, or -1."""
    shuffled = rng.permutation(np.flatnonzero(held >= 0))
    slots = shuffled[np.argsort(held[shuffled], kind="stable")]
    place_in_class = np.arange(len(slots)) - held[slots].searchsorted(held[slots])
    return slots[place_in_class < per_class]


def shapley_values(
    judges: np.ndarray,
    judge_labels: np.ndarray,
    candidates: np.ndarray,
    candidate_labels: np.ndarray,
    neighbours: int,
) -> np.ndarray:
    """The value (J, N) of each of the candidates (N, D) to each of the judges (J, D)."""
    order = cdist(judges, candidates).argsort(axis=1, kind="stable")
    agrees = (candidate_labels[order] == judge_labels[:, None]).astype(float)
    # Each rank adds a difference to the next rank's value, from the farthest to the nearest.
    divisors = np.r_[np.maximum(np.arange(1, len(candidates)), neighbours), len(candidates)]
    differences = -np.diff(agrees, axis=1, append=0) / divisors
    by_rank = differences[:, ::-1].cumsum(axis=1)[:, ::-1]
    return np.take_along_axis(by_rank, order.argsort(axis=1), axis=1)
