"""Expands an experiment's grids, narrowed by the command line, into each job's overrides."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from cba_lightning.errors import UserError

Axes = dict[str, list[str]]


def parse_axes(parser: OverridesParser, overrides: Iterable[str]) -> Axes:
    axes = {}
    for override in parser.parse_overrides(list(overrides)):
        if not override.is_sweep_override():
            values = [override.get_value_element_as_str()]
        elif override.is_discrete_sweep():
            values = list(override.sweep_string_iterator())
        else:
            raise UserError(f"{override.input_line} is not a list of values, which a grid needs.")
        axes[override.get_key_element()] = values
    return axes


def as_overrides(grid: Mapping[str, Any]) -> list[str]:
    return [
        f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in grid.items()
    ]


def expand(grids: Sequence[Axes], given: Axes) -> list[list[str]]:
    """A given value picks the grids that have it. One that no grid has is tried in them all."""

    def belongs(key: str, value: str, grid: Axes) -> bool:
        listed = any(value in other.get(key, ()) for other in grids)
        return key not in grid or value in grid[key] or not listed

    jobs: dict[tuple[str, ...], None] = {}
    for grid in grids or [{}]:
        axes = grid | {
            key: [value for value in values if belongs(key, value, grid)]
            for key, values in given.items()
        }
        choices = ([f"{key}={value}" for value in values] for key, values in axes.items())
        jobs |= dict.fromkeys(itertools.product(*choices))
    return [list(job) for job in jobs]
