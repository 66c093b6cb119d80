"""Our runs beside the rows of the CBA paper's tables: a figure, and a sentence for each table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cba_lightning.report.estimates import estimate, paired_gain
from cba_lightning.report.grouping import Group
from cba_lightning.report.papers.published import cell_key, group_key, published, published_cells
from experiments import selections

FILE = selections.ROOT / "docs/beside-the-paper.png"
# For each table: what it holds, and its colour and marker in the figure.
_TABLES = {
    "6": ("Blurry-30 CIFAR-10", "#009E73", "s"),
    "7": ("CIFAR-10", "#D55E00", "o"),
    "8": ("CIFAR-100", "#0072B2", "^"),
    "9": ("Tiny-ImageNet", "#CC79A7", "v"),
    "10": ("small buffers", "#E69F00", "D"),
    "12": ("a shared draw", "#555555", "p"),
}


@dataclass(frozen=True)
class Row:
    """A row of one of the paper's tables, and our runs with its settings."""

    cell: dict[str, str]
    group: Group

    @property
    def paper(self) -> float:
        return float(self.cell["acc"])

    @property
    def ours(self) -> float:
        return self.group.values("acc").mean()

    @property
    def has_cba(self) -> bool:
        return self.cell["method"].endswith("_cba")

    @property
    def baseline(self) -> tuple[str, ...]:
        """What a row with CBA shares with the row that it is compared to."""
        setting = (self.cell[column] for column in ("table", "data", "blur_percent", "buffer"))
        return (*setting, self.cell["method"].removesuffix("_cba"))


def rows_run(groups: Sequence[Group]) -> list[Row]:
    ours = {group_key(g): g for g in selections.reproduction(groups) if published(g).figures}
    return [Row(cell, ours[cell_key(cell)]) for cell in published_cells() if cell_key(cell) in ours]


def _by_table(groups: Sequence[Group]) -> dict[str, list[Row]]:
    tables = defaultdict(list)
    for row in rows_run(groups):
        tables[row.cell["table"]].append(row)
    return tables


def sentences(groups: Sequence[Group]) -> str:
    tables, lines = _by_table(groups), []
    for table, (about, *_) in _TABLES.items():
        count, rows = sum(cell["table"] == table for cell in published_cells()), tables[table]
        if rows:
            found = f"In {len(rows)} of its {count} rows, {_difference(rows)}{_gain(rows)}."
        else:
            found = f"None of its {count} rows has been run."
        lines.append(f"- **Table {table}, {about}.** {found}")
    return "\n".join(lines)


def status(groups: Sequence[Group]) -> str:
    """The README's lines on all the rows, and on CIFAR-10."""
    rows, on_cifar10 = rows_run(groups), _by_table(groups)["7"]
    if not on_cifar10:
        return ""
    distance = fmean(abs(row.ours - row.paper) for row in rows)
    return (
        f"- **{len(rows)} of the paper's {len(published_cells())} rows have been run**, and lie "
        f"{distance:.1f} points [from the paper's accuracy](docs/measured.md#beside-the-paper) on "
        f"average.\n- **On CIFAR-10 with 500 slots**, {_difference(on_cifar10)}{_gain(on_cifar10)}."
    )


def _difference(rows: Sequence[Row]) -> str:
    mean = fmean(row.ours - row.paper for row in rows)
    side = "above" if mean > 0 else "below"
    return f"our accuracy is on average {abs(mean):.1f} points {side} the paper's"


def _gain(rows: Sequence[Row]) -> str:
    """CBA's gain, over all pairs of a run with CBA and its baseline's run with the same seed.

    Runs that share a baseline's run are not independent of each other, so their mean is one pair.
    """
    with_cba, without, of_paper = [], [], []
    for baseline in (row for row in rows if not row.has_cba):
        variants = [row for row in rows if row.has_cba and row.baseline == baseline.baseline]
        for seed, acc in baseline.group.values("acc").items():
            if paired := [row for row in variants if seed in row.group.values("acc").index]:
                with_cba.append(fmean(row.group.values("acc")[seed] for row in paired))
                without.append(acc)
                of_paper.append(fmean(row.paper for row in paired) - baseline.paper)
    gain = paired_gain(dict(enumerate(with_cba)), dict(enumerate(without)))
    if gain is None:
        return ""
    if gain.interval:
        basis = "{} pairs of runs; 95% interval {:+.1f} to {:+.1f}".format(
            gain.seeds, *gain.interval
        )
    else:
        basis = "one pair of runs, so no interval"
    return f", and CBA gains {gain.mean:+.1f} ({basis}) where the paper has {fmean(of_paper):+.1f}"


def make_figure(groups: Sequence[Group]) -> Figure:
    figure = Figure((6.8, 3.6), layout="constrained")
    by_row, by_task = figure.subplots(ncols=2)
    for table, rows in _by_table(groups).items():
        about, colour, marker = _TABLES[table]
        by_row.scatter([], [], color=colour, marker=marker, label=f"Table {table}, {about}")
        for row in rows:
            look = {"color": colour, "marker": marker, "linestyle": "", "markersize": 4}
            look["fillstyle"] = "full" if row.has_cba else "none"
            spread = estimate(row.group.values("acc")).deviation
            by_row.errorbar(row.paper, row.ours, yerr=spread, **look)
            if of_paper := [float(acc) for acc in row.cell["final_task_accuracies"].split()]:
                by_task.plot(of_paper, row.group.final_by_task().mean(), **look)
    _finish(by_row, "Each row's final accuracy", 65)
    _finish(by_task, "Each task's final accuracy", 90)
    by_row.legend(loc="upper left", title="Filled: with CBA", alignment="left")
    return figure


def _finish(axes: Axes, title: str, highest: float) -> None:
    axes.axline((0, 0), slope=1, color="#BBBBBB", linewidth=0.8, zorder=0)
    axes.set(title=title, xlabel="In the paper (%)", ylabel="Ours (%)", aspect="equal")
    axes.set(xlim=(0, highest), ylim=(0, highest))
