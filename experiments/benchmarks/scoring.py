"""Evaluation and readouts in a run, and `rescore`, `predict` and `load_run` after it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge

from cba_lightning import compose, load_run, run
from experiments.benchmarks.bare_loop import CLASSES, WIDTH, resnet18
from experiments.benchmarks.inputs import ON_THE_CPU, write_images
from experiments.benchmarks.record import Row
from experiments.benchmarks.timing import command, seconds, start_up

READOUTS = "discriminant,kernel"


def rows(scratch: Path, tiny: bool) -> Iterator[Row]:
    for width, train, test in [(2, 2, 1)] if tiny else [(WIDTH, 2, 1), (20, 10, 20)]:
        yield from _of_one_run(scratch / str(width), width, train, test)


def _of_one_run(scratch: Path, width: int, train: int, test: int) -> Iterator[Row]:
    """The run has one task, so it evaluates once. Its buffer holds all its training images."""
    folder, slots = scratch / "images", train * CLASSES
    settings = (
        *write_images(folder, train, test),
        *("method=er", f"backbone.width={width}", f"buffer={slots}", "replay.batch_size=2"),
        *("stream.tasks=1", "eval.every=0", "wandb.mode=disabled", *ON_THE_CPU),
    )
    result = run(compose(*settings, f"out='{scratch}/runs'"))
    size = f"{result.images['test']:,} images, width {width}"
    passes, fitting, decoding = _floors(folder, width, slots)
    yield Row("evaluation", size, result.seconds["eval"], passes)

    asked = run(compose(*settings, f"eval.readouts=[{READOUTS}]", f"out='{scratch}/asked'"))
    yield Row("with two readouts", f"and {slots:,} slots", asked.seconds["eval"], passes + fitting)
    ours = command("rescore", result.folder, "--readouts", READOUTS, "--device=cpu").seconds
    yield Row("`rescore`", "", ours, start_up("torch, sklearn.kernel_ridge") + passes + fitting)
    ours = command("predict", result.folder, folder / "test", "--device=cpu").seconds
    yield Row("`predict`", "", ours, start_up("torch") + decoding + passes)
    ours = seconds(lambda: load_run(result.folder, device="cpu").outputs("test"))
    yield Row("`load_run`", "", ours, passes)


@torch.no_grad()
def _floors(folder: Path, width: int, slots: int) -> tuple[float, float, float]:
    """The seconds of the test images' passes, of all else in the readouts, and of decoding."""
    network = resnet18(torch.device("cpu"), width).eval().to(memory_format=torch.channels_last)
    files = list(folder.glob("test/*/*"))
    tested = torch.randn(len(files), 8 * width).numpy()

    def features(count: int) -> np.ndarray:
        pixels = torch.zeros(count, 32, 32, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
        return torch.cat([network.body(batch / 255) for batch in pixels.split(100)]).numpy()

    def fit_readouts() -> None:
        stored, labels = features(slots), np.arange(slots) % CLASSES
        stored += np.random.default_rng(0).random(stored.shape)  # The images are all alike.
        LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(stored, labels).predict(tested)
        KernelRidge(kernel="rbf").fit(stored, np.eye(CLASSES)[labels]).predict(tested)

    features(100)  # The first pass chooses the kernels, as a run's training has done.
    decoding = seconds(lambda: [np.asarray(Image.open(file)) for file in files])
    return seconds(features, len(files)), seconds(fit_readouts), decoding
