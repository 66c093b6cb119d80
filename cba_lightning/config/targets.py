"""The classes that `_target_` names. To check them, only a user's own are imported."""

import inspect
import pkgutil
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from cba_lightning.config.components import METHODS, SCHEMAS
from cba_lightning.errors import UserError, suggest
from cba_lightning.traits import Traits

# Settings that the framework reads, and does not pass to the constructor.
OWN_KEYS = {"method": {"name"}, "backbone": {"name", "frozen"}, "optimizer": {"name"}}
BUILT_IN = {schema._target_ for schema in SCHEMAS}  # type: ignore[attr-defined]


def check_component(group: str, options: Any) -> dict[str, Any]:
    if not isinstance(options, dict) or not isinstance(options.get("_target_"), str):
        raise UserError(
            f"{group} needs a _target_, the import path of its class. A first line "
            "`# @package _global_` counts only in UTF-8 without a byte-order mark."
        )
    target = options["_target_"]
    options = {**options, "name": str(options.get("name", target.rpartition(".")[2].lower()))}
    if target not in BUILT_IN:
        parameters = inspect.signature(locate(group, target)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in arguments(group, options).keys() - parameters.keys() - {"_target_"}:
                known = [f"{group}.{name}" for name in [*parameters, *OWN_KEYS[group]]]
                raise UserError(
                    f"{group}.{key} is not an argument of {target}. "
                    + suggest(f"{group}.{key}", known)
                )
    return options


def arguments(group: str, options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in OWN_KEYS[group]}


def build(group: str, options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return instantiate(arguments(group, options), *args, **kwargs, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        if isinstance(cause, UserError):
            raise cause from None
        reason = str(cause).strip().partition("\n")[0]
        raise UserError(f"{group}={options['name']} cannot be built: {reason}") from error


def locate(group: str, target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{group}._target_={target} cannot be imported: {error}. "
            "Install its module, or put its folder on PYTHONPATH."
        ) from error


def traits_of(method: dict[str, Any]) -> Traits:
    target = method["_target_"]
    for schema in METHODS:
        if schema._target_ == target:
            return schema.traits
    traits = getattr(locate("method", target), "traits", None)
    if not isinstance(traits, Traits):
        raise UserError(f"method._target_={target} is not a subclass of cba_lightning.Method.")
    return traits
