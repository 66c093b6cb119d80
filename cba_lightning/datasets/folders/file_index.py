"""Finds the image that a table means, by a name that may lack its folders or its extension."""

import os
from functools import cache, cached_property
from pathlib import Path

from cba_lightning.common.errors import UserError, first_few
from cba_lightning.datasets.folders.layout import places
from cba_lightning.datasets.folders.scan import Tree, is_image
from cba_lightning.datasets.names import clean_name, split_of


class FileIndex:
    """`everything` is the whole of `data.root`, and `included` what `data.include` leaves of it."""

    def __init__(self, everything: Tree, included: Tree) -> None:
        self.root = str(everything.path)
        self.split_of = {path: p.split for p in places(everything) for path in p.folder.images}
        self.other_files = [tree.path / name for tree in everything.walk() for name in tree.skipped]
        self.excluded = set(self.split_of).difference(*(tree.images for tree in included.walk()))
        self._by_parts: dict[int, dict[str, list[str]]] = {}

    def split_of_folder(self, folder: str) -> str | None:
        return None if folder == self.root else _split_of_folder(folder)

    def find(self, name: str, beside: str, split: str | None) -> str | None:
        """The one image that `name` means, or None if it is missing.

        `beside` is the table's folder, and `split` is the one that the table gives the image.
        """
        found, name = self.candidates(name, beside), name.replace("\\", "/")
        # Each split may count its files from 0. A missing one must not be found in another split.
        if own := self.split_of_folder(beside):
            found = [image for image in found if self.split_of.get(image) in (None, own, split)]
        elif split == "train" and _spelling(name).isdecimal():
            found = [image for image in found if self.split_of.get(image) != "test"]
        if len(found) < 2:
            return found[0] if found else None
        paths = {os.path.join(folder, name) for folder in (self.root, beside)}
        for is_meant in (  # Each of these tests narrows the choice, unless no image passes it.
            lambda image: image not in self.excluded,
            lambda image: os.path.splitext(image)[0] in paths,
            lambda image: split is not None and self.split_of.get(image) == split,
            lambda image: os.path.basename(name) in (Path(image).name, Path(image).stem),
        ):
            found = list(filter(is_meant, found)) or found
        if len(found) > 1 and found[0] not in self.excluded and not _are_twins(found):
            # A lone table is far more likely to label the training folder than the test folder.
            likely = min(found, key=lambda one: (self.split_of[one] in ("test", "val"), one))
            raise UserError(
                f"The table's {name} could be any of {first_few(sorted(found))}. Give its folder "
                f"there, or choose one, as with data.include='{self._glob_for(likely)}'."
            )
        return min(found)

    def candidates(self, name: str, beside: str) -> list[str]:
        """The image at exactly that path, or else all images whose paths end like `name`."""
        name = name.replace("\\", "/")
        if "." in name and (image := self._at_path(name, beside)):  # An image has an extension.
            return [image]
        ending = _spelling(name)
        images = self._ending_in(ending)
        # The name may begin above the root. But `train/a.png` must never find `test/a.png`.
        while not images and "/" in ending:
            ending = ending.partition("/")[2]
            images = self._ending_in("/" + ending)
        return images

    def _at_path(self, name: str, beside: str) -> str | None:
        may_lie_outside = name.startswith(("/", "..")) or self.split_of_folder(beside)
        for folder in dict.fromkeys((beside, self.root)):
            path = os.path.normpath(os.path.join(folder, name))
            if path in self.split_of or (may_lie_outside and _is_an_image_file(path)):
                return path
        return None

    def _ending_in(self, ending: str) -> list[str]:
        """The images whose paths end so. An ending such as `/a/b` is a whole path."""
        parts = ending.count("/") + 1
        # A table's names mostly have one number of parts, so only that index is ever built.
        if parts not in self._by_parts:
            if parts > self._most_parts:
                return []
            images = self._by_parts[parts] = {}
            for image, path in zip(self.split_of, self._spellings, strict=True):
                images.setdefault("/".join(path.split("/")[-parts:]), []).append(image)
        return self._by_parts[parts].get(ending, [])

    @cached_property
    def _spellings(self) -> list[str]:
        """Each image's path below the root, with a slash before it."""
        return ["/" + _spelling(image[len(self.root) :]) for image in self.split_of]

    @cached_property
    def _most_parts(self) -> int:
        return 1 + max((path.count("/") for path in self._spellings), default=0)

    def _glob_for(self, image: str) -> str:
        folder = os.path.relpath(os.path.dirname(image), self.root)
        return f"{folder}/*{os.path.splitext(image)[1]}".removeprefix("./")


@cache
def _split_of_folder(folder: str) -> str | None:
    return split_of(os.path.basename(folder))


def _is_an_image_file(path: str) -> bool:
    return is_image(os.path.basename(path)) and os.path.isfile(path)


def _are_twins(images: list[str]) -> bool:
    """Some archives hold each folder twice, in two letter cases."""
    return len({(image.casefold(), os.path.getsize(image)) for image in images}) == 1


def _spelling(path: str) -> str:
    """One spelling for the paths that may mean one image. For `A\\b/C.png`, it is `a/b/c`."""
    path = clean_name(path).casefold().replace("\\", "/").strip("/").removeprefix("./")
    folder, slash, name = path.rpartition("/")
    if "." in name and is_image(name):
        name = name.rpartition(".")[0]
    if name.isdecimal():  # A spreadsheet drops leading zeros.
        name = str(int(name))
    return folder + slash + name
