"""The rows of the common table, and which runs have its conditions.

`python -m experiments.publish` writes common.json from the stored results.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cba_lightning.config.store import options
from cba_lightning.evaluation.readout_names import OWN_PREDICTION
from cba_lightning.report.choices import settings_given
from cba_lightning.report.estimates import estimate
from cba_lightning.report.grouping import Group
from cba_lightning.report.names import BOUNDS, Names
from cba_lightning.report.tables.tables import key_under

FILE = Path(__file__).with_name("common.json")
HEADER = ("Seeds", "ACC", "FM", "ACC with the readout", "TFLOP")
RECIPE = "deep_las"
# All rows share these settings. Each method brings its optimiser and its augmentation.
_CONDITIONS = re.compile(
    r"protocol|data(\.(?!test_share|fingerprint).+)?|buffer|normalize|replay\.batch_size|stream\..+"
    r"|backbone\.(?!frozen).+"
)
_NO_BUFFER = ("buffer", "0")
_REMARKS = {
    "slda": "keeps its backbone frozen, so here it reads the features of a random network",
    "joint": "sees each image once and replays none, so a method with a buffer can pass it",
    "gdumb": "takes no steps, so its readout averages no weights",
    "ccl_dc": "has two networks, so its readout averages one and reads only their final features",
}


@dataclass(frozen=True)
class Row:
    """A method's results under `experiment=common`. Each list has a value for each seed.

    Attributes:
        method: Its name, as it is typed.
        variant: The augmentation that replaced the method's own, or "".
        readout_acc: ACC under the shared readout. A method without a buffer has none.
    """

    method: str
    variant: str
    strictly_online: bool
    acc: list[float]
    fm: list[float]
    readout_acc: list[float]
    flops: list[float]

    @classmethod
    def of(cls, group: Group) -> Self:
        method, augment = group.settings["method.name"], group.settings["augment.name"]
        built_in = method if method in options("method") else "er"
        usual = settings_given("experiment=common", f"method={built_in}")
        readout = usual["eval.readouts"].strip("[]")
        own = (key_under(OWN_PREDICTION, group, name) for name in ("acc", "fm"))
        measures = (*own, f"readouts/{readout}/acc", "flops")
        return cls(
            group.settings["method"],
            "" if augment == usual["augment.name"] else f"augment={augment}",
            all(group.of_runs("strictly_online")),
            *([*group.by_seed(measure).values()] for measure in measures),
        )

    def label(self, names: Names) -> str:
        remarks = filter(None, [self.variant, "our recipe" * (self.method == RECIPE)])
        return names.of_method(self.method) + "".join(f" ({remark})" for remark in remarks)

    def cells(self, decimals: int) -> list[str]:
        """The texts under `HEADER`."""
        scores = (_text(values, decimals) for values in (self.acc, self.fm, self.readout_acc))
        flops = estimate(self.flops)
        return [str(len(self.acc)), *scores, f"{flops.mean / 1e12:,.1f}" if flops else "-"]

    @property
    def rank(self) -> tuple[bool, float]:
        """The most accurate row comes first, and the bounds come last."""
        return self.method in BOUNDS, -sum(self.acc) / len(self.acc)


def stored_rows() -> list[Row]:
    return [Row(**row) for row in json.loads(FILE.read_bytes())]


def has_common_conditions(group: Group) -> bool:
    """Whether the runs have the data, stream, buffer and network of `experiment=common`."""
    settings = group.settings
    if settings["protocol"] != "common" or group.is_subset or "continue_from" in settings:
        return False
    usual = settings_given("experiment=common", "method=er")
    keys = filter(_CONDITIONS.fullmatch, settings)
    return all(
        settings[key] == usual.get(key) or (key, settings[key]) == _NO_BUFFER for key in keys
    )


def notes_on(rows: Sequence[Row], names: Names) -> Iterator[str]:
    """What a reader of these rows must know."""
    methods = {row.method for row in rows}
    if RECIPE in methods:
        yield (
            f"We built our recipe, {names.of_method(RECIPE)}, on this dataset, and the shared "
            "readout is the one that we chose for it. Both favour it."
        )
    if offline := sorted({names.of_method(row.method) for row in rows if not row.strictly_online}):
        yield f"Not strictly online: {', '.join(offline)}."
    for method in sorted(methods & _REMARKS.keys()):
        yield f"{names.of_method(method)} {_REMARKS[method]}."


def _text(values: Sequence[float], decimals: int) -> str:
    if (value := estimate(values)) is None:
        return "-"
    spread = "" if value.deviation is None else f" ± {value.deviation:.{decimals}f}"
    return f"{value.mean:.{decimals}f}{spread}"
