"""A frozen backbone on a CPU encodes each image once."""

import pytest
import torch

from cba_lightning.models.convnet import ConvNet
from cba_lightning.models.feature_memo import FeatureMemo
from tests.support import outcome, signal_after, train

TRAIN, TEST, SIZING = 60, 24, 2
AT_THE_END = 1 + 2 * 8  # One image for the FLOPs, and eight to compare the saved predictor on.


@pytest.fixture
def encoded():
    sizes = []

    def note(module, inputs):
        if isinstance(module, ConvNet):
            sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield sizes


@pytest.fixture
def frozen(tiny):
    return (*(one for one in tiny if "augment" not in one), "backbone.frozen=true")


def test_without_augmentation_a_run_is_one_pass_over_the_data(frozen, encoded):
    train(*frozen, "method=der_cba", "augment=none")
    assert sum(encoded) == TRAIN + TEST + SIZING + AT_THE_END


def test_with_augmentation_each_test_image_is_still_encoded_once(frozen, encoded):
    result = train(*frozen, "method=er")
    assert sum(encoded) == result.cost["forward"] + TEST + SIZING + AT_THE_END


@pytest.mark.parametrize(
    "settings", ["method=clser_cba", "eval.predict=average+batchnorm+mirror+nearest_mean"]
)
def test_the_result_is_that_of_encoding_every_time(frozen, monkeypatch, settings):
    remembered = train(*frozen, "augment=none", settings)
    monkeypatch.setattr(FeatureMemo, "features", lambda _, network, images: network(images))
    plain = train(*frozen, "augment=none", settings, "out=plain")
    assert remembered.accuracy_matrix == plain.accuracy_matrix
    assert remembered.anytime == plain.anytime
    assert remembered.curves == [pytest.approx(row, rel=1e-4, abs=1e-6) for row in plain.curves]


def test_a_resume_is_exact_and_encodes_nothing_again(frozen, encoded, monkeypatch):
    unbroken = train(*frozen, "augment=none", "out=unbroken")
    encoded.clear()
    signal_after(monkeypatch, [7])
    with pytest.raises(SystemExit):
        train(*frozen, "augment=none")
    assert outcome(train(*frozen, "augment=none")) == outcome(unbroken)
    assert sum(encoded) == TRAIN + TEST + 2 * SIZING + AT_THE_END


def test_it_follows_the_network_and_keeps_to_its_capacity():
    memo, network = FeatureMemo(), ConvNet(2).requires_grad_(False).eval()
    memo.capacities["training"], images = 3, torch.randn(5, 3, 8, 8)
    torch.testing.assert_close(memo.features(network, images), network(images))
    assert len(memo.state_dict()["training"][0]) == 3
    network[1].running_mean += 1
    torch.testing.assert_close(memo.features(network, images), network(images))
    assert memo.features(network.requires_grad_(), images).requires_grad
