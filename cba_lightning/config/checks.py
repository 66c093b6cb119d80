"""From what Hydra composed to a checked `Config`, or to a refusal that names the setting."""

import re
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from cba_lightning.config.components import COMPONENTS, ResNet
from cba_lightning.config.fields import check_limits
from cba_lightning.config.schema import Config, Data, Eval
from cba_lightning.config.targets import check_component, traits_of
from cba_lightning.errors import UserError, suggest
from cba_lightning.readout_names import canonical_readout
from cba_lightning.traits import Traits


def check(composed: DictConfig) -> Config:
    """Refuse bad settings, and give each good one a single spelling."""
    try:
        _check_fields(composed, prefix="")
        config = OmegaConf.to_object(composed)
        assert isinstance(config, Config)
        for group in COMPONENTS:
            options = OmegaConf.to_container(composed[group], resolve=True, throw_on_missing=True)
            setattr(config, group, check_component(group, options))
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default. Give it a value.") from error
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error

    traits = traits_of(config.method)
    slots = _slots(config.buffer)
    config.buffer = slots if traits.buffer else 0
    config.stream.class_order = _class_order(config.stream.class_order)
    _check_readouts(config.eval, config.backbone)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", config.device):
        raise UserError(f"device={config.device} is not one of auto, cpu, cuda and cuda:N.")
    _check_data(config.data)
    _check_blur(config, traits)
    _check_method(config, traits)
    return config


def _check_fields(node: DictConfig, prefix: str) -> None:
    """Check ranges, and the keys that a `+` let past the schema."""
    schema = OmegaConf.get_type(node)
    if not is_dataclass(schema):
        return
    declared = {field.name: field for field in fields(schema)}
    for name in map(str, node):
        if name not in declared:
            known = (prefix + other for other in declared if other != "_target_")
            raise UserError(f"{prefix}{name} is not a setting. {suggest(prefix + name, known)}")
        if isinstance(node[name], DictConfig):
            _check_fields(node[name], f"{prefix}{name}.")
        else:
            check_limits(prefix + name, node[name], declared[name])


def _slots(value: Any) -> int:
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)([kK]?)", str(value)):
        slots = Decimal(match[1]) * (1000 if match[2] else 1)
        if slots == int(slots):
            return int(slots)
    raise UserError(f"buffer={value} is not a number of slots, such as 500 or 5k.")


def _class_order(order: Any) -> str | int | list[str]:
    if isinstance(order, list):
        return [str(name) for name in order]
    if order in ("label", "seed") or (type(order) is int and order >= 0):
        return order
    raise UserError(
        f"stream.class_order={order} is not label, seed, a number from 0, or a [list,of,names]."
    )


def _check_readouts(settings: Eval, backbone: dict[str, Any]) -> None:
    readouts = {canonical_readout("eval.readouts", name) for name in settings.readouts}
    if settings.predict is not None:
        settings.predict = canonical_readout("eval.predict", settings.predict)
        readouts.add(settings.predict)
    settings.readouts = sorted(readouts)
    has_blocks = backbone["_target_"] == ResNet._target_ and not backbone.get("frozen")
    for name in settings.readouts:
        if "blocks" in name.split("+") and not has_blocks:
            raise UserError(
                f"The readout {name} needs a built-in ResNet that is not frozen. "
                f"With backbone={backbone['name']}, leave out blocks."
            )


def _check_data(data: Data) -> None:
    if data.name == "folder" and not (data.root and data.size):
        raise UserError("data=folder needs data.root, the folder of images, and data.size.")
    if data.name != "folder" and data.size is not None:
        raise UserError(f"data.size is for data=folder; {data.name} keeps its own size.")


def _check_blur(config: Config, traits: Traits) -> None:
    blur = config.stream.blur
    if 0 < blur < 1:
        raise UserError(
            f"stream.blur={blur:g} is a percentage, from 1 to 100. Did you mean {100 * blur:g}?"
        )
    if blur and config.stream.tasks == 1:
        raise UserError(f"stream.blur={blur:g} needs other tasks to deal to, but stream.tasks=1.")
    if blur and traits.tasks == "disjoint":
        raise UserError(
            f"stream.blur={blur:g} does not suit {config.method['name']}: its loss and its buffer "
            "quotas assume that each class comes in one task. Use stream.blur=0."
        )


def _check_method(config: Config, traits: Traits) -> None:
    name = config.method["name"]
    if traits.buffer and not config.buffer:
        raise UserError(
            f"buffer=0 leaves {name} nothing to replay. Write 5000 or 5k with no comma, "
            "or use method=sgd."
        )
    if config.eval.readouts and not traits.buffer:
        raise UserError(f"eval.readouts and eval.predict need a buffer, and {name} has none.")
    if not config.cba.enabled:
        return
    if traits.head == "unused":
        reason = "its loss ignores the head, whose logits the adaptor shifts"
    elif traits.head != "linear":
        reason = f"the adaptor needs a linear head, not a {traits.head} one"
    elif traits.buffer != "reservoir":
        reason = "the outer step draws from a reservoir buffer, which it lacks"
    else:
        return
    raise UserError(f"cba.enabled=true does not suit {name}: {reason}.")
