"""What produced a run: digests of the code, and the software and hardware under it."""

import hashlib
import inspect
import marshal
import platform
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

from cba_lightning import __version__
from cba_lightning.config.schema import Config
from cba_lightning.config.targets import locate, parts_in_use
from cba_lightning.hardware import device_name

_PACKAGE = Path(__file__).resolve().parents[1]


def sources(config: Config) -> dict[str, str | None]:
    """Digests of the package, of a user's method, and of all the user's code that the run names."""
    outside = {
        key: locate(key, options["_target_"])
        for key, options in parts_in_use(config)
        if not options["_target_"].startswith("cba_lightning.")
    }
    files: set[Path] = set()
    for target in outside.values():
        _collect_neighbours(inspect.getmodule(target), files)
    return {
        "package": _package_digest(),
        "method": _method_digest(outside["method"]) if "method" in outside else None,
        "user": _digest(sorted(map(_text, files))) if files else None,
    }


def environment(device: torch.device, precision: str) -> dict[str, str | None]:
    return {
        "version": __version__,
        "commit": _commit(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "device": device_name(device),
        "precision": precision,
    }


def weights_sha256(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


@cache
def _package_digest() -> str:
    # Reports only read results, so a change to them makes no run stale.
    files = set(_PACKAGE.rglob("*.py")) - set(_PACKAGE.glob("report/*.py"))
    return _digest(map(_text, sorted(files)))


def _method_digest(method: type) -> str:
    parts = []
    for base in method.__mro__:
        if base.__module__.partition(".")[0] in ("cba_lightning", "torch", "abc", "builtins"):
            continue
        if file := _file(sys.modules.get(base.__module__)):
            parts.append(_text(file))
        else:  # Defined in a notebook or at a prompt.
            functions = filter(inspect.isfunction, vars(base).values())
            parts += [marshal.dumps(function.__code__, 2) for function in functions]
    return _digest(parts)


def _collect_neighbours(module: ModuleType | None, files: set[Path]) -> None:
    """Add the module's file, and those that it imports from its own folder."""
    file = _file(module)
    if file is None or file in files or "site-packages" in file.parts:
        return
    files.add(file)
    for value in list(vars(module).values()):
        imported = inspect.getmodule(value) if callable(value) or inspect.ismodule(value) else None
        other = _file(imported)
        if other and other.is_relative_to(file.parent) and not other.is_relative_to(_PACKAGE):
            _collect_neighbours(imported, files)


def _file(module: ModuleType | None) -> Path | None:
    path = Path(getattr(module, "__file__", None) or "")
    return path.resolve() if path.is_file() else None


def _text(file: Path) -> bytes:
    return file.read_bytes().replace(b"\r\n", b"\n")


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


@cache
def _commit() -> str | None:
    if not (_PACKAGE.parent / ".git").exists():
        return None
    command = ["git", "-C", str(_PACKAGE), "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
