"""One timed run of DER-CBA for `experiments.gpu`, on random images of CIFAR-100's size."""

import argparse
import json
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback
from PIL import Image

from cba_lightning.device import hardware
from experiments.benchmarks.bare_loop import BATCH, CLASSES, WIDTH
from experiments.benchmarks.inputs import batch_sizes, noise, run_on
from experiments.benchmarks.plain_loop import PERIOD, PlainLoop

# The plain loop stops then, and is compared by its time for a step.
PLAIN_SECONDS = 35


@dataclass(frozen=True)
class Size:
    per_class: int = 500
    tasks: int = 10
    slots: int = 5000
    width: int = WIDTH
    batch: int = BATCH


REHEARSAL = Size(per_class=1, tasks=2, slots=20, width=2, batch=10)


def plain(size: Size, device: torch.device) -> dict[str, Any]:
    loop = PlainLoop("der_cba", size.slots, device, size.width, size.batch)
    pixels = np.random.default_rng(0).integers(256, size=(size.batch, 32, 32, 3), dtype="u1")
    stream = [(Image.fromarray(image), label % CLASSES) for label, image in enumerate(pixels)]
    per_task = size.per_class * CLASSES // size.tasks // size.batch
    steps, start = 0, time.perf_counter()
    while steps < per_task * size.tasks and time.perf_counter() - start < PLAIN_SECONDS:
        loop.step(stream, adapt=steps >= per_task and steps % per_task % PERIOD == 0)
        steps += 1
    seconds = {"train": time.perf_counter() - start}
    peak = torch.cuda.max_memory_allocated() / 2**20
    return {"steps": steps, "seconds": seconds, "peak_memory_mb": peak, "precision": "default"}


class Replays(Callback):
    capture = "once"

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.count = module.graphs.replays if module.graphs else 0


def ours(size: Size, *settings: str) -> dict[str, Any]:
    sizes = (f"buffer={size.slots}", f"stream.tasks={size.tasks}", f"backbone.width={size.width}")
    replays = Replays()
    result = run_on(
        noise(size.per_class * CLASSES, max(size.per_class // 5, 1) * CLASSES),
        "method=der_cba",
        *sizes,
        *batch_sizes(size.batch),
        *settings,
        callbacks=[replays],
    )
    return {
        "steps": result.steps,
        "replays": replays.count,
        "seconds": result.seconds,
        "peak_memory_mb": result.cost["peak_memory_mb"],
        "precision": result.environment["precision"],
        "weights_sha256": result.weights_sha256,
    }


def main() -> None:
    graphs = {"eager": "false", "graphs": "true", "shared": "auto"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["plain", *graphs])
    parser.add_argument("seed", type=int)
    parser.add_argument("output", type=Path)
    parser.add_argument("--stand-in", action="store_true")
    options = parser.parse_args()
    size, card = Size(), nullcontext()
    if options.stand_in:
        from experiments.stand_in_gpu import plugged_in

        size, card = REHEARSAL, plugged_in(capability=(7, 5))
    torch.manual_seed(0)
    with card:
        device = hardware.choose_device("cuda")
        if options.stage == "plain":
            record = plain(size, device)
        else:
            settings = ("device=cuda", f"graphs={graphs[options.stage]}", f"seed={options.seed}")
            record = ours(size, *settings)
        record |= {"device": hardware.device_name(device), "torch": torch.__version__}
    options.output.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
