"""Writes the report's folder."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files
from multiprocessing import get_context
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from cba_lightning.errors import UserError, first_few
from cba_lightning.files import REPORT_MANIFEST
from cba_lightning.report import formats
from cba_lightning.report.collect import Problem
from cba_lightning.report.figures import STYLE, plots
from cba_lightning.report.grouping import Group
from cba_lightning.report.tables import Table

_SCREEN_PIXELS_PER_INCH = 135


def write_report(
    folder: Path, groups: Sequence[Group], tables: Sequence[Table], problems: Sequence[Problem]
) -> None:
    try:
        manifest, contents = folder / REPORT_MANIFEST, dict(_contents(groups, tables, problems))
        earlier = set(manifest.read_text().splitlines()) if manifest.exists() else set()
        others = [
            name for name in contents if name not in earlier and os.path.lexists(folder / name)
        ]
        if others:
            raise UserError(
                f"--out {folder} has files that no report wrote, and that this one would replace: "
                f"{first_few(others)}. Choose another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        # First, so that a report which is cut off still owns what it wrote.
        manifest.write_text("\n".join(earlier | contents.keys()))
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            raw = content if isinstance(content, bytes) else content.encode(errors="replace")
            (folder / name).write_bytes(raw)
        leftovers = earlier - contents.keys()
        for file in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
            if file.relative_to(folder).as_posix() in leftovers:
                file.unlink()
        manifest.write_text("\n".join(contents))
    except OSError as error:
        raise UserError(f"--out {folder} cannot be written: {error}") from error


def _contents(
    groups: Sequence[Group], tables: Sequence[Table], problems: Sequence[Problem]
) -> Iterator[tuple[str, str | bytes]]:
    runs = [run for group in groups for run in group.runs]
    yield "runs.csv", formats.runs_csv(runs)
    grids = [formats.word(table) for table in tables]
    for table, grid in zip(tables, grids, strict=True):
        yield f"tables/{table.name}.md", formats.to_markdown(grid)
        yield f"tables/{table.name}.csv", formats.to_csv(table)
        yield f"tables/{table.name}.tex", formats.to_latex(grid)
    yield "tables/all.tex", formats.latex_document(table.name for table in tables)

    figures = []
    # Drawing takes most of a report's time, so each figure is drawn while the next is laid out.
    workers = min(4, os.cpu_count() or 1)
    with matplotlib.rc_context(STYLE), ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        drawings = [(plot, pool.submit(_draw, plot.figure)) for plot in plots(groups)]
    for plot, drawing in drawings:
        pdf, png = drawing.result()
        yield f"figures/{plot.name}.pdf", pdf
        yield f"figures/{plot.name}.png", png
        width = round(plot.figure.get_figwidth() * _SCREEN_PIXELS_PER_INCH)
        figures.append((plot.caption, base64.b64encode(png).decode(), width))

    source = files(__package__).joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True)
    yield "index.html", page.render(runs=len(runs), grids=grids, figures=figures, problems=problems)


def _draw(figure: Figure) -> tuple[bytes, bytes]:
    pdf, png = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(pdf, format="pdf")
        figure.savefig(png, format="png")
    return pdf.getvalue(), png.getvalue()
