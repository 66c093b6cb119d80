"""A folder tree's image files, without what systems and tools leave among them."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from cba_lightning.common.errors import UserError, first_few
from cba_lightning.common.files import REPORT_MANIFEST
from cba_lightning.datasets.names import clean_name, natural_key

MAX_FILES = 5_000_000

# JPEG XL is here so that its files are named as unreadable, and not passed over.
_IMAGE = re.compile(
    r".+\.(jpe?g|jpe|jfif|mpo|a?png|webp|bmp|dib|tiff?|gif|p[bgpn]m|avif|jp2|tga|hei[cf]|jxl)\s*",
    re.IGNORECASE | re.DOTALL,
)
_LEFTOVER = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|@__thumb|#recycle|\$RECYCLE\.BIN|System Volume Information"
    r"|lost\+found|PaxHeaders?(\.\d+)?|.*\.lrdata|CaptureOne|AlbumArt(Small|_\{.*)\.jpg",
    re.IGNORECASE | re.DOTALL,
)
# A folder of such a name without images is not reported as an empty class.
NO_CLASS = re.compile(
    r"(new|untitled) folder.*|annotations?|labels?|meta(data)?|docs?|runs|scripts?|splits?|lists?",
    re.IGNORECASE,
)
_RUN_NAME = re.compile(r"\w+-\w+-.*s\d+-[0-9a-f]{10}")
# Folders that our own runs write, each with a pattern that only those hold.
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


def subfolders(path: Path) -> list[Path]:
    folders = (folder for folder in path.glob("*/") if not is_leftover(folder.name))
    return [folder for folder in folders if not is_own_output(folder)]


def is_image(name: str) -> bool:
    return _IMAGE.fullmatch(name) is not None and not is_leftover(name)


def file_order(path: str) -> tuple[list[Any], str]:
    """By name before folder, so that sorting files into sub-folders leaves their order alone."""
    return natural_key(os.path.splitext(os.path.basename(path))[0]), path


@dataclass
class Tree:
    """A folder. `images` are those directly in it; `count` includes those of its sub-folders."""

    path: Path
    images: list[str] = field(default_factory=list)
    folders: list["Tree"] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    count: int = 0

    @property
    def name(self) -> str:
        return clean_name(self.path.name)

    @property
    def filled(self) -> list["Tree"]:
        """The sub-folders that hold images, at any depth."""
        return [folder for folder in self.folders if folder.count]

    def walk(self) -> Iterator["Tree"]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def all_images(self) -> list[str]:
        return sorted((image for tree in self.walk() for image in tree.images), key=file_order)

    def only(self, glob: str | None) -> "Tree":
        """With the images whose path below this folder matches. A star also matches slashes."""
        if glob is None:
            return self
        pattern, start = glob.removeprefix("./"), len(str(self.path / "x")) - 1
        images = (image for tree in self.walk() for image in tree.images)
        paths = {image: clean_name(image[start:]).replace(os.sep, "/") for image in images}
        exact = {path.casefold() for path in paths.values() if fnmatchcase(path, pattern)}

        def matches(path: str) -> bool:
            """Letter case counts only where it tells two files apart."""
            if path.casefold() in exact:
                return fnmatchcase(path, pattern)
            return fnmatchcase(path.casefold(), pattern.casefold())

        def filtered(tree: Tree) -> Tree:
            images = [image for image in tree.images if matches(paths[image])]
            pairs = ((folder, filtered(folder)) for folder in tree.folders)
            folders = [kept for folder, kept in pairs if kept.count or not folder.count]
            count = len(images) + sum(folder.count for folder in folders)
            return replace(tree, images=images, folders=folders, count=count)

        if not (kept := filtered(self)).count:
            raise UserError(f"data.include={glob} matches no image.\n{self.outline()}")
        return kept

    def folders_without(self, used: set[str]) -> list[str]:
        """Says where the images lie that are not `used`, by the highest folders that show it."""
        if all(used.isdisjoint(tree.images) for tree in self.walk()):
            return [f"{self.count:,} images in {self.path}"]
        here = sum(image not in used for image in self.images)
        below = [line for folder in self.filled for line in folder.folders_without(used)]
        return [f"{here:,} images in {self.path}"] * bool(here) + below

    def note_on_skipped(self, but: Collection[Path] = ()) -> list[str]:
        """Names the files that are not images, `but` not the tables that were read."""
        names = [name for one in self.walk() for name in one.skipped if one.path / name not in but]
        shown = first_few(sorted(set(names)), 8)
        return [f"Skipped {len(names)} entries that are not images ({shown})"] * bool(names)

    def outline(self, depth: int = 0) -> str:
        """The top of the tree, for a message."""
        own = f" ({len(self.images):,} images)" * bool(self.images)
        lines = [f"{'  ' * (depth + 1)}{self.name}/{own}"]
        shown = self.filled[: max(0, 3 - depth)]
        lines += [folder.outline(depth + 1) for folder in shown]
        if more := len(self.filled) - len(shown):
            lines.append(f"{'  ' * (depth + 2)}and {more:,} more")
        return "\n".join(lines)


def scan_root(root: Path) -> Tree:
    if not root.is_dir():
        advice = "Unpack it first." if root.exists() else "Check the path."
        raise UserError(f"data.root={root} is not a folder. {advice}")
    return scan(Path(os.path.abspath(root)))


def scan(root: Path) -> Tree:
    seen = 0

    def visit(path: Path, ancestors: frozenset[Path]) -> Tree:
        nonlocal seen
        tree = Tree(path)
        with os.scandir(path) as entries:
            for entry in entries:
                if (seen := seen + 1) > MAX_FILES:
                    raise UserError(f"{root} holds over {MAX_FILES:,} files, which is the limit.")
                if is_image(entry.name) and not entry.is_dir():
                    tree.images.append(entry.path)
                elif is_leftover(entry.name) or (entry.is_dir() and is_own_output(Path(entry))):
                    tree.skipped.append(entry.name)
                elif entry.is_dir() and (real := Path(entry).resolve()) not in ancestors:
                    tree.folders.append(visit(Path(entry), ancestors | {real}))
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
