"""What a reader of the summary must know, and its cells do not show."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from cba_lightning.report.collect import as_setting
from cba_lightning.report.estimates import same_protocol
from cba_lightning.report.grouping import Group, settings_of, varying
from cba_lightning.report.names import Names
from cba_lightning.report.tables import Comparison

# A method's label says these.
_SAID = ("method.name", "cba.enabled")


def unlabelled(groups: Sequence[Group]) -> list[str]:
    """The settings that differ between groups, and that some group's labels leave out."""
    settings = settings_of(groups)
    return [
        key
        for key in varying(settings)
        if key not in _SAID and settings[key][settings[key] != ""].nunique() > 1
        if any(key in g.settings and key not in (*g.rows, *g.columns, *g.variant) for g in groups)
    ]


def summary_notes(comparison: Comparison, names: Names) -> Iterator[str]:
    groups = comparison.groups

    def listed(chosen: Iterable[Group]) -> str:
        return "; ".join(dict.fromkeys(group.row(names) for group in chosen))

    yield from _tuning(groups, names)
    if keys := unlabelled(groups):
        yield f"The runs also differ in {', '.join(map(names.of_setting, keys))}."
    pairs = comparison.baselines.items()
    if apart := listed(g for g, others in pairs if not all(same_protocol(g, b) for b in others)):
        yield f"Not on the same stream as the baseline: {apart}."
    if any(group.settings["data.validation"] != "0" for group in groups):
        yield "With data.validation, held-out training images are scored, not the test set."
    if readout := {group.settings["eval.predict"] for group in groups} - {"null"}:
        yield f"With eval.predict, a readout gives ACC: {', '.join(sorted(readout))}."
    if offline := listed(group for group in groups if not group.runs["strictly_online"].all()):
        yield (
            f"Not strictly online: {offline}. These need task boundaries, and read a task's data "
            "again outside the stream."
        )
    if continued := listed(group for group in groups if "continue_from" in group.settings):
        yield f"Continued from an earlier run, whose cost is not counted: {continued}."
    if mixed := listed(group for group in groups if group.runs["precision_used"].nunique() > 1):
        yield f"Seeds in fp32 and in bf16 are pooled in: {mixed}."


def _tuning(groups: Sequence[Group], names: Names) -> Iterator[str]:
    """Any run of a selected experiment has the record of them all."""
    records: list[dict[str, Any]] = []
    for config in (config for group in groups for config in group.runs["config"]):
        records += (record for record in config.get("tuned", ()) if record not in records)
    searches: dict[str, dict[str, None]] = {}
    for group, record in product(groups, records):
        chosen = record["chosen"].items()
        if record["over"] and all(
            group.settings.get(k) == as_setting(value) for k, value in chosen
        ):
            over = (
                f"{names.of_setting(key)} {_span(tried)}" for key, tried in record["over"].items()
            )
            search = f"{' and '.join(over)}, in {record['trials']} trials"
            searches.setdefault(search, {})[group.name(names)] = None
    for search, methods in searches.items():
        yield f"Tuned on validation images, for {', '.join(methods)}: {search}."


def _span(values: Sequence[Any]) -> str:
    if len(values) > 6 and all(type(value) in (int, float) for value in values):
        return f"from {min(values):.3g} to {max(values):.3g}"
    return f"among {', '.join(map(as_setting, values))}"
