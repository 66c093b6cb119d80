"""Every method's step, beside the bare loop on the passes that the step counts."""

from collections.abc import Iterator
from pathlib import Path

import timm

from cba_lightning.config.store import options
from cba_lightning.models.channels_last import to_channels_last
from experiments.benchmarks.bare_loop import BareLoop, resnet18
from experiments.benchmarks.plain_loop import PERIOD
from experiments.benchmarks.record import Row
from experiments.benchmarks.steps import CPU, time_steps
from experiments.tiny_runs import VIT_METHODS, with_method


def rows(scratch: Path, tiny: bool) -> Iterator[Row]:
    width, side, steps = (2, 8, 1) if tiny else (20, 16, PERIOD)
    # Joint training has no second task, and its step is that of `sgd`.
    for name in (name for name in options("method") if name != "joint"):
        settings = with_method(name, f"backbone.width={width}", "feature_cache_gb=0")
        network = to_channels_last(resnet18(CPU, width))
        if name in VIT_METHODS:
            shape = {"patch_size": 2, "embed_dim": 8 * width, "num_heads": 2, "depth": 6}
            settings += tuple(f"++backbone.{key}={value}" for key, value in shape.items())
            network = timm.create_model("vit_tiny_patch16_224", img_size=side, **shape)
            # As with prompts, the gradient passes through frozen blocks to a token.
            network.requires_grad_(False).cls_token.requires_grad_()
        turns = time_steps(BareLoop(network, side), steps, 10, *settings, "wandb.mode=disabled")
        yield turns.row(f"`{name}`", f"width {width}, {side} px")
