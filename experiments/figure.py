"""The README's figure: the bias towards the newest task, without CBA and with it."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cba_lightning import load_result
from cba_lightning.report.grouping import Group
from experiments import selections

FILE = selections.ROOT / "docs/final-accuracy.png"
_BASELINES = {"er": "ER", "der": "DER++", "rar": "RAR", "clser": "CLSER"}
_BAR_WIDTH = 0.4


def make(groups: Sequence[Group]) -> Figure:
    """Both panels show the stored runs on CIFAR-100 under the paper's settings."""
    by_method = {
        group.settings["method"]: group
        for group in selections.reproduction(groups)
        if selections.benchmark(group) == selections.MAIN_BENCHMARK
    }
    figure = Figure((6.8, 2.1), layout="constrained")
    left, right = figure.subplots(ncols=2, width_ratios=[4, 3])
    _draw_accuracies(left, by_method)
    _draw_mistakes(right, by_method)
    left.legend(loc="upper left", ncols=2)
    return figure


def _draw_accuracies(axes: Axes, by_method: Mapping[str, Group]) -> None:
    without, with_cba = (list(by_method[name].final_by_task().mean()) for name in ("er", "er_cba"))
    tasks = [str(task + 1) for task in range(len(without))]
    _draw_pairs(axes, tasks, without, with_cba)
    axes.set(
        title="ER's accuracy on each task, at the end of the stream",
        xlabel="Task, from the oldest to the newest",
        ylabel="Accuracy (%)",
    )


def _draw_mistakes(axes: Axes, by_method: Mapping[str, Group]) -> None:
    without = [_old_as_new(by_method[name]) for name in _BASELINES]
    with_cba = [_old_as_new(by_method[f"{name}_cba"]) for name in _BASELINES]
    _draw_pairs(axes, list(_BASELINES.values()), without, with_cba)
    for bars in axes.containers:
        axes.bar_label(bars, fmt="%.0f")
    axes.set(
        title="Old images mistaken for the newest task",
        xlabel="Method",
        ylabel="Old test images (%)",
        ylim=(0, 100),
    )


def _draw_pairs(axes: Axes, names: list[str], without: list[float], with_cba: list[float]) -> None:
    places = np.arange(len(names))
    axes.bar(places - _BAR_WIDTH / 2, without, _BAR_WIDTH, color="#BBBBBB", label="without CBA")
    axes.bar(places + _BAR_WIDTH / 2, with_cba, _BAR_WIDTH, color="#0072B2", label="with CBA")
    axes.set_xticks(places, names)


def _old_as_new(group: Group) -> float:
    """The percentage of the earlier tasks' test images that end in a class of the last task."""
    results = [load_result(folder) for folder in group.runs["folder"]]
    return fmean(result.diagnostics["old_as_new"][-1] for result in results)
