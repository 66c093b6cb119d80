"""A dataset, renumbered to stream order and cut into tasks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from cba_lightning.datasets.hold_out import hold_out
from cba_lightning.datasets.images import Dataset
from cba_lightning.errors import UserError
from cba_lightning.seeds import generator
from cba_lightning.stream.batches import Mix, Stream
from cba_lightning.stream.tasks import Task, assign_tasks, order_classes, split_classes


class Curriculum:
    """`tasks` are what is scored, `phases` what is trained in turn. They differ only if `joint`."""

    def __init__(
        self,
        dataset: Dataset,
        *,
        tasks: int,
        seed: int,
        device: torch.device,
        blur: float = 0,
        class_order: str | int | list[str] = "label",
        validation: float = 0,
        joint: bool = False,
    ) -> None:
        self.seed = seed
        order = order_classes(dataset.classes, class_order, seed)
        self.classes = [dataset.classes[label] for label in order]
        self.tasks = split_classes(len(order), tasks)
        self.phases = [Task(0, range(len(order)))] if joint else self.tasks

        train = dataset.train.to(device)
        test = replace(dataset.test, pixels=train.pixels, device=device)
        if validation:
            sizes = np.bincount(train.labels)
            if sizes.min() < 2:
                raise UserError(
                    f"data.validation={validation} needs two training images of each class, "
                    f"but {dataset.classes[sizes.argmin()]} has one."
                )
            held = hold_out(train.labels, validation, "validation")
            train, test = train[~held], train[held]
        renumbered = np.argsort(order)
        self.train, self.test = (
            replace(part, labels=renumbered[part.labels]) for part in (train, test)
        )

        blur = 0 if joint else blur
        if blur and tasks == 1:  # A folder's default number of tasks is known only now.
            raise UserError(f"stream.blur={blur:g} needs more than one task. Set stream.tasks.")
        assigned = assign_tasks(self.train.labels, self.phases, blur, generator(seed, "split"))
        self.phase_images = [self.train[assigned == phase.index] for phase in self.phases]
        for index, images in enumerate(self.phase_images):
            if not len(images):
                raise UserError(f"stream.blur={blur:g} leaves task {index + 1} empty. Lower it.")

    def stream(self, mixes: Sequence[Mix], batch_size: int, epochs: int) -> Stream:
        plan = list(zip(self.phases, self.phase_images, mixes, strict=True))
        return Stream(plan, batch_size, epochs, self.seed)
