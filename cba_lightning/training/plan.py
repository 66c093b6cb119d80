"""Finds the name and the folder of a run from its settings and data, without writing anything."""

import hashlib
import inspect
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cba_lightning.common.settings import default_of
from cba_lightning.config.build import in_whole_patches
from cba_lightning.config.parts import Stream
from cba_lightning.config.run_command import RunCommand
from cba_lightning.config.schema import SETTINGS, Settings
from cba_lightning.config.targets import parameters_of, traits_of
from cba_lightning.datasets.hold_out import hold_out
from cba_lightning.datasets.images import Dataset
from cba_lightning.identity.code import code_of
from cba_lightning.identity.identity import group_name, run_name
from cba_lightning.identity.likeness import say_how_it_differs
from cba_lightning.identity.named_files import named_files
from cba_lightning.loaded_code.digests import digest
from cba_lightning.loaded_code.live_code import LiveCode
from cba_lightning.runs.run_folder import RunFolder
from cba_lightning.stream.tasks import split_classes
from cba_lightning.training.continuation import Parent, parent_of
from cba_lightning.training.earlier_releases import (
    check_local_weights,
    corrections,
    folder_of_first_release,
    with_former_labels,
)

# These datasets are stored at their published size, and are enlarged on the device if need be.
_STORED_AS_PUBLISHED = ("cifar10", "cifar100", "tinyimagenet", "digits")


@dataclass(frozen=True)
class Plan:
    """What a run will compute, and where.

    Attributes:
        settings: The settings, with the defaults that depend on the data filled in.
        config: The settings as the result stores them, with any callbacks given as objects.
        given: What the command gave, as opposed to what followed from it.
        dataset: The images that the settings name.
        code: A digest of each of the user's modules and named files.
        folder: The run's folder, which need not exist yet.
        group: A name that the run shares with its other seeds.
        parent: The earlier run, if this one continues it.
    """

    settings: Settings
    config: dict[str, Any]
    given: RunCommand
    dataset: Dataset
    code: dict[str, str]
    folder: RunFolder
    group: str
    parent: Parent | None


def plan_run(asked: Settings, dataset: Dataset, callbacks: Sequence[object] = ()) -> Plan:
    """Name the run by everything that decides its result, which includes `callbacks`."""
    with_defaults = _with_defaults_of_the_data(asked, dataset)
    settings = without_idle_settings(with_defaults, has_unreadable_files=bool(dataset.unreadable))
    config = settings.stored()
    config["callbacks"] |= {str(n + 1): _described(one) for n, one in enumerate(callbacks)}
    files = named_files(settings)
    code = code_of(settings, callbacks) | files
    parent = parent_of(settings, dataset) if settings.continue_from else None
    if settings.like:
        say_how_it_differs(config, code, dataset.fingerprint)

    rare_facts = [*_rare_facts_of_the_data(settings, dataset), *corrections(settings, dataset)]
    facts = [code, dataset.classes, np.round([dataset.mean, dataset.std], 6).tolist(), *rare_facts]
    of_run = [*facts, parent.description] if parent else facts
    of_group = [*facts, parent.run["group"]] if parent else facts
    first_choice, *former = (
        RunFolder(
            Path(settings.out).expanduser() / run_name(one, dataset.fingerprint, of_run, files)
        )
        for one in with_former_labels(config)
    )
    begun = next(filter(_is_begun, [first_choice, *former]), None)
    folder = begun or first_choice
    if begun and not parent:
        check_local_weights(settings, dataset)
    if not (begun or code or callbacks or rare_facts or parent):
        folder = folder_of_first_release(with_defaults, dataset) or folder
    group = group_name(config, dataset.fingerprint, of_group, files)
    return Plan(
        settings, config, RunCommand.of(asked, settings), dataset, code, folder, group, parent
    )


def _is_begun(folder: RunFolder) -> bool:
    return folder.finished or folder.checkpoint.exists()


def _with_defaults_of_the_data(settings: Settings, dataset: Dataset) -> Settings:
    stream, classes = settings.stream, len(dataset.classes)
    tasks = stream.tasks
    if tasks is None and "tasks" in parameters_of("stream", stream):
        tasks = 1 if settings.continue_from else max(1, min(5, classes // 2))
    is_cut_by_sizes = isinstance(tasks, list) and stream._target_ == Stream._target_
    if is_cut_by_sizes and not settings.continue_from:  # With ten classes, [5,5] is the same as 2.
        is_even = split_classes(classes, tasks) == split_classes(classes, len(tasks))
        tasks = len(tasks) if is_even else tasks
    stored_side = dataset.train.pixels.shape[-1]
    side = settings.data.size or stored_side
    is_as_published = settings.data.name in _STORED_AS_PUBLISHED and side == stored_side
    return replace(
        settings,
        data=replace(settings.data, size=None if is_as_published else side),
        stream=replace(stream, tasks=tasks),
        backbone=in_whole_patches(settings.backbone, side),
    )


def without_idle_settings(settings: Settings, *, has_unreadable_files: bool) -> Settings:
    """Reset each setting that has no effect on this run, so that it does not change the name."""
    stages = {stage for name in settings.eval.readouts for stage in name.split("+")}
    is_joint = traits_of(settings.method).tasks == "joint"
    in_effect = {
        "data.skip_unreadable": has_unreadable_files,
        "eval.readouts_each_task": stages,
        "eval.average_rate": "average" in stages,
        # With a buffer, `rescore` can add the readout that uses these two.
        "eval.shrinkage": settings.buffer,
        "eval.shrink_per_feature": settings.buffer,
        # Label noise is drawn within the tasks, so then their mixture matters even when merged.
        "stream.blur": settings.stream.label_noise
        or not (is_joint and settings.stream._target_ == Stream._target_),
    }
    for key, has_effect in in_effect.items():
        if not has_effect:
            section, name = key.split(".")
            reset = replace(getattr(settings, section), **{name: default_of(SETTINGS[key])})
            settings = replace(settings, **{section: reset})
    return settings


def _rare_facts_of_the_data(settings: Settings, dataset: Dataset) -> list[Any]:
    """What decides the result beyond the settings, code and images. Most runs have nothing here."""
    facts: list[Any] = []
    validation = settings.data.validation
    if dataset.domain_of is not None and settings.stream._target_ != Stream._target_:
        facts += [dataset.domains, _array_digest(dataset.domain_of)]
    if validation and (groups := dataset.groups(dataset.train)) is not None:
        held = hold_out(dataset.train.labels, validation, "validation", groups)
        facts.append({"validation": _array_digest(held)})
    if settings.continue_from and dataset.group_of is not None:
        facts.append(_array_digest(dataset.group_of))
    originals = dataset.originals if settings.continue_from else None
    if originals is not None and len(np.unique(originals)) < len(originals):
        facts.append({"originals": _array_digest(originals)})
    copies = dataset.test_copies
    if validation and dataset.originals is not None:
        copies = len(dataset.train) - len(np.unique(dataset.originals[dataset.train.rows]))
    if copies:
        facts.append({"copies": copies})
    return facts


def _array_digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def _described(callback: object) -> dict[str, Any]:
    """The callback's class and attributes. An attribute that JSON cannot hold becomes a digest."""
    kind = type(callback)
    described = {"_target_": f"{kind.__module__}.{kind.__qualname__}"}
    for name, value in vars(callback).items():
        try:
            described[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            # In Lightning's own callbacks, the only such value that matters is a user's function.
            is_users = not kind.__module__.startswith("lightning.") or (
                inspect.isfunction(value) and not value.__module__.startswith("lightning.")
            )
            if is_users and name not in ("log", "log_dict"):  # The Trainer adds these two.
                described[name] = digest(LiveCode().describe(value))
    return described
