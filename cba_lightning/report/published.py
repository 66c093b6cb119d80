"""The paper's figures, and whether a group of runs may stand beside them.

published.csv holds Tables 6 to 10 and 12 of the supplement to Wang et al., "CBA: Improving Online
Continual Learning via Continual Bias Adaptor" (ICCV 2023, arXiv 2308.06925).
"""

import csv
import re
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from typing import Any

from cba_lightning.config.components import SGD, ResNet
from cba_lightning.report.collect import as_setting
from cba_lightning.report.grouping import Group
from cba_lightning.runs.identity import ADDED, changes

_KEYS = {  # The settings that pick a cell, and their columns.
    "data": "data",
    "stream.blur": "blur_percent",
    "buffer": "buffer",
    "method": "method",
    "replay.batch_size": "replay_batch",
    "cba.batch_size": "outer_batch",
}
_NO_MATTER = ("precision", "cba.enabled", "method.name", "data.fingerprint", "data.test_share")
_BY_DATASET = {  # tasks, the adaptor's rate, training images
    "cifar10": (5, 0.001, 50_000),
    "cifar100": (10, 0.01, 50_000),
    "tinyimagenet": (10, 0.01, 100_000),
}
_DER = {"logit_weight": 0.2, "label_weight": 0.5}
_METHODS: dict[str, dict[str, Any]] = {  # The paper's values, whatever our defaults are.
    "er": {},
    "er_ace": {},
    "der": _DER,
    "rar": {**_DER, "operations": 1, "magnitude": 14},
    "ssil": {"temperature": 2},
    "clser": {
        "consistency_weight": 0.1,
        "plastic_probability": 0.9,
        "stable_probability": 0.7,
        "decay": 0.999,
        "predict": "working",
    },
}
_PROTOCOL = {
    **ADDED,
    "data.validation": 0,
    "data.size": None,
    "data.skip_unreadable": False,
    "stream.class_order": "label",
    "stream.batch_size": 32,
    "stream.epochs": 1,
    "stream.updates": 1,
    "augment.padding": 4,
    "augment.flip": True,
    "cba.width": 256,
    "cba.period": 5,
    "cba.virtual_lr": 0.03,
    **{f"backbone.{key}": value for key, value in asdict(ResNet(name="resnet18")).items()},
    **{f"optimizer.{key}": value for key, value in asdict(SGD()).items()},
}
# Table 11, on an RTX 2080 Ti, for CIFAR-10 with 200 slots: seconds per task, and MB.
_COST = {
    "er": (27.87, 1517),
    "er_cba": (29.74, 1615),
    "der": (39.52, 1665),
    "der_cba": (40.03, 1779),
}


def published(group: Group) -> dict[str, float]:
    """By figure, with "task 1" and so on. Empty unless the runs follow the paper throughout."""
    if not _follows_the_paper(group):
        return {}
    key = group_key(group)
    figures = dict(_table().get(key, {}))
    if key[:3] == ("cifar10", "0", "200") and key[3] in _COST and set(key[4:]) <= {"32", ""}:
        figures["seconds_per_task"], figures["peak_memory_mb"] = _COST[key[3]]
    return figures


def published_cells() -> list[dict[str, str]]:
    text = files(__package__).joinpath("published.csv").read_text()
    return list(csv.DictReader(text.splitlines()))


def group_key(group: Group) -> tuple[str, ...]:
    return tuple(group.settings.get(name, "") for name in _KEYS)


def cell_key(cell: dict[str, str]) -> tuple[str, ...]:
    return tuple(cell[column] for column in _KEYS.values())


@cache
def _table() -> dict[tuple[str, ...], dict[str, float]]:
    table = {}
    # Where Tables 10 and 12 disagree the later row stands: Table 10's 42.32 looks like a misprint.
    for row in published_cells():
        figures = {name: float(row[name]) for name in ("acc", "fm") if row[name]}
        for index, value in enumerate(row["final_task_accuracies"].split()):
            figures[f"task {index + 1}"] = float(value)
        table[cell_key(row)] = figures
    return table


def _follows_the_paper(group: Group) -> bool:
    settings = group.settings
    name = settings["method.name"]
    if name not in _METHODS or settings["data"] not in _BY_DATASET:
        return False
    tasks, adaptor_lr, images = _BY_DATASET[settings["data"]]
    paper = {
        **_PROTOCOL,
        **{f"method.{key}": value for key, value in _METHODS[name].items()},
        "method._target_": f"cba_lightning.methods.{name}.{name.replace('_', '').upper()}",
        "stream.tasks": tasks,
        "cba.lr": adaptor_lr,
    }
    return (
        group.runs[0].images == (images, 10_000)
        # Built-in files that were edited have a digest in place of a version.
        and all(re.fullmatch(r"v\d+", one) for one in group.runs[0].code.values())
        # The one `eval` setting that changes ACC: the paper scores the method's own prediction.
        and settings["eval.predict"] == "null"
        and all(
            key in paper and as_setting(paper[key]) == value
            for key, value in settings.items()
            if key not in (*_KEYS, *_NO_MATTER) and changes(key) != "scoring"
        )
    )
