"""Replaces `like=RUN` with the overrides that give that run's settings.

The user's other overrides then act as if they had been added to the run's own command. Nothing
after this step needs to know of `like`, so it works with every launcher.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from cba_lightning.common.errors import UserError
from cba_lightning.common.settings import added_settings
from cba_lightning.config.inheritance import LOCAL
from cba_lightning.config.parts import Method
from cba_lightning.config.quoting import as_string, quote_values
from cba_lightning.config.run_command import RunCommand
from cba_lightning.config.run_overrides import (
    CHOSEN_GROUPS,
    Changes,
    Choices,
    Compose,
    Values,
    as_words,
    by_dotted_name,
    changes_for,
    choices_for,
    key_of,
    text_of,
    values_of,
)
from cba_lightning.config.schema import PARTS, SETTINGS
from cba_lightning.config.store import GROUPS
from cba_lightning.config.targets import traits_of
from cba_lightning.config.trust import foreign
from cba_lightning.runs.stored_settings import result_file, settings_of_run

# These say where and how one command runs and logs. They are not part of the experiment.
_NOT_TAKEN = re.compile(r"out|like|rerun|tuned|device|graphs|(logger|wandb)(\..*)?")
# Unless the run's command named one of these keys, its value follows from the settings after it.
_FOLLOWS = {"cba.enabled": {"method"}, "backbone.input_size": {"data.size", "backbone.name"}}


@dataclass(frozen=True)
class _Run:
    """The earlier run: its settings, and the choices and changes that ask for them."""

    folder: Path
    values: Values
    given: RunCommand
    choices: Choices
    changes: Changes


def without_like(overrides: Sequence[str]) -> list[str]:
    """The overrides without `like`, and without `trust`, which only `like` reads."""
    return [override for override in overrides if key_of(override) not in ("like", "trust")]


def spell_out(overrides: Sequence[str], compose: Compose, config_dir: Path | None) -> list[str]:
    """The overrides, after those that the run named by `like` adds to them.

    Args:
        overrides: The words of a single run's command.
        compose: Composes overrides that have no `like`.
        config_dir: The user's `--config-dir`, whose options may be chosen.
    """
    folder = _folder_named_in(overrides)
    trusted = [word for word in overrides if key_of(word) == "trust"]
    if folder is None:
        if trusted:
            raise UserError("trust names the classes that like=RUN may build, so it needs like.")
        return without_like(overrides)
    stored = by_dotted_name(settings_of_run(folder))
    run = _read_run(folder, stored, compose, config_dir)
    typed = [word for word in without_like(overrides) if word not in as_words(run.choices)]

    # What the options alone give: first the run's, and then with the typed ones in their place.
    before = values_of(compose(as_words(run.choices)))
    after = values_of(compose(_with_typed_choices(run.choices, typed)))
    _check_protocol(run, before, after)

    replaced = {group for group in CHOSEN_GROUPS if _is_replaced(group, run, typed, before, after)}
    holding = {
        key: value
        for key, value in run.changes.items()
        if _still_holds(key_of(key), run, typed, replaced)
    }
    taken, typed = _giving_way(run.choices | holding | _own_defaults(folder, stored), typed)
    _check_trust(run, taken, [*typed, *trusted], after)
    return [*as_words(taken), *typed, f"like={as_string(str(folder))}"]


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


def _read_run(folder: Path, stored: Values, compose: Compose, config_dir: Path | None) -> _Run:
    given = RunCommand.read(result_file(folder))
    values = _values_to_take(folder, given.unplanned(added_settings(SETTINGS) | stored))
    choices = choices_for(values, compose, config_dir, given.choices)
    # The data's file may read its root from a variable, which another machine need not have.
    spelled_out = [*given.typed, *(["data.root"] if values.get("data.root") else [])]
    changes = changes_for(values, choices, compose, spelled_out)
    texts = given.texts_that_hold(values)
    changes = {key: texts.get(key_of(key), value) for key, value in changes.items()}
    return _Run(folder, values, given, choices, changes)


def _values_to_take(folder: Path, stored: Values) -> Values:
    """The run's settings, without those that a folder may not decide."""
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


def _own_defaults(folder: Path, stored: Values) -> Changes:
    """New runs go beside the earlier one. It may keep them offline, and never sends them online."""
    parent = folder.parent if folder.name not in ("", "..") else os.path.relpath(folder / "..")
    defaults = {"out": str(parent)}
    mode = stored.get("wandb.mode")
    if mode in ("disabled", "offline"):
        defaults["wandb.mode"] = mode
    return defaults


def _with_typed_choices(choices: Choices, typed: list[str]) -> list[str]:
    words = [*as_words(choices), *(word for word in typed if key_of(word) in GROUPS)]
    last_of_each_group = {key_of(word): word for word in words}
    return list(last_of_each_group.values())


def _check_protocol(run: _Run, before: Values, after: Values) -> None:
    """Refuse a run whose protocol no option gives, unless the user has typed another."""
    protocol = run.values["protocol"]
    if before["protocol"] != protocol and after["protocol"] == before["protocol"]:
        raise UserError(
            f"{run.folder} has the protocol {protocol}, which is not built in. Add the "
            "--config-dir that has it, or the experiment that sets it."
        )


def _is_replaced(group: str, run: _Run, typed: list[str], before: Values, after: Values) -> bool:
    """Whether the typed overrides put another option in the place of the run's.

    `before` is what the run's choices give, and `after` what they give with the typed choices.
    """
    target = f"{group}._target_"
    for override in typed:
        if key_of(override) == target:  # Naming the run's own class only says that it is trusted.
            return text_of(override) != run.values.get(target)
    is_typed = group in map(key_of, typed)
    if before.get(target) != run.values.get(target):  # The run named its class without an option.
        return is_typed
    keys = [target, f"{group}.name"]
    if is_typed:  # Two options may differ in their arguments alone.
        keys = [key for key in before | after if key.startswith(f"{group}.")]
    return any(before.get(key) != after.get(key) for key in keys)


def _still_holds(key: str, run: _Run, typed: list[str], replaced: set[str]) -> bool:
    """Whether a value that the run had changed applies with the typed overrides too."""
    section, _, name = key.partition(".")
    if key not in run.given.typed:
        if _FOLLOWS.get(key, set()).intersection(map(key_of, typed)):
            return False
        if key == "buffer" and run.values[key] == 0 and "method" in replaced:
            return not _has_no_buffer(run.values["method._target_"])  # Then nobody chose the 0.
    if section not in replaced:
        return True
    if section == "data":
        return name in ("validation", "size")
    # The settings that every option of the group has stay, such as `stream.batch_size`.
    return key in SETTINGS and key in run.values and name not in ("name", "_target_", "groups")


def _has_no_buffer(method: str) -> bool:
    is_built_in = not foreign(Path(), "method", {"_target_": method})
    return is_built_in and not traits_of(Method(method)).buffer


def _giving_way(of_run: Changes, typed: list[str]) -> tuple[Changes, list[str]]:
    """Drop the run's changes of the typed keys. A typed key needs no plus if the run had it."""
    typed_keys = set(map(key_of, typed))
    taken = {key: value for key, value in of_run.items() if key_of(key) not in typed_keys}
    adjusted = []
    for override in typed:
        key = key_of(override)
        was_added = f"+{key}" in of_run
        # An example is `+optimizer.groups.head.lr`, if the run gave `optimizer.groups` whole.
        outer_key = ".".join(key.split(".")[:2])
        is_inside_a_value = outer_key != key and outer_key in map(key_of, taken)
        if override.startswith("~"):
            adjusted += [] if was_added else [override]
        elif was_added or (is_inside_a_value and override.startswith("+")):
            adjusted.append("++" + override.lstrip("+"))
        else:
            adjusted.append(override)
    return taken, adjusted


def _check_trust(run: _Run, taken: Changes, typed: list[str], chosen: Values) -> None:
    """Refuse a class that only the folder names. `chosen` comes from our files and the user's."""
    named = set(re.findall(r"[\w.:]+", " ".join([*typed, str(chosen)]).replace("_target_:", " ")))
    for key in (key for key in map(key_of, taken) if key in run.values):
        section, _, name = key.partition(".")
        value, is_class_of_section = run.values[key], name == "_target_"
        targets = foreign(run.folder, section, {name: value} if is_class_of_section else [value])
        for target in targets:
            if target not in named:
                way = f"{key}={target}" if is_class_of_section else f"+{key}._target_={target}"
                raise UserError(
                    f"{run.folder} would run {target}, which is not built in. If you trust that "
                    f"code, add the --config-dir that names it, or name it yourself: {way}"
                )
