"""Which of the stored results belong to which experiment."""

from collections.abc import Sequence
from pathlib import Path

from cba_lightning.report.collect import collect
from cba_lightning.report.grouping import Group, arrange, pool
from cba_lightning.report.versions import outdated

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "experiments/results"


def load_groups(results: Path) -> list[Group]:
    runs, problems = collect([results])
    for problem in problems:
        raise ValueError(f"{problem.folder} is {problem.state}: {problem.detail}")
    for index in outdated(runs):
        raise ValueError(f"{runs[index].folder} is of an older version. Remove it.")
    return arrange(pool(runs), rows=None, columns=None)


def reproduction(groups: Sequence[Group]) -> list[Group]:
    return [group for group in _tested(groups) if group.settings["eval.predict"] == "null"]


def best(groups: Sequence[Group]) -> list[Group]:
    return [group for group in _tested(groups) if group.settings["eval.predict"] != "null"]


def ablation(groups: Sequence[Group]) -> list[Group]:
    return [group for group in _validated(groups) if group.settings["backbone.width"] == "16"]


def confirmation(groups: Sequence[Group]) -> list[Group]:
    return [group for group in _validated(groups) if group.settings["backbone.width"] == "64"]


def headline(groups: Sequence[Group]) -> dict[str, Group]:
    """By the setting that runs each."""
    rows = {
        f"method={group.settings['method']}": group
        for group in reproduction(groups)
        if group.settings["data"] == "cifar100"
        and group.settings["method"] in ("er", "er_cba", "der", "der_cba")
    }
    if recipes := best(groups):
        (rows["experiment=best"],) = recipes
    return rows


def _tested(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if group.settings["data.validation"] == "0"]


def _validated(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if group.settings["data.validation"] != "0"]
