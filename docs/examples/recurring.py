"""A stream in which the same groups of classes come round several times, with other images."""

import numpy as np

from cba_lightning import StreamKind, Stretch


class Recurring(StreamKind):
    def __init__(self, tasks, rounds=3):
        self.groups, self.rounds = tasks, rounds

    def split(self, data, rng):
        group = data.labels * self.groups // len(data.classes)
        turn = rng.integers(self.rounds, size=len(data.labels))
        return [
            Stretch(np.flatnonzero((turn == round_) & (group == number)))
            for round_ in range(self.rounds)
            for number in range(self.groups)
        ]
