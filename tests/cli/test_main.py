import re
from pathlib import Path

import pytest
import yaml

from cba_lightning import load_result
from tests.support import METHODS, command

LIST_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def split_imports(stderr):
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", stderr, re.MULTILINE))
    assert "hydra" in imported
    return imported, [line for line in stderr.splitlines() if not line.startswith("import time:")]


def test_help_lists_the_choices_without_importing_torch():
    done = command("--help", env=LIST_IMPORTS)
    words = set(re.split(r"[\s,=]+", done.stdout))
    assert {*METHODS, "cifar100", "digits", "buffer", "stream.blur", "cba.period"} <= words
    assert "torch" not in split_imports(done.stderr)[0]


@pytest.mark.parametrize(
    "setting",
    ["stream.blur=0.3", "method=ER", "experiment=table7", "optimizer.lr=0", "trainer.devices=2"],
)
def test_a_refusal_is_one_line_before_torch_is_imported(setting):
    imported, lines = split_imports(command(setting, env=LIST_IMPORTS, status=1).stderr)
    (line,) = lines
    assert line.startswith("Error: ")
    assert setting.partition("=")[0] in line
    assert "torch" not in imported
    assert list(Path().iterdir()) == []


def test_cfg_prints_the_settings_that_will_run_and_may_stand_between_overrides():
    done = command("method=der", "memory=balanced", "--cfg", "job", "buffer=5k", "augment=strong")
    shown = yaml.safe_load(done.stdout)
    assert (shown["method"]["logit_weight"], shown["buffer"]) == (0.2, 5000)
    assert (shown["memory"]["name"], shown["augment"]["name"]) == ("balanced", "strong")
    assert "padding" not in shown["augment"]


@pytest.mark.slow
def test_hydras_own_settings_apply_to_a_single_run(tiny):
    command(*tiny, "hydra.job.chdir=true", "hydra.run.dir=elsewhere")
    assert len(list(Path("elsewhere/runs").glob("*/result.json"))) == 1


@pytest.mark.slow
def test_a_run_shows_progress_prints_its_figures_and_writes_its_result():
    done = command("method=der_cba", "data=digits")
    (folder,) = Path("runs").glob("der_cba-*")
    result = load_result(folder)
    assert f"ACC {result.acc:.2f}  FM {result.fm:.2f}" in done.stdout
    assert " ".join(f"{value:.1f}" for value in result.accuracy_matrix[-1]) in done.stdout
    assert "Task 5/5: " in done.stderr
    assert "Warning" not in done.stderr
    assert [path.name for path in Path().iterdir()] == ["runs"]
