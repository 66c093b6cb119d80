"""A folder tree's image files, without what systems and tools leave among them."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from cba_lightning.errors import UserError
from cba_lightning.files import REPORT_MANIFEST

MAX_FILES = 5_000_000

# HEIC is here so that phone photos which Pillow cannot read are named, and not passed over.
_IMAGE = re.compile(
    r".+\.(jpe?g|jpe|jfif|mpo|a?png|webp|bmp|dib|tiff?|gif|p[bgpn]m|avif|jp2|tga|hei[cf]|jxl)\s*",
    re.IGNORECASE | re.DOTALL,
)
_LEFTOVER = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|@__thumb|#recycle|\$RECYCLE\.BIN|System Volume Information"
    r"|lost\+found|PaxHeaders?(\.\d+)?|.*\.lrdata|CaptureOne|AlbumArt(Small|_\{.*)\.jpg",
    re.IGNORECASE | re.DOTALL,
)
_RUN_NAME = re.compile(r"\w+-\w+-.*s\d+-[0-9a-f]{10}")
_MARKS = {"wandb": "*run-*/*.wandb", "decoded": "*-*.lock"}


def is_leftover(name: str) -> bool:
    return _LEFTOVER.fullmatch(name) is not None


def is_own_output(folder: Path) -> bool:
    """A report, a run, W&B's files or the cache; or a folder that holds nothing but these."""
    name = folder.name
    if _RUN_NAME.fullmatch(name):
        return True
    if name in ("figures", "tables") and (manifest := folder.parent / REPORT_MANIFEST).is_file():
        images = {f"{name}/{file.name}" for file in folder.rglob("*") if is_image(file.name)}
        return images <= set(manifest.read_text().splitlines())
    if name in _MARKS:
        return any(folder.glob(_MARKS[name]))
    found = False
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir() and not is_leftover(entry.name):
                if entry.is_symlink() or not is_own_output(Path(entry)):
                    return False
                found = True
            elif is_image(entry.name):
                return False
            found |= entry.name == ".sweeps"
    return found


def is_image(name: str) -> bool:
    return _IMAGE.fullmatch(name) is not None and not is_leftover(name)


def clean_name(name: str) -> str:
    """macOS and some unzip programs store an accent as a character of its own."""
    return unicodedata.normalize("NFC", name).strip()


def natural_key(name: str) -> list[Any]:
    """Sorts 2 before 10, whatever the letter case."""
    parts = re.split(r"(\d+)", clean_name(name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def file_order(path: str) -> tuple[list[Any], str]:
    """By name before folder, so that sorting files into sub-folders leaves their order alone."""
    return natural_key(os.path.splitext(os.path.basename(path))[0]), path


@dataclass
class Tree:
    """A folder. `images` are those directly in it; `count` includes those of its sub-folders."""

    path: Path
    images: list[str] = field(default_factory=list)
    folders: list[Self] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    count: int = 0

    @property
    def name(self) -> str:
        return clean_name(self.path.name)

    @property
    def filled(self) -> list[Self]:
        """The sub-folders that hold images, at any depth."""
        return [folder for folder in self.folders if folder.count]

    def walk(self) -> Iterator[Self]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def all_images(self) -> list[str]:
        return sorted((image for tree in self.walk() for image in tree.images), key=file_order)


def scan(root: Path) -> Tree:
    seen = 0

    def visit(path: Path, ancestors: frozenset[Path]) -> Tree:
        nonlocal seen
        tree = Tree(path)
        with os.scandir(path) as entries:
            for entry in entries:
                if (seen := seen + 1) > MAX_FILES:
                    raise UserError(f"{root} holds over {MAX_FILES:,} files, which is the limit.")
                if is_leftover(entry.name) or (entry.is_dir() and is_own_output(Path(entry))):
                    tree.skipped.append(entry.name)
                elif entry.is_dir() and (real := Path(entry).resolve()) not in ancestors:
                    tree.folders.append(visit(Path(entry), ancestors | {real}))
                elif is_image(entry.name) and not entry.is_dir():
                    tree.images.append(entry.path)
                elif "." not in entry.name and not os.path.exists(entry):
                    raise UserError(
                        f"{entry.path} is a link that leads nowhere. Mend or remove it."
                    )
                else:
                    tree.skipped.append(entry.name)
        tree.folders.sort(key=lambda folder: (natural_key(folder.name), folder.name))
        tree.count = len(tree.images) + sum(folder.count for folder in tree.folders)
        return tree

    try:
        return visit(root, frozenset({root.resolve()}))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error
