"""Which of the stored results belong to which experiment."""

from collections.abc import Sequence
from pathlib import Path

from cba_lightning.report.collect import collect
from cba_lightning.report.grouping import Group, arrange, pool
from cba_lightning.report.reference.rows import has_common_conditions
from cba_lightning.report.versions import NEWEST

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "experiments/results"
# The dataset and the buffer of the README's results, on which our recipe was also chosen.
MAIN_BENCHMARK = ("cifar100", "5000")


def load_groups(results: Path) -> list[Group]:
    runs, problems = collect([results])
    for problem in problems:
        raise ValueError(str(problem))
    for folder in runs["folder"][runs["version"] != NEWEST]:
        raise ValueError(f"{folder} is of an older version. Remove it.")
    return arrange(pool(runs))


def reproduction(groups: Sequence[Group]) -> list[Group]:
    return _among(groups, validated=False, readout=False)


def best(groups: Sequence[Group]) -> list[Group]:
    """The recipe with the dataset and the buffer that it was chosen on."""
    return [group for group in _recipes(groups) if benchmark(group) == MAIN_BENCHMARK]


def sizes(groups: Sequence[Group]) -> list[Group]:
    """The recipe with any other dataset or buffer."""
    return [group for group in _recipes(groups) if group not in best(groups)]


def common(groups: Sequence[Group]) -> list[Group]:
    return [*filter(has_common_conditions, groups)]


def ablation(groups: Sequence[Group], width: int = 16) -> list[Group]:
    validated = _among(groups, validated=True, readout=True, width=width)
    return [group for group in validated if group.settings["method"] != "deep_las"]


def candidate(groups: Sequence[Group]) -> list[Group]:
    validated = _among(groups, validated=True, readout=True)
    return [group for group in validated if group.settings["method"] == "deep_las"]


def untuned(groups: Sequence[Group]) -> list[Group]:
    return _among(groups, validated=False, readout=True, width=16)


def boundaries(groups: Sequence[Group]) -> list[Group]:
    return _among(groups, validated=True, readout=False, width=16)


def other_protocols(groups: Sequence[Group], validated: bool) -> list[Group]:
    return [
        group
        for group in groups
        if group.settings["protocol"] not in ("cba", "common")
        and not _is_vit(group)
        and _is_validated(group) == validated
    ]


def mai(groups: Sequence[Group], augmented_reruns: bool) -> list[Group]:
    """Full-size runs of Mai et al.'s protocol. The reruns have ten tasks of shuffled classes."""
    return [
        group
        for group in other_protocols(groups, validated=False)
        if _is_rerun(group) == augmented_reruns
    ]


def prompts(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if _is_vit(group, "tiny")]


def floor(groups: Sequence[Group], validated: bool) -> list[Group]:
    """The runs on a ViT of the published size."""
    return [
        group
        for group in groups
        if _is_vit(group) and not _is_vit(group, "tiny") and _is_validated(group) == validated
    ]


def headline(groups: Sequence[Group]) -> dict[str, Group]:
    """By the setting that runs each."""
    rows = {
        f"method={group.settings['method']}": group
        for group in reproduction(groups)
        if benchmark(group) == MAIN_BENCHMARK
        and group.settings["method"] in ("er", "er_cba", "der", "der_cba")
    }
    if recipes := best(groups):
        (rows["experiment=best"],) = recipes
    return rows


def benchmark(group: Group) -> tuple[str, str]:
    return group.settings["data"], group.settings["buffer"]


def _recipes(groups: Sequence[Group]) -> list[Group]:
    return _among(groups, validated=False, readout=True)


def _among(groups: Sequence[Group], validated: bool, readout: bool, width: int = 64) -> list[Group]:
    return [
        group
        for group in groups
        if group.settings["protocol"] == "cba"
        and group.settings.get("backbone.width") == str(width)
        and (_is_validated(group), group.settings["eval.predict"] != "null") == (validated, readout)
    ]


def _is_rerun(group: Group) -> bool:
    return (group.settings["stream.class_order"], group.settings["stream.tasks"]) == ("seed", "10")


def _is_vit(group: Group, size: str = "") -> bool:
    return f"vit_{size}" in group.settings["backbone.name"]


def _is_validated(group: Group) -> bool:
    return group.settings["data.validation"] != "0"
