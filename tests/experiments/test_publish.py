import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from cba_lightning import load_result
from cba_lightning.cli.sweep import Sweep
from cba_lightning.config.compose import Composer
from cba_lightning.identity.identity import defining_settings
from cba_lightning.training.plan import without_idle_settings
from experiments import selections, tables
from experiments.publish import copy_results
from tests.support import ROOT, train

GRIDS = ROOT / "experiments/grids"


def test_a_published_result_has_no_path_and_still_counts_as_finished(tiny, tmp_path):
    result = train(*tiny, f"out={tmp_path}/elsewhere", "wandb.entity=our-lab")
    copy_results(tmp_path / "elsewhere", Path("results"))
    (file,) = Path("results").glob("*/*")
    assert str(tmp_path.parent) not in file.read_text()
    assert "our-lab" not in file.read_text()
    assert replace(load_result(file), config={}) == replace(load_result(result.folder), config={})
    assert train(*tiny, "out=results").seconds == result.seconds


def test_publishing_leaves_a_stored_result_as_its_release_wrote_it(tmp_path):
    stored = selections.RESULTS / "er-cifar10-m500-s0-13d1440bc4"
    for folder in ("runs", "results"):
        shutil.copytree(stored, tmp_path / folder / stored.name)
    copy_results(tmp_path / "runs", tmp_path / "results")
    (file,) = tmp_path.glob("results/*/*")
    assert file.read_bytes() == (stored / file.name).read_bytes()


@pytest.mark.slow
def test_each_stored_result_is_a_job_of_the_grids_as_they_are_now():
    names, composer = ",".join(one.stem for one in GRIDS.glob("experiment/*.yaml")), Composer(GRIDS)
    jobs = Sweep([f"experiment={names}"], composer).expand()
    runs = [
        without_idle_settings(composer.settings(job), has_unreadable_files=False) for job in jobs
    ]
    listed = [defining_settings(run.stored()) for run in runs]
    stored = [load_result(folder) for folder in selections.RESULTS.iterdir()]
    assert stored
    for result in stored:
        assert defining_settings(result.config) in listed, result.name


@pytest.mark.slow
def test_the_tables_are_those_of_the_stored_results():
    text = "\n".join(page.read_text("utf-8") for page in tables.PAGES)
    assert tables.fill(text, []) != text
    assert tables.fill(text, selections.load_groups(selections.RESULTS)) == text


def test_the_best_recipe_passes_no_more_images_than_its_budget():
    (recipe,) = selections.best(selections.load_groups(selections.RESULTS))
    assert recipe.values("backward").max() <= 100_000
    assert recipe.values("forward").max() <= 125_000
