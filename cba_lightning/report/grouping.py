"""Pools runs that differ in their seed alone, and gives each pool a row and a column of its own."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from cba_lightning.common.errors import UserError, suggest
from cba_lightning.datasets.names import natural_key
from cba_lightning.report.collect import as_setting, settings_as_text
from cba_lightning.report.names import METHODS, Names
from cba_lightning.report.repeats import count_once
from cba_lightning.runs.identity import changes

# These settings always make columns. A heading leaves a setting out if it has the value given here.
USUAL_VALUES = {
    "data.published_split": "null",
    "data.partial": "false",
    "protocol": "cba",
    "stream.name": "classes",
    "stream.blur": "0",
    "stream.imbalance": "1",
    "data.validation": "0",
}
DEFAULT_COLUMNS = ("data", *USUAL_VALUES, "buffer")
# These say how a stream is read, and not what it holds. Runs that differ in them share a column.
_BUDGET = ("stream.batch_size", "stream.epochs", "stream.updates", "stream.drop_last")
_ORDER = "stream.class_order"
# These only add readouts beside a run's results, as `rescore` does, so they make no further row.
_FURTHER_READOUTS = ["eval.readouts", "eval.readouts_each_task"]


@dataclass(eq=False)
class Group:
    """Runs that differ in nothing but the seed.

    Attributes:
        settings: Their settings, as they are typed.
        runs: Their rows of the frame, indexed by seed.
        rows: The settings that name the group's row.
        columns: The settings that name its column.
        variant: The further settings that tell it from other groups of its row, in any column.
        rank: Where its row stands in a table, counted from the top.
    """

    settings: dict[str, str]
    runs: pd.DataFrame
    rows: Sequence[str] = ("method",)
    columns: Sequence[str] = ()
    variant: Sequence[str] = ()
    rank: int = 0

    @property
    def config(self) -> dict[str, Any]:
        return self.of_runs("config")[0]

    @property
    def labelled(self) -> set[str]:
        """The settings that its labels show."""
        return {*self.rows, *self.columns, *self.variant}

    @cached_property
    def task_settings(self) -> str:
        """A text that groups share only if they learn the same tasks from the same images."""
        return str(sorted(pair for pair in self.settings.items() if _defines_tasks(pair[0])))

    def row(self, names: Names, keys: Sequence[str] = (), without: str = "") -> str:
        variant = names.describe(self.settings, [key for key in self.variant if key != without])
        return names.describe(self.settings, keys or self.rows) + (variant and f" ({variant})")

    def name(self, names: Names) -> str:
        return self.row(names, ["method"])

    def column(self, names: Names, without: str = "") -> str:
        keys = (key for key in self.columns if USUAL_VALUES.get(key) != self.settings.get(key))
        return names.describe(self.settings, [key for key in keys if key != without])

    def values(self, measure: str) -> pd.Series:
        """The measure's value for each seed that has one."""
        return pd.Series(self.by_seed(measure), dtype=float)

    def by_seed(self, measure: str) -> dict[int, float]:
        pairs = zip(self.runs.index, self.of_runs(measure), strict=False)
        return {seed: value for seed, value in pairs if not math.isnan(value)}

    def of_runs(self, column: str) -> list[Any]:
        """A column of `runs` as a list, which is empty if there is no such column."""
        return self._lists.get(column, [])

    @cached_property
    def _lists(self) -> dict[str, list[Any]]:
        """A report reads thousands of columns, and pandas would take most of its time for that."""
        return dict(zip(self.runs.columns, self.runs.to_numpy().T.tolist(), strict=True))

    @property
    def readout_measures(self) -> list[str]:
        """Such as "readouts/kernel/acc", for each readout that some seed has."""
        return [key for key in self._lists if key.startswith("readouts/") and self.by_seed(key)]

    @property
    def tasks(self) -> int:
        """How many tasks are scored. On Si-Blurry, some seeds may have fewer."""
        return max(len(matrix[-1]) for matrix in self.of_runs("accuracy_matrix"))

    @property
    def domains(self) -> list[str]:
        """A name for each task, if it is scored by domain and all seeds have one order."""
        order, *others = set(self.of_runs("domains"))
        return [] if others else list(order)

    def final_by_task(self) -> pd.DataFrame:
        """A row for each seed, and a column for each task."""
        return pd.DataFrame([matrix[-1] for matrix in self.runs["accuracy_matrix"]])


def defines_benchmark(key: str) -> bool:
    """Whether the setting is part of the problem that a method is given, and not of its answer."""
    return key.partition(".")[0] in ("data", "buffer") or changes(key) == "stream"


def _defines_tasks(key: str) -> bool:
    return defines_benchmark(key) and key not in ("buffer", *_BUDGET)


def list_devices(groups: Iterable[Group]) -> str:
    devices: set[str] = set()
    for group in groups:
        pairs = zip(group.of_runs("device"), group.of_runs("precision_used"), strict=True)
        devices.update(map(", ".join, pairs))
    return "; ".join(sorted(devices))


def name_some(some: Sequence[Group], groups: Sequence[Group], names: Names) -> str:
    """Describe `some` of the `groups`, and no others, by whole rows, whole columns or cells."""
    others = [group for group in groups if group not in some]
    other_rows = {group.row(names) for group in others}
    other_columns = {group.column(names) for group in others}
    words = []
    for group in some:
        row, column = group.row(names), group.column(names)
        if row not in other_rows:
            words.append(row)
        else:
            words.append(f"{row if column in other_columns else 'all'} on {column}")
    return "; ".join(dict.fromkeys(words))


def where(runs: pd.DataFrame, conditions: Sequence[str]) -> pd.DataFrame:
    """The runs that meet every condition, each of the form `setting=value,value`."""
    for condition in conditions:
        key, equals, wanted = condition.partition("=")
        if not equals:
            raise UserError(f"--where {condition} is not of the form setting=value,value.")
        texts = settings_as_text(runs).join(
            runs[["seed", "data.name", "data.root"]].map(as_setting)
        )
        found, values = texts[_resolve("--where", key, texts)], {wanted, *wanted.split(",")}
        numbers = set(map(as_number, values)) - {None}
        matches = found.isin(values) | found.map(as_number).isin(numbers)
        if key == "data":  # `data=folder` is what the user typed to train on any folder.
            matches |= texts["data.name"].isin(values)
        runs = runs[matches]
    return runs


def pool(runs: pd.DataFrame) -> list[Group]:
    """Gather the runs that differ in nothing but the seed."""
    if runs.empty:
        return []
    texts = settings_as_text(runs).drop(columns=_FURTHER_READOUTS)
    # `stream.class_order=3 seed=3` is the order that `stream.class_order=seed` gives.
    follows = (texts[_ORDER] == "seed") | (texts[_ORDER] == runs["seed"].map(str))
    follows = follows.groupby(_numbered(texts)).transform("all")
    spellings = texts[_ORDER].where(follows).groupby(_numbered(texts.drop(columns=_ORDER)))
    texts.loc[follows & (spellings.transform("nunique") > 1), _ORDER] = "seed"
    return [
        Group(
            {key: value for key, value in texts.loc[own.index[0]].items() if value},
            _one_for_each_seed(own).set_index("seed").sort_index(),
        )
        for _, own in runs.groupby(_numbered(texts))
    ]


def _one_for_each_seed(runs: pd.DataFrame) -> pd.DataFrame:
    """A seed may come twice, as when it was run again with further readouts."""
    if runs["seed"].is_unique:
        return runs
    counted = [count_once(alike.to_dict("records")) for _, alike in runs.groupby("seed")]
    return pd.DataFrame(counted, dtype=object).astype(runs.dtypes).copy()


def arrange(
    groups: list[Group],
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    order: Sequence[str] = (),
) -> list[Group]:
    """Label and sort the groups. The methods in `order` come first."""
    settings = settings_of(groups)
    rows = rows and [_resolve("--rows", key, settings) for key in rows]
    columns = columns and [_resolve("--columns", key, settings) for key in columns]
    rows = rows or (["buffer"] if "method" in (columns or ()) else ["method"])
    default_columns = [key for key in DEFAULT_COLUMNS if key not in rows]
    if "method" not in [*rows, *(columns or default_columns)]:
        rows = ["method", *rows]
    for name in set(order).difference(settings["method"]):
        raise UserError(f"--order: {name} has no runs here. {suggest(name, settings['method'])}")

    for _, alike in settings.groupby([key for key in ("data", *USUAL_VALUES) if key in settings]):
        keys = columns or _with_further_columns(default_columns, alike, rows)
        for index in alike.index:
            groups[index].rows, groups[index].columns = rows, keys

    settings["column"] = [group.column(Names()) for group in groups]
    for _, row in settings.groupby(list(rows)):
        variant = varying(row, within=["column"])
        # A label shows how a run was scored only if nothing else tells the run apart.
        fewer = [key for key in variant if changes(key) != "scoring" or key == "eval.predict"]
        if not row.duplicated(["column", *fewer]).any():
            variant = fewer
        for index in row.index:
            groups[index].variant = variant

    # Methods that never have a buffer, such as the bounds, come after those that they bound.
    with_buffer = settings["method"][settings["buffer"] != "0"]
    is_zero_last = not settings["method"][settings["buffer"] == "0"].isin(with_buffer).any()

    def place(group: Group, keys: Sequence[str]) -> list[Any]:
        values = ((key, group.settings.get(key, "")) for key in [*keys, *group.variant])
        return [_sort_key(key, value, order, is_zero_last) for key, value in values]

    for rank, group in enumerate(sorted(groups, key=lambda group: place(group, rows))):
        group.rank = rank
    return sorted(groups, key=lambda group: place(group, [*group.columns, *rows]))


def _with_further_columns(
    columns: Sequence[str], settings: pd.DataFrame, rows: Sequence[str]
) -> list[str]:
    """`columns`, and the settings that give these runs of one dataset other tasks or images."""
    further = [key for key in varying(settings) if _defines_tasks(key) and key not in rows]
    # A fingerprint means nothing to a reader, so it is shown only if no setting explains it.
    explaining = [key for key in settings if key.startswith("data.") and key != "data.fingerprint"]
    if "data.fingerprint" not in varying(settings, within=explaining):
        further = [key for key in further if key != "data.fingerprint"]
    return sorted([*columns, *further], key=lambda key: key == "buffer")


def settings_of(groups: Sequence[Group]) -> pd.DataFrame:
    return pd.DataFrame([group.settings for group in groups], dtype=object).fillna("")


def varying(settings: pd.DataFrame, within: Sequence[str] = ()) -> list[str]:
    """The settings with several values among rows that agree in `within`.

    A part's arguments are compared only where its name is the same.
    """
    found = []
    for key in settings.columns[settings.nunique() > 1].difference([*within]):
        part = key.partition(".")[0]
        name = f"{part}.name" if f"{part}.name" in settings else part
        scope = {*within, name}.intersection(settings) - {key}
        if not scope or settings.groupby(list(scope))[key].nunique().max() > 1:
            found.append(key)
    return found


def as_number(text: str) -> float | None:
    match = re.fullmatch(r"(-?\d*\.?\d+(?:e[-+]?\d+)?)([kK]?)", text)
    return float(f"{float(match[1]) * (1000 if match[2] else 1):.12g}") if match else None


def _numbered(texts: pd.DataFrame) -> pd.Series:
    """A number for each row, which equal rows share."""
    return texts.groupby(list(texts), sort=False).ngroup()


def _resolve(flag: str, key: str, settings: pd.DataFrame) -> str:
    for name in (key, f"{key}.name", key.removesuffix(".name")):
        if name in settings:
            return name
    raise UserError(f"{flag}: these runs have no setting {key}. {suggest(key, sorted(settings))}")


def _sort_key(
    key: str, value: str, order: Sequence[str], is_zero_last: bool
) -> tuple[float, list[Any]]:
    if key == "method":
        ranked, base = [*order, *METHODS], value.removesuffix("_cba")
        name = value if value in order else base
        # A user's methods come after the built-in ones, but before the bounds.
        rank = ranked.index(name) if name in ranked else ranked.index("sgd", len(order)) - 0.5
        return rank, natural_key(value)
    if (key, value) == ("buffer", "0") and is_zero_last:
        return math.inf, []
    return as_number(value) or 0, natural_key(value)
