"""From stored runs of `experiment=common` to the docs, the figure and a user's report."""

from dataclasses import replace
from pathlib import Path

import pytest

from cba_lightning import compose
from cba_lightning.cli.sweep import Sweep
from cba_lightning.config.compose import Composer
from cba_lightning.config.resolve import resolve
from cba_lightning.report.__main__ import main
from cba_lightning.report.reference import rows
from cba_lightning.runs.result import readout_entry
from experiments import common, publish, selections, tables
from experiments.tiny_runs import VIT_METHODS
from tests.support import METHODS, ROOT, train

STORED = {
    "method=er": [10.0, 12.0],
    "method=er augment=crop_flip": [14.0],
    "method=gdumb": [8.0],
    "method=deep_las": [30.0],
    "method=joint": [35.0],
    "method=der buffer=200": [50.0],
    "method=der data.validation=0.1": [51.0],
}


@pytest.fixture(scope="module")
def write(tiny, tmp_path_factory):
    """Writes a real result again. Its readout scores 5 more, and it has 2 TFLOP for each point."""
    template = train(*tiny, f"out={tmp_path_factory.mktemp('template')}")

    def write(results, accuracies_by_overrides):
        for index, (overrides, accuracies) in enumerate(accuracies_by_overrides.items()):
            config = resolve(compose("experiment=common", *overrides.split())).stored()
            for seed, acc in enumerate(accuracies):
                (folder := results / f"{index}-{seed}").mkdir(parents=True)
                readouts = {one: readout_entry([[acc + 5]]) for one in config["eval"]["readouts"]}
                replace(
                    template,
                    config=config | {"seed": seed},
                    acc=acc,
                    fm=60 - acc,
                    readouts=readouts,
                    cost=template.cost | {"flops": acc * 2e12},
                    dataset_images=60_000,
                ).write(folder)
        return results

    return write


@pytest.fixture(scope="module")
def groups(write, tmp_path_factory):
    return selections.load_groups(write(tmp_path_factory.mktemp("results"), STORED))


@pytest.fixture
def package(monkeypatch, tmp_path):
    """Lets `publish` write into an empty folder, from which the report then reads."""
    monkeypatch.setattr(rows, "FILE", tmp_path / "common.json")
    monkeypatch.setattr(common, "FIGURE", tmp_path / "common.png")
    monkeypatch.setattr("cba_lightning.report.output.plots", lambda *_: [])


def block(name, groups):
    return tables.fill(f"<!-- {name} -->\nstale\n<!-- end -->", groups).splitlines()[1:-1]


def test_the_table_has_the_runs_with_the_conditions_and_marks_the_recipe(groups):
    lines = block("common", groups)
    assert lines[2:7] == [
        "| Deep-LAS (our recipe) | 1 | 30.00 | 30.00 | 35.00 | 60.0 |",
        "| ER (augment=crop_flip) | 1 | 14.00 | 46.00 | 19.00 | 28.0 |",
        "| ER | 2 | 11.00 ± 1.41 | 49.00 ± 1.41 | 16.00 ± 1.41 | 22.0 |",
        "| GDumb | 1 | 8.00 | 52.00 | 13.00 | 16.0 |",
        "| Joint | 1 | 35.00 | 25.00 | - | 70.0 |",
    ]
    assert lines[8].startswith("We built our recipe, Deep-LAS, on this dataset")
    assert "Joint sees each image once" in lines[8]
    assert "SLDA" not in lines[8]
    assert block("common_figure", groups)[-1].endswith("(docs/common.png)")


def test_common_runs_change_no_other_table(groups):
    for name in ("mai", "later_rivals", "headline", "reproduction", "best", "untuned", "sizes"):
        assert block(name, groups) == block(name, [])


def test_the_figure_has_each_row_at_its_flops_in_both_panels(groups):
    own, shared = (
        {text.get_text(): text.xy for text in axes.texts if text.get_text()}
        for axes in common.make_figure(groups).axes
    )
    assert (own["ER"], own["ER*"], own["Joint"]) == ((22, 11), (28, 14), (70, 35))
    assert shared == {"Deep-LAS": (60, 35), "ER*": (28, 19), "ER": (22, 16), "GDumb": (16, 13)}


def test_a_long_name_at_the_figures_edge_is_not_cut_off(write, tmp_path):
    results = write(tmp_path, {"method=er": [10.0], "method=ccl_dc": [20.0]})
    for axes in common.make_figure(selections.load_groups(results)).axes:
        (name,) = (text for text in axes.texts if text.get_text() == "ER+CCL-DC")
        assert name.get_window_extent().x1 <= axes.bbox.x1


def test_a_report_sets_a_users_run_among_the_published_rows(groups, write, package, capsys):
    publish.write_common(groups)
    assert common.FIGURE.exists()
    write(Path("runs"), {"method=er method.name=mine": [13.0], "method=mir buffer=500": [9.0]})
    main(["runs"])
    assert "stored: er (augment=crop_flip)" in capsys.readouterr().out
    table = Path("report/tables/reference.md").read_text().split("\n\n")[1].splitlines()
    assert table[3:6] == [
        "| stored: ER (augment=crop_flip) | 1 | 14.00 | 46.00 | 19.00 | 28.0 |",
        "| mine | 1 | 13.00 | 47.00 | 18.00 | 26.0 |",
        "| stored: ER | 2 | 11.00 ± 1.41 | 49.00 ± 1.41 | 16.00 ± 1.41 | 22.0 |",
    ]
    assert len(table) == 2 + 6
    main(["runs", "--no-published"])
    assert not Path("report/tables/reference.md").exists()


def test_without_stored_runs_the_docs_show_nothing(package):
    publish.write_common([])
    assert not common.FIGURE.exists()
    for name in ("common", "common_figure", "sizes"):
        assert block(name, []) == [""]


@pytest.mark.slow
def test_the_packages_rows_are_those_of_the_stored_results():
    assert rows.FILE.read_text() == common.as_json(selections.load_groups(selections.RESULTS))


@pytest.mark.slow
def test_the_grids_compose_and_the_table_has_every_method_that_trains_from_scratch():
    composer = Composer(ROOT / "experiments/grids")
    table, sizes, prompts = (
        [composer.settings([*job, "grids=[]"]) for job in Sweep([choice], composer).expand()]
        for choice in ("experiment=common_table", "experiment=sizes", "experiment=prompts")
    )
    methods = {run.method.name + "_cba" * run.cba.enabled for run in table}
    assert methods == {*METHODS} - {*VIT_METHODS, "cosine_slda", "random_slda"}
    assert all(bool(run.eval.readouts) == bool(run.buffer) for run in table)
    plain, cropped = (
        {run.method.name for run in table if run.augment.name == name}
        for name in ("none", "crop_flip")
    )
    assert "er" in plain <= cropped
    assert len(sizes) == 10
    assert {(run.data.size, run.buffer) for run in prompts} == {(224, 0)}


def test_a_row_has_the_own_prediction_even_if_a_readout_replaced_it(groups):
    group = next(one for one in groups if one.settings["method"] == "deep_las")
    runs = group.runs.assign(**{"readouts/own/acc": 25.0})
    predicting = replace(group, runs=runs, settings=group.settings | {"eval.predict": "kernel"})
    assert (rows.Row.of(group).acc, rows.Row.of(predicting).acc) == ([30.0], [25.0])
