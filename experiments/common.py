"""The common table, its figure, and the file from which a user's report reads its rows."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from matplotlib.transforms import Bbox

from cba_lightning.report.grouping import Group, list_devices
from cba_lightning.report.names import BOUNDS, Names
from cba_lightning.report.reference.rows import HEADER, RECIPE, Row, notes_on
from experiments import selections
from experiments.markdown import markdown_table

FIGURE = selections.ROOT / "docs/common.png"
_NAMES = Names(papers=True)
_KINDS = {
    "a method": {"color": "#0072B2", "marker": "o"},
    "with crops and flips added (*)": {"color": "#009E73", "marker": "s"},
    "a bound": {"color": "#888888", "marker": "D"},
    "our recipe, built on this dataset": {"color": "#D55E00", "marker": "^"},
}
# Where a label may stand, in points from its marker. The nearest free place is taken.
_PLACES = [(x, y) for y in (0, 7, -7, 14, -14, 21, -21, 28, -28) for x in (5, -5)]
_LABEL: Any = {"textcoords": "offset points", "fontsize": 6, "va": "center"}
_LEADER = {"arrowstyle": "-", "linewidth": 0.3, "shrinkA": 0, "shrinkB": 2}


def rows(groups: Sequence[Group]) -> list[Row]:
    return sorted(map(Row.of, selections.common(groups)), key=lambda row: row.rank)


def as_json(groups: Sequence[Group]) -> str:
    """The contents of the package's file, with a line for each row."""
    return json.dumps([*map(asdict, rows(groups))]).replace("}, {", "},\n {") + "\n"


def table(groups: Sequence[Group]) -> str:
    if not (found := rows(groups)):
        return ""
    cells = [[row.label(_NAMES), *row.cells(decimals=2)] for row in found]
    notes = [*notes_on(found, _NAMES), f"Run on: {list_devices(selections.common(groups))}."]
    parts = [markdown_table(["Method", *HEADER], cells), " ".join(notes), _image(FIGURE.name)]
    return "\n\n".join(parts)


def for_the_readme(groups: Sequence[Group]) -> str:
    if not rows(groups):
        return ""
    caption = "The methods [under the same conditions](docs/common.md), on CIFAR-100:"
    return f"{caption}\n\n{_image(f'docs/{FIGURE.name}')}"


def _image(path: str) -> str:
    return f"![Accuracy against training FLOPs, without and with the shared readout]({path})"


def make_figure(groups: Sequence[Group]) -> Figure:
    found = rows(groups)
    figure = Figure((6.8, 7), layout="constrained")
    own, shared = figure.subplots(nrows=2, sharex=True)
    panels = {
        own: [(row, row.acc) for row in found],
        shared: [(row, row.readout_acc) for row in found if row.readout_acc],
    }
    for axes, points in panels.items():
        _draw_points(axes, points)
    own.set(title="By each method's own prediction")
    shared.set(title="With the shared readout", xlabel="Training TFLOP")
    figure.legend(*own.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.draw_without_rendering()  # The labels are placed by where the markers end up.
    figure.set_layout_engine("none")
    for axes, points in panels.items():
        _label_points(axes, points)
    return figure


def _kind(row: Row) -> str:
    usual, varied, bound, ours = _KINDS
    if row.method == RECIPE:
        return ours
    return bound if row.method in BOUNDS else varied if row.variant else usual


def _position(row: Row, accuracies: list[float]) -> tuple[float, float]:
    return fmean(row.flops) / 1e12, fmean(accuracies)


def _draw_points(axes: Axes, points: Sequence[tuple[Row, list[float]]]) -> None:
    for kind, style in _KINDS.items():
        if own := [_position(*point) for point in points if _kind(point[0]) == kind]:
            axes.plot(*zip(*own, strict=True), linestyle="", markersize=3.5, label=kind, **style)
    axes.set(xscale="log", ylabel="ACC (%)")
    axes.margins(x=0.1, y=0.08)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _label_points(axes: Axes, points: Sequence[tuple[Row, list[float]]]) -> None:
    """Name each point, inside the axes and clear of all markers and other names."""
    centres = [axes.transData.transform(_position(*point)) for point in points]
    taken = [Bbox([centre, centre]).padded(2.5) for centre in centres]
    for row, accuracies in points:
        name, position = _NAMES.of_method(row.method), _position(row, accuracies)
        label = axes.annotate(name + "*" * bool(row.variant), position, (0, 0), **_LABEL)
        for x, y in _PLACES:
            label.set(position=(x, y), ha="left" if x > 0 else "right")
            extent = label.get_window_extent()
            if all(map(axes.bbox.containsx, extent.intervalx)) and not extent.count_overlaps(taken):
                break
        taken.append(extent.padded(4, 0))  # A gap keeps two names apart.
        axes.annotate("", position, label.xyann, textcoords="offset points", arrowprops=_LEADER)
