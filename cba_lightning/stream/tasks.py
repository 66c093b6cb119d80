"""Which classes and images belong to which task."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cba_lightning.errors import UserError, suggest
from cba_lightning.seeds import generator


@dataclass(frozen=True)
class Task:
    """A stretch of the stream, and the classes that are new in it: possibly none.

    Labels are numbered in stream order, so those are a range.
    """

    index: int
    classes: range

    @property
    def old(self) -> slice:
        """The logits of earlier tasks' classes."""
        return slice(0, self.classes.start)

    @property
    def new(self) -> slice:
        return slice(self.classes.start, self.classes.stop)

    @property
    def seen(self) -> slice:
        return slice(0, self.classes.stop)


def split_classes(classes: int, tasks: int) -> list[Task]:
    """Consecutive tasks that differ by at most one class, the larger ones first."""
    if tasks > classes:
        raise UserError(f"stream.tasks={tasks} is more than the {classes} classes of the data.")
    parts = np.array_split(np.arange(classes), tasks)
    return [Task(index, range(part[0], part[-1] + 1)) for index, part in enumerate(parts)]


def order_classes(names: Sequence[str], order: str | int | list[str], seed: int) -> np.ndarray:
    """The dataset's labels, in the order in which the stream brings them."""
    if order == "label":
        return np.arange(len(names))
    if not isinstance(order, list):
        order_seed = order if isinstance(order, int) else seed
        return generator(order_seed, "class order").permutation(len(names))
    labels, counts = {name: label for label, name in enumerate(names)}, Counter(order)
    for name, count in counts.items():
        if name not in labels:
            raise UserError(f"stream.class_order: no class is named {name}. {suggest(name, names)}")
        if count > 1:
            raise UserError(f"stream.class_order names {name} {count} times. Name each class once.")
    if missing := [name for name in names if name not in counts]:
        raise UserError(
            f"stream.class_order leaves out {len(missing)} of the classes, such as {missing[0]}. "
            "Name each class once."
        )
    return np.array([labels[name] for name in order])


def assign_tasks(
    labels: np.ndarray, tasks: Sequence[Task], blur: float, rng: np.random.Generator
) -> np.ndarray:
    """Each image's task. Blurry-K deals `blur` percent of every task evenly to the others."""
    home = np.searchsorted([task.classes.stop for task in tasks], labels, side="right")
    assigned = home.copy()
    if blur:
        for task in tasks:
            members = rng.permutation(np.flatnonzero(home == task.index))
            moved = members[: round(len(members) * blur / 100)]
            others = rng.permutation(np.delete(np.arange(len(tasks)), task.index))
            assigned[moved] = np.resize(others, len(moved))
    return assigned
