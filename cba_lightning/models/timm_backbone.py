"""Any model of timm, without its classifier."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.errors import UserError, suggest
from cba_lightning.models.transformers_vit import download_vit

_LOCAL_DIR = "local-dir:"


class TimmBackbone(nn.Module):
    """A model of timm that maps images to features.

    Args:
        model: Its name in timm, or "local-dir:" and the path of a folder that holds it.
        pretrained: Whether to start from the published weights, and use their normalisation.
        image_size: The side of the images that it is given.
        input_size: A side to which it resizes them first.
        transformers_weights: A repository on the Hugging Face Hub that has this ViT's published
            weights in the layout of the transformers library. They are loaded in place of timm's.
        last_blocks: For a ViT, the number of final blocks whose class tokens make up the features,
            followed by the mean of the last block's patch tokens. DINO's linear probe reads these.
        **options: Further arguments for `timm.create_model`.
    """

    def __init__(
        self,
        model: str,
        pretrained: bool,
        image_size: int,
        input_size: int | None = None,
        transformers_weights: str | None = None,
        last_blocks: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.input_size, self.last_blocks = input_size, last_blocks
        # Transformers are built for one input size; timm resamples their position embeddings.
        sized = {"img_size": input_size or image_size} if _has_fixed_size(model) else {}
        arguments: dict[str, Any] = sized | options
        if pretrained and transformers_weights:
            source = {"state_dict": download_vit(transformers_weights), "custom_load": False}
            arguments["pretrained_cfg_overlay"] = source
        self.network = _timm().create_model(model, pretrained, num_classes=0, **arguments)
        if last_blocks is not None:
            _check_last_blocks(self.network, last_blocks)
        stages = getattr(self.network, "feature_info", [])
        self.stage_names = [f"network.{stage['module']}" for stage in stages]
        published = self.network.pretrained_cfg
        self.normalization = (published["mean"], published["std"]) if pretrained else None

    def forward(self, images: Tensor) -> Tensor:
        if self.last_blocks is None:
            return self.network(self.resized(images))
        blocks = self.network.forward_intermediates(
            self.resized(images),
            indices=self.last_blocks,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        patches, _ = blocks[-1]
        return torch.cat([*(prefix[:, 0] for _, prefix in blocks), patches.mean(dim=1)], dim=1)

    def resized(self, images: Tensor) -> Tensor:
        """The images at the size for which the model was built."""
        if self.input_size is None:
            return images
        return F.interpolate(images, self.input_size, mode="bilinear", antialias=True)


def _check_last_blocks(network: Any, count: Any) -> None:
    if not isinstance(network, _timm().models.VisionTransformer) or network.cls_token is None:
        raise UserError("backbone.last_blocks needs a plain ViT that has a class token.")
    if type(count) is not int or not 1 <= count <= len(network.blocks):
        raise UserError(f"backbone.last_blocks={count} must be from 1 to {len(network.blocks)}.")


def size_in_whole_patches(model: str, side: int, patch_size: Any = None) -> int:
    """Round `side` up to a multiple of the model's patch size, so that no pixel is left out."""
    patch = patch_size or _patch_size(model)
    patch = patch if isinstance(patch, int) else patch[0]
    return side + -side % patch


@cache
def _patch_size(model: str) -> Any:
    if not _has_fixed_size(model):
        return 1
    try:
        with torch.device("meta"):  # No weights are made, and no random number is drawn.
            network = _timm().create_model(model, num_classes=0)
    except (RuntimeError, NotImplementedError):  # Its constructor reads a tensor.
        with torch.random.fork_rng(devices=[]):
            network = _timm().create_model(model, num_classes=0)
    convolution = getattr(getattr(network, "patch_embed", None), "proj", None)
    tiles = isinstance(convolution, nn.Conv2d) and convolution.kernel_size == convolution.stride
    return convolution.stride if convolution and tiles else 1


def without_files(options: dict[str, Any]) -> dict[str, Any]:
    """Settings that build the same network, and read no weights."""
    sources = ("checkpoint_path", "pretrained_cfg_overlay", "cache_dir")
    options = {key: value for key, value in options.items() if key not in sources}
    if options["model"].startswith(_LOCAL_DIR):
        file = Path(options["model"].removeprefix(_LOCAL_DIR), "config.json")
        described = json.loads(file.read_bytes())
        model, config = described["architecture"], described.get("pretrained_cfg", described)
        options = {**described.get("model_args", {}), **options, "model": model}
        options.pop("num_classes", None)
        if _has_fixed_size(model):  # It was built for its own size, and not for the images'.
            options.setdefault("img_size", config["input_size"][-1])
    return options | {"pretrained": False}


def _has_fixed_size(model: str) -> bool:
    timm = _timm()
    if ":" in model:  # It comes from the hub or from disk.
        return False
    if not timm.is_model(model):
        raise UserError(
            f"backbone.name={model} is not in timm. {suggest(model, timm.list_models())}"
        )
    try:
        return bool(getattr(timm.get_pretrained_cfg(model), "fixed_input_size", False))
    except RuntimeError as error:
        raise UserError(f"backbone.name={model}: {error}") from error


def _timm() -> Any:
    import timm  # Importing it takes a second, and most runs do not need it.

    return timm
