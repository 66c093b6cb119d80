"""What a method needs of a run. Free of torch, so that a mismatch is refused at once."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Traits:
    """Declared by a method as its `traits` attribute. The defaults describe ER.

    buffer: how its slots are shared out; None if it has none.
    head: the kind of head that its loss trains; "unused" if the loss reads only features.
    tasks: "disjoint" if no image may appear outside its class's task; "joint" to merge all tasks.
    """

    buffer: Literal["reservoir", "per_class", "per_task"] | None = "reservoir"
    head: Literal["linear", "cosine", "unused"] = "linear"
    tasks: Literal["any", "disjoint", "joint"] = "any"


NO_REPLAY = Traits(buffer=None)
JOINT = Traits(buffer=None, tasks="joint")
CLASS_EXEMPLARS = Traits(buffer="per_class", tasks="disjoint")
COSINE_EXEMPLARS = Traits(buffer="per_class", head="cosine", tasks="disjoint")
TASK_EXEMPLARS = Traits(buffer="per_task", tasks="disjoint")
