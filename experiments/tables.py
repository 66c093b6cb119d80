"""The tables of the README and the docs, made from experiments/results and the code.

A page holds each between the lines `<!-- name -->` and `<!-- end -->`. `_TABLES` lists the names.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd

from cba_lightning.report.estimates import estimate, paired_gain
from cba_lightning.report.grouping import Group, arrange, list_devices, settings_of, varying
from cba_lightning.report.names import DATASETS, Names
from cba_lightning.report.papers.published import NEAREST_MEAN, published
from experiments import common, gpu, gpu_table, reference, reproduction, selections
from experiments.benchmarks import record as benchmarks
from experiments.markdown import markdown_table

PAGES = [selections.ROOT / "README.md", *sorted(selections.ROOT.glob("docs/*.md"))]
_AS_IN_THE_PAPER = {"method.name": "er", "optimizer.name": "sgd", "augment.padding": "4"}
_LINEAR_READOUT = "average+blocks+root+mirror+discriminant"
# The best published results that we know for the recipe's other sizes. All are second-hand.
_BEST_PUBLISHED = {
    ("cifar100", "1000"): "39.87, PDFK",
    ("cifar100", "2000"): "48.5, OTC",
    ("cifar10", "500"): "72.6, OnPro",
    ("tinyimagenet", "5000"): "32.73, PDFK",
}
_READOUT_STEPS = {
    "own": "No readout",
    "average": "`average`",
    "average+discriminant": "+ `discriminant`",
    "average+blocks+discriminant": "+ `blocks`",
    "average+blocks+mirror+discriminant": "+ `mirror`",
}


def fill(text: str, groups: Sequence[Group]) -> str:
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda block: f"<!-- {block[1]} -->\n{_TABLES[block[1]](groups)}\n<!-- end -->",
        text,
        flags=re.DOTALL,
    )


def _headline(groups: Sequence[Group]) -> str:
    rows = []
    for setting, group in selections.headline(groups).items():
        readout = group.config["eval"]["predict"] or "average+discriminant"
        rows.append(
            [
                f"`{setting}`",
                len(group.runs),
                _mean(_readout(group, "own")),
                _number(published(group).figures.get("acc")),
                _mean(_readout(group, readout)),
            ]
        )
    header = ["CIFAR-100, buffer of 5,000", "Seeds", "Accuracy", "In the paper", "With a readout"]
    return markdown_table(header, rows)


def _reproduction(groups: Sequence[Group]) -> str:
    rows = []
    for group in selections.reproduction(groups):
        row = [_setting(group), _method(group) + _unusual_draws(group), str(len(group.runs))]
        for figure in ("acc", "fm"):
            row += [_figure(group, figure), _number(published(group).figures.get(figure))]
        rows.append([*row, _mean(_readout(group, "average+discriminant")), list_devices([group])])
    figures = ["ACC", "Paper", "FM", "Paper", "With a readout"]
    return markdown_table(["Setting", "Method", "Seeds", *figures, "Run on"], rows, labels=2)


def _best(groups: Sequence[Group]) -> str:
    rows = [
        [
            _figure(group, "acc"),
            _by_seed(group),
            *(_mean(_readout(group, name)) for name in (_LINEAR_READOUT, "own")),
            _images(group, "forward"),
            _images(group, "backward"),
        ]
        for group in selections.best(groups)
    ]
    header = [
        "ACC",
        "By seed",
        "With `discriminant`",
        "No readout",
        "Images forward",
        "Images backward",
    ]
    return markdown_table(header, rows, labels=0)


def _sizes(groups: Sequence[Group]) -> str:
    """A whole section, which is empty until there are runs."""
    rows = [
        [
            _setting(group),
            len(group.runs),
            _figure(group, "acc"),
            _mean(_readout(group, "own")),
            _BEST_PUBLISHED.get(selections.benchmark(group), ""),
        ]
        for group in selections.sizes(groups)
    ]
    header = ["Setting", "Seeds", "ACC", "No readout", "Best published, at second hand"]
    text = "These runs change only the dataset and the buffer: `make results GRIDS=sizes`."
    return f"### At other sizes\n\n{text}\n\n{markdown_table(header, rows)}" if rows else ""


def _with_own(groups: Sequence[Group]) -> str:
    rows = [
        [
            _method(group),
            group.settings["optimizer.name"],
            len(group.runs),
            _mean(_readout(group, "own")),
            _figure(group, "acc"),
        ]
        for group in groups
    ]
    return markdown_table(
        ["Method", "Optimiser", "Seeds", "No readout", "With the readout"], rows, labels=2
    )


def _variants(groups: Sequence[Group]) -> str:
    variants: dict[str, dict[str, Group]] = defaultdict(dict)
    for group in groups:
        changes = (
            f"`{key.removesuffix('.name')}={value}`"
            for key, value in _AS_IN_THE_PAPER.items()
            if group.settings[key] == value
        )
        variants[" ".join(changes) or "The core"][group.settings["cba.enabled"]] = group
    rows = []
    for label, pair in sorted(variants.items()):
        for enabled, group in sorted(pair.items()):
            scores = (_mean(_readout(group, name)) for name in _READOUT_STEPS)
            rows.append([label if enabled == "false" else "with CBA", len(group.runs), *scores])
        if len(pair) == 2:
            gains = (_gain(pair["true"], pair["false"], name) for name in _READOUT_STEPS)
            rows.append(["CBA's gain", "", *gains])
    return markdown_table(["Training", "Seeds", *_READOUT_STEPS.values()], rows)


def _gain(ours: Group, baseline: Group, readout: str) -> str:
    gain = paired_gain(_readout(ours, readout), _readout(baseline, readout))
    if gain is None:
        return ""
    interval = " ({:+.1f}, {:+.1f})".format(*gain.interval) if gain.interval else ""
    return f"{gain.mean:+.1f}{interval}"


def _boundaries(groups: Sequence[Group]) -> str:
    chosen = selections.boundaries(groups)
    plain = [group.values("acc") for group in chosen if group.settings["method"] == "er"]
    rows = []
    for group in chosen:
        free = " cba.boundaries=false" * (group.settings.get("cba.boundaries") == "false")
        gain = paired_gain(group.values("acc"), plain[0]) if plain else None
        label = f"`method={group.settings['method']}{free}`"
        cells = [_figure(group, "acc"), _by_seed(group), _figure(group, "fm")]
        rows.append([label, *cells, f"{gain.mean:+.2f}" if gain and gain.mean else ""])
    return markdown_table(["Settings", "ACC", "By seed", "FM", "Gain over ER"], rows)


def _mai(groups: Sequence[Group]) -> str:
    rows = []
    for group in groups:
        row = [_method(group), group.settings["stream.tasks"], str(len(group.runs))]
        for figure in ("acc", f"readouts/{NEAREST_MEAN}/acc"):
            row += [_figure(group, figure), _number(published(group).figures.get(figure))]
        rows.append([*row, _precisions(group)])
    figures = ["ACC", "Published", "By nearest mean", "Published"]
    return markdown_table(["Method", "Tasks", "Seeds", *figures, "Precision"], rows)


def _reruns(groups: Sequence[Group]) -> str:
    """A row for each method, and one for OBC's lead over ER-CBA, paired by seed."""
    readouts = ("own", NEAREST_MEAN)
    chosen = {group.settings["method"]: group for group in groups}
    rows = [
        [
            _method(group),
            len(group.runs),
            *(_mean(_readout(group, name)) for name in readouts),
            _figure(group, "fm"),
            _number(published(group).figures.get("acc")),
            _precisions(group),
        ]
        for group in groups
    ]
    if {"obc", "er_cba"} <= chosen.keys():
        leads = (_gain(chosen["obc"], chosen["er_cba"], name) for name in readouts)
        rows.append(["`obc` minus `er_cba`", "", *leads, "", "", ""])
    header = ["Method", "Seeds", "ACC", "By nearest mean", "FM", "Published ACC", "Precision"]
    return markdown_table(header, rows)


def _later_rivals(groups: Sequence[Group]) -> str:
    rows = [
        [
            *(f"`{group.settings[key]}`" for key in ("protocol", "method")),
            *(_figure(group, figure) for figure in ("acc", "fm")),
            _images(group, "backward"),
            _precisions(group),
        ]
        for group in selections.other_protocols(groups, validated=True)
    ]
    header = ["Protocol", "Method", "ACC", "FM", "Images backpropagated", "Precision"]
    return markdown_table(header, rows, labels=2)


def _by_buffer(groups: Sequence[Group]) -> str:
    """A row for each method, and three columns for each size of buffer."""
    # Arranged on their own, these groups are labelled only by what tells them from one another.
    chosen = [replace(group) for group in groups]
    by_method: dict[str, dict[int, Group]] = defaultdict(dict)
    for group in arrange(chosen) if chosen else []:
        by_method[group.name(Names())][int(group.settings["buffer"])] = group
    sizes = sorted({size for by_size in by_method.values() for size in by_size})
    header = ["Method", "Seeds"]
    for size in sizes:
        header += [f"{size:,} slots: A_AUC", "A_last", "TFLOP"]
    rows = []
    for name, by_size in by_method.items():
        seeds = sorted({len(group.runs) for group in by_size.values()})
        row = [f"`{name}`", " or ".join(map(str, seeds))]
        for size in sizes:
            group = by_size.get(size)
            row += [*_si_blurry_figures(group), _teraflops(group)] if group else ["", "", ""]
        rows.append(row)
    return markdown_table(header, rows)


def _trials(groups: Sequence[Group]) -> str:
    """A row for each group, and a column for each setting in which the groups differ."""
    keys = varying(settings_of(groups))
    rows = [
        [
            *(group.settings.get(key, "") for key in keys),
            len(group.runs),
            *_si_blurry_figures(group),
            list_devices([group]),
        ]
        for group in groups
    ]
    header = [*(f"`{key}`" for key in keys), "Seeds", "A_AUC", "A_last", "Run on"]
    return markdown_table(header, rows, labels=len(keys))


def _si_blurry_figures(group: Group) -> list[str]:
    return [_figure(group, "a_auc"), _figure(group, "a_last")]


def _teraflops(group: Group) -> str:
    flops = group.values("flops")
    return "" if flops.empty else f"{flops.mean() / 1e12:,.1f}"


def _precisions(group: Group) -> str:
    return ", ".join(sorted(set(group.runs["precision_used"])))


def _by_seed(group: Group) -> str:
    return ", ".join(f"{seed}: {acc:.2f}" for seed, acc in group.values("acc").items())


def _gpu(groups: Sequence[Group]) -> str:
    if not gpu.RECORD.exists():
        return "**Nothing has run on a real GPU yet,** so there are no timings."
    stages = json.loads(gpu.RECORD.read_text())["stages"]
    table = markdown_table(gpu_table.HEADER, gpu_table.rows(stages), labels=2)
    return f"{gpu_table.caption(stages)}\n\n{table}"


def _method(group: Group) -> str:
    return f"`{group.settings['method']}`"


def _unusual_draws(group: Group) -> str:
    """The paper's Table 12 varies the sizes of the inner and the outer draw."""
    sizes = [*filter(None, map(group.settings.get, ("replay.batch_size", "cba.batch_size")))]
    return "" if set(sizes) == {"32"} else f", draws of {' + '.join(sizes)}"


def _setting(group: Group) -> str:
    settings = group.settings
    blur = f"Blurry-{settings['stream.blur']} " if settings["stream.blur"] != "0" else ""
    return f"{blur}{DATASETS[settings['data']]}, {int(settings['buffer']):,} slots"


def _images(group: Group, passes: str) -> str:
    return f"{group.values(passes).mean():,.0f}"


def _figure(group: Group, name: str) -> str:
    return _mean(group.values(name))


def _readout(group: Group, name: str) -> pd.Series:
    return group.values(f"readouts/{name}/acc")


def _mean(values: pd.Series) -> str:
    value = estimate(values)
    if value is None:
        return ""
    return _number(value.mean) + ("" if value.deviation is None else f" ± {value.deviation:.2f}")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


_TABLES: dict[str, Callable[[Sequence[Group]], str]] = {
    "settings": lambda _: markdown_table(reference.HEADER, reference.of_runs(), labels=3),
    "part_settings": lambda _: markdown_table(reference.HEADER, reference.of_parts(), labels=3),
    "method_settings": lambda _: markdown_table(reference.HEADER, reference.of_methods(), labels=3),
    **benchmarks.TABLES,
    "boundaries": _boundaries,
    "mai": lambda groups: _mai(selections.mai(groups, augmented_reruns=False)),
    "reruns": lambda groups: _reruns(selections.mai(groups, augmented_reruns=True)),
    "later_rivals": _later_rivals,
    "headline": _headline,
    "reproduction": _reproduction,
    "paper_tables": reproduction.sentences,
    "paper_status": reproduction.status,
    "best": _best,
    "candidate": lambda groups: _with_own(selections.candidate(groups)),
    "untuned": lambda groups: _with_own(selections.untuned(groups)),
    "gpu": _gpu,
    "prompts": lambda groups: _by_buffer(selections.prompts(groups)),
    "sizes": _sizes,
    "common": common.table,
    "common_figure": common.for_the_readme,
    "floor_search": lambda groups: _trials(selections.floor(groups, validated=True)),
    "floor": lambda groups: _by_buffer(selections.floor(groups, validated=False)),
    "ablation": lambda groups: _variants(selections.ablation(groups)),
    "confirmation": lambda groups: _variants(selections.ablation(groups, width=64)),
}
