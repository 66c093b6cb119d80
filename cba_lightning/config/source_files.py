"""The Python files behind a run's classes, as they stood when each was first seen loaded."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source, find_spec
from pathlib import Path

PACKAGE = "cba_lightning"
# Their upgrades are no change of a user's code, wherever they are installed.
_LIBRARIES = {"lightning", "timm", "torch", "torchvision", *sys.stdlib_module_names}
# These decide nothing but what is in a run's name already: its settings and its decoded images.
_INERT = {
    "cli",
    "config",
    "datasets",
    "errors",
    "export",
    "files",
    "report",
    "runs",
    "settings",
    "training",
}
_NOT_INERT = re.compile(
    r"datasets\.(hold_out|images)|export\.learning_state"
    r"|training\.(assemble|continuation|history|module|record)"
)


@dataclass(frozen=True, eq=False)
class SourceFile:
    module: str
    path: Path
    tree: ast.Module
    imports: frozenset[str]  # Each may be a module, or a name in one.
    newer_than_import: bool

    @property
    def built_in(self) -> bool:
        return self.module.partition(".")[0] == PACKAGE


_first_seen: dict[str, tuple[object, SourceFile]] = {}


def source_files(modules: Iterable[str]) -> list[SourceFile]:
    """Of these modules and of all that they import: ours that train or score, and a user's own.

    An installed package counts as the user's only if one of `modules` belongs to it.
    """
    waiting = list(modules)
    named = {name.partition(".")[0] for name in waiting}
    found: dict[str, SourceFile | None] = {}
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name] = file = _source_of(name) if _counts(name, named) else None
            if file is not None:
                waiting += [*file.imports, name.rpartition(".")[0], *_lazily_imported(file)]
    return sorted(filter(None, found.values()), key=lambda file: file.module)


def is_installed(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


def spec_of(name: str) -> ModuleSpec | None:
    """Where the module was, or would be, imported from. This imports nothing."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return find_spec(name)
    folders = getattr(spec_of(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(name, list(folders)) if folders else None


def _counts(name: str, named: set[str]) -> bool:
    top = name.partition(".")[0]
    if top == PACKAGE:
        inner = name.removeprefix(f"{PACKAGE}.")
        return inner.partition(".")[0] not in _INERT or bool(_NOT_INERT.fullmatch(inner))
    if top in _LIBRARIES or top in ("", "__main__") or (spec := spec_of(top)) is None:
        return False
    return top in named or not is_installed(spec)


def _source_of(name: str) -> SourceFile | None:
    if (spec := spec_of(name)) is None:
        return None
    if name in _first_seen and _first_seen[name][0] is spec:  # A reload makes a new spec.
        return _first_seen[name][1]
    path = Path(spec.origin or "")
    is_our_package = path.name == "__init__.py" and name.partition(".")[0] == PACKAGE
    if path.suffix != ".py" or is_our_package or not path.is_file():
        return None
    file = _parsed(name, path, path.read_bytes(), name in sys.modules and _newer_than_import(path))
    if name in sys.modules:
        _first_seen[name] = spec, file
    return file


def _newer_than_import(path: Path) -> bool:
    """An import leaves the file's time in its bytecode."""
    try:
        header = Path(cache_from_source(str(path))).read_bytes()[4:12]
    except OSError:
        return False
    by_time, saved = header[:4] == bytes(4), int(path.stat().st_mtime) % 2**32
    rewritable = not sys.dont_write_bytecode and os.access(path.parent, os.W_OK)
    return by_time and rewritable and header[4:] != saved.to_bytes(4, "little")


@cache
def _parsed(module: str, path: Path, content: bytes, newer_than_import: bool) -> SourceFile:
    try:
        tree = ast.parse(content)
    except SyntaxError:  # Half-way through an edit. If the run imports it, Python will say so.
        tree = ast.parse(f"_ = {content!r}")
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    return SourceFile(module, path, tree, frozenset(_imports(tree, package)), newer_than_import)


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from (alias.name, alias.name.partition(".")[0])
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[:1] if node.level else []
            base = ".".join(filter(None, [*above, node.module]))
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _lazily_imported(file: SourceFile) -> Iterator[str]:
    """What no import statement names: our public names' homes, and `import_module`'s results."""
    if not file.built_in and file.module in sys.modules:
        for value in list(vars(sys.modules[file.module]).values()):
            if inspect.ismodule(value):
                yield value.__name__
            elif inspect.isclass(value) or inspect.isfunction(value):
                yield str(value.__module__)
