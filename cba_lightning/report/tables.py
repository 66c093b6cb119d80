"""What the tables hold, apart from any file format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from cba_lightning.evaluation import metrics as evaluation
from cba_lightning.report.estimates import Estimate, estimate, paired_gain, same_protocol
from cba_lightning.report.grouping import PLAIN_STREAM, Group, describe, differing, list_devices
from cba_lightning.report.published import published


@dataclass(frozen=True)
class Measure:
    title: str
    best: Callable[[Iterable[float]], float] | None = max
    decimals: int = 2
    spread: bool = True


METRICS = {
    name: Measure(metric.title[0].upper() + metric.title[1:], metric.best)
    for name, metric in evaluation.METRICS.items()
}
_COSTS = {
    "seconds_per_task": Measure("Seconds per task", min),
    "peak_memory_mb": Measure("Peak MB", min, decimals=0, spread=False),
    "parameters": Measure("Parameters", None, decimals=0, spread=False),
    "forward": Measure("Images forward", None, decimals=0, spread=False),
    "backward": Measure("Images backward", None, decimals=0, spread=False),
}

Column = tuple[str, Measure]  # the runs' setting, and what is measured


@dataclass(frozen=True)
class Cell:
    value: Estimate
    published: float | None = None


@dataclass(frozen=True)
class Row:
    label: str
    baseline: str | None = None  # Set in a row of gains.


@dataclass
class Table:
    name: str
    title: str
    notes: list[str] = field(default_factory=list)
    columns: dict[Column, None] = field(default_factory=dict)
    rows: dict[Row, dict[Column, Cell]] = field(default_factory=lambda: defaultdict(dict))

    def put(
        self, row: Row, column: Column, value: Estimate | None, paper: float | None = None
    ) -> None:
        if value is not None:
            self.columns[column] = None
            self.rows[row][column] = Cell(value, paper)

    def ordered_rows(self) -> list[Row]:
        """Each row of gains directly under the row that it belongs to."""
        place = {label: i for i, label in enumerate(dict.fromkeys(row.label for row in self.rows))}
        return sorted(self.rows, key=lambda row: (place[row.label], row.baseline is not None))

    def best_values(self) -> dict[Column, float]:
        """For each column that has a best, and more than one value to choose from."""
        means = defaultdict(list)
        for row, cells in self.rows.items():
            for column, cell in cells.items():
                if row.baseline is None:
                    means[column].append(cell.value.mean)
        return {
            column: column[1].best(values)
            for column, values in means.items()
            if column[1].best and len(values) > 1
        }


def by_column(groups: Iterable[Group]) -> dict[str, list[Group]]:
    columns = defaultdict(list)
    for group in groups:
        columns[group.column].append(group)
    return columns


def build_tables(
    groups: Sequence[Group], baselines: dict[Group, list[Group]], metrics: Sequence[str]
) -> list[Table]:
    tables = [_summary(groups, baselines, metrics)]
    for number, (column, members) in enumerate(by_column(groups).items(), start=1):
        tables += [
            _per_task(Table(f"tasks-{number}", f"Final accuracy on each task: {column}"), members),
            _readouts(Table(f"readouts-{number}", f"Readouts: {column}"), members),
            _cost(Table(f"cost-{number}", f"Cost: {column}"), members),
        ]
    return [table for table in tables if table.rows]


def _summary(
    groups: Sequence[Group], baselines: dict[Group, list[Group]], metrics: Sequence[str]
) -> Table:
    table = Table("summary", "Results, in percent", _summary_notes(groups))
    if apart := [g.row for g in groups if not all(same_protocol(g, b) for b in baselines[g])]:
        rows = "; ".join(dict.fromkeys(apart))
        table.notes.append(f"Not on the same stream as the baseline: {rows}.")
    for group in groups:
        paper = published(group)
        for metric in metrics:
            column, values = (group.column, METRICS[metric]), group.values(metric)
            table.put(Row(group.row), column, estimate([*values.values()]), paper.get(metric))
            for baseline in baselines[group]:
                gain = paired_gain(values, baseline.values(metric))
                table.put(Row(group.row, baseline.name), column, gain)
    return table


def _summary_notes(groups: Sequence[Group]) -> list[str]:
    notes = [
        "Mean ± standard deviation over n seeds. Gains are differences paired by seed, with a 95% "
        "interval; a negative gain in FM means less forgetting."
    ]
    if usual := {key: value for group in groups for key, value in group.unsaid.items()}:
        notes.append(f"Unless a row says otherwise: {describe(usual, sorted(usual))}.")
    goes_without_saying = PLAIN_STREAM | usual
    between = differing(groups) - {"data"}
    for column, members in by_column(groups).items():
        shared = {key: value for group in members for key, value in group.settings.items()}
        keys = [
            key
            for key in sorted(between - differing(members))
            if goes_without_saying.get(key) != shared.get(key)
            and describe(shared, [key]) not in column.split(", ")
        ]
        if text := describe(shared, keys):
            notes.append(f"{column} also has {text}.")
    if any(group.settings["data.validation"] != "0" for group in groups):
        notes.append("With data.validation, held-out training images are scored, not the test set.")
    if readout := {group.settings["eval.predict"] for group in groups} - {"null"}:
        notes.append(f"With eval.predict, a readout gives ACC: {', '.join(sorted(readout))}.")
    if offline := {g.settings["method.name"] for g in groups if not g.runs[0].strictly_online}:
        notes.append(
            f"Not strictly online: {', '.join(sorted(offline))}. These need task boundaries, and "
            "read a task's data again outside the stream."
        )
    if mixed := [g.row for g in groups if len({run.precision for run in g.runs}) > 1]:
        notes.append(f"Seeds in fp32 and in bf16 are pooled in: {'; '.join(dict.fromkeys(mixed))}.")
    return notes


def _per_task(table: Table, groups: Sequence[Group]) -> Table:
    for group in sorted(groups, key=lambda group: -len(group.runs[0].matrix[-1])):
        paper = published(group)
        for index, values in enumerate(group.final_by_task()):
            column = ("", Measure(f"Task {index + 1}", spread=False))
            table.put(Row(group.row), column, estimate(values), paper.get(f"task {index + 1}"))
        accuracies = estimate([*group.values("acc").values()])
        table.put(Row(group.row), ("", METRICS["acc"]), accuracies, paper.get("acc"))
    return table


def _readouts(table: Table, groups: Sequence[Group]) -> Table:
    table.notes.append("Not part of the paper's protocol. own is the method's own prediction.")
    for group in groups:
        for name in group.runs[0].readouts:
            for metric in ("acc", "fm"):
                values = estimate([*group.readout(name, metric).values()])
                table.put(Row(group.row), (name, METRICS[metric]), values)
    return table


def _cost(table: Table, groups: Sequence[Group]) -> Table:
    table.notes.append(f"Training alone, without evaluation. Measured on: {list_devices(groups)}.")
    for group in groups:
        paper = published(group)
        for figure, measure in _COSTS.items():
            values = estimate([*group.values(figure).values()])
            table.put(Row(group.row), ("", measure), values, paper.get(figure))
    if any(cell.published for cells in table.rows.values() for cell in cells.values()):
        table.notes.append("The paper measured on an RTX 2080 Ti.")
    return table
