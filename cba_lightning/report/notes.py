"""The notes under the summary: what its reader must know, and its cells do not show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import pandas as pd

from cba_lightning.evaluation.metrics import METRICS
from cba_lightning.report.baselines import same_stream
from cba_lightning.report.grouping import Group, name_some, settings_of, varying
from cba_lightning.report.measures import MEASURES
from cba_lightning.report.names import METHODS, Names
from cba_lightning.report.protocols import departures
from cba_lightning.report.tables import Comparison
from cba_lightning.report.tuning import tuning_notes, tuning_of_each

# The names of the method and the dataset already tell these.
_IN_THE_NAMES = ("method.name", "cba.enabled", "data.fingerprint")


def unlabelled(groups: Sequence[Group]) -> list[str]:
    """The settings that differ between groups, and that some group's labels leave out."""
    settings = settings_of(groups)
    return [
        key
        for key in varying(settings)
        if key not in _IN_THE_NAMES and settings[key][settings[key] != ""].nunique() > 1
        if any(key in group.settings and key not in group.labelled for group in groups)
    ]


def told_notes(groups: Sequence[Group], names: Names) -> list[str]:
    """What the user has told the report about these groups' versions.

    A method is called what the user typed, unless `--names` has renamed it.
    """
    claims = {claim for group in groups for told in group.of_runs("told") for claim in told}
    return [
        f"The report was told that these versions of {Names(names.own).of_method(method)} are the "
        f"same, and did not check it: {', '.join(versions)}."
        for method, versions in sorted(claims)
    ]


def summary_notes(comparison: Comparison, names: Names) -> Iterator[str]:
    groups = comparison.groups
    yield from tuning_notes(groups, names)
    stated = _stated_settings(groups)
    yield from _departures(groups, stated, names)
    unstated = {key for group in groups for key in group.settings if key not in stated[group]}
    if keys := [key for key in unlabelled(groups) if key in unstated]:
        yield f"The runs also differ in {', '.join(map(names.of_setting, keys))}."
    yield from _repeats(comparison, names)
    yield from dict.fromkeys(paper.to_beat for paper in comparison.papers.values() if paper.to_beat)
    if any(group.settings["data.validation"] != "0" for group in groups):
        yield "With data.validation, held-out training images are scored, not the test set."
    if readouts := {group.settings["eval.predict"] for group in groups} - {"null"}:
        yield f"With eval.predict, a readout gives ACC: {', '.join(sorted(readouts))}."

    caveats = {
        "Named after a built-in method, but run with another method._target_: {}.": [
            group
            for group in groups
            if _borrows_its_name(group) and "method._target_" not in group.labelled
        ],
        "Not on the same stream as the baseline: {}.": [
            group
            for group, baselines in comparison.baselines.items()
            if not all(same_stream(group, baseline) for baseline in baselines)
        ],
        "With another buffer size than the baseline: {}.": [
            group
            for group, baselines in comparison.baselines.items()
            if any(other.settings["buffer"] != group.settings["buffer"] for other in baselines)
        ],
        "Not strictly online: {}. These need task boundaries, and read a task's data again "
        "outside the stream.": [
            group for group in groups if not all(group.of_runs("strictly_online"))
        ],
        "Continued from an earlier run, whose cost is not counted: {}.": [
            group for group in groups if "continue_from" in group.settings
        ],
        "Seeds in fp32 and in bf16 are pooled in: {}.": [
            group for group in groups if len(set(group.of_runs("precision_used"))) > 1
        ],
    }
    for sentence, concerned in caveats.items():
        if concerned:
            yield sentence.format(name_some(concerned, groups, names))


def _borrows_its_name(group: Group) -> bool:
    """Whether its class is not from the file of the built-in method whose name it has."""
    name, target = group.settings["method.name"], group.settings["method._target_"]
    file = "bounds" if name in ("sgd", "joint") else name
    return name in METHODS and not target.startswith(f"cba_lightning.methods.{file}.")


def _stated_settings(groups: Sequence[Group]) -> dict[Group, set[str]]:
    """For each group, the settings whose values are in its labels or in the note on its tuning."""
    stated = {group: group.labelled for group in groups}
    for group, tuning in tuning_of_each(groups).items():
        stated[group].update(tuning.over)
    return stated


def _departures(
    groups: Sequence[Group], stated: Mapping[Group, set[str]], names: Names
) -> Iterator[str]:
    """A sentence for each way of departing from a protocol that is not stated already."""
    departing = defaultdict(list)
    for group in groups:
        if keys := [key for key in departures(group) if key not in stated[group]]:
            settings = names.describe(group.settings, keys)
            departing[group.settings["protocol"], settings].append(group)
    for (protocol, settings), concerned in departing.items():
        alike = [group for group in groups if group.settings["protocol"] == protocol]
        who = name_some(concerned, alike, names)
        yield f"Departures from protocol={protocol}, for {who}: {settings}."


def _repeats(comparison: Comparison, names: Names) -> Iterator[str]:
    """A sentence for each seed that was run more than once, with different scores."""
    metrics = [name for name in comparison.measures if name in METRICS]
    for group in comparison.groups:
        for seed in compress(group.runs.index, group.of_runs("repeats")):
            if disagreements := [*_disagreements(group.runs.loc[seed], metrics)]:
                yield (
                    f"Seed {seed} of {name_some([group], comparison.groups, names)} was run more "
                    f"than once, with different scores. The table has {', '.join(disagreements)}."
                )


def _disagreements(run: pd.Series, metrics: Sequence[str]) -> Iterator[str]:
    for name in run[metrics].dropna().index:
        counted = f"{run[name]:.2f}"
        others = {f"{scores[name]:.2f}" for scores in run["repeats"] if name in scores} - {counted}
        if others:
            yield f"{MEASURES[name].title} {counted} and not {' or '.join(sorted(others))}"
