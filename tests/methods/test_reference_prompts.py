"""One update of each prompt method against the authors' implementation."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer

from cba_lightning import Learner, Task
from cba_lightning.methods.dualprompt import DualPrompt
from cba_lightning.methods.flyprompt import FlyPrompt
from cba_lightning.methods.l2p import L2P
from cba_lightning.methods.mvp import MVP
from cba_lightning.methods.singleprompt import SinglePrompt

REFERENCE = json.loads(Path(__file__).with_name("pretrained_steps.json").read_text())
tensor = partial(torch.tensor, dtype=torch.float64)
assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-9, check_dtype=False)


def method_for(name, case):
    """The method, with the sizes that the case's tensors have."""
    shapes = {key: tensor(value).shape for key, value in (case["weights"] | case["state"]).items()}
    settings = {key: value for key, value in case["settings"].items() if key != "mask"}
    if name.startswith("l2p"):
        return L2P(*shapes["prompts"][:2], **settings)
    if name == "singleprompt":
        return SinglePrompt(blocks=shapes["prefixes"][0], length=shapes["prefixes"][2])
    experts, blocks, length, _ = shapes["experts"]
    if name == "flyprompt":
        columns, ridge = shapes["gram"][0], settings["ridge"]
        return FlyPrompt(experts, blocks=blocks, length=length, columns=columns, ridge=ridge)
    kind = {"dualprompt": DualPrompt, "mvp": MVP}[name]
    return kind(*shapes["general"][:2], experts, blocks, length, **settings)


def find(learner, name):
    """The learner's tensor that the reference calls by this name."""
    state = learner.state_dict(keep_vars=True)
    owners = ("model", "model.backbone", "model.head", "method")
    (found,) = (state[f"{owner}.{name}"] for owner in owners if f"{owner}.{name}" in state)
    return found


@torch.no_grad()
def scores(learner):
    predictor = learner.method.predictor().snapshot()
    found = predictor(tensor(REFERENCE["test_images"]))[:, : REFERENCE["seen"]]
    return found.exp() if isinstance(learner.method, FlyPrompt) else found


@pytest.mark.parametrize("name", REFERENCE["cases"])
def test_one_update(name):
    case, images = REFERENCE["cases"][name], torch.tensor(REFERENCE["images"], dtype=torch.uint8)
    expected, classes = case["expected"], len(case["weights"]["head.weight"])
    vit = VisionTransformer(num_classes=0, **REFERENCE["vit"]["arguments"]).double()
    vit.load_state_dict({key: tensor(value) for key, value in REFERENCE["vit"]["weights"].items()})
    learner = Learner(
        method_for(name, case),
        vit.requires_grad_(False),
        classes=classes,
        image_shape=images.shape[1:],
        buffer=0,
        mask=case["settings"]["mask"],
        normalization=([0.5] * 3, [0.5] * 3),
        stream_length=1000,
    ).double()
    for key, value in (case["weights"] | case["state"]).items():
        find(learner, key).data.copy_(tensor(value))
    learner.mask.seen[: REFERENCE["seen"]] = learner.method.seen[: REFERENCE["seen"]] = True
    if "expert" in case["settings"]:
        learner.model.backbone.current = case["settings"]["expert"]
    assert len(learner.trained) == len(case["weights"])
    assert_close(scores(learner), tensor(expected["scores_before"]))

    labels, task = torch.tensor(REFERENCE["labels"]), Task(0, range(classes))
    logged = learner.learn(images, labels, task, torch.optim.Adam(learner.trained, lr=0.005))
    assert_close(dict(logged)["loss/total"], tensor(expected["loss"]))
    for key, gradient in expected["gradients"].items():
        assert_close(find(learner, key).grad, tensor(gradient))
    for key, value in expected["state"].items():
        assert_close(find(learner, key), tensor(value))
    assert_close(scores(learner), tensor(expected["scores_after"]))
