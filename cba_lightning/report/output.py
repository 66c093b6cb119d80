"""Writes the report's folder."""

import base64
import io
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib

from cba_lightning.errors import UserError
from cba_lightning.report import formats
from cba_lightning.report.collect import Problem
from cba_lightning.report.figures import STYLE, plots
from cba_lightning.report.grouping import Group
from cba_lightning.report.tables import Table

# What the last report wrote, so that the next removes its leftovers and nothing of the user's.
_MANIFEST = ".written"
_SCREEN_PIXELS_PER_INCH = 135


def write_report(
    folder: Path, groups: Sequence[Group], tables: Sequence[Table], problems: Sequence[Problem]
) -> None:
    try:
        manifest, written = folder / _MANIFEST, []
        earlier = set(manifest.read_text().splitlines()) if manifest.exists() else set()
        for name, content in _contents(groups, tables, problems):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            raw = content if isinstance(content, bytes) else content.encode(errors="replace")
            (folder / name).write_bytes(raw)
            written.append(name)
        leftovers = earlier.difference(written)
        for file in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
            if file.relative_to(folder).as_posix() in leftovers:
                file.unlink()
        manifest.write_text("\n".join(written))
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
    with matplotlib.rc_context(STYLE):
        for plot in plots(groups):
            for suffix in ("pdf", "png"):
                image = io.BytesIO()
                plot.figure.savefig(image, format=suffix)
                yield f"figures/{plot.name}.{suffix}", image.getvalue()
            width = round(plot.figure.get_figwidth() * _SCREEN_PIXELS_PER_INCH)
            figures.append((plot.caption, base64.b64encode(image.getvalue()).decode(), width))

    source = files(__package__).joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True)
    yield "index.html", page.render(runs=len(runs), grids=grids, figures=figures, problems=problems)
