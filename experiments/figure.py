"""The README's figure: where in the stream each headline run's final accuracy lies."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from cba_lightning.report.drawing import STYLE
from cba_lightning.report.grouping import Group
from experiments import selections

FILE = selections.ROOT / "docs/final-accuracy.png"
_LOOKS = {
    "method=er": ("#0072B2", "--o"),
    "method=er_cba": ("#0072B2", "-o"),
    "method=der": ("#D55E00", "--s"),
    "method=der_cba": ("#D55E00", "-s"),
    "experiment=best": ("#009E73", "-^"),
}


def draw(groups: Sequence[Group], file: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure((5.2, 2.1), layout="constrained")
        axes = figure.add_subplot()
        for setting, group in selections.headline(groups).items():
            final = group.final_by_task().mean()
            colour, style = _LOOKS[setting]
            tasks = range(1, len(final) + 1)
            axes.plot(tasks, final, style, color=colour, ms=3.5, lw=1.2, label=setting)
            axes.set_xticks(tasks)
        axes.set(xlabel="Task, oldest to newest", ylabel="Final accuracy (%)", ylim=(0, None))
        figure.legend(loc="outside right center")
        figure.savefig(file)
