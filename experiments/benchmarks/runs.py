"""Start-up and whole runs, beside the plain loop."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cba_lightning import compose, run
from experiments.benchmarks import plain_loop
from experiments.benchmarks.bare_loop import BATCH, CLASSES, WIDTH
from experiments.benchmarks.inputs import ON_THE_CPU, write_images
from experiments.benchmarks.record import Row
from experiments.benchmarks.timing import command, in_turns, python

TASKS, SLOTS = 2, 200


def rows(scratch: Path, tiny: bool) -> Iterator[Row]:
    turns = 1 if tiny else 3
    asking, importing = partial(command, "--help"), partial(python, "-c", "import hydra")
    yield Row("`--help`", "", *in_turns(turns, asking, importing))

    folder, per_class, narrow = scratch / "images", 1 if tiny else 3, 2 if tiny else 8
    steps = TASKS * (per_class * CLASSES // TASKS // BATCH)
    settings = (
        *write_images(folder, per_class, 1),
        *(f"stream.tasks={TASKS}", "stream.drop_last=true", f"buffer={SLOTS}", "eval.every=0"),
        *(
            "method=er_cba",
            "wandb.mode=offline",
            f"out='{scratch}/runs'",
            "rerun=true",
            *ON_THE_CPU,
        ),
    )
    ours = partial(run, compose(*settings, f"backbone.width={narrow}"))
    plain = partial(plain_loop.whole_run, str(folder), "er_cba", TASKS, SLOTS, narrow)
    yield Row("`er_cba` by `run`", f"{steps} steps, width {narrow}", *in_turns(turns, ours, plain))

    for width in (narrow,) if tiny else (narrow, WIDTH):
        cost = command(*settings, f"backbone.width={width}")
        floor = python("-m", plain_loop.__name__, folder, "er_cba", TASKS, SLOTS, width)
        size = f"{steps} steps, width {width}"
        yield Row("`er_cba` by the command", size, cost.seconds, floor.seconds)
        yield Row("its peak memory", "", cost.megabytes, floor.megabytes, "MB")
