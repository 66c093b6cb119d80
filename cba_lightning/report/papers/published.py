"""The papers' figures, and whether a group of runs may stand beside them.

- published.csv holds Tables 6 to 10 and 12 of the supplement to Wang et al., "CBA: Improving Online
  Continual Learning via Continual Bias Adaptor" (ICCV 2023, arXiv 2308.06925).
- published_rivals.csv holds final accuracies from other papers.
- published_pretrained.csv holds A_AUC and A_last on a pretrained ViT-B, from one source for each of
  the two protocols that use it.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from cba_lightning.config.store import options
from cba_lightning.identity.identity import changes
from cba_lightning.report.choices import settings_given
from cba_lightning.report.collect import as_setting
from cba_lightning.report.dataset_names import PUBLISHED_IMAGES
from cba_lightning.report.grouping import Group
from cba_lightning.report.names import Names
from cba_lightning.report.papers.sources import PAPERS


@dataclass(frozen=True)
class Source:
    """A publication that has figures.

    Attributes:
        citation: How the report names it.
        second_hand: Whether we took the figures from someone who quotes them.
        overrides: The settings in which its runs depart from the protocol that bears its name.
        either_way: Settings that may have any value, because its runs and its code disagree.
    """

    citation: str
    second_hand: bool = False
    overrides: Sequence[str] = ()
    either_way: Sequence[str] = ()


@dataclass(frozen=True)
class Published:
    """What has been published for the settings of one group.

    Attributes:
        figures: The figures of its method, by the frame's column or by "task 1" and so on.
        source: Where they come from.
        to_beat: A sentence that gives the source's best result on the same benchmark, if any.
    """

    figures: dict[str, float] = field(default_factory=dict)
    source: Source | None = None
    to_beat: str = ""


SOURCES = {name: Source(**facts) for name, facts in PAPERS["sources"].items()}
# Without the batch mask, the authors' code masks the classes that it has not seen.
_WITH_SEEN_MASK = {"singleprompt": "singleprompt/no_batch_mask"}
# The figures under these names on Si-Blurry are of other methods than ours.
_OTHER_ON_SI_BLURRY = ("ewc", "lwf")
# These settings make up the problem, so every method must share them to compete with a paper.
_BENCHMARK = re.compile(r"(data|backbone|stream)\.(?!updates|batch_size)")
_KEYS = {  # The settings that pick a cell of the CBA paper, and their columns.
    "data": "data",
    "stream.blur": "blur_percent",
    "buffer": "buffer",
    "method": "method",
    "replay.batch_size": "replay_batch",
    "cba.batch_size": "outer_batch",
}
# A run may differ from a paper in these, and still stand beside its figures.
_IRRELEVANT = ("precision", "version", "data.fingerprint", "data.test_share")
NEAREST_MEAN = "unit+nearest_mean"


def published(group: Group) -> Published:
    """The figures of the paper whose settings the runs have throughout, if there is one."""
    match group.settings["protocol"]:
        case "cba":
            return _of_cba(group)
        case "singleprompt" | "flygcl":
            return _of_pretrained(group)
        case _:
            return _of_rivals(group)


def published_cells() -> list[dict[str, str]]:
    return _rows("published.csv")


def group_key(group: Group) -> tuple[str, ...]:
    return tuple(group.settings.get(name, "") for name in _KEYS)


def cell_key(cell: dict[str, str]) -> tuple[str, ...]:
    return tuple(cell[column] for column in _KEYS.values())


def _of_cba(group: Group) -> Published:
    key, figures = group_key(group), {}
    # Where Tables 10 and 12 disagree the later row stands: Table 10's 42.32 looks like a misprint.
    for row in (row for row in published_cells() if cell_key(row) == key):
        figures = {name: float(row[name]) for name in ("acc", "fm") if row[name]}
        for index, value in enumerate(row["final_task_accuracies"].split()):
            figures[f"task {index + 1}"] = float(value)
    if key[:3] == ("cifar10", "0", "200") and set(key[4:]) <= {"32", ""}:
        figures |= PAPERS["cba_cost"].get(group.settings["method"], {})
    # The paper scores the method's own prediction, and `eval.predict` would replace that.
    is_own = group.settings["eval.predict"] == "null"
    if figures and is_own and _follows(group, SOURCES["cba"], free=(*_KEYS,)):
        return Published(figures, SOURCES["cba"])
    return Published()


def _of_rivals(group: Group) -> Published:
    settings, keys = group.settings, ("protocol", "data", "buffer", "method")
    cells = [
        row for row in _rows("published_rivals.csv") if all(row[k] == settings[k] for k in keys)
    ]
    own = "moe" if settings.get("method.predict") == "moe" else ""
    for name in dict.fromkeys(row["source"] for row in cells):
        if _follows(group, SOURCES[name], free=("buffer", "method.predict")):
            found = {row["prediction"]: float(row["acc"]) for row in cells if row["source"] == name}
            readouts = {"own": found.get(own), NEAREST_MEAN: found.get("nearest_mean")}
            figures = {f"readouts/{readout}/acc": acc for readout, acc in readouts.items()}
            figures["acc"] = readouts.get(settings["eval.predict"].replace("null", "own"))
            return Published({key: acc for key, acc in figures.items() if acc}, SOURCES[name])
    return Published()


def _of_pretrained(group: Group) -> Published:
    settings, keys = group.settings, ("protocol", "data", "buffer")
    table = _rows("published_pretrained.csv")
    cells = [row for row in table if all(row[key] == settings[key] for key in keys)]
    # A_AUC is the mean of a curve, so it depends on how often the run was tested.
    if not cells or settings["eval.every_images"] != "1000" or not _has_all_images(group):
        return Published()
    differing = _differences(group, f"buffer={settings['buffer']}")
    if any(map(_BENCHMARK.match, differing)):
        return Published()

    method = settings["method"]
    if method in ("er", "sgd") and settings["buffer"] == "0":
        method = "linear_probe"  # On a frozen backbone and without replay, they train a head alone.
    if method in _WITH_SEEN_MASK and settings["mask"] == "seen":
        method, differing = _WITH_SEEN_MASK[method], differing - {"mask"}
    to_beat = _to_beat(max(cells, key=lambda row: float(row["a_auc"])))
    cell = next((row for row in cells if row["method"] == method), None)
    is_same_run = not differing and settings["eval.predict"] == "null" and _has_unedited_code(group)
    if not cell or not is_same_run or method in _OTHER_ON_SI_BLURRY:
        return Published(to_beat=to_beat)
    figures = {name: float(cell[name]) for name in ("a_auc", "a_last")}
    return Published(figures, _pretrained_source(cell), to_beat)


def _pretrained_source(cell: dict[str, str]) -> Source:
    citations, is_quoted = PAPERS["pretrained_citations"], cell["second_hand"] == "true"
    return Source(
        citations[cell["source"]]["second_hand" if is_quoted else "first_hand"], is_quoted
    )


def _to_beat(best: dict[str, str]) -> str:
    source, names = _pretrained_source(best), Names(papers=True)
    return (
        f"The result to beat on {names.describe(best, ['data', 'buffer', 'protocol'])} is "
        f"{names.of_method(best['method'])}'s: A_AUC {best['a_auc']} and A_last {best['a_last']} "
        f"({source.citation}{'; second-hand' if source.second_hand else ''})."
    )


def _follows(group: Group, source: Source, free: tuple[str, ...]) -> bool:
    """Whether the group has the source's data, code and settings, but for those in `free`."""
    return (
        _has_all_images(group)
        and _has_unedited_code(group)
        and _differences(group, *source.overrides) <= {*free, *source.either_way}
    )


def _has_all_images(group: Group) -> bool:
    run = group.runs.iloc[0]
    images = {"train": run["train_images"], "test": run["test_images"]}
    return images == PUBLISHED_IMAGES.get(group.settings["data"])


def _has_unedited_code(group: Group) -> bool:
    """Whether it ran our code alone. An edited file has a digest in place of a version."""
    return all(re.fullmatch(r"v\d+", one) for one in group.runs.iloc[0]["code"].values())


def _differences(group: Group, *overrides: str) -> set[str]:
    """The settings in which the group differs from a paper's run with these `overrides`."""
    settings = group.settings
    # A user's own method has no file here. Any method serves to compare the other settings.
    method = settings["method"] if settings["method"] in options("method") else "er"
    choices = (f"protocol={settings['protocol']}", f"data={settings['data']}", f"method={method}")
    constants = PAPERS["method_settings"].get(settings["method.name"], {})
    paper = {f"method.{key}": as_setting(value) for key, value in constants.items()}
    paper = settings_given(*choices, *overrides) | paper
    return {
        key
        for key, value in settings.items()
        if paper.get(key) != value and key not in _IRRELEVANT and changes(key) != "scoring"
    }


@cache
def _rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(files(__package__).joinpath(name).read_text().splitlines()))
