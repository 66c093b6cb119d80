"""Means over seeds, and gains over a baseline, paired by seed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.stats import t as student_t

from cba_lightning.config.schema import SETTINGS
from cba_lightning.errors import UserError, suggest
from cba_lightning.report.grouping import Group
from cba_lightning.runs.identity import changes

# Two groups are compared only if they saw the same stream and were scored on the same images.
_PROTOCOL = ("data.fingerprint", *(key for key in SETTINGS if changes(key) == "stream"))


@dataclass(frozen=True)
class Estimate:
    """One seed gives neither a deviation nor an interval."""

    mean: float
    deviation: float | None
    seeds: int
    interval: tuple[float, float] | None = None


def estimate(values: Sequence[float]) -> Estimate | None:
    if not values:
        return None
    return Estimate(fmean(values), stdev(values) if len(values) > 1 else None, len(values))


def paired_gain(ours: dict[int, float], baseline: dict[int, float]) -> Estimate | None:
    """The mean difference over the seeds that both have, with Student's 95% interval."""
    gain = estimate([ours[seed] - baseline[seed] for seed in ours if seed in baseline])
    if gain is None or gain.deviation is None:
        return gain
    half = float(student_t.ppf(0.975, gain.seeds - 1)) * gain.deviation / math.sqrt(gain.seeds)
    return Estimate(gain.mean, gain.deviation, gain.seeds, (gain.mean - half, gain.mean + half))


def find_baselines(groups: Sequence[Group], baseline: str | None) -> dict[Group, list[Group]]:
    """What each group is compared with: the method named, or else itself without CBA.

    Of that method's groups on the same stream, those that differ in the fewest settings are taken.
    """
    candidates = defaultdict(list)
    for group in groups:
        candidates[group.settings["method"], *map(group.settings.get, _PROTOCOL)].append(group)
    methods = sorted({group.settings["method"] for group in groups})
    if baseline is not None and baseline not in methods:
        raise UserError(f"--baseline {baseline} has no runs here. {suggest(baseline, methods)}")

    found = {}
    for group in groups:
        settings = group.settings
        wanted = baseline or settings["method.name"]
        distances = {
            other: sum(other.settings.get(key, value) != value for key, value in settings.items())
            for other in candidates.get((wanted, *map(settings.get, _PROTOCOL)), [])
            if wanted != settings["method"]
            and other.settings["buffer"] in (settings["buffer"], "0")
        }
        nearest = min(distances.values(), default=0)
        found[group] = [other for other, distance in distances.items() if distance == nearest]
    return found
