"""A digest of what a file's code does: not of its comments, docstrings, layout or place."""

import ast
import hashlib
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from cba_lightning.config.source_files import SourceFile
from cba_lightning.runs.live_code import LiveCode, instructions

log = logging.getLogger(__name__)


def digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


@cache
def text_digest(file: SourceFile) -> str:
    return digest(_essence(file.tree))


def loaded_digest(file: SourceFile) -> str:
    """The text's digest, unless what is in memory is not what that text gives."""
    module = sys.modules.get(file.module)
    if module is None:
        return text_digest(file)
    members = dict(_members(module, file.module))
    functions = {
        name: value
        for name, value in members.items()
        if isinstance(value, FunctionType) and value.__code__.co_filename == str(file.path)
    }
    patched = {
        name: members[name]
        for name, value in _constants(file).items()
        if name in members and repr(members[name]) != repr(value)
    }
    if file.newer_than_import or _differ_from_text(functions, file):
        _warn_once(file)
        loaded = [
            (name, instructions(one.__code__), one.__defaults__) for name, one in functions.items()
        ]
        return digest(text_digest(file), LiveCode().describe([loaded, patched]))
    return digest(text_digest(file), LiveCode().describe(patched)) if patched else text_digest(file)


def _essence(node: Any) -> Any:
    """`ast.dump` differs between versions of Python, which add fields that are mostly empty."""
    if isinstance(node, list):
        return [_essence(item) for item in node if not _is_prose(item)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = ast.iter_fields(node)
    if isinstance(node, ast.JoinedStr):  # Some versions pad an f-string with empty parts.
        fields = iter([("values", [v for v in node.values if getattr(v, "value", None) != ""])])
    filled = ((name, _essence(value)) for name, value in fields)
    return type(node).__name__, [(name, value) for name, value in filled if value not in (None, [])]


def _is_prose(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _members(owner: Any, module: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        yield (
            prefix + name,
            getattr(value, "__func__", value)
            if isinstance(value, staticmethod | classmethod)
            else value,
        )
        if isinstance(value, type) and (value.__module__, value.__qualname__) == (
            module,
            prefix + name,
        ):
            yield from _members(value, module, f"{prefix}{name}.")


@cache
def _constants(file: SourceFile) -> dict[str, Any]:
    """Literals of the module and its classes that its code never assigns again.

    An empty container is left out: it is there to be filled.
    """
    nodes = list(ast.walk(file.tree))
    varying = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    stored = Counter(
        ast.unparse(getattr(node, "value", node))
        if isinstance(node, ast.Subscript)
        else getattr(node, "id", getattr(node, "attr", ""))
        for node in nodes
        if isinstance(getattr(node, "ctx", None), ast.Store)
    )

    def literals(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, Any]]:
        for node in body:
            match node:
                case ast.ClassDef():
                    yield from literals(node.body, f"{prefix}{node.name}.")
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    try:
                        literal = ast.literal_eval(value)
                    except (ValueError, TypeError):
                        continue
                    if stored[name] == 1 and name not in varying and literal not in ([], {}):
                        yield prefix + name, literal

    return dict(literals(file.tree.body, ""))


def _differ_from_text(functions: dict[str, FunctionType], file: SourceFile) -> bool:
    codes = [function.__code__ for function in functions.values()]
    known = _compiled(file)
    return any(
        code.co_qualname in known and instructions(code) not in known[code.co_qualname]
        for code in codes
    )


@cache
def _compiled(file: SourceFile) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    waiting = [compile(file.tree, file.path, "exec", dont_inherit=True)]
    for code in waiting:
        found.setdefault(code.co_qualname, []).append(instructions(code))
        waiting += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return found


@cache
def _warn_once(file: SourceFile) -> None:
    log.warning("%s was saved after it was imported. The code that was imported runs.", file.path)
