"""Online continual learning with the Continual Bias Adaptor.

These names are the public API; docs/api.md describes them. Each is imported on first use, so that
the command line starts without torch, and the adaptor loads without Lightning or Hydra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cba_lightning.adaptor import BiasAdaptor
    from cba_lightning.config.composition import compose
    from cba_lightning.data.stream import Mix
    from cba_lightning.errors import UserError
    from cba_lightning.methods.base import Method
    from cba_lightning.methods.step import Batch, Output, Step
    from cba_lightning.methods.teacher import Teacher
    from cba_lightning.models.batchnorm import frozen_statistics
    from cba_lightning.models.feature_heads import nearest_mean_classifier
    from cba_lightning.result import Result, load_result
    from cba_lightning.runner import run
    from cba_lightning.trained import load_classifier
    from cba_lightning.traits import Traits

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "BiasAdaptor",
    "Method",
    "Mix",
    "Output",
    "Result",
    "Step",
    "Teacher",
    "Traits",
    "UserError",
    "compose",
    "frozen_statistics",
    "load_classifier",
    "load_result",
    "nearest_mean_classifier",
    "run",
]

_MODULES = {
    "Batch": "methods.step",
    "BiasAdaptor": "adaptor",
    "Method": "methods.base",
    "Mix": "data.stream",
    "Output": "methods.step",
    "Result": "result",
    "Step": "methods.step",
    "Teacher": "methods.teacher",
    "Traits": "traits",
    "UserError": "errors",
    "compose": "config.composition",
    "frozen_statistics": "models.batchnorm",
    "load_classifier": "trained",
    "load_result": "result",
    "nearest_mean_classifier": "models.feature_heads",
    "run": "runner",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
