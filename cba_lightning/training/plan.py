"""From checked settings and their data to the folder that they lead to."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cba_lightning.config.schema import Config
from cba_lightning.datasets.images import Dataset
from cba_lightning.runs.identity import group_name, run_name
from cba_lightning.runs.run_folder import RunFolder
from cba_lightning.training.provenance import sources


@dataclass(frozen=True)
class Plan:
    config: Config
    settings: dict[str, Any]  # As they are stored.
    dataset: Dataset
    sources: dict[str, str | None]
    folder: RunFolder
    group: str


def stored_settings(config: Config) -> dict[str, Any]:
    return {key: value for key, value in asdict(config).items() if key != "grids"}


def plan_run(config: Config, dataset: Dataset, callbacks: Sequence[object] = ()) -> Plan:
    """`callbacks` are those given as objects. They count as if the settings had named them."""
    tasks = config.stream.tasks or max(1, min(5, len(dataset.classes) // 2))
    config = replace(config, stream=replace(config.stream, tasks=tasks))
    settings = stored_settings(config)
    settings["callbacks"] |= {str(n + 1): _described(one) for n, one in enumerate(callbacks)}
    digests = sources(config)
    identity = (settings, dataset.fingerprint, digests["method"])
    folder = RunFolder(Path(config.out).expanduser() / run_name(*identity))
    return Plan(config, settings, dataset, digests, folder, group_name(*identity))


def _described(callback: object) -> dict[str, Any]:
    """Its class, and those of its attributes that are plain values."""
    described = {"_target_": f"{type(callback).__module__}.{type(callback).__qualname__}"}
    for name, value in vars(callback).items():
        with contextlib.suppress(TypeError, ValueError):
            described[name] = json.loads(json.dumps(value, allow_nan=False))
    return described
