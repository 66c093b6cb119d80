"""Makes the report that a command line asks for."""

import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import takewhile

import pandas as pd

from cba_lightning.common.errors import UserError, suggest
from cba_lightning.evaluation.metrics import METRICS
from cba_lightning.evaluation.readout_names import OWN_PREDICTION, canonical_readout
from cba_lightning.report.baselines import baselines_without_cba, named_baselines
from cba_lightning.report.chosen_rows import only_rows
from cba_lightning.report.collect import OF_READOUTS, collect
from cba_lightning.report.filtering import where
from cba_lightning.report.grouping import (
    Group,
    arrange,
    defines_benchmark,
    pool,
    resolve_key,
    settings_of,
    with_bounds_beside_methods,
)
from cba_lightning.report.maths import formulas, mark_formulas
from cba_lightning.report.measures import MEASURES
from cba_lightning.report.names import Names
from cba_lightning.report.output import Printing, Report, write_report
from cba_lightning.report.papers.published import published
from cba_lightning.report.renaming import check_distinct, give_names
from cba_lightning.report.tables import formats
from cba_lightning.report.tables.ablation import rank_ablation
from cba_lightning.report.tables.tables import Comparison, key_under
from cba_lightning.report.versions import NEWEST, treat_as_same


def make_report(arguments: Namespace) -> None:
    """Print the summary and write the report's folder."""
    for metric in set(arguments.metrics or ()).difference(MEASURES):
        raise UserError(f"--metrics: {metric} is not a metric. {suggest(metric, MEASURES)}")
    if arguments.only and arguments.order:
        raise UserError("--only also gives the order of the rows, so leave out --order.")
    printing = _printing(arguments)
    runs, problems = collect(arguments.runs)
    for problem in problems:
        print(problem, file=sys.stderr)
    if runs.empty:
        raise UserError(f"There is no finished run in {', '.join(map(str, arguments.runs))}.")
    runs = treat_as_same(runs, arguments.same_versions)
    hidden = runs[(runs["version"] != NEWEST) & (not arguments.all_versions)]
    runs, emptied = where(runs.drop(hidden.index), arguments.where)
    for condition in emptied:
        print(f"Left out: no run with {condition} meets the rest of --where.", file=sys.stderr)

    groups, ablation = _arranged(runs, arguments)
    names = give_names(arguments.names, arguments.math, groups)
    groups = with_bounds_beside_methods(only_rows(arguments.only, groups, names))
    check_distinct(groups, names)
    hidden = hidden[hidden["method"].isin([group.settings["method"] for group in groups])]
    readout = _readout(arguments.readout, groups)
    measures = _measures(arguments.metrics, groups, readout)
    if arguments.no_gains:
        baselines = {}
    elif arguments.baseline is None:
        baselines = baselines_without_cba(groups)
    else:
        baselines = named_baselines(groups, arguments.baseline, names)
    papers = {} if arguments.no_published else {group: published(group) for group in groups}
    comparison = Comparison(
        groups, baselines, papers, measures, readout, arguments.p_values, ablation
    )
    report = Report(comparison, names, problems, _note_on_hidden(hidden), printing)

    grids = report.grids(Names(names.own))
    shown = dict(takewhile(lambda named: named[0] in ("summary", "reference"), grids))
    if comparison.p_values and not any(shown["summary"].is_gain):
        raise UserError(
            "--p-values tests the gains, and this table has none. Leave out --no-gains, or give "
            "--baseline a row that shares its seeds and its metrics with others."
        )
    print("\n\n".join(map(formats.to_text, shown.values())), flush=True)
    write_report(arguments.out, report)
    print(f"\nTables, figures and all of it on one page: {arguments.out / 'index.html'}")


def _printing(arguments: Namespace) -> Printing:
    if not re.fullmatch(r"[\w:./-]+", arguments.label, re.ASCII):
        raise UserError(f"--label {arguments.label} may have only letters, digits and _:./-")
    caption = arguments.caption or ""
    if arguments.math:
        caption = mark_formulas("--caption", caption)
        names = [mark_formulas("--names", pair) for pair in arguments.names]
        if not any(map(formulas, [caption, *names])):
            raise UserError(
                "--math needs a --caption or --names with maths between pairs of dollar signs, "
                r"such as 'Gains for $\alpha=0.5$'. Use single quotes, or the shell changes it."
            )
    return Printing(
        caption=caption,
        label=arguments.label,
        decimals=arguments.decimals,
        wide=arguments.wide,
        bare=arguments.bare,
        all_figures=arguments.all_figures,
    )


def _arranged(runs: pd.DataFrame, arguments: Namespace) -> tuple[list[Group], list[str]]:
    """The labelled groups in their order, and the settings of the ablation."""
    groups = pool(runs)
    settings = settings_of(groups)
    ablation = [*dict.fromkeys(resolve_key("--ablation", k, settings) for k in arguments.ablation)]
    # A setting such as `buffer` would otherwise make columns.
    rows = [*dict.fromkeys([*(arguments.rows or ()), *filter(defines_benchmark, ablation)])]
    groups = arrange(groups, rows, arguments.columns, arguments.order)
    if ablation:
        rank_ablation(groups, ablation)
    return groups, ablation


def _readout(asked: str | None, groups: Sequence[Group]) -> str | None:
    if asked in (None, OWN_PREDICTION):
        return asked
    readout = canonical_readout("--readout", str(asked))
    if not any(group.by_seed(key_under(readout, group, "acc")) for group in groups):
        raise UserError(
            f"--readout: none of these runs has {readout}. To add it: "
            f"cba-lightning rescore RUNS --readouts {readout}"
        )
    return readout


def _measures(
    asked: Sequence[str] | None, groups: Sequence[Group], readout: str | None
) -> list[str]:
    def is_stored(name: str) -> bool:
        return any(group.by_seed(key_under(readout, group, name)) for group in groups)

    if not asked and readout:  # A readout that was added after training has no FM.
        return [*filter(is_stored, ["acc", "fm"])]
    if not asked:
        # Papers on Si-Blurry report A_AUC and A_last, so these are shown if all the runs have them.
        is_in_all = all(len(group.by_seed("a_last")) == len(group.runs) for group in groups)
        return ["acc", "fm", *(["a_auc", "a_last"] if is_in_all else [])]
    if readout and (others := [n for n in asked if n in METRICS and n not in OF_READOUTS]):
        raise UserError(
            f"--readout cannot give {' or '.join(others)}. A readout has {', '.join(OF_READOUTS)}."
        )
    if not any(map(is_stored, asked)):
        under = f" under the readout {readout}" if readout else ""
        raise UserError(
            f"--metrics: none of these runs has {' or '.join(asked)}{under}. They have "
            f"{', '.join(filter(is_stored, MEASURES))}. docs/metrics.md says which settings the "
            "other metrics need."
        )
    return [*dict.fromkeys(asked)]


def _note_on_hidden(hidden: pd.DataFrame) -> list[str]:
    note = (
        "Each method is shown in the version that was last asked for. Other versions of its code "
        f"or files are left out: {len(hidden)} of the runs, of "
        f"{', '.join(sorted({*hidden['method']}))}. --all-versions shows them, and "
        "--same-versions counts them in if the edit changed no result."
    )
    return [] if hidden.empty else [note]
