"""One step of each method, through `Trainer.fit`, against the authors' implementation."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from cba_lightning import compose
from cba_lightning.adaptor import BiasAdaptor
from cba_lightning.config.checks import check
from cba_lightning.config.targets import build as build_component
from cba_lightning.data.images import ImageSet
from cba_lightning.data.stream import StreamBatch, TaskData
from cba_lightning.data.tasks import split_classes
from cba_lightning.learner import Learner
from cba_lightning.memory.buffer import Buffer
from cba_lightning.methods.base import Context
from cba_lightning.models.classifier import Classifier
from tests.support import fit, shared

TASKS = split_classes(8, 4)
DRAWS = ("logit_replay", "replay", "outer_logit_replay", "outer_replay")
ADAPTOR = {"w1": "hidden.weight", "b1": "hidden.bias", "w2": "output.weight", "b2": "output.bias"}
tensor = partial(torch.tensor, dtype=torch.float64)


class Lookup(nn.Module):
    """The reference's inputs are features. Here an image is one pixel, which names its row."""

    def __init__(self, features):
        super().__init__()
        self.register_buffer("table", tensor(features))

    def forward(self, images):
        return self.table[(255 * images[:, 0, 0, 0]).round().long()]


def pixels(start, stop):
    return torch.arange(start, stop, dtype=torch.uint8).view(-1, 1, 1, 1)


def load(module, weights):
    module.load_state_dict({name: tensor(value) for name, value in weights.items()}, strict=False)


def assert_matches(actual, expected):
    torch.testing.assert_close(actual.detach(), tensor(expected), rtol=0, atol=1e-9)


def build(name, given):
    config = check(compose(f"method={name}"))
    draws = [given[role] for role in DRAWS if role in given]
    rows = [row for batch in [given["stream"], *draws] for row in batch["features"]]
    method = build_component("method", config.method)
    model = Classifier(Lookup(rows), method.build_head(7, TASKS), mean=[0.0], std=[1.0])
    context = Context(model, Buffer(40, (1, 1, 1)), TASKS, 7, lambda images, rng: images)
    adaptor = BiasAdaptor(8, width=6, lr=0.01) if config.cba.enabled else None
    optimizer = partial(build_component, "optimizer", config.optimizer)
    learner = Learner(method, context, optimizer, adaptor, log_every=1).double()

    if adaptor:
        load(adaptor, {ADAPTOR[key]: value for key, value in given["adaptor"].items()})
    load_networks(name, learner, given)
    fill(learner.buffer, draws)
    return learner


def load_networks(name, learner, given):
    method, head = learner.method, learner.model.head
    load(head, given["head"])
    for role in ("stable", "plastic", "previous"):
        if f"{role}_head" in given:
            load(getattr(method, role).network.head, given[f"{role}_head"])
    if correction := given.get("previous_correction"):
        previous = method.previous.network.head
        previous.correct(correction["classes"], correction["scale"], correction["shift"])
    if name == "lucir":
        load(head, {f"rows.{task.index}": given["head"]["weight"][task.new] for task in TASKS})
        method.previous.network.backbone.table[:5] = tensor(given["previous_features"])
        # The reference's rows are given as they stand after the task's start.
        method.start_task = lambda data, rng: None


def fill(buffer, draws):
    """Hold the reference's draws, five slots each, and hand them out in turn."""
    buffer.filled = buffer.offered = 5 * len(draws)
    buffer.images[: buffer.filled] = pixels(5, 5 + buffer.filled)
    slots = np.arange(buffer.filled).reshape(-1, 5)
    for draw, where in zip(draws, slots, strict=True):
        for key in draw.keys() - {"features"}:
            field = getattr(buffer, key.removeprefix("stored_"))
            field[where] = torch.tensor(draw[key], dtype=field.dtype)
    script = iter(slots)
    buffer.sample = lambda count, rng: next(script)


@pytest.mark.parametrize(
    "name",
    [
        "er",
        "der",
        "clser",
        "er_cba",
        "der_cba",
        "clser_cba",
        "er_ace",
        "ssil",
        "icarl",
        "bic",
        "lucir",
    ],
)
def test_step_matches_the_reference(name):
    reference = json.loads(shared("reference/steps.json").read_text())[name]
    given, expected = reference["given"], reference["expected"]
    learner = build(name, given)
    held = len(learner.buffer)
    images = ImageSet.of(pixels(0, 5), np.array(given["stream"]["labels"]))
    data = TaskData(TASKS[2], images, images[:0])
    fit(learner, [StreamBatch(data, images, np.array([], dtype=int), 100, 0, False, 5)])

    assert learner.history.rows[0]["loss/total"] == pytest.approx(expected["loss"], abs=1e-9)
    for key, value in expected["head"].items():
        assert_matches(getattr(learner.model.head, key), value)
    for key, value in expected.get("adaptor", {}).items():
        weight = learner.adaptor.get_parameter(ADAPTOR[key])
        assert_matches(weight, value)
        assert_matches(weight.grad, expected["adaptor_gradient"][key])
    for key in expected.keys() & {"stored_logits", "stored_raw_logits"}:
        field = getattr(learner.buffer, key.removeprefix("stored_"))
        assert_matches(field[held : held + 5], expected[key])
