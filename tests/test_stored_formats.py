"""Files that earlier versions wrote. Never regenerate them: add a folder for each new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from cba_lightning import load_classifier, load_result
from cba_lightning.report.collect import collect
from tests.support import dataset_of, train

FORMATS = Path(__file__).with_name("formats")
SETTINGS = (
    *("data=digits", "method=der_cba", "backbone.width=2", "buffer=20", "cba.width=8"),
    *("stream.batch_size=40", "eval.readouts=[average]", "precision=fp32"),
    *("device=cpu", "wandb.mode=disabled"),
)
every_format = pytest.mark.parametrize("stored", sorted(FORMATS.iterdir()), ids=lambda p: p.name)


@every_format
def test_result_opens_whole_and_its_command_still_finds_it(stored):
    shutil.copytree(stored / "finished", "runs")
    (folder,) = Path("runs").iterdir()
    assert vars(load_result(folder)) == json.loads((folder / "result.json").read_text())
    assert train(*SETTINGS) == load_result(folder)


@every_format
def test_predictor_gives_the_stored_predictions(stored):
    (folder,) = (stored / "finished").iterdir()
    images, labels = dataset_of("data=digits").test.load()
    predicted = load_classifier(folder)(images).argmax(dim=1)
    confusion = torch.bincount(10 * labels + predicted, minlength=100).view(10, 10)
    assert confusion.tolist() == load_result(folder).diagnostics["confusion_matrix"]


@every_format
def test_checkpoint_resumes_to_the_stored_result(stored, caplog):
    caplog.set_level("INFO", "cba_lightning")
    shutil.copytree(stored / "stopped", "runs")
    assert [problem.state for problem in collect([Path("runs")])[1]] == ["unfinished"]
    resumed, expected = train(*SETTINGS), load_result(next((stored / "finished").iterdir()))
    assert "Resuming" in caplog.text
    losses = [[row["loss/total"] for row in result.curves] for result in (resumed, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
