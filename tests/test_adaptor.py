import copy
import inspect
import re
import textwrap

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cba_lightning import Adaptor, BiasAdaptor
from cba_lightning.adaptor import gradient_alignment
from tests.support import ROOT, assembled, assert_same_state, copied_state, fit


@pytest.fixture
def problem():
    torch.manual_seed(0)
    adaptor, head = BiasAdaptor(5, width=4, lr=0.0).double(), nn.Linear(6, 5).double()
    features, labels = torch.randn(2, 9, 6).double(), torch.randint(5, (2, 9))

    def train_loss(head):
        return F.cross_entropy(adaptor(head(features[0])), labels[0])

    def buffer_loss(head):
        return F.cross_entropy(head(features[1]), labels[1])

    return adaptor, head, train_loss, buffer_loss


def test_gradient_matches_finite_differences(problem):
    adaptor, head, train_loss, buffer_loss = problem

    def after_a_real_step():
        stepped = copy.deepcopy(head)
        train_loss(stepped).backward()
        torch.optim.SGD(stepped.parameters(), adaptor.virtual_lr).step()
        return buffer_loss(stepped).item()

    assert adaptor.outer_step(head, train_loss, buffer_loss) == pytest.approx(after_a_real_step())
    for weight in adaptor.parameters():
        assert weight.grad.abs().max() > 1e-5
        for value, gradient in zip(weight.view(-1), weight.grad.view(-1), strict=True):
            value += 1e-5
            above = after_a_real_step()
            value -= 2e-5
            below = after_a_real_step()
            value += 1e-5
            assert gradient.item() == pytest.approx((above - below) / 2e-5, abs=1e-9)


def test_outer_step_leaves_the_head_alone(problem):
    adaptor, head, train_loss, buffer_loss = problem
    before = copied_state(head)
    adaptor.outer_step(head, train_loss, buffer_loss)
    assert_same_state(head, before)
    assert all(weight.grad is None for weight in head.parameters())


def test_offset_is_a_constant_to_the_classifier():
    adaptor, logits = BiasAdaptor(5), torch.randn(3, 5, requires_grad=True)
    upstream = torch.randn(3, 5)
    adaptor(logits).backward(upstream)
    assert torch.equal(logits.grad, upstream)
    assert all(weight.grad is None for weight in adaptor.parameters())


def test_adams_state_follows_the_weights(problem):
    adaptor, head, train_loss, buffer_loss = problem
    adaptor.outer_step(head, train_loss, buffer_loss)
    loaded = BiasAdaptor(5, width=4)
    loaded.load_state_dict(adaptor.state_dict())
    averages = [state["exp_avg"] for state in loaded.to("meta").optimizer.state.values()]
    assert [average.device.type for average in averages] == ["meta"] * 4


def test_alignment_is_that_of_the_two_gradients(problem):
    _, head, *losses = problem
    train, buffer = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss(head), [*head.parameters()])])
        for loss in losses
    )
    inner_product, cosine = gradient_alignment(head, *losses)
    assert inner_product.item() == pytest.approx((train * buffer).sum().item())
    assert cosine.item() == pytest.approx((inner_product / train.norm() / buffer.norm()).item())


@pytest.mark.parametrize("name", ["er_cba", "der_cba"])
def test_shared_features_equal_a_copy_of_the_whole_network(tiny, name, monkeypatch):
    settings = (*tiny, f"method={name}", "backbone=resnet18", "data.size=16")
    learner, data = assembled(*settings)
    batches = list(data.stream)
    fit(learner.double(), batches[:5])
    model, adaptor = copy.deepcopy(learner.model), copy.deepcopy(learner.adaptor)
    used = {}
    for hook in ("batches", "outer_batches"):
        real = getattr(learner.method, hook)
        monkeypatch.setattr(
            learner.method, hook, lambda step, h=hook, f=real: used.setdefault(h, f(step))
        )
    fit(learner, batches[5:6])

    def loss(network, batches, adapt, stored, weights):
        total = 0
        for role, batch in batches.items():
            logits = adapt(network(batch.images))
            if role == "logit_replay":
                total = total + weights.get(role, 1) * F.mse_loss(logits, batch.extras[stored])
            else:
                total = total + weights.get(role, 1) * F.cross_entropy(logits, batch.labels)
        return total

    inner = (used["batches"], adaptor, "logits", {"logit_replay": 0.2, "replay": 0.5})
    inner = inner if name == "der_cba" else (*inner[:3], {})
    virtual = copy.deepcopy(model)
    adaptor.requires_grad_(True)
    head = [virtual.head.weight, virtual.head.bias]
    gradients = torch.autograd.grad(loss(virtual, *inner), head, create_graph=True)
    weight, bias = (w - 0.03 * gradient for w, gradient in zip(head, gradients, strict=True))

    def stepped(images):
        return F.linear(virtual.features(images), weight, bias)

    adaptor.zero_grad()
    loss(stepped, used["outer_batches"], lambda logits: logits, "raw_logits", {}).backward()
    for ours, slow in zip(learner.adaptor.parameters(), adaptor.parameters(), strict=True):
        assert slow.grad.abs().max() > 1e-6
        torch.testing.assert_close(ours.grad, slow.grad, rtol=0, atol=1e-12)

    adaptor.optimizer.step()
    model.zero_grad()
    loss(model, *inner).backward()
    torch.optim.SGD(model.parameters(), 0.03).step()
    # The running statistics are in this state too: the outer draw must not have moved them.
    torch.testing.assert_close(learner.model.state_dict(), model.state_dict(), rtol=0, atol=1e-9)


def test_the_manual_quotes_the_source_as_it_is():
    quoted = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cba.md").read_text(), re.DOTALL)
    for lines, function in zip(quoted, (Adaptor.forward, Adaptor.outer_step), strict=True):
        assert textwrap.indent(lines, 8 * " ") in inspect.getsource(function)
