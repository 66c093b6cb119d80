"""A file builds built-in classes from plain values, and any other only if the caller names it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cba_lightning.config.components import Backbone
from cba_lightning.config.targets import locate
from cba_lightning.errors import UserError
from cba_lightning.methods.base import Method

Trust = Iterable[Any] | str | type  # Classes, or their import paths.


def check_trust(file: Path, parts: dict[str, Any], trust: Trust) -> None:
    """`parts` are the file's settings of its backbone and its method."""
    trusted = [trust] if isinstance(trust, str | type) else list(trust)
    names = {
        one if isinstance(one, str) else f"{one.__module__}.{one.__qualname__}" for one in trusted
    }
    wanted: list[str] = []
    for group, options in parts.items():
        if options is not None:
            wanted += [] if _is_built_in(group, options["_target_"]) else [options["_target_"]]
            wanted += _nested_targets(file, [*options.items()])
    if untrusted := [
        str(name)
        for name in wanted
        if str(name).replace(":", ".") not in names and name not in names
    ]:
        raise UserError(
            f"{file} would run {', '.join(untrusted)}, which is not built in. If you trust that "
            f"code, pass trust={untrusted} to load_classifier, or --trust {','.join(untrusted)}."
        )


def _is_built_in(group: str, target: str) -> bool:
    if group == "backbone":
        return target in {kind._target_ for kind in Backbone.kinds()}  # type: ignore[attr-defined]
    if not re.fullmatch(r"cba_lightning\.methods\.\w+\.\w+", target):
        return False
    found = locate(group, target)
    return isinstance(found, type) and issubclass(found, Method)


def _nested_targets(file: Path, value: Any) -> Iterator[Any]:
    if isinstance(value, str) and "${" in value:  # Hydra would call a resolver, or read a variable.
        raise UserError(f"{file} holds {value!r}, where a predictor has only plain values.")
    if isinstance(value, dict):
        yield from [value["_target_"]] if "_target_" in value else []
        value = [*value.items()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _nested_targets(file, item)
