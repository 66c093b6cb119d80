"""From checked settings and their data to the folder that they lead to."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cba_lightning.config.schema import Config
from cba_lightning.data.images import Dataset
from cba_lightning.runs.folder import RunFolder
from cba_lightning.runs.identity import group_name, run_name
from cba_lightning.runs.provenance import sources


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: Dataset
    sources: dict[str, str | None]
    folder: RunFolder
    group: str

    @property
    def settings(self) -> dict[str, Any]:
        return stored_settings(self.config)


def stored_settings(config: Config) -> dict[str, Any]:
    return {key: value for key, value in asdict(config).items() if key != "grids"}


def plan_run(config: Config, dataset: Dataset) -> Plan:
    tasks = config.stream.tasks or max(1, min(5, len(dataset.classes) // 2))
    config = replace(config, stream=replace(config.stream, tasks=tasks))
    digests = sources(config)
    identity = (stored_settings(config), dataset.fingerprint, digests["method"])
    folder = RunFolder(Path(config.out).expanduser() / run_name(*identity))
    return Plan(config, dataset, digests, folder, group_name(*identity))
