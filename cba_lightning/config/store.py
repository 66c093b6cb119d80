"""Where Hydra finds the built-in config files, and the schemas that they extend."""

from functools import cache
from pathlib import Path

from hydra.core.config_store import ConfigNode, ConfigStore
from omegaconf import OmegaConf

from cba_lightning.common.settings import declared_settings
from cba_lightning.config.image_size import side_of_weights
from cba_lightning.config.parts import Part
from cba_lightning.config.schema import PARTS, SETTINGS, Settings

_PACKAGE = Path(__file__).resolve().parents[1]
# The folder is inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf/config.yaml").exists() else _PACKAGE.parent / "conf"
GROUPS = sorted({file.parent.name for file in CONF.glob("*/*.yaml")})

# This resolver serves a default that depends on two choices, such as a method's on one dataset.
OmegaConf.register_new_resolver(
    "cba.if_in",
    lambda value, among, then, otherwise: then if value in among else otherwise,
    replace=True,
)
OmegaConf.register_new_resolver("cba.side_of_weights", side_of_weights, replace=True)


def register_schemas() -> None:
    """Give Hydra the defaults, in a group of their own so that they are not offered as choices."""
    ConfigStore.instance().repo.setdefault("schema", {}).update(_schemas())


@cache  # `ConfigStore.store` would build them anew for each job of a sweep.
def _schemas() -> dict[str, ConfigNode]:
    # A method's settings are its constructor's arguments, which its file need not repeat.
    defaults = OmegaConf.create(Settings().stored() | {"method": {}, "grids": []})
    OmegaConf.set_struct(defaults.method, False)
    defaults.backbone, defaults.optimizer = {}, {}  # Each option's file brings all of its keys.
    nodes = {
        f"{part.__name__}.yaml": OmegaConf.create(part().stored()) for part in Part.built_ins()
    }
    return {
        name: ConfigNode(name, node, group="schema", package=None, provider=None)
        for name, node in (nodes | {"Settings.yaml": defaults}).items()
    }


def options(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def known_keys() -> list[str]:
    keys = [*GROUPS, *SETTINGS]
    for group in PARTS:
        for declared in built_ins(group):
            keys += dict(declared_settings(declared, f"{group}."))
    return list(dict.fromkeys(keys))


def built_ins(group: str) -> list[type[Part]]:
    """The declarations of a group's built-in classes, its default's first."""
    default = PARTS[group].metadata["schema"] if group in PARTS else None
    return [default, *default.built_ins()] if default else []
