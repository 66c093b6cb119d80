"""Decoded datasets on disk: written once, in pieces, and memory-mapped from then on."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock

from cba_lightning.datasets.hold_out import hold_out
from cba_lightning.datasets.images import Dataset, ImageSet
from cba_lightning.errors import UnreadableImagesError, UserError, first_few
from cba_lightning.files import atomic_file, write_json

# Part of every entry's name. Raise it when a reader's output changes, and entries are rebuilt.
VERSION = 2
MAX_BYTES = 256 * 2**30

Labelled = tuple[np.ndarray, int]  # uint8 pixels (3, H, W), and a label


@dataclass
class Decoding:
    """A reader's output. The splits may be lazy, and may add to `unreadable` as they run.

    In place of test images, `test` may be the share of each class to hold out for testing.
    """

    classes: list[str]
    side: int
    most_images: int
    train: Iterable[Labelled]
    test: Iterable[Labelled] | float
    unreadable: list[str] = field(default_factory=list)


def stamp(files: Iterable[str | Path]) -> str:
    """A digest that changes when one of the files is added, removed, moved or rewritten."""
    digest = hashlib.sha256()
    for file in files:
        try:
            status = os.stat(file)
            # Copying tools can preserve the modification time, but not the change time.
            facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:
            facts = None  # The reader will name it.
        digest.update(ascii((os.path.abspath(file), facts)).encode())
    return digest.hexdigest()


def cached(cache: Path, name: str, key: object, decode: Callable[[], Decoding]) -> Dataset:
    """The dataset for `key`. Of several processes that want it, one decodes and the rest wait."""
    digest = hashlib.sha256(ascii((VERSION, key)).encode()).hexdigest()
    entry = cache / "decoded" / f"{name}-{digest[:16]}"
    # Written last, so it marks a whole entry. A read-only cache that has it needs no lock.
    index = entry / "index.json"
    if not index.exists():
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_suffix(".lock")):
                if not index.exists():
                    _write(entry, decode())
        except UnreadableImagesError as error:
            (files,), listed = error.args, entry.with_suffix(".unreadable.txt")
            listed.write_text("\n".join(files) + "\n", "utf-8", "backslashreplace")
            raise UserError(
                f"Cannot read {len(files):,} of the images: {first_few(files)}.\n{listed} lists "
                "them. Replace or remove each, or set data.skip_unreadable=true."
            ) from None
        except OSError as error:
            raise UserError(f"data.cache={cache} cannot be filled: {error}") from error
    try:
        return _read(entry, json.loads(index.read_bytes()))
    except (OSError, ValueError, KeyError, BadZipFile) as error:
        raise UserError(f"{entry} is damaged ({error}). Delete it, to decode again.") from error


def _write(entry: Path, decoding: Decoding) -> None:
    size = decoding.most_images * 3 * decoding.side**2
    free = shutil.disk_usage(entry.parent).free
    needs = f"{decoding.most_images:,} images of {decoding.side} px need {size / 2**30:,.1f} GiB"
    if size > MAX_BYTES:
        raise UserError(f"{needs}, over the limit of {MAX_BYTES // 2**30} GiB. Lower data.size.")
    if size > free:
        raise UserError(
            f"{needs}, but {entry.parent} has {free / 2**30:,.1f} GiB free. "
            "Point data.cache to a larger disk."
        )
    entry.mkdir(exist_ok=True)
    try:
        write_json(entry / "index.json", _write_pixels(entry, decoding))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _write_pixels(entry: Path, decoding: Decoding) -> dict[str, Any]:
    digest = hashlib.sha256()

    def append(file: IO[bytes], images: Iterable[Labelled]) -> list[int]:
        labels = []
        for pixels, label in images:
            file.write(raw := pixels.tobytes())
            digest.update(raw)
            labels.append(int(label))
        digest.update(np.array(labels, dtype="<i8").tobytes())
        return labels

    with atomic_file(entry / "pixels.u8") as file:
        train = append(file, decoding.train)
        test = [] if isinstance(decoding.test, float) else append(file, decoding.test)
    labels = np.array(train + test, dtype=np.int64)
    is_test = np.arange(len(labels)) >= len(train)
    if isinstance(decoding.test, float):
        # After decoding, so that an unreadable file changes no other image's side.
        is_test = hold_out(labels, decoding.test, "test split")
    for split, found in (("training", labels[~is_test]), ("test", labels[is_test])):
        for label in sorted(set(range(len(decoding.classes))).difference(found)):
            raise UserError(
                f"Class {decoding.classes[label]} has no image left for the {split} split. "
                "Add some, or remove the class."
            )
    np.savez(entry / "labels.npz", labels=labels, is_test=is_test)
    return {
        "classes": decoding.classes,
        "side": decoding.side,
        "fingerprint": digest.hexdigest(),
        "unreadable": decoding.unreadable,
        **_channel_statistics(entry / "pixels.u8", decoding.side, ~is_test),
    }


def _channel_statistics(path: Path, side: int, counted: np.ndarray) -> dict[str, list[float]]:
    histogram = torch.zeros(3, 256, dtype=torch.int64)
    at_once = max(1, 2**20 // side**2)
    with path.open("rb") as file:
        for start in range(0, len(counted), at_once):
            chunk = np.frombuffer(file.read(at_once * 3 * side**2), np.uint8)
            pixels = chunk.reshape(-1, 3, side**2)[counted[start : start + at_once]]
            for channel, values in enumerate(torch.from_numpy(pixels).unbind(dim=1)):
                histogram[channel] += values.flatten().bincount(minlength=256)
    shares = histogram.double() / histogram.sum(dim=1, keepdim=True)
    levels = torch.arange(256, dtype=torch.float64) / 255
    mean = shares @ levels
    std = (shares * (levels - mean[:, None]) ** 2).sum(dim=1).sqrt()
    # A constant channel would otherwise be divided by zero.
    return {"mean": mean.tolist(), "std": std.clamp(min=1 / 255).tolist()}


def _read(entry: Path, index: dict[str, Any]) -> Dataset:
    with np.load(entry / "labels.npz") as arrays:
        labels, is_test = arrays["labels"], arrays["is_test"]
    side = index.pop("side")
    # Copy-on-write: torch wants a writable array, and the file must never change.
    pixels = np.memmap(entry / "pixels.u8", np.uint8, mode="c", shape=(len(labels), 3, side, side))
    images = ImageSet.of(torch.from_numpy(pixels), labels)
    return Dataset(images[~is_test], images[is_test], notes=[], **index)
