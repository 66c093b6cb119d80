"""The commands around a sweep: planning it, `status` and the report."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from matplotlib.figure import Figure

from cba_lightning import load_result
from cba_lightning.evaluation.metrics import summarise
from experiments.benchmarks.record import Row
from experiments.benchmarks.timing import command, seconds, start_up
from experiments.selections import RESULTS, ROOT

CHOICES = {
    "optimizer": "sgd,adam",
    "method": "er,der,er_ace,er_las,mir,agem,clser,scr,rar,pcr",
    "augment": "none,strong,crop_flip,crop_grey,autoaugment",
    "backbone": "convnet,resnet18,reduced_resnet18,resnet34",
    "scheduler": "none,cosine",
}


def rows(scratch: Path, tiny: bool) -> Iterator[Row]:
    for groups in (1,) if tiny else (2, len(CHOICES)):
        choices = dict(list(CHOICES.items())[:groups])
        jobs = list(
            product(*([f"{key}/{one}" for one in choices[key].split(",")] for key in choices))
        )
        words = (f"{key}={names}" for key, names in choices.items())
        ours = command("--dry-run", "data=digits", *words, f"out='{scratch}/planned'").seconds
        # A run's name depends on its method's class and on its images, so planning needs torch.
        floor = start_up("torch") + seconds(_plan, jobs, scratch)
        yield Row("`--dry-run`", f"{len(jobs)} jobs", ours, floor)
    for count in (2,) if tiny else (20, 1000):
        _write_results(runs := scratch / f"runs{count}", count)
        floor = start_up("os") + seconds(lambda root: list(os.walk(root)), runs)
        yield Row("`status`", f"{count:,} runs", command("status", runs).seconds, floor)
        ours = command("report", runs, "--out", out := scratch / f"report{count}").seconds
        floor = start_up("pandas, matplotlib.figure") + seconds(_report, runs, out)
        yield Row("`report`", f"{count:,} runs", ours, floor)


def _plan(jobs: list[tuple[str, ...]], out: Path) -> None:
    """Read each config file once, and look for a folder by the hash of each job's settings."""
    names = {name for job in jobs for name in job}
    files = {name: yaml.safe_load((ROOT / f"conf/{name}.yaml").read_text()) for name in names}
    for job in jobs:
        settings = json.dumps([files[name] for name in job])
        (out / hashlib.sha256(settings.encode()).hexdigest()).exists()


def _write_results(folder: Path, count: int) -> None:
    """Copy a published CIFAR-100 run of each method, with new seeds and scattered accuracies."""
    published = map(load_result, sorted(RESULTS.glob("*-cifar100-m5000-s0-*")))
    by_method = {result.name.partition("-")[0]: result for result in published}
    rng = np.random.default_rng(0)
    for index, result in zip(range(count), cycle(by_method.values())):
        matrix = [(rng.uniform(0.9, 1, len(row)) * row).tolist() for row in result.accuracy_matrix]
        config = result.config | {"seed": index // len(by_method)}
        (run := folder / f"{result.name}-{index}").mkdir(parents=True)
        changes = {"name": run.name, "config": config, "accuracy_matrix": matrix}
        replace(result, **changes, **summarise(matrix)).write(run)


def _report(runs: Path, out: Path) -> None:
    """One table, and a plot of each method's mean curve in place of each of our figures' files."""
    results = pd.DataFrame(json.loads(file.read_bytes()) for file in runs.glob("*/result.json"))
    methods = results["name"].str.partition("-")[0]
    results.groupby(methods)[["acc", "fm"]].agg(["mean", "std"]).to_latex(out / "floor.tex")
    curves = pd.DataFrame([np.mean(row) for row in matrix] for matrix in results["accuracy_matrix"])
    means = curves.groupby(methods).mean()
    for file in [file for file in out.rglob("*") if file.suffix in (".pdf", ".png", ".svg")]:
        axes = Figure().subplots()
        axes.legend(axes.plot(means.T), means.index)
        axes.figure.savefig(file)
