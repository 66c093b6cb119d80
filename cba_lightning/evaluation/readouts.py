"""Readouts are further predictors, made from a copy of the method's own and from the buffer."""

import copy
import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from cba_lightning.common.errors import UserError
from cba_lightning.common.seeds import generator
from cba_lightning.datasets.images import ImageSet
from cba_lightning.device.transfer import to_device
from cba_lightning.evaluation.readout_names import STARTS, VIEWS, needs_average
from cba_lightning.memory.buffer import Buffer
from cba_lightning.models.classifier import Classifier, Predictor
from cba_lightning.models.feature_heads import FitHead, cosine_mean_head
from cba_lightning.models.kernel_head import MOST_IMAGES, kernel_head
from cba_lightning.models.readout import PlainPredictor, with_view
from cba_lightning.models.resnet import ResNet
from cba_lightning.stream.tasks import Task

log = logging.getLogger(__name__)

STATISTICS_BATCH = 1000
_NO_BLOCKS = (
    "`blocks` reads a built-in ResNet that is not frozen. With this network, the readout uses the "
    "final features."
)


class Readouts:
    """Builds a run's readouts, and keeps the weight average that some of them need.

    Args:
        names: The readouts, as `canonical_readout` spells them.
        model: The network that is trained, whose weights are averaged.
        buffer: Holds the images to which heads and BatchNorm's statistics are fitted.
        classes: The number of scores that a readout gives.
        rate: The least share by which the average moves towards the weights in a step.
        discriminant: Fits the head of that name, with the run's shrinkage.
        seed: Fixes the order of the images from which BatchNorm's statistics are renewed.
        blocks: Whether the `blocks` stage can read the network. By default, `model` shows that.

    Attributes:
        keeps_average: Whether any of the readouts needs the weight average.
        own: The copy of the method's predictor that `build` was last given.
        own_averages: The averages of that predictor's weights, by name, if they are kept.
    """

    def __init__(
        self,
        names: Sequence[str],
        model: Predictor,
        buffer: Buffer,
        classes: int,
        rate: float,
        discriminant: FitHead,
        seed: int,
        blocks: bool | None = None,
    ) -> None:
        self.names, self.buffer, self.classes = names, buffer, classes
        self.rate, self.seed = rate, seed
        self._heads: dict[str, FitHead] = {
            "nearest_mean": cosine_mean_head,
            "discriminant": discriminant,
            "kernel": kernel_head,
        }
        if buffer.size > MOST_IMAGES and any("kernel" in name for name in names):
            raise UserError(
                f"The readout `kernel` takes at most {MOST_IMAGES:,} stored images, not "
                f"{buffer.size:,}. Give a smaller buffer, or `discriminant` in its place."
            )
        self._warnings: set[str] = set()
        self._has_blocks = has_blocks(model) if blocks is None else blocks
        if any("blocks" in name for name in names) and not self._has_blocks:
            self._warn(_NO_BLOCKS)
        self.keeps_average = any(map(needs_average, names))
        self.own: Predictor | None = None
        self.own_averages: dict[str, Tensor] | None = None
        self._weights: list[Tensor] = list(model.parameters()) if self.keeps_average else []
        self._averages = [copy.deepcopy(weight).requires_grad_(False) for weight in self._weights]

    @torch.no_grad()
    def after_step(self, index: int) -> None:
        if self._weights:
            torch._foreach_lerp_(self._averages, self._weights, max(self.rate, 1 / (index + 1)))

    def build(self, live: Predictor, snapshot: Predictor, task: Task) -> dict[str, Predictor]:
        """Build each readout from `live`, the method's predictor, of which `snapshot` is a copy.

        Readouts that differ only in their heads share one network, and so its passes.
        """
        self.own = snapshot
        self.own_averages = self._averages_by_name(live) if self.keeps_average else None
        stored = self.buffer.contents()
        labels = to_device(stored.labels, stored.device)
        starts, networks, features, readouts = {"": snapshot}, {}, {}, {}
        for name in self.names:
            stages = name.split("+")
            start, view = stages[0] if stages[0] in STARTS else "", self._view(stages, live)
            if start not in starts:
                starts[start] = (self._averaged(live) if start == "average" else live).snapshot()
                rng = generator(self.seed, "readout", task.index)
                renew_statistics(starts[start], stored[rng.permutation(len(stored))])
            if (start, view) not in networks:
                networks[start, view] = with_view(starts[start], view)
            readouts[name] = network = networks[start, view]
            if fit := self._heads.get(stages[-1]):
                if isinstance(live, PlainPredictor):
                    self._warn("The predictor is a plain module, so readouts read its scores.")
                if network not in features:
                    features[network] = network.features_of(stored)
                readouts[name] = network.with_head(fit(features[network], labels, self.classes))
        return readouts

    def _view(self, stages: list[str], predictor: Predictor) -> tuple[str, ...]:
        """The stages that change the features, without any that this predictor cannot serve."""
        view = [stage for stage in stages if stage in VIEWS]
        backbone = predictor.backbone if isinstance(predictor, Classifier) else None
        if "blocks" in view and not (self._has_blocks and hasattr(backbone, "block_features")):
            view.remove("blocks")
            self._warn(_NO_BLOCKS)
        return tuple(view)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)

    def _averaged(self, predictor: Predictor) -> Predictor:
        """Copy the predictor, with the average for each weight that is the trained model's."""
        pairs = zip(self._weights, self._averages, strict=True)
        return copy.deepcopy(predictor, {id(weight): average for weight, average in pairs})

    def _averages_by_name(self, predictor: Predictor) -> dict[str, Tensor]:
        averages = dict(zip(self._weights, self._averages, strict=True))
        weights = predictor.named_parameters()
        return {name: averages[weight] for name, weight in weights if weight in averages}

    def state_dict(self) -> list[Tensor]:
        return [average.detach() for average in self._averages]

    def load_state_dict(self, state: list[Tensor]) -> None:
        for average, saved in zip(self._averages, state, strict=True):
            average.copy_(saved)


def has_blocks(model: Predictor) -> bool:
    return isinstance(model, Classifier) and isinstance(model.backbone, ResNet)


@torch.no_grad()
def renew_statistics(network: Predictor, images: ImageSet) -> None:
    """Set an eval-mode network's running statistics to their plain average over equal batches."""
    layers = [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]
    if not layers or not len(images):
        return
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None
        layer.train()
    for classifier in network.classifiers():
        classifier.training = True  # Only its own flag is set, so that dropout stays off.
    for part in np.array_split(np.arange(len(images)), math.ceil(len(images) / STATISTICS_BATCH)):
        network(images[part].load()[0])
    network.eval()
