"""The rows of docs/settings.md, from the settings' declarations."""

import json
from collections.abc import Iterator
from dataclasses import Field, is_dataclass
from functools import cache
from typing import Any

from cba_lightning.common.settings import declared_settings, default_of
from cba_lightning.config.compose import Composer
from cba_lightning.config.schema import SETTINGS
from cba_lightning.config.store import built_ins, options
from cba_lightning.config.targets import locate

HEADER = ["Setting", "Default", "Meaning"]


def of_runs() -> list[list[str]]:
    return [_row(key, field) for key, field in SETTINGS.items() if not _is_label(key)]


@cache
def of_parts() -> list[list[str]]:
    """What only some choices of a part have."""
    rows = []
    for group in ("backbone", "optimizer", "scheduler", "stream"):
        kinds = {kind._target_: kind for kind in built_ins(group)[1:]}
        for option, values in _choices(group):
            if kind := kinds.pop(values.get("_target_"), None):
                rows.append([f"**`{group}={option}`**", "", ""])
                declared = declared_settings(kind, f"{group}.")
                rows += [_row(key, field, values) for key, field in declared if key not in SETTINGS]
    return rows


@cache
def of_methods() -> list[list[str]]:
    rows = []
    for option, values in _choices("method"):
        if not option.endswith("_cba"):
            method = locate("method", values["_target_"])
            rows.append([f"**`method={option}`**", "", f"`{values['_target_']}`"])
            declared = declared_settings(method, "method.") if is_dataclass(method) else ()
            rows += [_row(key, field) for key, field in declared]
    return rows


def _choices(group: str) -> Iterator[tuple[str, Any]]:
    for option in options(group):
        if option != "custom":
            yield option, Composer().compose([f"{group}={option}"])[group]


def _is_label(key: str) -> bool:
    return key == "protocol" or key.endswith(".name")


def _row(key: str, field: Field[Any], chosen: Any = None) -> list[str]:
    limits = field.metadata
    default = default_of(field) if chosen is None else chosen[field.name]
    shown = _typed(default).rpartition(".")[2] if key.endswith("_target_") else _typed(default)
    about = limits["about"].replace("<name>", "&lt;name&gt;").replace("*/images/*", "`*/images/*`")
    if choices := [f"`{_typed(choice)}`" for choice in limits.get("choices", ())]:
        about += f" ({', '.join(choices)})"
    return [f"`{key}`", f"`{shown}`", about]


def _typed(value: Any) -> str:
    return json.dumps(value).strip('"')
