"""Draws curves, points and heat maps, and saves them as PDF and PNG.

A panel of curves is as wide as a paper's column, so that its type is printed at the size given
here. Sizes are in inches.
"""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from cba_lightning.report.palette import Look

STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.labelsize": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 200,
    "text.parse_math": False,
}
# STIX looks like the Times of most papers, and is far quicker to embed than matplotlib's default.
_TYPE: Any = {"font.family": ["STIXGeneral", "DejaVu Sans"], "font.size": 9, "legend.fontsize": 8}
_MOST_IN_ONE_PANEL = 10
_PANEL_WIDTH, _PANEL_HEIGHT = 3.3, 2.3  # The height leaves out the legend.
_LEFT, _RIGHT, _BOTTOM = 0.52, 0.14, 0.42  # These margins hold the ticks and the labels.
_LEGEND_LINE, _LEGEND_LETTER, _LEGEND_HANDLE = 0.148, 0.066, 0.4


@dataclass(frozen=True)
class Curve:
    """A mean over seeds, with its standard deviation.

    Attributes:
        family: Curves of one family, such as a method with and without CBA, share a panel.
        boundaries: Where on the x axis the tasks end.
        is_line: Whether its points are joined.
    """

    family: str
    label: str
    look: Look
    x: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    boundaries: Sequence[float] = ()
    is_line: bool = True


@dataclass(frozen=True)
class Image:
    """A finished figure, and its width."""

    pdf: bytes
    png: bytes
    inches: float


Tile = tuple[str, np.ndarray, list[str]]  # A title, a square matrix, and a name for each row.
Counts = Literal["images", "tasks", "a setting"]


def render(draw: Callable[[], Figure], caption: str) -> Image:
    """Draw a figure and save it. The caption goes into the files' metadata."""
    pdf, png = io.BytesIO(), io.BytesIO()
    caption = caption.encode(errors="replace").decode()  # A folder's name may not be valid Unicode.
    with matplotlib.rc_context(STYLE | _TYPE):
        figure = draw()
        # The layout is done once here. The engine would repeat it, with a draw, for each file.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(pdf, format="pdf", metadata={"Subject": caption})
        figure.savefig(png, format="png", metadata={"Description": caption})
    return Image(pdf.getvalue(), png.getvalue(), figure.get_figwidth())


def panels(curves: Sequence[Curve], x_label: str, y_label: str, x_counts: Counts) -> Figure:
    """Up to ten curves share a panel. More are divided among panels with the same axes."""
    parts = _divide(curves)
    legends = [_Legend(part, _PANEL_WIDTH) for part in parts]
    figure, grid = _panels(len(parts), max(legend.height for legend in legends))
    for axes, part, legend in zip(grid, parts, legends, strict=True):
        if axes is not grid[0]:
            axes.sharex(grid[0])
        if ends := next((curve.boundaries for curve in part if curve.boundaries), None):
            dotted: Any = {"color": "0.6", "linewidth": 0.5, "linestyle": (0, (1, 2)), "zorder": 0}
            axes.vlines(ends, 0, 1, transform=axes.get_xaxis_transform(), **dotted)
        legend.add(axes, [_draw(axes, curve, index) for index, curve in enumerate(part)])
        axes.set(xlabel=x_label, ylabel=y_label)
    _mark_x(grid[0], np.unique(np.hstack([curve.x for curve in curves])), x_counts)
    _mark_y(grid[0])
    return figure


def scatter(points: dict[str, list[Curve]]) -> Figure:
    """A panel of ACC against each cost. Every panel has the same curves, each of one point."""
    legend = _Legend(next(iter(points.values())), _PANEL_WIDTH * len(points))
    figure, grid = _panels(len(points), legend.height)
    for axes, (title, curves) in zip(grid, points.items(), strict=True):
        lines = [_draw(axes, curve, 0) for curve in curves]
        if axes is grid[0]:
            legend.add(axes, lines)
        x = np.hstack([curve.x for curve in curves])
        if np.nanmax(x) > 8 * np.nanmin(x) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter("")
        else:
            axes.set_xlim(0, 1.1 * np.nanmax(x))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=title, ylabel="ACC (%)")
    _mark_y(grid[0])
    return figure


def heat_maps(tiles: Sequence[Tile], x_label: str, y_label: str, scale: str) -> Figure:
    """The tiles share one scale of colour, which ends at the top value and spreads the low ones."""
    across = min(len(tiles), 4)
    side = 2.6 if across <= 2 else 1.85
    titles = [textwrap.fill(title, int(14 * side)) for title, _, _ in tiles]
    figure, grid = _tiles(titles, across, side)
    top = max(1e-9, *(np.nanmax(matrix) for _, matrix, _ in tiles))
    norm, agree = PowerNorm(0.6, 0, top), all(names == tiles[0][2] for _, _, names in tiles)
    for index, (axes, title, (_, matrix, names)) in enumerate(
        zip(grid, titles, tiles, strict=True)
    ):
        image = axes.imshow(matrix, cmap="viridis", norm=norm, interpolation="none")
        step = math.ceil(len(names) / 5) if len(names) > 12 else 1
        shown = range(step - 1, len(names), step)
        ticks = [name if len(name) <= 14 else name[:13] + "…" for name in names[step - 1 :: step]]
        # Ticks at the edges serve a whole row or column, if the tiles agree.
        at_bottom, at_left = index + across >= len(tiles), index % across == 0
        upright = 90 * (max(map(len, ticks)) > 3)
        axes.set_xticks(*(shown, ticks) if at_bottom or not agree else ([], []), rotation=upright)
        axes.set_yticks(*(shown, ticks) if at_left or not agree else ([], []))
        axes.tick_params(length=0, labelsize=7)
        axes.set(title=title, frame_on=False)
        for (row, column), value in np.ndenumerate(matrix) if len(matrix) <= 10 else ():
            if not np.isnan(value):
                text = f"{value:.{int(top < 10)}f}"
                look: Any = {"size": 2.4 * side + 1, "color": "k" if norm(value) > 0.55 else "w"}
                axes.text(column, row, text, ha="center", va="center", in_layout=False, **look)
    figure.colorbar(
        image, ax=grid, label=scale, shrink=0.9 / math.ceil(len(tiles) / across), anchor=(0, 1)
    )
    figure.supxlabel(x_label)
    figure.supylabel(y_label)
    return figure


def _tiles(titles: Sequence[str], across: int, side: float) -> tuple[Figure, list[Axes]]:
    """An axes of about `side` inches for each title, with room above it for that text."""
    count, lines = len(titles), [title.count("\n") + 1 for title in titles]
    down = math.ceil(count / across)
    above = 0.15 * sum(max(lines[start : start + across]) for start in range(0, count, across))
    figure = Figure((side * across + 0.6, (side - 0.15) * down + above + 0.4), layout="constrained")
    grid = list(figure.subplots(down, across, squeeze=False).flat)
    for axes in grid[count:]:
        axes.remove()
    return figure, grid[:count]


class _Legend:
    """The curves' labels above a panel, in as many columns as fit into `width`."""

    def __init__(self, curves: Sequence[Curve], width: float) -> None:
        room = width - _RIGHT
        letters = int((room - _LEGEND_HANDLE) / _LEGEND_LETTER)
        wrapped = [textwrap.wrap(curve.label, letters) or [""] for curve in curves]
        longest = max(len(line) for lines in wrapped for line in lines)
        self.labels = ["\n".join(lines) for lines in wrapped]
        self.columns = max(1, int(room / (_LEGEND_HANDLE + _LEGEND_LETTER * longest)))
        columns = np.array_split([len(lines) for lines in wrapped], self.columns)
        self.height = 0.1 + _LEGEND_LINE * max(map(sum, columns))

    def add(self, axes: Axes, lines: Sequence[Line2D]) -> None:
        axes.legend(
            lines,
            self.labels,
            loc="lower left",
            bbox_to_anchor=((0.05 - _LEFT) / (_PANEL_WIDTH - _LEFT - _RIGHT), 1.01),
            ncols=self.columns,
            borderaxespad=0,
            labelspacing=0.3,
            handlelength=2.2,
            handletextpad=0.5,
            columnspacing=0.9,
        )


def _panels(count: int, legend_height: float) -> tuple[Figure, list[Axes]]:
    """Panels in two columns, with one y axis. They are placed by hand, which halves the time."""
    across, row_height = min(count, 2), _PANEL_HEIGHT + legend_height
    width, height = _PANEL_WIDTH * across, row_height * math.ceil(count / across)
    size = (_PANEL_WIDTH - _LEFT - _RIGHT) / width, (_PANEL_HEIGHT - _BOTTOM) / height
    figure = Figure((width, height))
    grid: list[Axes] = []
    for row, column in (divmod(index, across) for index in range(count)):
        left, bottom = column * _PANEL_WIDTH + _LEFT, height - (row + 1) * row_height + _BOTTOM
        shared = grid[0] if grid else None
        grid.append(figure.add_axes((left / width, bottom / height, *size), sharey=shared))
    return figure, grid


def _divide(curves: Sequence[Curve]) -> list[list[Curve]]:
    """The curves of each panel. The panels are about equally full, and keep families together."""
    most = math.ceil(len(curves) / math.ceil(len(curves) / _MOST_IN_ONE_PANEL))
    if len(curves) == most:
        return [list(curves)]
    families = defaultdict(list)
    for curve in curves:
        families[curve.family].append(curve)
    parts: list[list[Curve]] = [[]]
    for family in families.values():
        for piece in (family[start : start + most] for start in range(0, len(family), most)):
            if len(parts[-1]) >= most or len(parts[-1]) + len(piece) > _MOST_IN_ONE_PANEL:
                parts.append([])
            parts[-1] += piece
    return parts


def _draw(axes: Axes, curve: Curve, index: int) -> Line2D:
    """A long curve has about six markers, and `index` shifts them away from its neighbours'."""
    look, step = curve.look, len(curve.x) // 6 if len(curve.x) > 12 and curve.is_line else 1
    is_joined = curve.is_line and len(curve.x) > 1
    (line,) = axes.plot(
        curve.x,
        curve.mean,
        color=look.colour,
        linestyle=look.line if is_joined else "",
        linewidth=1,
        marker=look.marker,
        markersize=5.5 if look.marker == "*" else 3.8,
        markerfacecolor=look.colour if look.is_filled else "white",
        markeredgewidth=0.7,
        markevery=(index % step, step),
    )
    if curve.deviation.any():
        band = (curve.mean - curve.deviation, curve.mean + curve.deviation)
        if is_joined:
            axes.fill_between(curve.x, *band, color=look.colour, alpha=0.13, linewidth=0)
        else:
            axes.vlines(curve.x, *band, color=look.colour, alpha=0.6, linewidth=0.7, zorder=1)
    return line


def _mark_y(axes: Axes) -> None:
    """The ticks are whole percentages, because the margin has no room for decimals."""
    low, high = axes.get_ylim()
    axes.set_ylim(max(math.floor(low), 0), min(math.ceil(high), 102))
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True))


def _mark_x(axes: Axes, values: np.ndarray, x_counts: Counts) -> None:
    if x_counts == "images":
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    elif x_counts == "tasks":
        step = math.ceil(len(values) / 10)
        axes.set_xticks(values[(len(values) - 1) % step :: step])
    else:
        if values[-1] >= 8 * values[0] > 0:
            axes.set_xscale("log")
            axes.minorticks_off()
        ticks = values[:: math.ceil(len(values) / 5)]
        axes.set_xticks(ticks, [f"{x:,.0f}" if x >= 1000 else f"{x:.3g}" for x in ticks])
