"""The figures. Colours are Okabe and Ito's, and no meaning rests on colour alone."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from cba_lightning.report.grouping import PLAIN_STREAM, Group, describe
from cba_lightning.report.mosaic import mosaic
from cba_lightning.report.tables import by_column

STYLE: Any = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 200,
    "text.parse_math": False,
}
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_LINES = ["--", "-", "-.", ":"]
_MARKERS = "os^Dv<>"
_MOST_IN_ONE_PANEL = 4
_MOST_CELLS = 250  # Across a confusion matrix. Beyond that, neighbouring classes share one.


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class _Curve:
    family: str
    label: str
    x: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


def plots(groups: Sequence[Group]) -> Iterator[Plot]:
    for number, (column, members) in enumerate(by_column(groups).items(), start=1):
        if curves := [_anytime(group) for group in members if len(group.runs[0].anytime)]:
            yield Plot(
                f"anytime-{number}",
                f"Accuracy on the tasks so far: {column}. Bands are one standard deviation.",
                _panels(curves, "Stream images seen", "Anytime accuracy (%)"),
            )
        yield Plot(
            f"matrices-{number}",
            f"Accuracy on each task after training each task, mean over seeds: {column}.",
            _accuracy_matrices(members),
        )
        yield Plot(
            f"confusion-{number}",
            f"Final confusion matrices, classes in stream order, all seeds: {column}. "
            "Bright columns at the right show a bias towards the newest classes.",
            _confusion_matrices(members),
        )
    for number, (setting, curves) in enumerate(_buffer_curves(groups).items(), start=1):
        yield Plot(
            f"buffer-{number}",
            f"ACC against buffer size: {setting}. Bands are one standard deviation.",
            _panels(curves, "Buffer slots", "ACC (%)", sizes=True),
        )


def _anytime(group: Group) -> _Curve:
    # On a blurry stream, seeds can differ by a step, and so in where their points fall.
    x = group.runs[0].anytime[:, 0]
    values = np.array([np.interp(x, *run.anytime.T) for run in group.runs if len(run.anytime)])
    return _Curve(group.settings["method.name"], group.name, x, values.mean(0), _deviation(values))


def _buffer_curves(groups: Sequence[Group]) -> dict[str, list[_Curve]]:
    series = defaultdict(list)
    for group in groups:
        if group.settings["buffer"] != "0":
            series[frozenset((group.settings | {"buffer": ""}).items())].append(group)
    curves = defaultdict(list)
    for members in series.values():
        members.sort(key=lambda group: int(group.settings["buffer"]))
        first, values = members[0], [np.array([*g.values("acc").values()]) for g in members]
        setting = describe(first.settings, ("data", *PLAIN_STREAM), hide_plain=True)
        curves[setting].append(
            _Curve(
                first.settings["method.name"],
                first.name,
                np.array([int(group.settings["buffer"]) for group in members]),
                np.array([seeds.mean() for seeds in values]),
                np.array([_deviation(seeds) for seeds in values]),
            )
        )
    return {name: some for name, some in curves.items() if any(len(c.x) > 1 for c in some)}


def _deviation(values: np.ndarray) -> np.ndarray:
    return values.std(axis=0, ddof=1) if len(values) > 1 else np.zeros_like(values[0])


def _panels(curves: Sequence[_Curve], x_label: str, y_label: str, sizes: bool = False) -> Figure:
    """Few curves share a panel. Many get one for each method, with the others faint behind."""
    families = defaultdict(list)
    for curve in curves:
        families[curve.family if len(curves) > _MOST_IN_ONE_PANEL else ""].append(curve)
    panels = [
        family[start : start + _MOST_IN_ONE_PANEL]
        for family in families.values()
        for start in range(0, len(family), _MOST_IN_ONE_PANEL)
    ]
    across = min(len(panels), 2 if len(panels) == 4 else 4)
    down = math.ceil(len(panels) / across)
    labels = [[textwrap.fill(c.label, 110 // (across + 1)) for c in panel] for panel in panels]
    # In inches. A layout engine would take longer than all the drawing.
    legend = 0.1 + 0.15 * max(sum(label.count("\n") + 1 for label in some) for some in labels)
    wide, tall = (4.2, 2.6) if across == 1 else (6.4 / across, 1.5)
    width, height = 0.7 + wide * across, 0.3 + (tall + legend + 0.2) * down
    figure = Figure((width, height))
    low = min((curve.mean - curve.deviation).min() for curve in curves)
    high = max((curve.mean + curve.deviation).max() for curve in curves)
    for index, panel in enumerate(panels):
        row, column = divmod(index, across)
        bottom = 0.5 + (down - 1 - row) * (tall + legend + 0.2)
        axes = figure.add_axes(
            ((0.6 + column * wide) / width, bottom / height, (wide - 0.15) / width, tall / height)
        )
        if len(panels) > 1:
            gap = [np.nan]
            x, y = (np.hstack([np.r_[getattr(c, n), gap] for c in curves]) for n in ("x", "mean"))
            axes.plot(x, y, color="0.87", linewidth=0.6, zorder=0)
        _draw(axes, panel, labels[index], sizes)
        axes.set_ylim(max(0, low - 2), min(101, high + 2))
        axes.tick_params(labelleft=column == 0)
        if sizes:
            ticks = sorted({int(size) for curve in curves for size in curve.x})
            axes.set_xscale("log")
            axes.minorticks_off()
            axes.set_xticks(ticks[:: math.ceil(len(ticks) / (8 if across == 1 else 4))])
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6 if across == 1 else 3))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel(x_label, fontsize=9, y=0.08 / height)
    figure.supylabel(y_label, fontsize=9, x=0.05 / width)
    return figure


def _draw(axes: Axes, curves: Sequence[_Curve], labels: Sequence[str], markers: bool) -> None:
    lines = []
    for index, curve in enumerate(curves):
        colour = _COLOURS[index]
        marker = _MARKERS[index] if markers or len(curve.x) == 1 else None
        style = _LINES[index] if len(curves) > 1 else "-"
        lines += axes.plot(curve.x, curve.mean, style, color=colour, marker=marker, ms=3.5, lw=1.2)
        band = (curve.mean - curve.deviation, curve.mean + curve.deviation)
        axes.fill_between(curve.x, *band, color=colour, alpha=0.18, linewidth=0)
    axes.legend(
        lines, labels, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, labelspacing=0.2
    )


def _accuracy_matrices(groups: Sequence[Group]) -> Figure:
    tiles = []
    for group in groups:
        tasks = len(group.runs[0].matrix[-1])
        matrices = np.full((len(group.runs), tasks, tasks), np.nan)
        for matrix, run in zip(matrices, group.runs, strict=True):
            for row in run.matrix:  # Joint training has the last row alone.
                matrix[len(row) - 1, : len(row)] = row
        tiles.append((group.name, matrices.mean(axis=0), [str(n + 1) for n in range(tasks)]))
    return mosaic(tiles, "Task scored", "After training task", "Accuracy (%)", top=100)


def _confusion_matrices(groups: Sequence[Group]) -> Figure:
    tiles = []
    for group in groups:
        names = list(group.runs[0].classes)
        per_cell = math.ceil(len(names) / _MOST_CELLS)
        if len(names) > 12 or len({run.classes for run in group.runs}) > 1:
            names = [str(min(n + per_cell, len(names))) for n in range(0, len(names), per_cell)]
        true, predicted, count = np.vstack([run.confusion for run in group.runs]).astype(int).T
        counts = np.zeros((len(names), len(names)))
        np.add.at(counts, (true // per_cell, predicted // per_cell), count)
        tiles.append((group.name, 100 * counts / counts.sum(axis=1, keepdims=True), names))
    # With many classes each wrong cell is small, and a full scale would hide them all.
    top = 100 if len(tiles[0][1]) <= 20 else 20
    return mosaic(tiles, "Predicted class", "True class", "Share of the true class (%)", top)
