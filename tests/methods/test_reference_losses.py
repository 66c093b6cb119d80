"""The later rivals' losses, and their gradients, against the authors' implementations."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from cba_lightning import Batch, Output, Task
from cba_lightning.methods.mkd import MKD
from cba_lightning.methods.mose import MOSE
from cba_lightning.methods.ocm import OCM
from cba_lightning.methods.onpro import OnPro
from cba_lightning.methods.pcr import PCR
from cba_lightning.methods.scr import SCR

REFERENCE = json.loads(Path(__file__).with_name("reference_losses.json").read_text())
del REFERENCE["source"]


class Giving(nn.Module):
    """Stands for a layer whose outputs the reference gives: each of them in turn."""

    def __init__(self, *outputs):
        super().__init__()
        self.outputs = iter(outputs)

    def forward(self, ignored):
        return next(self.outputs)


def output(labels, features=None, logits=None, stages=(), split=None, sizes=(), **extras):
    blank = torch.zeros(len(labels), 1, dtype=torch.float64)
    features, logits = (blank if one is None else one for one in (features, logits))
    batch = Batch(blank, labels, extras, split, sizes=sizes)
    return Output(batch, features, logits, logits, stages)


def pcr(given):
    head = PCR().build_head(7, [Task(0, range(8))])
    logits = torch.func.functional_call(head, {"weight": given["weight"]}, given["features"])
    rows = output(given["labels"], logits=logits)
    return PCR().loss({"stream": rows[:6], "replay": rows[6:]})


def scr(given):
    method, rows = SCR(), output(given["labels"], given["projections"])
    method.projection = nn.Identity()
    return method.loss({"plain": rows[:6], "view": rows[6:]})


def mkd(given):
    labels, teacher = given["labels"], given["teacher_logits"]
    view = output(labels, logits=given["augmented_logits"], teacher_logits=teacher)
    return MKD().loss({"view": view, "plain": output(labels, logits=given["plain_logits"])})


def mose(given):
    method, labels = MOSE(), given["labels"]
    method.branches = nn.ModuleList(Giving(given[f"features_{n}"]) for n in (1, 2, 3))
    method.heads = nn.ModuleList(Giving(given[f"logits_{n}"]) for n in (1, 2, 3))
    method.projections = nn.ModuleList(Giving(given[f"projections_{n}"]) for n in (1, 2, 3, 4))
    method.student = lambda features: features @ given["student_weight"].T + given["student_bias"]
    allowed = torch.isin(torch.arange(8), given.get("new_classes", torch.arange(8)))
    rows = output(
        labels,
        given["features_4"],
        given["logits_4"],
        stages=[None] * 4,
        split=given.get("n_rows", len(labels)),
        allowed=allowed.expand(len(labels), -1),
    )
    return method.loss({"rows": rows})


def joined_rows(given, replay_numbers):
    """Three images in two variants, and their views; of the stream, and of the draw if any."""
    parts = [part for part in ("stream", "replay") if f"{part}_features" in given]
    numbers = torch.cat([given["stream_labels"].double(), replay_numbers]).view(-1, 3).repeat(1, 4)
    variants = torch.tensor([0.0, 1, 0, 1]).repeat_interleave(3).repeat(len(parts))
    return output(
        torch.cat([given[f"{part}_labels"].repeat(4) for part in parts]),
        torch.cat([given[f"{part}_features"] for part in parts]),
        sizes=(12, 12 * (len(parts) - 1)),
        tags=torch.stack([numbers.flatten(), variants], dim=1),
        offset=torch.tensor([given[f"{part}_offset"] for part in parts]).repeat_interleave(12),
    )


def ocm(given):
    method, is_later = OCM(later_scale=0.5), "replay_labels" in given
    method.task = Task(2, range(given["old_classes"], 6)) if is_later else Task(0, range(2))
    method.projection = Giving(given["stream_projections"], given.get("replay_projections"))
    if not is_later:
        view = output(given["stream_labels"], logits=given["logits"])
        return method.loss({"rows": joined_rows(given, torch.empty(0)), "ce": view})
    view = output(
        given["replay_labels"],
        logits=given["logits"],
        previous_points=given["previous_projections"].view(2, 3, -1).transpose(0, 1),
        previous_logits=given["previous_logits"],
    )
    return method.loss({"rows": joined_rows(given, given["replay_labels"]), "ce": view})


def onpro(given):
    method = OnPro(later_scale=given["scale"])
    method.task, method.variants = Task(2, range(4, 6)), 2
    method.projection = Giving(*(given[f"{n}_projections"] for n in ("stream", "replay", "draw")))
    labels, partners = given["replay_labels"], given["partner_labels"]
    weights = given["partner_weights"]
    return method.loss(
        {
            "rows": joined_rows(given, (1 - weights) * labels + weights * partners),
            "ce": output(labels, logits=given["logits"], partners=partners, weights=weights),
            "draw": output(given["draw_labels"].repeat(2)),
        }
    )


def as_input(value):
    if not isinstance(value, list):
        return value
    if not torch.tensor(value).is_floating_point():
        return torch.tensor(value)
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("case", REFERENCE)
def test_the_loss_its_terms_and_its_gradients_are_the_authors(case):
    given = {name: as_input(value) for name, value in REFERENCE[case]["given"].items()}
    expected = REFERENCE[case]["expected"]
    terms = globals()[case.removesuffix("_task0")](given)
    loss, norms = sum(terms.values()), expected["gradient_norms"]
    gradients = torch.autograd.grad(loss, [given[name] for name in norms], materialize_grads=True)
    exactly = {"rel": 0, "abs": 1e-9}
    if expected["terms"]:
        found = {name: term.item() for name, term in terms.items()}
        assert found == pytest.approx(expected["terms"], **exactly)
    assert loss.item() == pytest.approx(expected["loss"], **exactly)
    assert [one.norm().item() for one in gradients] == pytest.approx([*norms.values()], **exactly)
