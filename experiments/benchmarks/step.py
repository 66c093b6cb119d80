"""Time a whole training step, at full width on CIFAR-100's shapes, beside two plain loops.

The loops take turns step by step, so that a change in the machine's speed meets all of them.
"""

import argparse
import time
from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning import Callback

from cba_lightning import assemble, compose, hardware, runner
from cba_lightning.config.checks import check
from cba_lightning.data.images import Dataset, ImageSet
from cba_lightning.data.stream import StreamBatch
from experiments.benchmarks.loops import BATCH, CLASSES, BareLoop, PlainLoop

WARM_UP_STEPS = 2
PERIOD = 5


class TakingTurns(Callback):
    """Our step is all the time between two of its turns: data and Lightning are in it."""

    def __init__(self, loops: dict[str, Any], device: torch.device) -> None:
        self.loops, self.device = loops, device
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.since = 0.0

    def lap(self, name: str, counts: bool) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        if counts:
            self.seconds[name].append(now - self.since)
        self.since = now

    def on_train_batch_end(self, _: Any, __: Any, ___: Any, batch: StreamBatch, ____: int) -> None:
        counts = batch.task.index > 0
        self.lap("ours", counts)
        for name, loop in self.loops.items():
            loop.step(adapt=batch.step_in_task % PERIOD == 0)
            self.lap(name, counts)


def noise(steps: int) -> Dataset:
    """A first task that warms up and fills the buffer, and a second of `steps` steps."""
    labels = np.repeat([0, CLASSES - 1], [WARM_UP_STEPS * BATCH, steps * BATCH])
    images = ImageSet.of(torch.randint(256, (len(labels), 3, 32, 32), dtype=torch.uint8), labels)
    names = [str(label) for label in range(CLASSES)]
    return Dataset(images, images, names, [0.5] * 3, [0.25] * 3, "noise", [], [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--periods", type=int, default=2, help="of 5 steps, one with an outer step")
    steps = PERIOD * parser.parse_args().periods
    device = hardware.choose_device("auto")
    precision = hardware.choose_precision("auto", device)
    hardware.prepare(device)
    print(f"{hardware.device_name(device)}, {precision}; seconds per step, mean of {steps}")
    print(f"{'':8}{'bare':>8}{'plain':>8}{'ours':>8}{'bare/ours':>11}{'plain/ours':>12}")
    for method in ("er", "er_cba", "der", "der_cba"):
        config, dataset = (
            check(compose("data=cifar100", f"method={method}", "stream.tasks=2")),
            noise(steps),
        )
        data = assemble.build_data(config, dataset, device)
        learner = assemble.build_learner(config, dataset, data, bf16=precision == "bf16")
        der, cba = method.startswith("der"), config.cba.enabled
        turns = TakingTurns(
            {"bare": BareLoop(der, device), "plain": PlainLoop(der, cba, device)}, device
        )
        with runner._quiet_lightning():
            runner._trainer(device, [turns]).fit(learner, data)
        bare, plain, ours = (fmean(turns.seconds[name]) for name in ("bare", "plain", "ours"))
        print(
            f"{method:8}{bare:8.3f}{plain:8.3f}{ours:8.3f}{bare / ours:11.2f}{plain / ours:12.2f}"
        )


if __name__ == "__main__":
    main()
