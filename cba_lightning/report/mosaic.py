"""Many heat maps on one colour scale. They share one axes: an axes each is many times slower."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

Tile = tuple[str, np.ndarray, list[str]]  # title, square matrix, a name for each row


def mosaic(tiles: Sequence[Tile], x_label: str, y_label: str, scale: str, top: float) -> Figure:
    across = min(len(tiles), 4)
    down = math.ceil(len(tiles) / across)
    side = 2.2 if across <= 2 else 1.35  # inches, as are the lengths below
    titles = [textwrap.fill(title, int(15 * side)) for title, _, _ in tiles]
    names = [[_shorten(name) for name in tile[2]] for tile in tiles]
    # Ticks at the edges serve a whole row or column, so they need tiles that agree.
    ticks = names[0] if all(other == names[0] for other in names) else []
    longest = max(map(len, ticks), default=0)
    pitch_x, pitch_y = side + 0.15, side + 0.14 + 0.14 * max(t.count("\n") + 1 for t in titles)
    left, bottom = 0.45 + 0.06 * longest, 0.5 + 0.06 * longest * (longest > 3)
    inner_width, inner_height = across * pitch_x - 0.15, down * pitch_y
    width, height = left + inner_width + 0.85, bottom + inner_height

    figure = Figure((width, height))
    axes = figure.add_axes(
        (left / width, bottom / height, inner_width / width, inner_height / height), frameon=False
    )
    for index, (title, (_, matrix, _)) in enumerate(zip(titles, tiles, strict=True)):
        row, column = divmod(index, across)
        x, y = column * pitch_x, (down - 1 - row) * pitch_y
        image = axes.imshow(
            matrix,
            cmap="cividis",
            vmin=0,
            vmax=top,
            extent=(x, x + side, y, y + side),
            interpolation="none",
            aspect="auto",
        )
        axes.text(x + side / 2, y + side + 0.04, title, ha="center", va="bottom")
        if across <= 2 and len(matrix) <= 10:
            for (i, j), value in np.ndenumerate(matrix):
                if not np.isnan(value):
                    at = (
                        x + (j + 0.5) * side / len(matrix),
                        y + side - (i + 0.5) * side / len(matrix),
                    )
                    colour = "black" if value > 0.55 * top else "white"
                    axes.text(*at, f"{value:.0f}", ha="center", va="center", size=6.5, color=colour)

    shown = range(len(ticks))
    if len(ticks) > 12 or (len(ticks) > 5 and across > 2 and longest <= 3):
        shown = range(len(ticks) // 5 - 1, len(ticks), len(ticks) // 5)
    offsets = np.array([(index + 0.5) * side / len(ticks) for index in shown])
    labels = [ticks[index] for index in shown]
    in_last_row = len(tiles) - across * (down - 1)
    axes.set_xticks(
        np.add.outer(np.arange(in_last_row) * pitch_x, offsets).ravel(),
        labels * in_last_row,
        rotation=90 * (longest > 3),
    )
    axes.set_yticks(np.add.outer(np.arange(down) * pitch_y, side - offsets).ravel(), labels * down)
    axes.tick_params(length=0, labelsize=7)
    axes.set(xlim=(0, inner_width), ylim=(0, inner_height), xlabel=x_label, ylabel=y_label)
    bar = figure.add_axes(((width - 0.7) / width, bottom / height, 0.1 / width, side / height))
    figure.colorbar(image, bar, extend="max" if top < 100 else "neither").set_label(scale, size=7)
    return figure


def _shorten(name: str) -> str:
    return name if len(name) <= 14 else name[:13] + "…"
