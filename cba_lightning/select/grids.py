"""Turns the settings of a stored run back into the few overrides that would give them."""

import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from cba_lightning.cli.grid import as_overrides
from cba_lightning.common.errors import UserError, first_few
from cba_lightning.config.compose import Composer
from cba_lightning.config.explain import explained
from cba_lightning.config.own_files import use_config_dir
from cba_lightning.config.quoting import as_string
from cba_lightning.config.store import options
from cba_lightning.runs.identity import defining_settings, flatten, method_label

Grid = dict[str, Any]
# The method comes first, because it may choose other parts. If no option of a part has the run's
# class, the option given here is used, with its `_target_` replaced.
_PARTS = {
    "method": "er",
    "stream": "classes",
    "backbone": "custom",
    "optimizer": "sgd",
    "scheduler": "none",
    "memory": "reservoir",
    "augment": "crop_flip",
}


def grid_for(config: dict[str, Any], folder: Path) -> Grid:
    """A grid whose one job has the settings in `config`, but is scored on the test set.

    `folder` is the user's `--config-dir`, in which their own methods are looked up.
    """
    config_dir, wanted = use_config_dir(folder) if folder.is_dir() else None, _settings(config)
    grid: Grid = {"protocol": wanted["protocol"]} if wanted["protocol"] != "cba" else {}
    grid |= {"data": wanted["data.name"]}
    given: dict[str, Any] = {}
    for part in _PARTS:
        if any(given.get(key) != wanted[key] for key in _identity(part) if key in wanted):
            grid[part], given = _option(part, config, grid, config_dir)
    # The check needs these settings before it can fill in the defaults that the classes hold.
    needed = re.compile(r"data\..*|.*\._target_|backbone\.name|buffer|mask")
    grid |= _changes({k: v for k, v in wanted.items() if needed.fullmatch(k)}, given, given)
    try:
        grid |= {"buffer": wanted["buffer"]} | _changes(wanted, _checked(grid, config_dir), given)
        found = _checked(grid, config_dir)
        if differing := [key for key, value in wanted.items() if found.get(key) != value]:
            raise UserError(f"{first_few(differing)} would differ.")
    except UserError as error:
        raise UserError(
            f"The settings of {method_label(config)} cannot be asked for again with --config-dir "
            f"{folder}: {error}"
        ) from error
    return grid


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that the grid must give: those in the run's name, and the data's paths."""
    settings = defining_settings(config) | flatten(config["data"], "data.")
    return {key: value for key, value in settings.items() if key not in ("seed", "data.validation")}


def _identity(part: str) -> list[str]:
    """The settings that identify a part. The ResNets share one class, so their names count too."""
    return [f"{part}._target_", *["backbone.name"] * (part == "backbone")]


def _option(
    part: str, config: dict[str, Any], grid: Grid, config_dir: Path | None
) -> tuple[str, dict[str, Any]]:
    """The option of this part that has the run's class, and the settings that it leads to."""
    own_files = config_dir.glob(f"{part}/*.yaml") if config_dir else ()
    known = options(part) + [file.stem for file in own_files]
    likely = [method_label(config)] * (part == "method") + [config[part].get("name")]
    for option in dict.fromkeys([*(one for one in likely if one in known), *sorted(known)]):
        with suppress(UserError):  # A broken file that the run did not use is no obstacle.
            given = _unchecked(grid | {part: option}, config_dir)
            if _suits(part, given, flatten(config)):
                return option, given
    return _PARTS[part], _unchecked(grid | {part: _PARTS[part]}, config_dir)


def _suits(part: str, given: dict[str, Any], run: dict[str, Any]) -> bool:
    """Whether an option has the run's part. A backbone's further keys could name other weights."""
    has_more = part == "backbone" and any(k.startswith("backbone.") for k in {*given} - {*run})
    return not has_more and all(given[key] == run[key] for key in _identity(part))


def _unchecked(grid: Grid, config_dir: Path | None) -> dict[str, Any]:
    with explained([], config_dir):
        settings: Any = OmegaConf.to_container(
            Composer(config_dir).compose(as_overrides(grid)), resolve=True
        )
    return flatten(settings)


def _checked(grid: Grid, config_dir: Path | None) -> dict[str, Any]:
    return flatten(Composer(config_dir).settings(as_overrides(grid)).stored())


def _changes(wanted: dict[str, Any], present: dict[str, Any], declared: Container[str]) -> Grid:
    """The overrides that lead from `present` to `wanted`.

    Hydra needs a plus before a key that no file declares, unless the key is a method's argument.
    """
    return {
        "+" * (key not in declared and not key.startswith("method.")) + key: _in_grid(value)
        for key, value in wanted.items()
        if key not in present or present[key] != value
    }


def _in_grid(value: Any) -> Any:
    if isinstance(value, list):
        return [value]  # A plain list would be a sweep.
    return as_string(value) if isinstance(value, str) else value
