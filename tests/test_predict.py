import csv
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from cba_lightning import UserError, load_classifier, predict
from tests.support import COLOURS, command, train, write_colour_classes


@pytest.fixture
def result(tiny):
    return train(*tiny, "method=der_cba", "optimizer.lr=0.003")


@pytest.mark.slow
def test_command_gives_the_runs_accuracy(result, colours):
    done = command(result.folder, colours / "test", module="cba_lightning.predict")
    rows = list(csv.DictReader(done.stdout.splitlines()))
    right = [row["class"] == Path(row["file"]).parent.name for row in rows]
    assert len(rows) == 24
    assert 0 < result.acc < 100
    assert 100 * sum(right) / 24 == pytest.approx(result.acc)


def test_classifier_needs_only_its_file_and_has_no_adaptor(result, colours):
    Path("elsewhere").mkdir()
    shutil.copy(result.folder / "predictor.safetensors", "elsewhere")
    classifier, file = load_classifier("elsewhere"), colours / "test/red/0.png"
    assert not classifier.training
    assert {name.split(".")[1] for name in classifier.state_dict()} == {
        "backbone",
        "head",
        "mean",
        "std",
    }
    with Image.open(file) as image:
        assert torch.equal(classifier.preprocess([image]), classifier.preprocess([file]))


def test_names_stay_text(tiny, tmp_path):
    names = dict(zip(["=1+1", 'a,"b"'], COLOURS.values(), strict=False))
    root = write_colour_classes(tmp_path / "odd", names)
    result = train(*tiny, f"data.root='{root}'", "stream.tasks=1", "stream.epochs=5")
    predict.main([str(result.folder), str(root / "test"), "-o", "out.csv"])
    with open("out.csv", newline="") as file:
        assert [row["class"] for row in csv.DictReader(file)] == ["'=1+1"] * 4 + ['a,"b"'] * 4


def test_an_unreadable_image_is_named_and_the_others_are_kept(result, colours, capsys):
    Path("broken.jpg").touch()
    with pytest.raises(SystemExit, match=r"No row for broken\.jpg"):
        predict.main([str(result.folder), "broken.jpg", str(colours / "test/red")])
    assert len(capsys.readouterr().out.splitlines()) == 1 + 4


def test_a_folder_without_a_whole_predictor_is_refused(result):
    with pytest.raises(UserError, match="Give the folder of a finished run"):
        load_classifier("runs")
    file = result.folder / "predictor.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(UserError, match="is not a predictor"):
        load_classifier(result.folder)
