"""The file that holds the suite's measurements, and the tables that the docs make from it."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from experiments.markdown import markdown_table

FILE = Path(__file__).resolve().parents[1] / "benchmarks.json"
# Each group is a module of this folder, whose function `rows` measures it.
GROUPS = ("runs", "steps", "methods", "scoring", "online", "loading", "sweeps", "streams")
_NOT_MEASURED = "This has not been measured yet."
_BANDS = {"up to 1.25": 1.25, "up to 1.5": 1.5, "up to 2": 2, "over 2": float("inf")}


class Row(NamedTuple):
    """What a feature and its floor took on one input. The unit is "s" or "MB"."""

    feature: str
    input: str
    ours: float
    floor: float
    unit: str = "s"

    def cells(self) -> list[str]:
        amounts = (_amount(value, self.unit) for value in (self.ours, self.floor))
        ratio = f"{self.ours / self.floor:.2f}" if self.floor else ""
        return [self.feature, self.input, *amounts, ratio]


def read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {"machine": None, "groups": {}}


def _amount(value: float, unit: str) -> str:
    if unit == "s" and value < 1:
        value, unit = 1000 * value, "ms"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def _caption(_: object) -> str:
    record = read(FILE)
    if not (machine := record["machine"]):
        return _NOT_MEASURED
    days = ", ".join(sorted({group["day"] for group in record["groups"].values()}))
    bf16 = "Rows that do not name bf16 are in fp32."
    if not machine["native_bf16"]:
        bf16 = "All is in fp32. **This processor has no native bf16, so bf16 was not timed.**"
    where = (
        "{threads} threads of the processor {processor}, with torch {torch} and release {release}"
    )
    return f"Measured on {where.format(**machine)}, on {days}. {bf16}"


def _table(name: str, _: object) -> str:
    if not (group := read(FILE)["groups"].get(name)):
        return _NOT_MEASURED
    rows = [Row(**row) for row in group["rows"]]
    if name == "methods":
        table = _by_ratio(rows)
    else:
        header = ("Feature", "Input", "Ours", "Floor", "Ratio")
        table = markdown_table(header, [row.cells() for row in rows], labels=2)
    return table + "\n\n**These measurements did not finish.**" * (not group["finished"])


def _by_ratio(rows: list[Row]) -> str:
    bands: dict[str, list[str]] = {band: [] for band in (*_BANDS, "no passes")}
    for row in sorted((row for row in rows if row.floor), key=lambda row: row.ours / row.floor):
        ratio = row.ours / row.floor
        band = next(band for band, most in _BANDS.items() if ratio <= most)
        bands[band].append(f"{row.feature} ({ratio:.1f})" if ratio > 2 else row.feature)
    bands["no passes"] = [row.feature for row in rows if not row.floor]
    lines = [(band, ", ".join(methods)) for band, methods in bands.items() if methods]
    return markdown_table(("Ratio", "Methods, from the lowest ratio up"), lines, labels=2)


# The generated blocks of docs/performance.md. Their argument, the published runs, is not used.
TABLES: dict[str, Callable[[object], str]] = {
    "bench_machine": _caption,
    **{f"bench_{name}": partial(_table, name) for name in GROUPS},
}
