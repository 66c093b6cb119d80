"""Time loading image folders, on Linux: python -m experiments.benchmarks.folder PNGS [--archive A]

PNGS is CIFAR-10 or CIFAR-100 as {train,test}/<class>/*.png. With --archive, the folder's pixels
are also compared with those of cifar-10-python.tar.gz.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from cba_lightning.datasets.catalog import open_dataset
from cba_lightning.datasets.images import ImageSet
from cba_lightning.datasets.source import Data


def memory_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def load(data: Data) -> tuple[float, float]:
    """Seconds, and peak memory beyond what the imports hold."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory_mb("VmRSS"), time.perf_counter()
    open_dataset(data)
    return time.perf_counter() - start, memory_mb("VmHWM") - before


def link_a_tenth(source: Path, target: Path) -> Path:
    for folder in source.glob("*/*/"):
        (target / folder.relative_to(source)).mkdir(parents=True)
        for file in sorted(folder.iterdir())[::10]:
            (target / file.relative_to(source)).symlink_to(file.resolve())
    return target


def write_photos(target: Path) -> Path:
    """200 links to twelve-megapixel JPEGs, with enough grain to be a photograph's size."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 160), ("test", 40)):
        smooth = Image.fromarray(rng.integers(20, 230, (30, 40, 3), np.uint8)).resize((4000, 3000))
        grain = rng.integers(0, 16, (3000, 4000, 1), np.uint8)
        photo = target.with_name(f"{split}.jpg")
        Image.fromarray(np.asarray(smooth) + grain).save(photo, quality=90)
        for index in range(count):
            (target / split / str(index % 4)).mkdir(parents=True, exist_ok=True)
            (target / split / str(index % 4) / f"{index}.jpg").symlink_to(photo)
    print(f"Each photo has {photo.stat().st_size / 1e6:.1f} MB")
    return target


def contents(images: ImageSet) -> Counter[tuple[bytes, int]]:
    pixels, labels = images.load()
    return Counter(zip(map(np.ndarray.tobytes, pixels.numpy()), labels.tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pngs", type=Path)
    parser.add_argument("--archive")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cache = f"{scratch}/cache"
        cases = {
            "6,000 PNGs": (link_a_tenth(arguments.pngs, Path(scratch, "tenth")), 32),
            "60,000 PNGs": (arguments.pngs, 32),
            "200 photos": (write_photos(Path(scratch, "photos")), 64),
        }
        for name, (root, size) in cases.items():
            for when in ("first", "second"):
                with multiprocessing.get_context("spawn").Pool(1) as fresh:
                    seconds, megabytes = fresh.apply(
                        load, [Data("folder", str(root), cache, size=size)]
                    )
                print(f"{name}, {when} time: {seconds:.1f} s, {megabytes:.0f} MB")
        if arguments.archive:
            folder = open_dataset(Data("folder", str(arguments.pngs), cache, size=32))
            archive = open_dataset(Data("cifar10", arguments.archive, cache))
            same = folder.classes == archive.classes and all(
                contents(getattr(folder, split)) == contents(getattr(archive, split))
                for split in ("train", "test")
            )
            print(f"Same classes, pixels and labels as the archive: {same}; mean {folder.mean}")


if __name__ == "__main__":
    main()
