"""Online Prototype Learning (Wei et al., 2023): OCM's contrast, class prototypes, and blends.

Unlike the authors' code, we round blends and views to whole pixel values.
"""

import copy
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Batches, Outputs, Terms
from cba_lightning.contract.step import Batch, Step
from cba_lightning.contract.traits import Traits
from cba_lightning.methods.contrast import supervised_contrast
from cba_lightning.methods.mutual_information import MutualInformation
from cba_lightning.stream.batches import TaskData

# These are the images' slots, the slots of their partners in the blends, and the partners' weights.
Blends = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(eq=False)
class OnPro(MutualInformation):
    traits = Traits(boundaries=True, capture="each_task")

    prototype_temperature: float = setting(0.5, "temperature of the prototypes' contrast", above=0)
    random_share: float = setting(
        0.9, "share of a draw paired at random for blending", least=0, most=1
    )
    blend_chance: float = setting(
        0.2, "chance that blending happens, per batch and per image", least=0, most=1
    )

    def setup(self) -> None:
        super().setup()
        # `after_step` comes after the update, and needs the projection that the loss had.
        self.unstepped_projection = copy.deepcopy(self.projection).requires_grad_(False)
        # These are the class means of the previous step's draw.
        self.prototypes: dict[int, np.ndarray] = {}

    def unit(self, rows: Tensor) -> Tensor:
        return F.normalize(rows, dim=1)

    def start_task(self, data: TaskData, rng: np.random.Generator) -> None:
        self.prototypes = {}

    def batches(self, step: Step) -> Batches:
        slots = self.buffer.sample(self.draw_size(step), step.rng)
        stream, replay = step.stream(augment=False), None
        draw = step.read(slots, augment=False) if len(slots) else None
        if draw is None or not self.task.index:
            view = step.view(stream)
        else:
            blend = self._blended(step, *self.choose_blends(slots, step.rng))
            partners, weights = blend.extras["partners"], blend.extras["weights"]
            numbers = blend.labels + weights * (partners - blend.labels)
            replay, view = self.rows(step, blend, numbers), step.view(blend)
        return {
            "rows": self.rows(step, stream).join(replay),
            "ce": view,
            "draw": draw and draw.join(step.view(draw)),
        }

    def choose_blends(self, slots: np.ndarray, rng: np.random.Generator) -> Blends:
        if not self.prototypes:
            return slots, slots, np.zeros(len(slots))
        held = self.buffer.held_labels()
        members = {label: np.flatnonzero(held == label) for label in sorted(self.prototypes)}
        pairs = list(combinations((label for label, own in members.items() if len(own)), 2))
        count = int(self.random_share * len(slots)) if pairs else len(slots)
        chosen = rng.permutation(slots)[:count]
        coins = (rng.random() < self.blend_chance) & (rng.random(count) < self.blend_chance)
        blends = [(chosen, rng.permutation(chosen), coins * rng.uniform(0, 0.6, count))]
        for pair, share in self._shares(pairs, len(slots) - count, rng).items():
            lower, higher = (rng.choice(members[label], share) for label in pair)
            weights = (rng.random() < self.blend_chance) * rng.beta(0.4, 0.4, share)
            blends.append((lower, higher, weights))
        images, partners, weights = map(np.concatenate, zip(*blends, strict=True))
        return images, partners, weights

    def _shares(
        self, pairs: list[tuple[int, int]], total: int, rng: np.random.Generator
    ) -> dict[tuple[int, int], int]:
        """Divide `total` blends among pairs of classes. Pairs with close prototypes get more."""
        if not total:
            return {}
        lower, higher = (np.array([self.prototypes[pair[i]] for pair in pairs]) for i in (0, 1))
        closeness = 1 / np.linalg.norm(lower - higher, axis=1).clip(min=1e-12)
        odds = np.exp(closeness - closeness.max())
        shares = np.round(total * odds / odds.sum()).astype(int)
        while excess := shares.sum() - total:
            shares[rng.choice(np.flatnonzero(shares >= (excess > 0)))] -= np.sign(excess)
        return {pairs[index]: shares[index] for index in np.flatnonzero(shares)}

    def _blended(
        self, step: Step, slots: np.ndarray, partners: np.ndarray, weights: np.ndarray
    ) -> Batch:
        own, other = step.read(slots, augment=False), step.read(partners, augment=False)
        share = step.send(weights.astype(np.float32))
        pixels = own.images.float().lerp(other.images.float(), share[:, None, None, None])
        return Batch(
            pixels.round().byte(), own.labels, {"partners": other.labels, "weights": share}
        )

    def loss(self, outputs: Outputs) -> Terms:
        (stream, replay), view = outputs["rows"].parts(), outputs["ce"]
        assert stream is not None
        points = self.unit(self.projection(stream.features))
        # The rows of the unturned variant come first in each view.
        count = len(points) // (2 * self.variants)
        unturned = points.unflatten(0, (2, -1))[:, :count]
        terms = {
            "stream": self.stream_term(stream, points),
            "stream_prototypes": self._prototype_term(unturned, stream.labels[:count]),
            "ce": F.cross_entropy(view.logits, view.labels),
        }
        if replay is not None:
            terms["replay"] = self.replay_term(replay, self.unit(self.projection(replay.features)))
            own, partners = (
                F.cross_entropy(view.logits, labels, reduction="none")
                for labels in (view.labels, view.extras["partners"])
            )
            terms["ce"] = (own + view.extras["weights"] * (partners - own)).mean()
        if draw := outputs.get("draw"):
            views = self.unit(self.projection(draw.features)).unflatten(0, (2, -1))
            terms["draw_prototypes"] = self._prototype_term(views, draw.labels.chunk(2)[0])
        return terms

    def _prototype_term(self, views: Tensor, labels: Tensor) -> Tensor:
        """`views` are (2, images, D). A class's first image stands for it, so shapes are fixed."""
        is_first = ~(labels[:, None] == labels).tril(-1).any(dim=1)
        means = _class_means(views, labels).flatten(0, 1)
        temperature = self.prototype_temperature
        return supervised_contrast(means, labels.repeat(2), temperature, is_first.repeat(2))

    def after_step(self, step: Step, outputs: Outputs) -> None:
        step.offer()
        if self.task.index and (draw := outputs.get("draw")):
            views = self.unit(self.unstepped_projection(draw.features)).unflatten(0, (2, -1))
            labels = draw.labels.chunk(2)[0]
            means = _class_means(views, labels).mean(dim=0)
            # The step waits for the device here, because the next blends are chosen on the host.
            table = torch.cat([labels[:, None], means], dim=1).cpu().numpy().astype(float)
            self.prototypes = {int(row[0]): row[1:] for row in table}
        self.unstepped_projection.load_state_dict(self.projection.state_dict())

    def get_extra_state(self) -> dict[int, Any]:
        return {label: mean.tolist() for label, mean in self.prototypes.items()}

    def set_extra_state(self, state: dict[int, Any]) -> None:
        self.prototypes = {label: np.array(mean) for label, mean in state.items()}


def _class_means(views: Tensor, labels: Tensor) -> Tensor:
    """For each view and image, the mean (2, images, D) of that image's class in that view."""
    alike = (labels[:, None] == labels).to(views.dtype)
    return (alike / alike.sum(dim=1, keepdim=True)) @ views
