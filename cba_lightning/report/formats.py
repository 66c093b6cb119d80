"""Tables as text, Markdown, LaTeX and CSV. In each, a user's own names stay plain text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cba_lightning.cli.spreadsheet import as_text
from cba_lightning.report.collect import Run
from cba_lightning.report.tables import Cell, Measure, Table


@dataclass(frozen=True)
class Text:
    """A cell: its value, which is bold if it is the best, and what follows that."""

    value: str
    rest: str = ""
    bold: bool = False


@dataclass(frozen=True)
class Grid:
    """A table worded once for every format. `spans` head groups of columns: (text, width)."""

    title: str
    spans: list[tuple[str, int]]
    header: list[str]
    rows: list[list[Text]]
    is_gain: list[bool]
    notes: list[str]

    @property
    def flat_header(self) -> list[str]:
        above = [""] + [text for text, width in self.spans for _ in range(width)]
        if not self.spans:
            return self.header
        return [f"{a}: {b}" if a else b for a, b in zip(above, self.header, strict=True)]


def word(table: Table) -> Grid:
    settings = list(dict.fromkeys(setting for setting, _ in table.columns))
    columns = sorted(table.columns, key=lambda column: settings.index(column[0]))
    best, rows = table.best_values(), table.ordered_rows()
    body = []
    for row in rows:
        gain = row.baseline is not None
        cells = [Text(f"Gain over {row.baseline}" if gain else row.label)]
        for column in columns:
            cell = table.rows[row].get(column)
            bold = cell is not None and not gain and cell.value.mean == best.get(column)
            cells.append(_word_cell(cell, column[1], gain, bold) if cell else Text("-"))
        body.append(cells)
    title, spans = table.title, [(s, sum(s == other for other, _ in columns)) for s in settings]
    if len(settings) == 1:
        title, spans = f"{title}: {settings[0]}" if settings[0] else title, []
    header = ["", *(measure.title for _, measure in columns)]
    return Grid(title, spans, header, body, [row.baseline is not None for row in rows], table.notes)


def _word_cell(cell: Cell, measure: Measure, gain: bool, bold: bool) -> Text:
    value, digits = cell.value, measure.decimals
    rest = ""
    if value.interval:
        rest += " [{:+.2f}, {:+.2f}]".format(*value.interval)
    elif measure.spread and value.deviation is not None:
        rest += f" ± {value.deviation:.{digits}f}"
    if measure.spread:
        rest += f" (n={value.seeds})"
    if cell.published is not None:
        rest += f" paper {cell.published:,.{digits}f}"
    return Text(f"{value.mean:{'+' if gain else ''},.{digits}f}", rest, bold)


def to_text(grid: Grid) -> str:
    """For a terminal: one block for each group of columns, so that no line grows too long."""
    blocks, start = [grid.title], 1
    for heading, width in grid.spans or [("", len(grid.header) - 1)]:
        chosen = slice(start, start + width)
        lines = [[heading, *grid.header[chosen]]]
        for row, gain in zip(grid.rows, grid.is_gain, strict=True):
            cells = [cell.value + cell.rest for cell in row[chosen]]
            if set(cells) != {"-"}:
                lines.append(["  " * gain + row[0].value, *cells])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        blocks.append(
            "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        )
        start += width
    return "\n\n".join([*blocks, "\n".join(grid.notes)])


def to_markdown(grid: Grid) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word means nothing to Markdown.
        return re.sub(r"[\\`*<>|&~$\[]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))

    def cell(text: Text) -> str:
        return (f"**{text.value}**" if text.bold else escape(text.value)) + text.rest

    lines = [map(escape, grid.flat_header), ["---", *["--:"] * (len(grid.header) - 1)]]
    lines += [map(cell, row) for row in grid.rows]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([f"### {escape(grid.title)}", table, *map(escape, grid.notes)]) + "\n"


_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def escape_latex(text: str) -> str:
    def escape(character: str) -> str:
        if character in _LATEX:
            return _LATEX[character]
        accented = character < "\u0180" and unicodedata.normalize("NFD", character)[0].isascii()
        if character.isprintable() and (accented or character in "ßæÆøØłŁœŒ"):
            return character
        return f"(U+{ord(character):04X})"  # pdfLaTeX would stop at it.

    return "".join(map(escape, unicodedata.normalize("NFC", text)))


def to_latex(grid: Grid) -> str:
    """A table that needs booktabs and graphicx, and shrinks if it is wider than the text."""

    def cell(text: Text) -> str:
        value, rest = (
            re.sub(r"(?<![\w.])-(?=\d)", "$-$", escape_latex(part))
            for part in (text.value, text.rest)
        )
        return (rf"\textbf{{{value}}}" if text.bold else value) + (
            rest and rf"{{\scriptsize{rest}}}"
        )

    lines, start = [], 2
    if grid.spans:
        heads = [rf"\multicolumn{{{n}}}{{c}}{{{escape_latex(text)}}}" for text, n in grid.spans]
        lines.append(" & ".join(["", *heads]) + r" \\")
        for _, width in grid.spans:
            lines.append(rf"\cmidrule(lr){{{start}-{start + width - 1}}}")
            start += width
    lines += [" & ".join(map(escape_latex, grid.header)) + r" \\", r"\midrule"]
    for row, gain in zip(grid.rows, grid.is_gain, strict=True):
        lines.append(r"\quad " * gain + " & ".join(map(cell, row)) + r" \\")
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering",
            rf"\caption{{{escape_latex(' '.join([grid.title + '.', *grid.notes]))}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(grid.header) - 1)}}}",
            r"\toprule",
            *lines,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
            "",
        ]
    )


def latex_document(names: Iterable[str]) -> str:
    packages = ["[T1]{fontenc}", "{lmodern}", "[margin=2cm]{geometry}", "{booktabs}", "{graphicx}"]
    lines = [r"\documentclass{article}", *(rf"\usepackage{package}" for package in packages)]
    inputs = [rf"\input{{{name}}}\clearpage" for name in names]
    return "\n".join([*lines, r"\begin{document}", *inputs, r"\end{document}", ""])


def to_csv(table: Table) -> str:
    """One line for each cell, with its numbers unrounded."""
    header = [
        "row",
        "gain_over",
        "column",
        "measure",
        "mean",
        "deviation",
        "seeds",
        "low",
        "high",
        "published",
    ]
    lines = [
        [
            *(row.label, row.baseline, setting, measure.title),
            *(cell.value.mean, cell.value.deviation, cell.value.seeds),
            *(cell.value.interval or (None, None)),
            cell.published,
        ]
        for row in table.ordered_rows()
        for (setting, measure), cell in table.rows[row].items()
    ]
    return _csv([header, *lines])


def runs_csv(runs: Sequence[Run]) -> str:
    figures = list(dict.fromkeys(name for run in runs for name in run.figures))
    keys = sorted({key for run in runs for key in run.settings} - {"method", "data"})
    keys = ["method", "data", *keys]
    lines = [
        [str(run.folder), run.seed, *map(run.figures.get, figures), *map(run.settings.get, keys)]
        for run in runs
    ]
    return _csv([["folder", "seed", *figures, *keys], *lines])


def _csv(lines: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
    )
    return text.getvalue()
