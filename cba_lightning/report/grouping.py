"""Pools runs that differ in their seed alone, and gives each pool a row and a column of its own."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cba_lightning.config.schema import PARTS
from cba_lightning.datasets.names import natural_key
from cba_lightning.errors import UserError, suggest
from cba_lightning.report.collect import Run, Settings, as_setting
from cba_lightning.runs.identity import ADDED

DEFAULT_ROWS = ("method",)
# Settings of the stream that make columns, each with the value that goes without saying.
PLAIN_STREAM = {
    "stream.name": "classes",
    "stream.blur": "0",
    "stream.imbalance": "1",
    "data.validation": "0",
}
DEFAULT_COLUMNS = ("data", *PLAIN_STREAM, "buffer")
# The label of the method already says these.
_IN_LABEL = {"method.name", "cba.enabled"}
# As in the paper's tables. Any other method follows them, by name.
_BASELINES = ["er", "der", "rar", "clser"]


@dataclass(eq=False)
class Group:
    settings: Settings
    runs: list[Run]
    row: str = ""
    column: str = ""
    variant: str = ""  # What sets it apart beyond the rows' and columns' own settings.
    unsaid: Settings = field(default_factory=dict)  # The same, where it has the usual value.

    @property
    def name(self) -> str:
        return self.settings["method"] + self.variant

    def values(self, figure: str) -> dict[int, float]:
        """By seed, where the figure is defined."""
        pairs = ((run.seed, run.figures.get(figure)) for run in self.runs)
        return {seed: value for seed, value in pairs if value is not None}

    def readout(self, name: str, figure: str = "acc") -> dict[int, float]:
        """A readout's figure by seed, where it is defined."""
        pairs = ((run.seed, run.readouts[name][figure]) for run in self.runs)
        return {seed: value for seed, value in pairs if value is not None}

    def final_by_task(self) -> list[tuple[float, ...]]:
        """For each task, every run's final accuracy on it."""
        return list(zip(*(run.matrix[-1] for run in self.runs), strict=True))


def list_devices(groups: Iterable[Group]) -> str:
    return "; ".join(sorted({run.device for group in groups for run in group.runs}))


def select(runs: list[Run], conditions: Sequence[str]) -> list[Run]:
    """The runs that meet every `setting=value,value`."""
    known = {"seed"}.union(*(run.settings for run in runs))
    for condition in conditions:
        key, equals, wanted = condition.partition("=")
        if not equals:
            raise UserError(f"--where {condition} is not of the form setting=value,value.")
        key = _resolve("--where", key, known)
        values = {wanted, *wanted.split(",")}
        numbers = set(map(_number, values)) - {None}
        runs = [
            run
            for run in runs
            if (value := str(run.seed) if key == "seed" else run.settings.get(key, "")) in values
            or _number(value) in numbers
        ]
    return runs


def pool(runs: Iterable[Run]) -> list[Group]:
    def merge(groups: Iterable[Group]) -> list[Group]:
        merged: dict[frozenset[tuple[str, str]], Group] = {}
        for group in groups:
            key = frozenset(group.settings.items())
            merged.setdefault(key, Group(group.settings, [])).runs += group.runs
        return list(merged.values())

    groups = merge(Group(run.settings, [run]) for run in runs)
    # `stream.class_order=3 seed=3` is the order that `stream.class_order=seed` gives.
    following = defaultdict(list)
    for group in groups:
        if all(group.settings["stream.class_order"] in ("seed", str(r.seed)) for r in group.runs):
            following[frozenset((group.settings | {"stream.class_order": "seed"}).items())].append(
                group
            )
    for settings, members in following.items():
        for group in members if len(members) > 1 else ():  # One alone keeps the label it was given.
            group.settings = dict(settings)
    groups = merge(groups)
    for group in groups:
        group.runs = sorted({run.seed: run for run in group.runs}.values(), key=lambda r: r.seed)
    return groups


def arrange(
    groups: list[Group], rows: Sequence[str] | None, columns: Sequence[str] | None
) -> list[Group]:
    """Label and sort the groups. What else differs within a column is added to the row's label."""
    known = set().union(*(group.settings for group in groups))
    rows = rows and [_resolve("--rows", key, known) for key in rows]
    columns = columns and [_resolve("--columns", key, known) for key in columns]
    rows = rows or [key for key in DEFAULT_ROWS if key not in (columns or ())] or ["buffer"]
    columns = columns or [key for key in DEFAULT_COLUMNS if key not in rows]
    if "method" not in [*rows, *columns]:
        rows = ["method", *rows]

    by_column = defaultdict(list)
    for group in groups:
        group.column = describe(group.settings, columns, hide_plain=True)
        by_column[group.column].append(group)
    extra = sorted(set().union(*map(differing, by_column.values())) - {*rows, *columns})
    usual = _usual_values(groups, extra)
    for group in groups:
        keys = [key for key in extra if _applies(key, group, groups)]
        group.unsaid = {
            key: usual[key] for key in keys if (key, group.settings.get(key)) in usual.items()
        }
        variant = describe(group.settings, [key for key in keys if key not in group.unsaid])
        group.variant = f" ({variant})" if variant else ""
        group.row = describe(group.settings, rows) + group.variant

    def order(group: Group) -> list[Any]:
        return [_sort_key(key, group.settings.get(key, "")) for key in [*columns, *rows, *extra]]

    return sorted(groups, key=order)


def differing(groups: Sequence[Group]) -> set[str]:
    """The settings with several values. A method's own are compared within that method."""
    values = defaultdict(set)
    for group in groups:
        for key, value in group.settings.items():
            scope = group.settings["method.name"] if key.startswith("method.") else None
            values[key, scope].add(value)
    keys = {key for (key, _), seen in values.items() if len(seen) > 1}
    # A setting that only some runs of one kind have, such as an argument given with a `+`.
    kinds = defaultdict(list)
    for group in groups:
        for part in PARTS:
            own = {key for key in group.settings if key.startswith(part + ".")}
            kinds[part, *map(group.settings.get, (f"{part}.name", f"{part}._target_"))].append(own)
    for owned in kinds.values():
        keys |= set.union(*owned) - set.intersection(*owned)
    return {key for key in keys - _IN_LABEL if not _follows_from_name(key, groups)} - {"method"}


def describe(settings: Settings, keys: Iterable[str], hide_plain: bool = False) -> str:
    parts = []
    for key in keys:
        value = settings.get(key)
        if value is None or (hide_plain and PLAIN_STREAM.get(key) == value):
            continue
        parts.append(value if key in ("method", "data") else f"{key.removesuffix('.name')}={value}")
    return ", ".join(parts)


def _usual_values(groups: Sequence[Group], keys: Sequence[str]) -> Settings:
    """Values that a note says once, and no label does: the paper's own, or those of most groups."""
    counts = Counter(item for group in groups for item in group.settings.items())
    usual = {key: value for (key, value), n in counts.items() if 3 * n > 2 * len(groups)}
    usual |= {key: as_setting(value) for key, value in ADDED.items()} | {"version": "newest"}
    return {key: value for key, value in usual.items() if key in keys}


def _follows_from_name(key: str, groups: Sequence[Group]) -> bool:
    part, _, leaf = key.partition(".")
    name = "data" if part == "data" else f"{part}.name"
    if leaf not in ("_target_", "depth", "model", "fingerprint"):
        return False
    pairs = {(group.settings.get(name), group.settings.get(key)) for group in groups}
    return len(pairs) == len(dict(pairs))


def _applies(key: str, group: Group, groups: Sequence[Group]) -> bool:
    """A method's setting labels only the methods in which it varies."""
    if not key.startswith("method."):
        return True
    kin = (g for g in groups if g.settings["method.name"] == group.settings["method.name"])
    return any(other.settings.get(key) != group.settings.get(key) for other in kin)


def _resolve(flag: str, key: str, known: set[str]) -> str:
    for name in (key, f"{key}.name", key.removesuffix(".name")):
        if name in known:
            return name
    raise UserError(f"{flag}: these runs have no setting {key}. {suggest(key, sorted(known))}")


def _number(text: str) -> float | None:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?)([kK]?)", text)
    return round(float(match[1]) * (1000 if match[2] else 1), 12) if match else None


def _sort_key(key: str, value: str) -> tuple[float, list[Any]]:
    if key == "method":
        base = value.removesuffix("_cba")
        rank = _BASELINES.index(base) if base in _BASELINES else len(_BASELINES)
        return rank, natural_key(value)
    if (key, value) == ("buffer", "0"):
        return math.inf, []  # The bounds come after the methods that they bound.
    return _number(value) or 0, natural_key(value)
