"""Copies finished runs into experiments/results, and renews the docs that are made from them."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import matplotlib

from cba_lightning import Result, load_result
from cba_lightning.report.figures.drawing import STYLE
from cba_lightning.report.grouping import Group
from cba_lightning.report.reference import rows
from cba_lightning.runs.result import FILE_NAME
from experiments import common, figure, reproduction, selections, tables


def without_paths(result: Result) -> Result:
    """None of these settings is part of a run's identity, so its name still holds."""
    config = result.config
    return replace(
        result,
        config={
            **config,
            "out": "runs",
            "data": {**config["data"], "root": None, "cache": None, "url": None},
            "wandb": {**config["wandb"], "entity": None},
        },
    )


def copy_results(runs: Path, results: Path) -> None:
    for file in runs.glob(f"*/{FILE_NAME}"):
        result = without_paths(load_result(file))
        folder = results / result.name
        # Writing an earlier release's result again would add the newer fields, all empty.
        if not (folder / FILE_NAME).exists() or load_result(folder) != result:
            folder.mkdir(parents=True, exist_ok=True)
            result.write(folder)


def write_common(groups: Sequence[Group]) -> None:
    """Renew the package's rows of the common table, and their figure."""
    rows.FILE.write_text(common.as_json(groups), "utf-8")
    if selections.common(groups):
        with matplotlib.rc_context(STYLE):
            common.make_figure(groups).savefig(common.FIGURE)
    else:
        common.FIGURE.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*", help="folders that hold run folders")
    for runs in parser.parse_args().runs:
        if not runs.is_dir():
            parser.error(f"{runs} is not a folder.")
        copy_results(runs, selections.RESULTS)
    groups = selections.load_groups(selections.RESULTS)
    for page in tables.PAGES:
        page.write_text(tables.fill(page.read_text("utf-8"), groups), "utf-8")
    write_common(groups)
    if selections.headline(groups):
        with matplotlib.rc_context(STYLE):
            figure.make(groups).savefig(figure.FILE)
            reproduction.make_figure(groups).savefig(reproduction.FILE)


if __name__ == "__main__":
    main()
