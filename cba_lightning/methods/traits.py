"""What a method needs of a run, so that a mismatch is refused before training."""

from dataclasses import dataclass
from typing import Literal, get_args

Capture = Literal["once", "each_task"]


@dataclass(frozen=True)
class Traits:
    """Declared by a method as its `traits` attribute. The defaults suit a replay method.

    Attributes:
        buffer: Who decides what the buffer keeps. "reservoir" leaves it to the run's policy; with
            "per_class" or "per_task" the method fills equal quotas. None means that it has no
            buffer.
        head: The kind of head that its loss trains; "unused" if the loss reads only features.
        tasks: "disjoint" if no image may appear outside its class's task; "joint" to merge all
            tasks.
        offline: It needs the list of tasks in advance, or reads a task's data outside the stream.
        boundaries: It acts on where a task ends, if only by reading the task's index.
        capture: Its steps may be replayed as CUDA graphs; "each_task" if its loss reads the task.
        refuses_cba: A reason of the method's own why the adaptor cannot work with it.
        maskable: Its loss reads `logits` only in cross-entropies, so the run's `mask` may hide
            classes there. A subclass with a `loss` of its own must declare this again.
        needs_replay: If false, it also runs with `buffer=0`, where every draw is None.
    """

    buffer: Literal["reservoir", "per_class", "per_task"] | None = "reservoir"
    head: Literal["linear", "cosine", "unused"] = "linear"
    tasks: Literal["any", "disjoint", "joint"] = "any"
    offline: bool = False
    capture: Capture | None = None
    boundaries: bool = False
    refuses_cba: str | None = None
    maskable: bool = False
    needs_replay: bool = True

    @property
    def strictly_online(self) -> bool:
        """Whether it sees images only in the stream. A quota is refilled from a task's data."""
        return not self.offline and self.buffer in ("reservoir", None)

    @property
    def against_adaptor(self) -> str | None:
        """Why the adaptor cannot work with such a method, or None if it can."""
        if self.refuses_cba:
            return self.refuses_cba
        if self.head == "unused":
            return "its loss ignores the head, whose logits the adaptor shifts"
        if self.buffer != "reservoir":
            return "the outer step draws from a reservoir buffer, which it lacks"
        return None


def against_mask(method: type) -> str | None:
    """Why a mask cannot be applied to this class of method, or None if it can."""
    # Traits that are inherited from above the class that wrote the loss say nothing of that loss.
    nearest = next(vars(one) for one in method.__mro__ if {"traits", "loss"} & vars(one).keys())
    if "traits" in nearest and nearest["traits"].maskable:
        return None
    if method.__module__.startswith("cba_lightning."):
        return "its loss is not a plain cross-entropy. Use mask=none"
    return (
        "its class does not say that its loss is a cross-entropy of `output.logits`. If it is, "
        "declare `traits = Traits(maskable=True)` beside that loss. Otherwise use mask=none"
    )


def own_capture(part: object) -> Capture | None:
    """The `capture` that the object's own class declares.

    A subclass may add code that cannot be captured, so it does not inherit the declaration.
    """
    own = vars(type(part))
    traits = own.get("traits")
    declared = traits.capture if isinstance(traits, Traits) else own.get("capture")
    return declared if isinstance(declared, str) and declared in get_args(Capture) else None  # type: ignore[return-value]
