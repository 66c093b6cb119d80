"""Calibration, forward transfer and FLOPs, against slow and obvious forms."""

import numpy as np
import pytest
from lightning import Callback
from torch import nn

from cba_lightning import load_classifier
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.flops import flops_per_image
from cba_lightning.models.winograd import Conv3x3
from tests.support import assembled, dataset_of, outcome, signal_after, train


def test_calibration_error_is_the_gap_between_confidence_and_accuracy_in_15_bins(tiny):
    result = train(*tiny, "optimizer.lr=0.003")
    images, labels = dataset_of(*tiny).test.load()
    confidence, predicted = load_classifier(result.folder)(images).softmax(dim=1).max(dim=1)
    gaps, bins = confidence - (predicted == labels).float(), (15 * confidence).floor().clamp(max=14)
    expected = sum(gaps[bins == n].sum().abs() for n in range(15)) / len(gaps)
    assert 0 < result.acc < 100
    assert result.ece == pytest.approx(100 * float(expected), abs=1e-3)


def test_forward_transfer_is_the_gain_on_each_task_before_it_is_learned(tiny, monkeypatch):
    learner, data = assembled(*tiny)
    networks = [learner.model.snapshot()]

    class Copying(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            networks.extend([module.learner.model.snapshot()] * batch.ends_task)

    def accuracies(network, task):
        images, labels = data.test.of_classes(task.classes).load()
        logits = network(images)
        said = logits.argmax(dim=1), logits[:, task.new].argmax(dim=1) + task.classes.start
        return np.array([100 * float((one == labels).float().mean()) for one in said])

    plain = train(*tiny, callbacks=Copying())
    gains = [accuracies(networks[t.index], t) - accuracies(networks[0], t) for t in data.tasks[1:]]
    result = train(*tiny, "eval.forward_transfer=true")
    assert np.any(gains)
    assert [result.fwt, result.task_il_fwt] == pytest.approx(np.mean(gains, axis=0))
    assert (plain.fwt, plain.weights_sha256) == (None, result.weights_sha256)
    signal_after(monkeypatch, [6])
    with pytest.raises(SystemExit):
        train(*tiny, "eval.forward_transfer=true", "out=broken")
    assert outcome(train(*tiny, "eval.forward_transfer=true", "out=broken")) == outcome(result)


def test_flops_are_those_of_the_plain_convolution_whatever_computes_it():
    backbone = nn.Sequential(Conv3x3(3, 128), Conv3x3(128, 128), nn.Flatten())
    first, second = (2 * 9 * channels * 128 * 8 * 8 for channels in (3, 128))
    found = flops_per_image(Classifier(backbone, nn.Identity(), [0], [1]), (3, 8, 8))
    # The images need no gradient.
    assert found == {"forward": first + second, "backward": first + 2 * second}
    assert all(weight.grad is None for weight in backbone.parameters())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_runs_flops_follow_its_passes(tiny, frozen):
    cost = train(*tiny, "method=clser", f"backbone.frozen={frozen}", "eval.every=0").cost
    first, second = 2 * 9 * 3 * 4 * 64, 2 * 9 * 4 * 8 * 64
    backward = 0 if frozen else 116 * (first + 2 * second)
    assert cost["flops"] == (116 + 2 * 56) * (first + second) + backward
