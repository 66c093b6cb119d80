"""Which settings make a run the run that it is, and the names that follow. Free of torch."""

import hashlib
import json
import re
from typing import Any

# Where things are kept, how they are logged, and on what they run.
_INCIDENTAL = {
    "out",
    "rerun",
    "device",
    "log_every",
    "checkpoint_seconds",
    "wandb.mode",
    "wandb.project",
    "wandb.entity",
    "data.root",
    "data.cache",
    "data.url",
    "data.md5",
    "eval.batch_size",
}

# A setting added after a release goes here, with the value that keeps the old behaviour. At that
# value it stays out of the hash, so earlier runs are still found and pooled with new ones.
_NEUTRAL: dict[str, Any] = {
    "eval.readouts_each_task": True,
    "eval.shrinkage": 0.1,
    "eval.shrink_per_feature": False,
}


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def defining_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that can change a run's result, by dotted name."""
    settings = flatten(config)
    idle = []
    if not settings["cba.enabled"]:
        idle.append("cba.")
    if not settings["buffer"]:
        idle.append("replay.")
    if not settings["eval.every"]:
        idle.append("eval.samples")
    return {
        key: value
        for key, value in settings.items()
        if key not in _INCIDENTAL
        and (key == "cba.enabled" or not key.startswith(tuple(idle)))
        and (key not in _NEUTRAL or _NEUTRAL[key] != value)
    }


def method_label(config: dict[str, Any]) -> str:
    return config["method"]["name"] + ("_cba" if config["cba"]["enabled"] else "")


def run_name(config: dict[str, Any], fingerprint: str, method_source: str | None) -> str:
    """Such as `der_cba-cifar100-m5000-s0-1a2b3c4d5e`. Safe as a folder's name."""
    digest = _digest(defining_settings(config), fingerprint, method_source)
    return f"{_readable(config)}-s{config['seed']}-{digest}"


def group_name(config: dict[str, Any], fingerprint: str, method_source: str | None) -> str:
    """Shared by the runs that differ in their seed alone."""
    settings = defining_settings(config) | {"seed": None}
    return f"{_readable(config)}-{_digest(settings, fingerprint, method_source)}"


def _readable(config: dict[str, Any]) -> str:
    parts = [method_label(config), config["data"]["name"]]
    if config["stream"]["blur"]:
        parts.append(f"blur{config['stream']['blur']:g}")
    if config["buffer"]:
        parts.append(f"m{config['buffer']}")
    return "-".join(re.sub(r"\W+", "_", part, flags=re.ASCII)[:40] for part in parts)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]
