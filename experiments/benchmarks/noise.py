"""Whole runs in this process, on random pixels of CIFAR-100's shapes."""

import tempfile
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np
import torch
from lightning import Callback

from cba_lightning import Result, compose, runner
from cba_lightning.data.images import Dataset, ImageSet
from experiments.benchmarks.bare_loop import CLASSES


def noise(first_task: int, second_task: int) -> Dataset:
    """Two tasks of so many images."""
    labels = np.repeat([0, CLASSES - 1], [first_task, second_task])
    images = ImageSet.of(torch.randint(256, (len(labels), 3, 32, 32), dtype=torch.uint8), labels)
    names = [str(label) for label in range(CLASSES)]
    return Dataset(images, images[np.array([0, -1])], names, [0.5] * 3, [0.25] * 3, "noise", [], [])


def run_on(dataset: Dataset, *overrides: str, callbacks: Sequence[Callback] = ()) -> Result:
    """With the progress bar, offline W&B and all else that a user's run has."""
    real = runner._trainer
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(runner, "open_dataset", return_value=dataset),
        patch.object(runner, "_trainer", lambda device, own: real(device, [*callbacks, *own])),
    ):
        common = ("data=cifar100", "stream.tasks=2", "eval.every=0", "wandb.mode=offline")
        return runner.run(compose(*common, f"out={out}", *overrides))
