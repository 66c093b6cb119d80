"""A file builds built-in classes from plain values, and any other only if the caller names it."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from cba_lightning.common.errors import UserError
from cba_lightning.config.store import CONF, built_ins

Trust = Iterable[Any] | str | type  # Classes, or their import paths.


def check_trust(file: Path, parts: dict[str, Any], trust: Trust) -> None:
    """Refuse a file if `parts`, its settings by group, name a class that is not trusted."""
    trusted = [trust] if isinstance(trust, str | type) else list(trust)
    names = {
        one if isinstance(one, str) else f"{one.__module__}.{one.__qualname__}" for one in trusted
    }
    wanted = [name for group, options in parts.items() for name in foreign(file, group, options)]
    if untrusted := [name for name in wanted if not {name, name.replace(":", ".")} & names]:
        raise UserError(
            f"{file} would run {', '.join(untrusted)}, which is not built in. If you trust that "
            f"code, load it with trust={untrusted}, or give --trust {','.join(untrusted)}."
        )


def foreign(file: Path, group: str, options: Any) -> list[str]:
    """Every class that these settings name at any depth, except the group's built-in one."""
    if isinstance(options, dict) and options.get("_target_") in (None, *_built_in(group)):
        options = [*options.items()]
    return [str(target) for target in _targets(file, options)]


@cache
def _built_in(group: str) -> list[str]:
    declared = [part._target_ for part in built_ins(group)]
    files = "\n".join(file.read_text("utf-8") for file in (CONF / group).rglob("*.yaml"))
    return declared + re.findall(r"_target_: (cba_lightning\.\S+)", files)


def _targets(file: Path, value: Any) -> Iterator[Any]:
    if isinstance(value, str) and "${" in value:  # Hydra would call a resolver, or read a variable.
        raise UserError(f"{file} holds {value!r}, where it should have only plain values.")
    if isinstance(value, dict):
        yield from [value["_target_"]] if "_target_" in value else []
        value = [*value.items()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _targets(file, item)
