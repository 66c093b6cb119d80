"""Replaces `like=RUN` with the overrides that give that run's settings.

The user's other overrides then act as if they had been added to the run's own command. Nothing
after this step needs to know of `like`, so it works with every launcher.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from cba_lightning.common.errors import UserError
from cba_lightning.common.settings import added_settings
from cba_lightning.config.inheritance import LOCAL, settings_of_run
from cba_lightning.config.parts import Method
from cba_lightning.config.quoting import as_string, quote_values
from cba_lightning.config.run_overrides import (
    CHOSEN_GROUPS,
    Compose,
    Overrides,
    Values,
    by_dotted_name,
    changes_for,
    choices_for,
    values_of,
)
from cba_lightning.config.schema import PARTS, SETTINGS
from cba_lightning.config.store import GROUPS
from cba_lightning.config.targets import traits_of
from cba_lightning.config.trust import foreign

# These say where and how one command runs and logs. They are not part of the experiment.
_NOT_TAKEN = re.compile(r"out|like|rerun|tuned|device|graphs|(logger|wandb)(\..*)?")
# A run's value of a key no longer holds once one of the settings after it is given.
_FOLLOWS = {"cba.enabled": {"method"}, "backbone.input_size": {"data.size", "backbone.name"}}


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def without_like(overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if key_of(override) != "like"]


def spell_out(overrides: Sequence[str], compose: Compose, config_dir: Path | None) -> list[str]:
    """The overrides, after those that the run named by `like` adds to them.

    Args:
        overrides: The words of a single run's command.
        compose: Composes overrides that have no `like`.
        config_dir: The user's `--config-dir`, whose options may be chosen.
    """
    folder = _folder_named_in(overrides)
    if folder is None:
        return without_like(overrides)
    run = _values_to_take(folder)
    choices = choices_for(run, compose, config_dir)
    changes = changes_for(run, choices, compose)

    typed = [one for one in without_like(overrides) if one not in choices.values()]
    typed_choices = {key_of(one): one for one in typed if key_of(one) in GROUPS}
    before = values_of(compose([*choices.values()]))
    after = values_of(compose([*(choices | typed_choices).values()]))
    if before["protocol"] != run["protocol"] and after["protocol"] == before["protocol"]:
        raise UserError(
            f"{folder} has the protocol {run['protocol']}, which is not built in. Add the "
            "--config-dir that has it, or the experiment that sets it."
        )
    replaced = {group for group in CHOSEN_GROUPS if _is_replaced(group, run, typed, before, after)}
    changes = {key: changes[key] for key in changes if _still_holds(key, run, typed, replaced)}
    taken, typed = _giving_way(choices | changes | _own_defaults(folder), typed)
    _check_trust(folder, {key: run[key] for key in taken if key in run}, typed, after)
    return [*taken.values(), *typed, f"like={as_string(str(folder))}"]


def _folder_named_in(overrides: Sequence[str]) -> Path | None:
    likes = quote_values(one for one in overrides if key_of(one) == "like")
    if not likes:
        return None
    like = OverridesParser.create().parse_overrides(likes)[-1]
    if like.is_sweep_override() or len(likes) > 1:
        raise UserError("like names several runs. To sweep them, write -m like=RUN1,RUN2.")
    if like.value() is None:
        return None
    path = Path(str(like.value())).expanduser()
    return path.parent if path.name == "result.json" else path


def _values_to_take(folder: Path) -> Values:
    """The run's settings by dotted name, without those that a folder may not decide."""
    stored = added_settings(SETTINGS) | by_dotted_name(settings_of_run(folder))
    run = {}
    for key, value in stored.items():
        section, _, name = key.partition(".")
        if key not in SETTINGS and not (section in PARTS and name):
            raise UserError(f"{folder} has the unknown setting {key}. Upgrade cba-lightning.")
        only_watches = section == "trainer" and SETTINGS[key].metadata["changes"] == "nothing"
        is_callback_object = section == "callbacks" and name.isdigit()  # It was passed to `run`.
        if not (_NOT_TAKEN.fullmatch(key) or key in LOCAL or only_watches or is_callback_object):
            run[key] = value
    foreign(folder, "", run)  # This refuses an interpolation, before any is composed.
    if missing := {"method._target_", "data.name", "cba.enabled", "buffer", "seed"} - run.keys():
        raise UserError(f"The result in {folder} is not whole: it lacks {min(missing)}.")
    if run.get("stream.tasks") is None:  # The run's kind of stream has no number of tasks.
        run.pop("stream.tasks", None)
    return run


def _own_defaults(folder: Path) -> Overrides:
    """New runs go beside the earlier one. It may keep them offline, and never sends them online."""
    parent = folder.parent if folder.name not in ("", "..") else os.path.relpath(folder / "..")
    defaults = {"out": f"out={as_string(str(parent))}"}
    mode = by_dotted_name(settings_of_run(folder)).get("wandb.mode")
    if mode in ("disabled", "offline"):
        defaults["wandb.mode"] = f"wandb.mode={mode}"
    return defaults


def _is_replaced(group: str, run: Values, typed: list[str], before: Values, after: Values) -> bool:
    """Whether the typed overrides put another option in the place of the run's.

    `before` is what the run's choices give, and `after` what they give with the typed choices.
    """
    target = f"{group}._target_"
    for override in typed:
        if key_of(override) == target:  # Naming the run's own class only says that it is trusted.
            return override.partition("=")[2].strip("'\"") != run.get(target)
    is_typed = group in map(key_of, typed)
    if before.get(target) != run.get(target):  # The run named its class without an option.
        return is_typed
    keys = [target, f"{group}.name"]
    if is_typed:  # Two options may differ in their arguments alone.
        keys = [key for key in before | after if key.startswith(f"{group}.")]
    return any(before.get(key) != after.get(key) for key in keys)


def _still_holds(key: str, run: Values, typed: list[str], replaced: set[str]) -> bool:
    """Whether a value that the run had changed applies with the typed overrides too."""
    section, _, name = key.partition(".")
    if _FOLLOWS.get(key, set()).intersection(map(key_of, typed)):
        return False
    if key == "buffer" and run[key] == 0 and "method" in replaced:
        return not _has_no_buffer(run["method._target_"])  # Then nobody chose the 0.
    if section not in replaced:
        return True
    if section == "data":
        return name in ("validation", "size")
    # The settings that every option of the group has stay, such as `stream.batch_size`.
    return key in SETTINGS and key in run and name not in ("name", "_target_")


def _has_no_buffer(method: str) -> bool:
    is_built_in = not foreign(Path(), "method", {"_target_": method})
    return is_built_in and not traits_of(Method(method)).buffer


def _giving_way(taken: Overrides, typed: list[str]) -> tuple[Overrides, list[str]]:
    """Drop the run's overrides of the typed keys. A typed key needs no plus if the run had it."""
    taken, adjusted = dict(taken), []
    for override in typed:
        key = key_of(override)
        was_added = re.match(r"\+\w", taken.pop(key, ""))
        is_inside_a_value = key.count(".") > 1 and ".".join(key.split(".")[:2]) in taken
        if override.startswith("~"):
            adjusted += [] if was_added else [override]
        elif was_added or (is_inside_a_value and override.startswith("+")):
            adjusted.append("++" + override.lstrip("+"))
        else:
            adjusted.append(override)
    return taken, adjusted


def _check_trust(folder: Path, taken: Values, typed: list[str], chosen: Values) -> None:
    """Refuse a class that only the folder names. `chosen` comes from our files and the user's."""
    named = set(re.findall(r"[\w.:]+", " ".join([*typed, str(chosen)]).replace("_target_:", " ")))
    for key, value in taken.items():
        section, _, name = key.partition(".")
        is_class_of_section = name == "_target_"
        targets = foreign(folder, section, {name: value} if is_class_of_section else [value])
        for target in targets:
            if target not in named:
                way = f"{key}={target}" if is_class_of_section else f"+{key}._target_={target}"
                raise UserError(
                    f"{folder} would run {target}, which is not built in. If you trust that code, "
                    f"add the --config-dir that names it, or name it yourself: {way}"
                )
