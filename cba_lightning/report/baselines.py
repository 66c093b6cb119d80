"""Finds the baseline that each group's gain is measured against."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cba_lightning.common.errors import UserError
from cba_lightning.config.schema import SETTINGS
from cba_lightning.report.grouping import Group
from cba_lightning.report.names import Names
from cba_lightning.runs.identity import changes

# Whatever is asked for, two groups are compared only if they were scored on the same images.
_DATA = [
    "data.fingerprint",
    *(key for key in SETTINGS if key.startswith("data.") and changes(key) == "stream"),
]
_TYPED = Names()


def baselines_without_cba(groups: Sequence[Group]) -> dict[Group, list[Group]]:
    """For each group with CBA, its method without CBA, in the same version, buffer and stream."""
    candidates = defaultdict(list)
    for group in groups:
        settings = group.settings
        candidates[settings["method"], settings["version"], settings["buffer"]].append(group)
    found = {}
    for group in groups:
        settings = group.settings
        if settings["method"] != settings["method.name"]:
            others = candidates[settings["method.name"], settings["version"], settings["buffer"]]
            found[group] = _nearest(group, [one for one in others if same_stream(group, one)])
    return found


def named_baselines(groups: Sequence[Group], name: str, names: Names) -> dict[Group, list[Group]]:
    """For each other group, the one that it is compared with in the row or the method `name`."""
    named = _in_row(groups, name, names) or [g for g in groups if g.settings["method"] == name]
    if not named:
        raise UserError(f"--baseline {name} is not a row of this table. {_choose(groups, names)}")
    found = {}
    for group in (group for group in groups if group not in named):
        found[group] = _nearest(group, _comparable(group, named))
        if len(found[group]) > 1:
            raise UserError(
                f"--baseline {name} is ambiguous: several of its rows are equally close to "
                f"{group.name(names)}. {_choose(found[group], names)}"
            )
    return found


def same_stream(one: Group, other: Group) -> bool:
    """Whether they saw the same stream in the same way, and were scored on the same images."""
    keys = {*_DATA, *(key for key in one.settings | other.settings if changes(key) == "stream")}
    return all(one.settings.get(key) == other.settings.get(key) for key in keys)


def _in_row(groups: Sequence[Group], label: str, names: Names) -> list[Group]:
    """The groups of the row that has this label in the terminal, in a CSV file or in print."""
    spellings = (_TYPED, Names(names.own), names)
    row = [group for group in groups if label in map(group.row, spellings)]
    if len({group.row(_TYPED) for group in row}) > 1:
        raise UserError(f"--baseline {label} is ambiguous. {_choose(row, names)}")
    return row


def _choose(groups: Iterable[Group], names: Names) -> str:
    labels = dict.fromkeys(group.row(names) for group in groups)
    return "Give one of these labels, in quotes:\n  " + "\n  ".join(labels)


def _comparable(group: Group, candidates: Sequence[Group]) -> list[Group]:
    """Those with the group's stream and buffer, or else in its column, or else without a buffer."""
    settings, column = group.settings, group.column(_TYPED)
    on_data = [c for c in candidates if all(c.settings.get(k) == settings.get(k) for k in _DATA)]
    on_stream = [other for other in on_data if same_stream(group, other)]
    return (
        [other for other in on_stream if other.settings["buffer"] == settings["buffer"]]
        or [other for other in on_data if other.column(_TYPED) == column]
        or [other for other in on_stream if other.settings["buffer"] == "0"]
    )


def _nearest(group: Group, candidates: Sequence[Group]) -> list[Group]:
    """The candidates that differ from the group in the fewest settings."""
    distances = {
        other: sum(other.settings.get(key, value) != value for key, value in group.settings.items())
        for other in candidates
    }
    least = min(distances.values(), default=0)
    return [other for other, distance in distances.items() if distance == least]
