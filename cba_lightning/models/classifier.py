"""The network that is trained, and what it has in common with everything else that is scored.

B: images; D: features; C: classes.
"""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from cba_lightning.common.errors import UserError
from cba_lightning.datasets.images import ImageSet
from cba_lightning.device import gpu
from cba_lightning.models.batchnorm import counted, fold_batchnorm, split
from cba_lightning.models.channels_last import to_channels_last
from cba_lightning.models.feature_cache import FeatureCache
from cba_lightning.models.frozen_state import frozen_state
from cba_lightning.models.stages import listening

Encoding = tuple[Tensor, list[Tensor]]  # The features (B, D), and the stages' outputs if asked for.


class Predictor(nn.Module):
    """Maps pixels (B, 3, H, W), from 0 to 255, to features (B, D), and those to scores (B, C)."""

    head: nn.Module

    def features(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        """`model(images)` gives the scores (B, C) of pixels (B, 3, H, W), from 0 to 255."""
        return self.head(self.features(images))

    @torch.no_grad()
    def features_of(self, images: ImageSet) -> Tensor:
        """The features of any number of images, computed by a copy of the model in eval mode."""
        if not len(images):
            raise UserError("There is no stored image to compute features from.")
        network = self.folded()
        return torch.cat([network.features(pixels) for pixels, _ in images.batches(100)])

    def with_head(self, head: nn.Module) -> Self:
        """A predictor that has this head, and shares all other modules with the original."""
        return self._with(head=head)

    def _with(self, **modules: nn.Module) -> Self:
        other = copy.copy(self)
        other._modules = {**self._modules, **modules}
        return other

    def snapshot(self) -> Self:
        """An independent copy in eval mode, without gradients."""
        return copy.deepcopy(self).requires_grad_(False).eval()

    def folded(self) -> Self:
        """A snapshot that predicts faster, and cannot be trained or saved."""
        # What the feature cache depends on is shared and not folded, so the cache still serves.
        cached = {
            id(part): part
            for classifier in self.classifiers()
            if classifier.is_cached
            for part in (classifier.backbone, classifier.mean, classifier.std)
        }
        snapshot = copy.deepcopy(self, dict(cached)).requires_grad_(False).eval()
        for classifier in snapshot.classifiers():
            if id(classifier.backbone) in cached:
                continue
            for convolution in fold_batchnorm(classifier.backbone):
                if classifier.bf16:
                    convolution.bfloat16()  # Otherwise autocast converts it for every batch.
        return snapshot

    def classifiers(self) -> list["Classifier"]:
        """Every classifier that is a part of this predictor, or is the whole of it."""
        return [module for module in self.modules() if isinstance(module, Classifier)]


class Classifier(Predictor):
    """A backbone and a head, with the normalisation of the pixels.

    Args:
        backbone: A module from normalised images to features.
        head: A module from features to logits.
        mean: The mean of each channel, for pixels that are scaled to 0..1.
        std: The deviation of each channel, on the same scale.
        bf16: Whether the backbone runs in bf16. Its features, and all that follows, are fp32
            anyway.
        input_size: A side to which each batch is resized before the backbone sees it.

    Attributes:
        backbone: The module from normalised images to features.
        head: The module from features to logits.
    """

    mean: Tensor
    std: Tensor
    feature_cache: FeatureCache | None = None

    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        bf16: bool = False,
        input_size: int | None = None,
    ) -> None:
        super().__init__()
        self.backbone = to_channels_last(backbone)
        self.head = head
        self.register_buffer("mean", 255.0 * torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", 255.0 * torch.tensor(std).view(-1, 1, 1))
        self.bf16, self.input_size = bf16, input_size

    def with_backbone(self, backbone: nn.Module) -> Self:
        """A classifier that has this backbone, and shares its head with the original."""
        return self._with(backbone=backbone)

    def features(self, images: Tensor) -> Tensor:
        """The backbone's features (B, D) of pixels (B, 3, H, W), which are normalised here."""
        if self.feature_cache and (cached := self.feature_cache.look_up(self, images)) is not None:
            return cached
        if len(images) == 1 and self.training and any(m.training for m in self.backbone.modules()):
            # BatchNorm refuses one value per channel. Two copies of the image have its statistics.
            return self.features(images.expand(2, -1, -1, -1))[:1]
        inputs = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.input_size:
            inputs = gpu.resize(inputs, self.input_size)
        gradient_flows = torch.is_grad_enabled() and (
            inputs.requires_grad or not frozen_state(self)
        )
        with (
            gpu.attention_for(inputs, gradient_flows),
            torch.autocast(inputs.device.type, torch.bfloat16, self.bf16, cache_enabled=False),
        ):
            features = self.backbone(inputs)
        return features.to(self.mean.dtype)

    @property
    def is_cached(self) -> bool:
        """Whether the backbone is frozen, and the run has a cache of its present features."""
        return self.feature_cache is not None and self.feature_cache.serves(self)

    @property
    def has_stages(self) -> bool:
        return bool(getattr(self.backbone, "stage_names", ()))

    def features_and_stages(self, images: Tensor) -> Encoding:
        """The features, and the output of each module that the backbone lists in `stage_names`."""
        if not self.has_stages:
            raise UserError(
                "The method asks for each stage's output, and this backbone has no stages. Use a "
                "ResNet, or give the backbone `stage_names`, the names of some of its modules."
            )
        with listening(self.backbone, self.mean.dtype) as stages:
            features = self.features(images)
        return features, [maps[: len(images)] for maps in stages]

    def stage_shapes(self, image_shape: Sequence[int]) -> list[torch.Size]:
        """The shape of one image's output at each of the backbone's stages, if it has any."""
        if not self.has_stages:
            return []
        _, stages = self.snapshot().features_and_stages(self.mean.new_zeros(1, *image_shape))
        return [maps.shape[1:] for maps in stages]

    def encode_apart(
        self, batches: Sequence[Tensor], passes: Sequence[int], stages: bool = False
    ) -> list[Encoding]:
        """Encode each batch with batch statistics of its own.

        Args:
            batches: The pixels of each batch.
            passes: For each batch, how many times it counts in BatchNorm's running statistics.
            stages: Whether to return the stages' outputs too.
        """

        def encode(images: Tensor) -> Encoding:
            return self.features_and_stages(images) if stages else (self.features(images), [])

        sizes = [len(images) for images in batches]
        if (
            getattr(self.backbone, "takes_joined_batches", False)
            and len(batches) > 1
            and min(sizes) > 1
            and len({images.shape[1:] for images in batches}) == 1
        ):
            # One pass is faster: each filter is converted once, and has one gradient to compute.
            with split(self.backbone, sizes, passes):
                features, maps = encode(torch.cat(list(batches)))
            parts = zip(*(joined.split(sizes) for joined in (features, *maps)), strict=True)
            return [(own_features, own_maps) for own_features, *own_maps in parts]
        encodings = []
        for images, times in zip(batches, passes, strict=True):
            with counted(self.backbone, times):
                encodings.append(encode(images))
        return encodings
