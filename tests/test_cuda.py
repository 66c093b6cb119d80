"""The same code on a GPU."""

import pytest
import torch

from cba_lightning import load_classifier
from tests.support import METHODS, confusion_of, signal_after, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", METHODS)
def test_first_losses_are_those_of_the_cpu(tiny, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    cpu, cuda = (
        train(*tiny, f"method={name}", f"device={device}", f"out={device}")
        for device in ("cpu", "cuda")
    )
    assert cuda.environment["device"] == torch.cuda.get_device_name()
    losses = [[row["loss/total"] for row in result.curves[:5]] for result in (cuda, cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_bf16_run_with_a_readout_resumes_and_exports(tiny, colours, monkeypatch):
    settings = (*tiny, "device=cuda", "precision=bf16", "eval.predict=average+nearest_mean")
    signal_after(monkeypatch, [7])
    with pytest.raises(SystemExit):
        train(*settings, "method=der_cba", "buffer=60")
    result = train(*settings, "method=der_cba", "buffer=60")
    classifier = load_classifier(result.folder).cuda()
    assert confusion_of(classifier, colours) == result.diagnostics["confusion_matrix"]
    assert result.acc == 100
