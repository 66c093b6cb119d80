"""A buffer policy of one's own: each class keeps its latest images, in equally many slots."""

from collections import Counter

import numpy as np

from cba_lightning import Offer, Policy


class Ring(Policy):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.seen: Counter[int] = Counter()

    def slots(self, offer: Offer) -> np.ndarray:
        quota, slots = len(offer.held) // self.classes, []
        for label in offer.labels.tolist():
            slots.append(label * quota + self.seen[label] % quota if quota else -1)
            self.seen[label] += 1
        return np.array(slots)

    # With these two, a stopped run resumes exactly.
    def get_extra_state(self) -> dict[int, int]:
        return dict(self.seen)

    def set_extra_state(self, state: dict[int, int]) -> None:
        self.seen = Counter(state)
