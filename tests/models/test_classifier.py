"""The two short cuts, joined passes and folded BatchNorm, against the long way."""

import copy

import pytest
import torch
from torch import nn

from cba_lightning.models.backbones import Frozen
from cba_lightning.models.batchnorm import counted, frozen_statistics
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.convnet import ConvNet
from cba_lightning.models.resnet import ResNet

BACKBONES = {
    "resnet18": lambda: ResNet(18, width=2),
    "resnet50": lambda: ResNet(50, width=2),
    "convnet": lambda: ConvNet(4),
}


def classifier(backbone):
    return Classifier(backbone, nn.Identity(), [0.5] * 3, [0.25] * 3).double()


def pixels(count, side=16):
    return torch.randint(256, (count, 3, side, side), dtype=torch.uint8)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize(
    ("shapes", "passes_made"),
    [([(5, 16), (3, 16), (4, 16)], 1), ([(5, 16), (1, 16), (4, 16)], 3), ([(3, 16), (3, 12)], 2)],
)
def test_joined_batches_are_as_if_they_came_alone(name, shapes, passes_made):
    joined = classifier(BACKBONES[name]())
    alone, calls = copy.deepcopy(joined), []
    joined.backbone.register_forward_hook(lambda *_: calls.append(1))
    batches, passes = [pixels(*shape) for shape in shapes], [1, 2, 1][: len(shapes)]
    expected = []
    for images, times in zip(batches, passes, strict=True):
        with counted(alone, times):
            expected.append(alone.features(images))
    actual = [features for features, _ in joined.encode_apart(batches, passes)]
    assert len(calls) == passes_made

    weights = torch.randn_like(torch.cat(expected))
    for features in (actual, expected):
        (torch.cat(features) * weights).sum().backward()
    close = {"rtol": 1e-7, "atol": 1e-9}
    torch.testing.assert_close(actual, expected, **close)
    torch.testing.assert_close(joined.state_dict(), alone.state_dict(), **close)
    gradients = ([weight.grad for weight in model.parameters()] for model in (joined, alone))
    torch.testing.assert_close(*gradients, **close)
    # The split ends with the pass.
    torch.testing.assert_close(joined(batches[0]), alone(batches[0]), **close)


def test_frozen_statistics_hold_in_a_joined_pass():
    model = classifier(ConvNet(4))
    before = copy.deepcopy(model.state_dict())
    with frozen_statistics(model):
        model.encode_apart([pixels(3), pixels(4)], [1, 1])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_other_backbones_get_a_pass_for_each_batch():
    model = classifier(nn.Sequential(nn.BatchNorm2d(3), nn.Flatten()))
    for features, _ in model.encode_apart([pixels(3) // 4, pixels(4)], [1, 1]):
        assert features.mean().abs() < 1e-12


@pytest.mark.parametrize("build", [*BACKBONES.values(), lambda: ResNet(18, width=16)])
def test_folding_keeps_the_features_and_the_original(build):
    model = classifier(build())
    for weight in model.parameters():
        if weight.ndim == 1:
            nn.init.uniform_(weight, 0.5, 1.5)
    model(pixels(8, 32))
    images, before = pixels(3, 32), copy.deepcopy(model.state_dict())
    folded = model.folded()
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in folded.modules())
    torch.testing.assert_close(folded(images), model.snapshot()(images), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


def test_folded_bf16_stays_within_its_rounding():
    model, images = classifier(ResNet(18, width=4)).float(), pixels(4)
    model(pixels(8))
    exact = model.snapshot()(images)
    model.bf16 = True
    assert 0 < (model.folded()(images) - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize(("wrap", "passed"), [(nn.Sequential, 2), (Frozen, 1)])
def test_a_single_image_is_doubled_only_for_layers_that_train(wrap, passed):
    model, sizes = classifier(wrap(ResNet(18, width=2))).train(), []
    model.backbone.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    assert len(model.features(pixels(1, side=8))) == 1
    assert sizes == [passed]
