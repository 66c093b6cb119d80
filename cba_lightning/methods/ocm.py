"""Online continual learning through mutual information maximisation (Guo et al., 2022).

Like the authors' code, we add an MSE to the previous network's logits, which the paper lacks.
"""

import copy
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.contract.base import Batches, Outputs, Terms
from cba_lightning.contract.step import Step
from cba_lightning.contract.teacher import Teacher
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.mutual_information import MutualInformation, of_positives
from cba_lightning.stream.batches import TaskData


@dataclass(eq=False)
class OCM(MutualInformation):
    traits = Traits(boundaries=True, capture="each_task")

    def setup(self) -> None:
        super().setup()
        self.previous = Teacher(self.model, batch_statistics=True)
        self.previous_projection = copy.deepcopy(self.projection).requires_grad_(False)

    def unit(self, rows: Tensor) -> Tensor:
        return rows / (rows.norm(dim=1, keepdim=True) + 1e-8)

    def batches(self, step: Step) -> Batches:
        size, stream = self.draw_size(step), step.stream(augment=False)
        draw = step.draw(size, augment=False) if self.task.index else None
        if draw is None:
            return {"rows": self.rows(step, stream).join(None), "ce": step.view(stream)}
        replay, view = self.rows(step, draw), step.view(draw)
        earlier = self.previous_projection(self.previous.features(replay.images.chunk(2)[0]))
        view.extras["previous_points"] = earlier.unflatten(0, (-1, len(draw))).transpose(0, 1)
        view.extras["previous_logits"] = self.previous(step.augment(draw.images))
        return {"rows": self.rows(step, stream).join(replay), "ce": view}

    def loss(self, outputs: Outputs) -> Terms:
        (stream, replay), view = outputs["rows"].parts(), outputs["ce"]
        assert stream is not None
        terms = {
            "stream": self.stream_term(stream, self.unit(self.projection(stream.features))),
            "ce": F.cross_entropy(view.logits, view.labels),
        }
        if replay is None:
            return terms
        points, old = self.unit(self.projection(replay.features)), self.task.old
        earlier = self.unit(view.extras["previous_points"].detach().transpose(0, 1).flatten(0, 1))
        with_past = self.pair_losses(points[: len(earlier)] @ earlier.T)
        # The previous network's logits are not adapted, so they are compared with raw logits.
        logits = view.raw_logits[:, old], view.extras["previous_logits"][:, old].detach()
        return terms | {
            "replay": self.replay_term(replay, points),
            "past": of_positives(with_past, replay.extras["tags"][: len(earlier)]),
            "mse": F.mse_loss(*logits),
        }

    def end_task(self, data: TaskData, rng: np.random.Generator) -> None:
        self.previous.copy_from(self.model)
        self.previous_projection.load_state_dict(self.projection.state_dict())
