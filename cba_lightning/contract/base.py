"""The contract: a method says which batches it needs and what its loss is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.errors import UserError
from cba_lightning.contract.step import Batch, Output, Step, Update
from cba_lightning.contract.traits import Traits
from cba_lightning.datasets.images import ImageSet
from cba_lightning.memory.buffer import Buffer
from cba_lightning.memory.policies import Policy
from cba_lightning.models.classifier import Classifier
from cba_lightning.stream.augment import Augmentation
from cba_lightning.stream.batches import Mix, TaskData
from cba_lightning.stream.tasks import Task

Batches = Mapping[str, Batch | None]
Outputs = Mapping[str, Output]
Terms = dict[str, Tensor]


@dataclass(frozen=True)
class Context:
    """The parts of a run that a method may use, and does not own.

    Attributes:
        model: The classifier that is trained.
        buffer: The replay buffer.
        classes: The number of the head's outputs.
        feature_size: The number of the backbone's outputs.
        augmentation: The augmentation that the run's `augment` setting chose.
        stream_length: How many images the run's stream brings, or None if that is not known.
    """

    model: Classifier
    buffer: Buffer
    classes: int
    feature_size: int
    augmentation: Augmentation
    stream_length: int | None
    # These two are internal. A method reaches them through `Method.log` and `Method.new_model`.
    log: Callable[[str, Tensor | float], None]
    new_model: Callable[[int | None], Classifier]
    _tasks: Sequence[Task] | None

    @property
    def tasks(self) -> Sequence[Task]:
        """All the stream's tasks. A method that reads them must declare `Traits(offline=True)`."""
        if self._tasks is None:
            raise UserError("The method reads the list of tasks, so give the Learner its `tasks`.")
        return self._tasks

    @cached_property
    def stage_shapes(self) -> list[torch.Size]:
        """The shape of one image's output at each stage of the backbone, or an empty list.

        Built-in and timm backbones have stages. A backbone of your own has them if it lists the
        names of some of its modules in an attribute `stage_names`.
        """
        return self.model.stage_shapes(self.buffer.images.shape[1:])


class Method(nn.Module, ABC):
    """A continual learning method. Implement `batches` and `loss`. All other hooks are optional.

    Each argument of the constructor becomes a setting. The class may also be a dataclass, whose
    fields are its settings. Parameters that the method owns are trained with the classifier. A run
    resumes from `state_dict` alone, so create all state in `setup`, as modules, parameters or
    registered buffers.

    Attributes:
        traits: What the method needs of a run. Declare it on the class.
        context: The run's model, buffer and sizes. It is there from `setup` on.
        task: The task that the present step belongs to.
    """

    traits: ClassVar[Traits] = Traits()
    context: Context
    task: Task

    def __post_init__(self) -> None:
        super().__init__()  # A dataclass's constructor does not call its base's.

    @property
    def model(self) -> Classifier:
        """The classifier that is trained."""
        return self.context.model

    @property
    def buffer(self) -> Buffer:
        """The replay buffer."""
        return self.context.buffer

    @property
    def needs_boundaries(self) -> bool:
        """Whether the method must be told where tasks end."""
        own = type(self)
        has_hooks = (own.start_task, own.end_task) != (Method.start_task, Method.end_task)
        return self.traits.boundaries or has_hooks or not self.traits.strictly_online

    def log(self, name: str, value: Tensor | float) -> None:
        """Add the scalar `value` to the run's curves and loggers, as `method/<name>`.

        Any hook may call this, and it does not wait for a GPU. Values are averaged over `log_every`
        steps, and NaNs are left out.
        """
        self.context.log(name, value)

    def new_model(self, number: int | None = None) -> Classifier:
        """A freshly initialised network like `self.model`, whose passes count in the run's cost.

        If you keep it as an attribute in `setup`, it is trained and checkpointed with the model.

        Args:
            number: The same number and the same seed give the same initial weights. In `setup` you
                may leave it out, and the calls are then numbered 0, 1, 2 and so on.
        """
        return self.context.new_model(number)

    def setup(self) -> None:
        """Create teachers, extra heads and buffer fields. `self.context` is ready."""

    @abstractmethod
    def batches(self, step: Step) -> Batches:
        """Return this step's batches by name. They pass through the network in this order.

        A batch may be None, as a draw from an empty buffer is. `loss` then gets no output for it.

        Args:
            step: Holds the stream batch, and makes batches from it and from the buffer.
        """

    @abstractmethod
    def loss(self, outputs: Outputs) -> Terms:
        """Return the scalar terms whose sum is minimised, by name.

        This may be called several times in a step, so it must change no state. A step without
        batches, or without terms, makes no update.

        Args:
            outputs: What the network made of each batch, under the names that `batches` gave.
        """

    def before_update(self, update: Update) -> None:
        """Read or change the gradients, after the backward pass and before any clipping.

        An optimiser that evaluates the loss again also calls this again, so it must change no state
        but the gradients. If it moves the weights, it must put them back.

        Args:
            update: Holds the weights and the outputs, and can evaluate the loss again.
        """

    def rate_factor(self) -> float:
        """Return the number by which the next update's learning rate is multiplied, by default 1.

        It applies to every group of the optimiser, on top of any scheduler, and to that one update.
        The logged `lr` and CBA's own rates leave it out.
        """
        return 1.0

    def after_update(self, outputs: Outputs) -> None:
        """Run after each step of the optimiser, under `torch.no_grad`.

        Each weight still has its `grad`, so this is the place for running sums of gradients.

        Args:
            outputs: What the update's loss was computed from.
        """

    def after_step(self, step: Step, outputs: Outputs) -> None:
        """Run after a stream batch's last update, under `torch.no_grad`.

        By default this offers the batch to the buffer. If you override it, call
        `super().after_step(step, outputs)` or `step.offer()`, or else the buffer stays empty.

        Args:
            step: The step that `batches` was given.
            outputs: The outputs of the first update. This is empty if there were no batches.
        """
        if self.traits.buffer == "reservoir":
            step.offer()

    def outer_batches(self, step: Step) -> Batches:
        """Return the batches for CBA's outer step. By default this is one draw from the buffer.

        The outer step trains the adaptor. It takes a virtual step of SGD on a copy of the head, and
        then changes the adaptor so that this copy does better on these batches.

        Args:
            step: As in `batches`, but with the outer step's own generator and size of draw.
        """
        return {"replay": step.draw()}

    def outer_loss(self, outputs: Outputs) -> Terms:
        """Return the terms whose sum CBA's outer step minimises.

        By default these are the cross-entropies of the batches from `outer_batches`.

        Args:
            outputs: The outputs for those batches. They come from the head as it would be after
                the virtual step, and the adaptor is not applied to them.
        """
        return cross_entropies(outputs)

    def augment(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """Return augmented uint8 images, with random choices from `rng`.

        `Step` calls this whenever it augments a batch. By default it applies the augmentation that
        the run's `augment` setting chose. Some of those resize the images to `data.size`. So put
        augmented and plain images together with `Batch.join`, which accepts both sizes.
        """
        return self.context.augmentation(images, rng)

    def build_backbone(self, backbone: nn.Module) -> nn.Module:
        """Return the classifier's backbone. This runs before `build_head`.

        A method that learns prompts or adapters returns a module that holds them and `backbone`.
        They are then trained, scored and saved as a part of the classifier.

        Args:
            backbone: The one that the run's settings chose. It maps normalised images to features.
        """
        return backbone

    def build_head(self, feature_size: int, tasks: Sequence[Task]) -> nn.Module:
        """Build the classifier's head, which is an `nn.Linear` by default.

        It may be any module from features to logits, and CBA works on it. This runs before `setup`.

        Args:
            feature_size: The number of the backbone's outputs.
            tasks: All the tasks. If they are not known in advance, this is one task with all
                classes.
        """
        return nn.Linear(feature_size, tasks[-1].classes.stop)

    def build_policy(self) -> Policy | None:
        """Return the method's own rule for what the buffer keeps, or None for reservoir sampling.

        A method that overrides this refuses the setting `memory`. It runs just before `setup`, so
        `self.context` is ready. The policy's state is checkpointed with the buffer.
        """
        return None

    def mixes(self, task_images: Sequence[ImageSet]) -> list[Mix]:
        """Return, for each task, how much of the buffer is shuffled into its stream.

        Stored images then arrive in the stream batches, among the new ones. iCaRL replays in this
        way, and never calls `Step.draw`. By default nothing is shuffled in.

        Args:
            task_images: The training images of each task.
        """
        return [Mix() for _ in task_images]

    def start_task(self, data: TaskData, rng: np.random.Generator) -> None:
        """Run before a task's first step.

        Args:
            data: The task and its training images.
            rng: The generator to draw from, so that a resumed run makes the same choices.
        """

    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        """Run after a task's last step, before it is scored.

        Args:
            data: The task and its training images.
            rng: The generator to draw from, so that a resumed run makes the same choices.
        """

    def predictor(self) -> nn.Module | None:
        """The module that is scored and saved, from pixels to a score for each class.

        By default this is `self.model`. It is called without gradients, and with all networks in
        eval mode. Return None while the method cannot predict, as iCaRL does within a task.
        """
        return self.model


def cross_entropies(outputs: Outputs) -> Terms:
    """A cross-entropy term for each output, under the output's name."""
    return {name: F.cross_entropy(output.logits, output.labels) for name, output in outputs.items()}
