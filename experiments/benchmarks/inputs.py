"""Random images, in memory and as files, and whole runs on them in this process."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lightning import Callback
from PIL import Image

from cba_lightning import Result, compose, run
from cba_lightning.datasets.images import Dataset, ImageSet
from cba_lightning.device import hardware
from cba_lightning.training import trainer
from experiments.benchmarks.bare_loop import CLASSES

ON_THE_CPU = ("device=cpu", "precision=fp32")


def noise(train: int, test: int, classes: int = CLASSES, side: int = 32) -> Dataset:
    """So many training and test images, which take the classes in turn."""
    labels = np.concatenate([np.arange(train), np.arange(test)]) % classes
    pixels = torch.randint(256, (len(labels), 3, side, side), dtype=torch.uint8)
    images, names = ImageSet.of(pixels, labels), [str(label) for label in range(classes)]
    return Dataset(images[:train], images[train:], names, [0.5] * 3, [0.25] * 3, "noise", [], [])


def write_images(
    folder: Path, train: int, test: int, classes: int = CLASSES, side: int = 32, kind: str = "png"
) -> tuple[str, ...]:
    """Write so many files for each class, and return the settings that read them at 32 px."""
    rng = np.random.default_rng(0)
    grain = rng.integers(16, size=(side, side, 1), dtype=np.uint8)  # It gives a photo's file size.
    for split, count in (("train", train), ("test", test)):
        for label in range(classes):
            (of_class := folder / split / f"{label:02}").mkdir(parents=True)
            for index, pixels in enumerate(rng.integers(240, size=(count, 8, 8, 3), dtype="u1")):
                smooth = np.asarray(Image.fromarray(pixels).resize((side, side)))
                Image.fromarray(smooth.clip(max=239) + grain).save(of_class / f"{index}.{kind}")
    return "data=folder", f"data.root='{folder}'", f"data.cache='{folder}-cache'", "data.size=32"


def batch_sizes(size: int) -> list[str]:
    return [f"{part}.batch_size={size}" for part in ("stream", "replay", "cba")]


def run_on(dataset: Dataset, *overrides: str, callbacks: Sequence[Callback] = ()) -> Result:
    """With the progress bar, offline W&B and all else that a user's run has."""
    hardware.keep_freed_memory()  # As the command line does.
    real = trainer.lightning_trainer

    def with_callbacks_first(settings, device, folder, own, checkpoint_io):
        return real(settings, device, folder, [*callbacks, *own], checkpoint_io)

    with (
        tempfile.TemporaryDirectory() as out,
        patch("cba_lightning.training.run.open_dataset", return_value=dataset),
        patch.object(trainer, "lightning_trainer", with_callbacks_first),
    ):
        common = ("data=cifar100", "stream.tasks=2", "eval.every=0", "wandb.mode=offline")
        return run(compose(*common, f"out={out}", *overrides))
