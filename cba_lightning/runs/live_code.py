"""Describes code that has no file of its own, as in a notebook, by what is in memory."""

import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Mapping, Set
from dataclasses import is_dataclass
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

_PLAIN = bool | int | float | complex | str | bytes | range | slice | PurePath | None


def instructions(code: CodeType, docstring: str | None = None) -> Any:
    """Without line numbers or the file's name."""
    constants = [
        instructions(value) if isinstance(value, CodeType) else _stable(value)
        for value in (None if value is docstring else value for value in code.co_consts)
    ]
    return code.co_code, code.co_names, constants


def _stable(value: Any) -> str:
    return repr(sorted(map(repr, value)) if isinstance(value, Set) else value)


def has_file(value: Any) -> bool:
    """Whether a file's text says all about this class or function.

    A script's does not: it also starts the runs, and its globals may come from its arguments.
    """
    name = getattr(value, "__module__", None)
    spec = getattr(sys.modules.get(name or ""), "__spec__", None)
    return name != "__main__" and spec is not None and "<" not in value.__qualname__


class LiveCode:
    """`modules` collects those with files that the described code refers to."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._seen: dict[int, Any] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value] if self._is_new(value) else "..."
        if isinstance(value, Set):
            return _stable(value)
        if inspect.ismodule(value):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, type | FunctionType) and has_file(value):
            self.modules.add(value.__module__)
            return f"{value.__module__}.{value.__qualname__}"
        return self._describe_once(value) if self._is_new(value) else "..."

    def _is_new(self, value: Any) -> bool:
        """Guards against cycles. Tuples are left out: Python may or may not share equal ones."""
        new = id(value) not in self._seen or isinstance(value, tuple)
        self._seen[id(value)] = value
        return new

    def _describe_once(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return self.describe(list(value.items()))
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            members = {
                name: member
                for name, member in vars(value).items()
                if inspect.isfunction(member) or not name.startswith(("__", "_abc_"))
            }
            return self.describe([value.__bases__, members])
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        for wrapped in ("__func__", "fget", "__wrapped__"):
            if inspect.isfunction(inner := getattr(value, wrapped, None)):
                return self.describe(inner)
        if hasattr(value, "tolist") and hasattr(value, "shape"):  # An array or a tensor.
            return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
        if hasattr(value, "named_parameters"):
            return self.describe([type(value), repr(value), value.state_dict()])
        is_record = is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
        state = getattr(value, "__dict__", None) if is_record or not has_file(type(value)) else None
        return self.describe([type(value), getattr(value, "__name__", None), state])

    def _function(self, function: FunctionType) -> Any:
        codes = [function.__code__]
        names: set[str] = set()
        for code in codes:
            names.update(code.co_names)
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        scope = function.__globals__
        read = {name: scope[name] for name in sorted(names) if name in scope}
        self.modules.update(name for name in names - scope.keys() if name in sys.modules)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        values = [function.__defaults__, function.__kwdefaults__, cells, read]
        return instructions(function.__code__, function.__doc__), self.describe(values)
