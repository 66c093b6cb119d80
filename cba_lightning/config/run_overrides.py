"""From a stored run's settings back to the few overrides that ask for them.

A result stores every value, and not where it came from. So this looks for the options that the run
chose, such as `method=der`, and then for the values that differ from what those options give. A
value that follows from another, such as a dataset's number of tasks, thus gets no override.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from cba_lightning.common.errors import UserError, first_few
from cba_lightning.config.quoting import as_string, quoted
from cba_lightning.config.schema import PARTS, SETTINGS
from cba_lightning.config.store import options
from cba_lightning.datasets.source import Data

Compose = Callable[[Sequence[str]], DictConfig]
Values = dict[str, Any]  # By dotted name.
Overrides = dict[str, str]  # Each under the dotted name that it sets.

# An option may choose the options of later groups, as a protocol chooses a backbone.
CHOSEN_GROUPS = (
    *("data", "protocol", "stream", "method"),
    *("backbone", "optimizer", "scheduler", "memory", "augment"),
)
_SECTIONS = {*PARTS, *(key.rpartition(".")[0] for key in SETTINGS)}


def by_dotted_name(settings: Mapping[str, Any], prefix: str = "") -> Values:
    """Flatten the sections. A dictionary that is one argument of a class stays one value."""
    values: Values = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key in _SECTIONS and isinstance(value, dict):
            values |= by_dotted_name(value, f"{key}.")
        else:
            values[key] = value
    return values


def values_of(config: DictConfig, resolve: bool = False) -> Values:
    """Composed settings in the form in which a result file would give them back."""
    settings = OmegaConf.to_container(config, resolve=resolve)
    values = by_dotted_name(json.loads(json.dumps(settings, default=str)))
    if values["stream.drop_last"] is None:
        values["stream.drop_last"] = not Data(values["data.name"]).is_own
    return values


def choices_for(run: Values, compose: Compose, config_dir: Path | None) -> Overrides:
    """The option of each group that is nearest to the run's, unless the default is that option."""
    choices: Overrides = {}
    for group in CHOSEN_GROUPS:
        if choice := _nearest_choice(group, run, [*choices.values()], compose, config_dir):
            choices[group] = choice
    return choices


def _nearest_choice(
    group: str, run: Values, earlier: list[str], compose: Compose, config_dir: Path | None
) -> str | None:
    """Composing an option takes a tenth of a second, so the unlikely ones are tried last."""
    distances: dict[str | None, int] = {}  # For the choices that give the run's class.

    def measure(choice: str | None) -> None:
        with suppress(UserError):  # A broken file that the run did not use is no obstacle.
            values = values_of(compose([*earlier, choice] if choice else earlier))
            if all(values.get(key) == run.get(key) for key in _keys_of_kind(group)):
                distances[choice] = len(_differing(run, values))

    measure(None)
    name = run.get(f"{group}.name", run.get(group))
    # Several methods share a class, and so do several backbones.
    needs_built_in = not distances or group in ("method", "backbone")
    likely = [one for one in options(group) if needs_built_in and one in (name, f"{name}_cba")]
    own_files = sorted(config_dir.glob(f"{group}/*.yaml")) if config_dir else ()
    for option in [*likely, *(file.stem for file in own_files)]:
        measure(f"{group}={as_string(option)}")
    if not distances and group == "data":  # Its `_target_` was given on the command line.
        return f"data={as_string(str(name))}"
    if not distances and group not in ("method", "protocol"):
        for option in options(group):
            measure(f"{group}={option}")
    return min(distances, key=distances.__getitem__, default=None)


def _keys_of_kind(group: str) -> list[str]:
    """The settings that an option must share with the run, to be the one that the run chose."""
    special = {"protocol": ["protocol"], "data": ["data.name", "data._target_"]}
    return special.get(group, [f"{group}._target_"])


def changes_for(run: Values, choices: Overrides, compose: Compose) -> Overrides:
    """The overrides that lead from what `choices` give to the run's values."""
    chosen = values_of(compose([*choices.values()]))
    changes = {
        key: _override(key, run, chosen)
        for key in _differing(run, chosen)
        if "${" not in str(chosen.get(key))
    }

    def composed() -> Values:
        return values_of(compose([*choices.values(), *changes.values()]), resolve=True)

    # Only now is it known what the interpolations give, and what `continue_from` brings.
    changes |= {key: _override(key, run, chosen) for key in _differing(run, composed())}
    if differing := _differing(run, composed()):
        raise UserError(f"No override gives the run's {first_few(differing)}.")
    return changes


def _differing(run: Values, values: Values) -> list[str]:
    """The settings that have another value in the run, and the arguments that the run lacks."""
    # `resolve` leaves out an optional argument where the class does not take it.
    surplus = [
        key
        for key in values
        if key not in run
        and key.partition(".")[0] in (*CHOSEN_GROUPS, "cba")
        and (key not in SETTINGS or key == "backbone.frozen")
    ]
    changed = [key for key in run if key not in values or values[key] != run[key]]
    return [key for key in changed + surplus if key != "protocol"]  # That is a choice alone.


def _override(key: str, run: Values, chosen: Values) -> str:
    if key not in run:
        return f"~{key}"
    needs_plus = key not in chosen and not key.startswith("method.")
    is_open_dictionary = isinstance(run[key], dict) and not needs_plus
    prefix = "++" if is_open_dictionary else "+" if needs_plus else ""
    value = run[key]
    return f"{prefix}{_key(key)}={as_string(value) if isinstance(value, str) else _literal(value)}"


def _literal(value: Any) -> str:
    """The value in the grammar of Hydra's overrides."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_key(key)}:{_literal(value[key])}" for key in value) + "}"
    return quoted(value) if isinstance(value, str) else json.dumps(value)


def _key(key: str) -> str:
    if not re.fullmatch(r"[\w.-]+", key, re.ASCII):  # Hydra has no quotes for a key.
        raise UserError(f"The run has the key {key!r}, which no override can set.")
    return key
