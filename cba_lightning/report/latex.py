"""Tables as LaTeX, laid out so that they fit a page in readable type.

A table that is too wide gets smaller type, and then its standard deviations go under their means.
If it is still too wide, it is cut into blocks of columns that stand one under another.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from cba_lightning.report.formats import Grid
from cba_lightning.report.tabular import Layout, Tabular, escape, tabular

# These sizes, in points, are those of the usual two-column conference styles.
_COLUMN_WIDTH, _PAGE_WIDTH = 236, 484
_FLOAT_HEIGHT = 510  # This leaves room for a caption, even on the short page of an article.
# This corrects what the estimate missed, and fits the table to a page that is narrower than ours.
_NO_WIDER_THAN_THE_TEXT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


def to_latex(grid: Grid, label: str, wide: bool) -> str:
    """A float that needs booktabs and graphicx. A table too tall for one continues in another."""
    width, notes = _PAGE_WIDTH if wide else _COLUMN_WIDTH, " ".join(grid.notes)
    layout, blocks = _fit(grid, width)
    environment, place = ("table*", "tp") if wide else ("table", "htbp")
    # In the notes, a character is about 4 points wide, and a line is 9.5 points high.
    pages, lines = _pages(blocks, notes_height=9.5 * (4 * len(notes) / width + 1)), []
    for page in pages:
        lines += [rf"\begin{{{environment}}}[{place}]", r"\centering"]
        if page is pages[0]:
            lines += [rf"\caption{{{_caption(grid)}}}", rf"\label{{{label}}}"]
        else:
            lines.append(rf"\tablename~\ref{{{label}}}, continued.\par")
        lines.append(r"\smallskip")
        if layout.compact:
            lines.append(rf"\footnotesize\setlength{{\tabcolsep}}{{{layout.padding}pt}}")
        for block in page:
            lines += [_NO_WIDER_THAN_THE_TEXT + "{%", block.source + "}", r"\par\smallskip"]
        if page is pages[-1]:
            lines.append(rf"\parbox{{\linewidth}}{{\footnotesize {escape(notes)}}}")
        lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def to_tabular(grid: Grid) -> str:
    """The tabular alone, with its caption and notes as comments above it."""
    comments = [f"% {text}" for text in (_caption(grid), *map(escape, grid.notes))]
    return "\n".join([*comments, tabular(grid, grid.value_columns, Layout()).source]) + "\n"


def document(names: Iterable[str]) -> str:
    packages = ["[T1]{fontenc}", "{lmodern}", "[margin=2cm]{geometry}", "{booktabs}", "{graphicx}"]
    lines = [r"\documentclass{article}", *(rf"\usepackage{package}" for package in packages)]
    inputs = [rf"\input{{{name}}}\clearpage" for name in names]
    return "\n".join([*lines, r"\begin{document}", *inputs, r"\end{document}", ""])


def _caption(grid: Grid) -> str:
    return grid.escaped_title(escape).removesuffix(".") + "."


def _fit(grid: Grid, width: float) -> tuple[Layout, list[Tabular]]:
    """The loosest layout in which the table fits whole, or else the one that is least tall."""
    compact = Layout(compact=True, longest_line=round(width / 5 / (grid.label_columns + 1)))
    stacked = replace(compact, stacked=True)
    layouts = [Layout(), compact, replace(stacked, keeps_deviation=True), stacked]
    candidates = {}
    for layout in layouts:
        whole = tabular(grid, grid.value_columns, layout)
        if whole.width <= width and whole.height <= _FLOAT_HEIGHT:
            return layout, [whole]
        if layout.compact:
            candidates[layout] = [*_cut(grid, layout, width)]

    def drawbacks(layout: Layout) -> tuple[bool, bool, float]:
        blocks = candidates[layout]
        is_too_wide = any(block.width > 1.05 * width for block in blocks)
        is_too_tall = any(block.height > _FLOAT_HEIGHT for block in blocks)
        return is_too_wide, is_too_tall, sum(block.height for block in blocks)

    best = min(candidates, key=drawbacks)
    return best, candidates[best]


def _cut(grid: Grid, layout: Layout, width: float) -> Iterator[Tabular]:
    """Blocks that fit the width. Columns under one heading stay together wherever they fit."""

    def fits(columns: Sequence[int]) -> bool:
        return tabular(grid, columns, layout).width <= width

    pieces = []
    for _, members in groupby(grid.value_columns, key=grid.headings.__getitem__):
        columns = [*members]
        pieces += [columns] if fits(columns) else [[column] for column in columns]
    chosen = pieces[0]
    for piece in pieces[1:]:
        if fits(chosen + piece):
            chosen = chosen + piece
        else:
            yield tabular(grid, chosen, layout)
            chosen = piece
    yield tabular(grid, chosen, layout)


def _pages(blocks: Sequence[Tabular], notes_height: float) -> list[list[Tabular]]:
    """The blocks of each float. The last float also has the notes."""
    pages = [[blocks[0]]]
    for block in blocks[1:]:
        height = block.height + sum(other.height for other in pages[-1])
        if height + notes_height * (block is blocks[-1]) > _FLOAT_HEIGHT:
            pages.append([])
        pages[-1].append(block)
    return pages
