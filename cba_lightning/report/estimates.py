"""Means over seeds, and gains over a baseline that are paired by seed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds. With one seed it has neither a standard deviation nor an interval."""

    mean: float
    deviation: float | None
    seeds: int
    interval: tuple[float, float] | None = None


def estimate(values: Iterable[float]) -> Estimate | None:
    seeds = np.fromiter(values, float)
    if not len(seeds):
        return None
    return Estimate(seeds.mean(), seeds.std(ddof=1) if len(seeds) > 1 else None, len(seeds))


def paired_gain(ours: Mapping[int, float], baseline: Mapping[int, float]) -> Estimate | None:
    """The mean difference over the seeds that both have, with Student's 95% interval."""
    gain = estimate(value - baseline[seed] for seed, value in ours.items() if seed in baseline)
    if gain is None or gain.deviation is None:
        return gain
    # This is `scipy.stats.t.ppf`, whose module takes much longer to import.
    quantile = float(stdtrit(gain.seeds - 1, 0.975))
    half = quantile * gain.deviation / math.sqrt(gain.seeds)
    return Estimate(gain.mean, gain.deviation, gain.seeds, (gain.mean - half, gain.mean + half))
