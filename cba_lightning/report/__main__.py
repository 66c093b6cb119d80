"""Print the table of the runs under the given folders, and write tables, figures and a page."""

import argparse
import sys
from pathlib import Path

from cba_lightning.cli.console import refusals_exit, refuse_windows_line_ending
from cba_lightning.errors import UserError, suggest
from cba_lightning.report import formats
from cba_lightning.report.collect import collect
from cba_lightning.report.estimates import find_baselines
from cba_lightning.report.grouping import arrange, pool, select
from cba_lightning.report.output import write_report
from cba_lightning.report.tables import METRICS, build_tables
from cba_lightning.report.versions import labelled, outdated


def main(argv: list[str] | None = None) -> None:
    refuse_windows_line_ending(sys.argv[1:] if argv is None else argv)
    arguments = _parser().parse_args(argv)
    with refusals_exit():
        for metric in set(arguments.metrics).difference(METRICS):
            raise UserError(f"--metrics: {metric} is not a metric. {suggest(metric, METRICS)}")
        runs, problems = collect(arguments.runs)
        for problem in problems:
            print(f"{problem.state}: {problem.folder}: {problem.detail}", file=sys.stderr)
        if not runs:
            raise UserError(f"There is no finished run in {', '.join(map(str, arguments.runs))}.")
        old = outdated(runs)
        hidden = sorted({runs[index].settings["method"] for index in old})
        if arguments.all_versions:
            runs = labelled(runs, old)
        else:
            runs = [run for index, run in enumerate(runs) if index not in old]
        if not (runs := select(runs, arguments.where)):
            raise UserError(f"No run has {' and '.join(arguments.where)}.")
        groups = arrange(pool(runs), arguments.rows, arguments.columns)
        tables = build_tables(groups, find_baselines(groups, arguments.baseline), arguments.metrics)
        if old and not arguments.all_versions:
            tables[0].notes.append(
                f"Older versions of the code or of its files are left out: {len(old)} of the runs, "
                f"of {', '.join(hidden)}. --all-versions shows them."
            )
        print(formats.to_text(formats.word(tables[0])), flush=True)
        write_report(arguments.out, groups, tables, problems)
        print(f"\nTables, figures and all of it on one page: {arguments.out / 'index.html'}")


def _parser() -> argparse.ArgumentParser:
    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(",")]

    parser = argparse.ArgumentParser(prog="python -m cba_lightning.report", description=__doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="*", default=[Path("runs")], help="folders to search (runs)")
    add("--out", type=Path, default=Path("report"), help="the folder to write (report)")
    add(
        "--where",
        nargs="+",
        action="extend",
        default=[],
        metavar="SETTING=VALUES",
        help="keep only such runs: --where data=cifar10 buffer=200,500",
    )
    add("--rows", type=names, help="settings that make the rows (method)")
    add("--columns", type=names, help="settings that make the columns (data,stream.blur,buffer)")
    add("--baseline", help="the method that gains are over (each CBA form's own baseline)")
    add("--metrics", type=names, default=["acc", "fm"], help=f"of {', '.join(METRICS)} (acc,fm)")
    add("--all-versions", action="store_true", help="show runs of code that was edited since, too")
    return parser


if __name__ == "__main__":
    main()
