"""Where Hydra finds the config files, and the schemas that they extend."""

from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from cba_lightning.config.components import COMPONENTS, SCHEMAS
from cba_lightning.config.schema import Config

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf/config.yaml").exists() else _PACKAGE.parent / "conf"
GROUPS = ("method", "data", "backbone", "optimizer", "experiment")


def register_schemas() -> None:
    # In a group of their own, so that they are not offered as methods or backbones.
    for schema in [Config, *SCHEMAS]:
        ConfigStore.instance().store(group="schema", name=schema.__name__, node=schema)


def options(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def described_settings(schema: Any = Config, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    for field in fields(schema):
        if is_dataclass(field.type):
            yield from described_settings(field.type, f"{prefix}{field.name}.")
        elif "about" in field.metadata:
            yield prefix + field.name, field


def known_keys() -> list[str]:
    keys = [*GROUPS, *dict(described_settings())]
    for group, schemas in COMPONENTS.items():
        keys += [key for schema in schemas for key, _ in described_settings(schema, f"{group}.")]
    return list(dict.fromkeys(keys))
