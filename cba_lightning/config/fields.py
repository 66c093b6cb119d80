"""Declares a setting together with its description and the values that it allows."""

import math
from dataclasses import Field, field
from typing import Any

from cba_lightning.errors import UserError, suggest


def setting(default: Any, about: str, **limits: Any) -> Any:
    """A dataclass field. Limits: `least`, `most`, `above`, `below` and `choices`."""
    metadata = {"about": about, **limits}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


_BOUNDS = {
    "least": ("at least", lambda value, bound: value >= bound),
    "most": ("at most", lambda value, bound: value <= bound),
    "above": ("above", lambda value, bound: value > bound),
    "below": ("below", lambda value, bound: value < bound),
}


def check_limits(key: str, value: Any, declared: Field[Any]) -> None:
    limits = declared.metadata
    if value is None:
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{key}={value} must be a finite number.")
    if "choices" in limits and value not in limits["choices"]:
        options = map(str, limits["choices"])
        raise UserError(f"{key}={value} is not an option. {suggest(str(value), options)}")
    bounds = [(*_BOUNDS[name], limits[name]) for name in _BOUNDS if name in limits]
    if not all(holds(value, bound) for _, holds, bound in bounds):
        allowed = " and ".join(f"{words} {bound}" for words, _, bound in bounds)
        raise UserError(f"{key}={value} must be {allowed}.")
