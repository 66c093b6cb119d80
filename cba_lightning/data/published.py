"""The paper's three datasets: found on disk in any usual packaging, or else downloaded."""

import pickle
import tarfile
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

from cba_lightning.config.schema import Data
from cba_lightning.data import cifar
from cba_lightning.data.cache import Decoding, cached, stamp
from cba_lightning.data.download import download
from cba_lightning.data.folder import load_folder
from cba_lightning.data.images import Dataset
from cba_lightning.data.layout import find_layout, split_of
from cba_lightning.data.scan import is_leftover
from cba_lightning.data.tinyimagenet import TinyImageNetLayout
from cba_lightning.errors import NotDownloadedError, UserError


@dataclass(frozen=True)
class Published:
    url: str
    md5: str
    layout: cifar.CifarLayout | TinyImageNetLayout
    classes: int
    side: int
    images: tuple[int, int]
    mean: list[float]
    std: list[float]

    @property
    def archive(self) -> str:
        return self.url.rpartition("/")[2]


PUBLISHED = {
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
        cifar.CIFAR10,
        classes=10,
        side=32,
        images=(50_000, 10_000),
        mean=[0.4914, 0.4822, 0.4465],
        std=[0.2470, 0.2435, 0.2615],
    ),
    "cifar100": Published(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
        cifar.CIFAR100,
        classes=100,
        side=32,
        images=(50_000, 10_000),
        mean=[0.5071, 0.4867, 0.4408],
        std=[0.2675, 0.2565, 0.2761],
    ),
    "tinyimagenet": Published(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
        TinyImageNetLayout(),
        classes=200,
        side=64,
        images=(100_000, 10_000),
        mean=[0.4802, 0.4480, 0.3975],
        std=[0.2770, 0.2691, 0.2821],
    ),
}

_DAMAGED = (
    OSError,
    EOFError,
    ValueError,
    TypeError,
    IndexError,
    pickle.UnpicklingError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_published(data: Data, root: Path | None, cache: Path, may_download: bool) -> Dataset:
    published = PUBLISHED[data.name]
    if root is not None and not root.exists():
        raise UserError(f"data.root={root} does not exist. Check the path, or leave it out.")
    if source := _find_copy(published, root or cache):
        dataset = _from_copy(published, data, source, cache)
    elif root is not None and (folder := _find_class_folders(published, root)):
        dataset = _from_class_folders(published, data, folder, cache)
    else:
        source = cache / published.archive
        if not source.exists():
            if not may_download:
                raise NotDownloadedError(f"{published.archive} has not been downloaded.")
            download(data.url or published.url, data.md5 or published.md5, source)
        dataset = _from_copy(published, data, source, cache)
        if root is not None:
            dataset = replace(dataset, notes=[f"{root} has no copy, so {source} is used."])

    notes = list(dataset.notes)
    if (found := (len(dataset.train), len(dataset.test))) != published.images:
        notes.append(
            "This copy has {:,} + {:,} images, not the published {:,} + {:,}.".format(
                *found, *published.images
            )
        )
    return replace(dataset, mean=published.mean, std=published.std, notes=notes)


def _find_copy(published: Published, root: Path) -> Path | None:
    """The archive or its unpacked folder: at `root`, up to two levels below it, or just above."""
    if root.is_file():
        return root
    # Browsers rename a second download, and Safari leaves a .tar.
    stem = published.archive.partition(".")[0]
    for depth in ("", "*/", "*/*/"):
        archives = [
            file
            for file in root.glob(f"{depth}{stem}*")
            if file.is_file() and file.suffix in (".gz", ".tgz", ".tar", ".zip")
        ]
        markers = root.glob(depth + published.layout.marker)
        for found in [
            *sorted(archives, key=lambda file: (file.name != published.archive, file)),
            *sorted(marker.parent for marker in markers if marker.is_file()),
        ]:
            if not any(map(is_leftover, found.relative_to(root).parts)):
                return found
    parent = root.absolute().parent
    return parent if (parent / published.layout.marker).is_file() else None


def _from_copy(published: Published, data: Data, source: Path, cache: Path) -> Dataset:
    def decode() -> Decoding:
        way_out = f"Replace it with a whole {published.archive}."
        try:
            return published.layout.read(source, data.skip_unreadable)
        except KeyError as error:
            raise UserError(f"{source} has nothing for {error}. {way_out}") from error
        except _DAMAGED as error:
            reason = str(error).partition("\n")[0].rstrip(":")
            raise UserError(f"{source} cannot be read: {reason}. {way_out}") from error

    files = published.layout.files(source) if source.is_dir() else [source]
    return cached(cache, data.name, (stamp(files), data.skip_unreadable), decode)


def _find_class_folders(published: Published, root: Path) -> Path | None:
    """A folder whose training split has as many class folders as the dataset has classes."""
    for folder in [root, *sorted(root.glob("*/")), root.absolute().parent]:
        for split in folder.glob("*/"):
            classes = [path for path in split.glob("*/") if not is_leftover(path.name)]
            inside = folder.is_relative_to(root) or split_of(root.name)
            if inside and split_of(split.name) == "train" and len(classes) == published.classes:
                return folder
    return None


def _from_class_folders(published: Published, data: Data, folder: Path, cache: Path) -> Dataset:
    layout = find_layout(folder)
    if layout.test is None:
        raise UserError(f"{folder} has no test split in class folders, which {data.name} needs.")
    if data.name == "tinyimagenet":
        layout.notes.append("Without wnids.txt the classes are in name order, not the paper's.")
    return load_folder(layout, cache, published.side, data.test_share, data.skip_unreadable)
