"""Opening a folder of images, and reading a table of labels, as a run does before it trains."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from cba_lightning.datasets.cache import stamp
from cba_lightning.datasets.catalog import open_dataset
from cba_lightning.datasets.readers import folder
from cba_lightning.datasets.rules import select
from cba_lightning.datasets.source import Data
from experiments.benchmarks.inputs import write_images
from experiments.benchmarks.record import Row
from experiments.benchmarks.timing import in_turns, seconds


def rows(scratch: Path, tiny: bool) -> Iterator[Row]:
    for size, shape in {
        "50 JPEGs of 9 megapixels": (4, 1, 10, 64 if tiny else 3000, "jpg"),
        "30,000 PNGs of 32 px": (2, 1, 10) if tiny else (250, 50),
    }.items():
        root, cached = scratch / size, scratch / "pixels.npy"
        write_images(root, *shape)
        ours = partial(open_dataset, Data("folder", str(root), f"{root}-cache", size=32))
        yield Row("a folder, at first", size, seconds(ours), seconds(_decode, root, cached))
        yield Row("from the cache", "", *in_turns(3, ours, partial(_read_cache, root, cached)))
    for count in (500,) if tiny else (10_000, 1_000_000):
        _write_table(root := scratch / str(count), count)
        times = seconds(_read_table, root), seconds(_join_table, root)
        yield Row("a table of labels", f"{count:,} rows", *times)


def _stamps(root: Path) -> dict[str, int]:
    """Each file's time of change, without which a cache could be stale."""
    files = (f"{parent}/{name}" for parent, _, names in os.walk(root) for name in names)
    return {file: os.stat(file).st_mtime_ns for file in files}


def _decode(root: Path, cached: Path) -> None:
    squares = []
    for file in _stamps(root):
        with Image.open(file) as image:
            image.draft(None, (64, 64))
            squares.append(np.asarray(ImageOps.fit(image, (32, 32))))
    np.save(cached, np.stack(squares))


def _read_cache(root: Path, cached: Path) -> None:
    _stamps(root)
    np.load(cached)


def _write_table(root: Path, count: int) -> None:
    """The table names its images without folder or suffix. They are empty, as none is decoded."""
    for row in range(count):
        if row % 1000 == 0:
            (part := root / f"part{row // 1000}").mkdir(parents=True)
        os.mknod(f"{part}/img_{row}.jpg")
    lines = (f"img_{row},class{row % 100}\n" for row in range(count))
    (root / "labels.csv").write_text("image_id,label\n" + "".join(lines))


def _read_table(root: Path) -> None:
    """All that comes before decoding: finding each row's file and its stamp, and the hold-out."""
    data = Data("folder", str(root), size=64, labels="labels.csv")
    manifest = folder.read(data, may_download=False)
    stamp(row.file for row in manifest.rows)
    select(manifest, data)


def _join_table(root: Path) -> None:
    by_name = {file.rpartition("/")[2].partition(".")[0]: file for file in _stamps(root)}
    table = pd.read_csv(root / "labels.csv")
    table.assign(file=table["image_id"].map(by_name)).groupby("label").sample(frac=0.2)
