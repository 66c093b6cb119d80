"""The predictor that a finished run keeps: its weights, and what is needed to rebuild it."""

import json
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from cba_lightning.config.components import Timm
from cba_lightning.config.targets import build
from cba_lightning.errors import UserError
from cba_lightning.files import atomic_file
from cba_lightning.models.backbones import Frozen, feature_size_of
from cba_lightning.models.classifier import Classifier
from cba_lightning.runs.migrations import check_format
from cba_lightning.runs.result import Result
from cba_lightning.stream.tasks import split_classes

FORMAT = 1


def save_predictor(path: Path, predictor: Classifier, result: Result, side: int) -> None:
    description = {
        "format": FORMAT,
        "classes": result.classes,
        "tasks": len(result.classes_per_task),
        "side": side,
        "backbone": result.config["backbone"],
        # Any other kind of head is rebuilt by the method that made it.
        "method": None if type(predictor.head) is nn.Linear else result.config["method"],
        "bf16": predictor.bf16,
        "view": predictor.view,
    }
    # Cloned, as safetensors refuses tensors that share memory.
    tensors = {
        name: tensor.cpu().contiguous().clone() for name, tensor in predictor.state_dict().items()
    }
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(tensors, {"cba_lightning": json.dumps(description)}))


def load_predictor(path: Path) -> tuple[Classifier, list[str], int]:
    """The predictor, its class names, and the side of its images."""
    if not path.is_file():
        raise UserError(f"{path.parent} has no {path.name}. Give the folder of a finished run.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["cba_lightning"])
        tensors = safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a predictor of cba-lightning: {error}") from error
    check_format(path, description["format"], FORMAT)

    classes, side, options = description["classes"], description["side"], description["backbone"]
    view = description.get("view", ())
    if options["_target_"] == Timm._target_:
        options["pretrained"] = False  # The file has the weights, so nothing is downloaded.
    with torch.random.fork_rng(devices=[]):
        backbone = build("backbone", options, kind=nn.Module, image_size=side)
        backbone = Frozen(backbone) if options.get("frozen") else backbone
        feature_size = feature_size_of(backbone, (3, side, side))
        if description["method"] is None:
            inputs = tensors["head.weight"].shape[1] if "blocks" in view else feature_size
            head = nn.Linear(inputs, len(classes), bias="head.bias" in tensors)
        else:
            tasks = split_classes(len(classes), description["tasks"])
            head = build("method", description["method"]).build_head(feature_size, tasks)
    predictor = Classifier(backbone, head, [0.0] * 3, [1.0] * 3, description["bf16"])
    try:
        predictor.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(
            f"{path} does not fit {options['_target_']} as it is now: {error}"
        ) from error
    return predictor.with_view(view), classes, side
