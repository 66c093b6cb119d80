"""Time the report on many result files: python -m experiments.benchmarks.report [--runs N ...]

The files have the size and shape of full CIFAR-100 runs, and made-up accuracies. They cover 16
methods at 3 buffer sizes with and without blur, and as many seeds as it takes.
"""

import argparse
import dataclasses
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cba_lightning import Result, compose, run
from cba_lightning.config.resolve import resolve
from cba_lightning.evaluation.metrics import summarise

METHODS = [
    *(
        f"{name}{form}"
        for name in ("er", "der", "rar", "clser", "er_ace", "er_las")
        for form in ("", "_cba")
    ),
    *("ssil", "icarl", "lucir", "bic"),
]


def made_up(template: Result, config: dict[str, object], rng: np.random.Generator) -> Result:
    matrix = [rng.uniform(10, 60, row + 1).tolist() for row in range(10)]
    return dataclasses.replace(
        template,
        config=config,
        **summarise(matrix),
        accuracy_matrix=matrix,
        task_il_matrix=matrix,
        anytime=[
            {
                "images": 1600 * n,
                "task": n // 4,
                "acc": rng.uniform(20, 40),
                "tasks": matrix[n // 4],
            }
            for n in range(1, 32)
        ],
        curves=[template.curves[-1]] * 160,
        diagnostics={"confusion_matrix": rng.multinomial(100, [0.01] * 100, 100).tolist()},
        classes=[f"class {label}" for label in range(100)],
        classes_per_task=[10] * 10,
        task_ends=[5000 * task for task in range(1, 11)],
    )


def write_results(folder: Path, template: Result, count: int) -> None:
    configs = []
    for method in METHODS:
        base, adapted = method.removesuffix("_cba"), method.endswith("_cba")
        settings = resolve(compose("data=cifar100", f"method={base}", f"cba.enabled={adapted}"))
        for slots, blur in itertools.product((500, 2000, 5000), (0.0, 30.0)):
            config = settings.stored() | {"buffer": slots}
            config["stream"]["blur"] = blur
            configs.append(config)
    rng = np.random.default_rng(0)
    for index in range(count):
        seed, which = divmod(index, len(configs))
        (folder / str(index)).mkdir(parents=True)
        made_up(template, configs[which] | {"seed": seed}, rng).write(folder / str(index))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[1000, 10_000])
    with tempfile.TemporaryDirectory() as scratch:
        template = run(compose("data=digits", "wandb.mode=disabled", f"out='{scratch}/template'"))
        for count in sorted(parser.parse_args().runs):
            folder = Path(scratch, str(count))
            write_results(folder, template, count)
            command = ["-m", "cba_lightning.report", str(folder), "--out", f"{scratch}/report"]
            start, before = time.perf_counter(), os.times()
            subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
            seconds, after = time.perf_counter() - start, os.times()
            cpu = after.children_user + after.children_system
            cpu -= before.children_user + before.children_system
            print(f"{count:,} results: {seconds:.1f} s, and {cpu:.1f} s of CPU time")


if __name__ == "__main__":
    main()
