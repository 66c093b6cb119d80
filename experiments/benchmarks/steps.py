"""A training step beside the bare loop, and two parts of a step: augmentation and Muon."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning import Callback
from torch import Tensor
from torchvision.transforms import v2

from cba_lightning.device import hardware
from cba_lightning.models.channels_last import to_channels_last
from cba_lightning.muon import Muon
from cba_lightning.stream.batches import StreamBatch
from cba_lightning.stream.strong import Strong
from experiments.benchmarks.bare_loop import BATCH, WIDTH, BareLoop, resnet18
from experiments.benchmarks.inputs import batch_sizes, noise, run_on
from experiments.benchmarks.plain_loop import PERIOD
from experiments.benchmarks.record import Row
from experiments.benchmarks.timing import in_turns, seconds

CPU = torch.device("cpu")


class TakingTurns(Callback):
    """After each step of the second task, lets the bare loop make the passes that the step counted.

    Our step is all the time between two such turns, with its data, Lightning and the logging.
    A task's first and last steps are left out, as they hold the work between two tasks.

    Attributes:
        ours: The seconds of our steps, by their place in the task.
        floor: The same for the bare loop.
    """

    def __init__(self, loop: BareLoop) -> None:
        self.loop, self.counts, self.since = loop, {"forward": 0, "backward": 0}, 0.0
        self.ours: dict[int, float] = {}
        self.floor: dict[int, float] = {}

    def on_train_batch_end(
        self, _: Any, module: Any, __: Any, batch: StreamBatch, ___: int
    ) -> None:
        ours, counts = time.perf_counter() - self.since, dict(module.learner.passes.counts)
        forward, backward = (counts[kind] - self.counts[kind] for kind in ("forward", "backward"))
        if batch.task.index > 0 and not batch.ends_task:
            batches = self.loop.batch(backward), self.loop.batch(max(forward - backward, 0))
            floor = seconds(self.loop.step, *batches) if forward else 0.0
            if batch.step_in_task > 0:
                self.ours[batch.step_in_task], self.floor[batch.step_in_task] = ours, floor
        self.counts, self.since = counts, time.perf_counter()

    def row(self, feature: str, size: str) -> Row:
        return Row(feature, size, fmean(self.ours.values()), fmean(self.floor.values()))


def time_steps(loop: BareLoop, steps: int, batch: int, *settings: str) -> TakingTurns:
    """Make a run of two tasks, in which so many steps are timed."""
    turns, precision = TakingTurns(loop), "bf16" if loop.bf16 else "fp32"
    dataset = noise(2 * (steps + 2) * batch, 10, classes=10, side=loop.side)
    shared = (*batch_sizes(batch), "allow_idle=true", "device=cpu", f"precision={precision}")
    run_on(dataset, *shared, *settings, callbacks=[turns])
    return turns


def rows(scratch: Path, tiny: bool) -> Iterator[Row]:
    shapes = [(2, 5, PERIOD)] if tiny else [(20, 10, 6 * PERIOD), (WIDTH, BATCH, PERIOD)]
    for bf16 in (False, True) if hardware.has_native_bf16(CPU) else (False,):
        for width, batch, steps in shapes:
            loop = BareLoop(to_channels_last(resnet18(CPU, width)), 32, bf16)
            size = f"width {width}, batch {batch}" + ", bf16" * bf16
            time_with = partial(time_steps, loop, steps, batch, f"backbone.width={width}")
            turns = time_with("method=er_cba")
            yield (step := turns.row("a step of `er_cba`", size))
            without = fmean(ours for place, ours in turns.ours.items() if place % PERIOD)
            yield Row("what CBA adds", "", step.ours, without)
        yield time_with("experiment=best").row("a step of `experiment=best`", size)
    for count in (10,) if tiny else (10, 110):
        yield _augmentation(count, turns=1 if tiny else 100)
    for width, *_ in shapes:
        yield _muon(width)


def _augmentation(count: int, turns: int) -> Row:
    """The floor makes one random choice for the whole batch, and we make one for each image."""
    floor = v2.Compose(
        [
            v2.RandomResizedCrop(32, scale=(0.2, 1.0)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v2.RandomGrayscale(0.2),
        ]
    )
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    ours = partial(Strong(flip=True), images, np.random.default_rng(0))
    return Row("`augment=strong`", f"{count} images", *in_turns(turns, ours, lambda: floor(images)))


def _muon(width: int) -> Row:
    filters = [weight for weight in resnet18(CPU, width).parameters() if weight.ndim == 4]
    for weight in filters:
        weight.grad = torch.randn_like(weight)
    ours = Muon(filters, 0.02, 0.9, 5, adamw_lr=0.001, weight_decay=0).step
    times = in_turns(3, ours, lambda: [_newton_schulz(weight.grad) for weight in filters])
    return Row("Muon's update", f"width {width}", *times)


def _newton_schulz(gradient: Tensor) -> Tensor:
    matrix = gradient.flatten(1) / gradient.norm()
    matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix
