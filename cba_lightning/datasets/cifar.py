"""CIFAR-10 and CIFAR-100 in their "python" format, packed or unpacked."""

import io
import pickle
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cba_lightning.datasets.cache_entry import Decoding, Labelled


@dataclass(frozen=True)
class CifarFormat:
    meta: str
    train: tuple[str, ...]
    test: str
    labels_key: str
    names_key: str

    @property
    def marker(self) -> str:
        return self.meta

    def files(self, folder: Path) -> list[Path]:
        return [folder / name for name in (self.meta, *self.train, self.test)]

    def read(self, source: Path, skip_unreadable: bool) -> Decoding:
        members = self._members(source)
        train = [image for name in self.train for image in self._images(members[name])]
        test = self._images(members[self.test])
        classes = [str(name) for name in members[self.meta][self.names_key]]
        if unknown := {int(image[1]) for image in train + test} - set(range(len(classes))):
            raise ValueError(f"no class has the label {min(unknown)}")
        return Decoding(classes, 32, len(train) + len(test), train, test)

    def _members(self, source: Path) -> dict[str, Any]:
        if source.is_dir():
            return {file.name: _unpickle(file.read_bytes()) for file in self.files(source)}
        members = {}
        with tarfile.open(source) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in (self.meta, *self.train, self.test) and member.isfile():
                    members[name] = _unpickle(archive.extractfile(member).read())  # type: ignore[union-attr]
        return members

    def _images(self, batch: dict[str, Any]) -> list[Labelled]:
        pixels = np.asarray(batch["data"], dtype=np.uint8).reshape(-1, 3, 32, 32)
        return list(zip(pixels, batch[self.labels_key], strict=True))


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and runs no other code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpickle(raw: bytes) -> Any:
    return _ArrayUnpickler(io.BytesIO(raw), encoding="latin1").load()
