from dataclasses import replace

import pytest

from cba_lightning import compose
from cba_lightning.config.resolve import resolve
from cba_lightning.report.papers.published import NEAREST_MEAN
from cba_lightning.runs.result import readout_entry
from experiments import selections, tables
from tests.support import train

VALIDATED = "experiment=best method=er_las data.validation=0.1 backbone.width=16"
VIT = "data=cifar100 protocol=mkd stream=si_blurry backbone=timm backbone.name=vit"
TINY, BASE = f"{VIT}_tiny_patch16_224 backbone.frozen=true", f"{VIT}_base_patch16_224 method=slda"
MAI = "protocol=mai data=cifar100 buffer=1000"
RERUN = f"{MAI} augment=crop_flip stream.class_order=seed"
ACCURACIES = {
    f"{MAI} method=er": [11.0],
    f"{RERUN} method=er_cba": [18.0, 19.0, 20.0],
    f"{RERUN} method=obc": [19.0, 21.0, 23.0],
    "data=cifar100 buffer=200 method=er": [7.0],
    f"{TINY} method=er buffer=500": [60.0],
    f"{TINY} method=er buffer=2000": [64.0, 66.0],
    f"{TINY} method=er_cba buffer=2000": [67.0],
    f"{TINY} method=slda": [55.0],
    f"{BASE} data.validation=0.1": [80.0],
    f"{BASE} data.validation=0.1 stream.batch_size=64": [81.0],
    BASE: [82.0, 84.0],
    "data=cifar100 buffer=5000 method=der_cba": [25.0],
    "data=cifar10 buffer=200 stream.blur=30 method=er": [50.0],
    "data=cifar10 buffer=200 method=er": [35.0],
    "data=cifar10 buffer=200 method=er_cba": [37.0],
    "data=cifar10 buffer=200 method=er_cba replay.batch_size=24 cba.batch_size=8": [39.0],
    "data=cifar10 buffer=500 method=er": [41.0, 42.0, 43.0],
    "data=cifar10 buffer=500 method=er_cba": [42.0, 44.0, 46.0],
    "data=tinyimagenet buffer=5000 method=er": [10.0],
    "experiment=best": [40.0, 42.0, 44.0],
    "experiment=best buffer=1000": [33.0],
    VALIDATED: [30.0, 31.0, 32.0],
    f"{VALIDATED} cba.enabled=true": [31.0, 33.0, 35.0],
    f"{VALIDATED} optimizer=sgd": [20.0],
    "experiment=best data.validation=0.1 method=er_las": [45.0],
    "experiment=best data.validation=0.1": [47.0],
    "experiment=best data=cifar10 buffer=500 backbone.width=16": [55.0],
}


@pytest.fixture(scope="module")
def groups(tiny, tmp_path_factory):
    """A real result under other settings, where each further readout scores one point more."""
    template = train(*tiny, f"out={tmp_path_factory.mktemp('template')}")
    results = tmp_path_factory.mktemp("results")
    for index, (overrides, accuracies) in enumerate(ACCURACIES.items()):
        for seed, acc in enumerate(accuracies):
            config = resolve(compose(*overrides.split(), f"seed={seed}")).stored()
            readouts = {
                name: readout_entry([[acc + points]])
                for points, name in enumerate([*tables._READOUT_STEPS, tables._LINEAR_READOUT], -4)
            }
            readouts[NEAREST_MEAN] = readout_entry([[2 * acc]])
            if predict := config["eval"]["predict"]:
                readouts.setdefault(predict, readout_entry([[acc]]))
            folder = results / f"{index}-{seed}"
            folder.mkdir()
            figures = {"acc": acc, "a_auc": acc + 1, "a_last": acc - 1}
            cost = {**template.cost, "flops": acc * 1e12}
            replace(template, config=config, readouts=readouts, cost=cost, **figures).write(folder)
    return [at_full_size(group) for group in selections.load_groups(results)]


def at_full_size(group):
    images = 100_000 if group.settings["data"] == "tinyimagenet" else 50_000
    return replace(group, runs=group.runs.assign(train_images=images, test_images=10_000))


def lines(name, groups):
    return tables.fill(f"<!-- {name} -->\nstale\n<!-- end -->", groups).splitlines()[1:-1]


def cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def rows(name, groups):
    return [cells(line) for line in lines(name, groups)[2:]]


def test_validation_runs_and_small_buffers_stay_out_of_the_headline(groups):
    assert rows("headline", groups) == [
        ["`method=der_cba`", "1", "21.00", "26.47", "23.00"],
        ["`experiment=best`", "3", "38.00 ± 2.00", "", "42.00 ± 2.00"],
    ]
    assert [row[:4] for row in rows("best", groups)] == [
        ["42.00 ± 2.00", "0: 40.00, 1: 42.00, 2: 44.00", "43.00 ± 2.00", "38.00 ± 2.00"]
    ]


def test_a_run_stands_beside_its_published_cell_and_apart_from_its_readout(groups):
    blurry = ["Blurry-30 CIFAR-10, 200 slots", "`er`"]
    accuracies = [[*row[:5], row[7]] for row in rows("reproduction", groups)]
    assert [*blurry, "1", "50.00", "52.99", "48.00"] in accuracies


def test_rows_that_differ_only_in_their_draws_say_so(groups):
    found = {
        row[1]: row[4] for row in rows("reproduction", groups) if row[0] == "CIFAR-10, 200 slots"
    }
    assert found == {"`er`": "35.11", "`er_cba`": "37.27", "`er_cba`, draws of 24 + 8": "38.12"}


def test_a_reproduced_cell_names_each_device_and_precision_once(groups):
    group = selections.reproduction(groups)[0]
    devices = {"device": ["H100", "CPU", "H100"], "precision_used": ["bf16", "fp32", "bf16"]}
    runs = group.runs.iloc[[0] * 3].reset_index().assign(**devices)
    (row,) = rows("reproduction", [replace(group, runs=runs)])
    assert row[-1] == "CPU, fp32; H100, bf16"


def test_each_of_the_papers_tables_has_its_mean_difference_and_gain(groups):
    said = dict(
        line.removeprefix("- **Table ").split(", ", 1) for line in lines("paper_tables", groups)
    )
    # Ours are 42 and 44 against 42.32 and 45.41. The gains are 1, 2 and 3 against 3.09.
    assert said["7"] == (
        "CIFAR-10.** In 2 of its 10 rows, our accuracy is on average 0.9 points below the paper's, "
        "and CBA gains +2.0 (3 pairs of runs; 95% interval -0.5 to +4.5) where the paper has +3.1."
    )
    # Our 25 against 26.47 has no baseline, so the sentence names no gain.
    assert said["8"].endswith(
        "In 1 of its 10 rows, our accuracy is on average 1.5 points below the paper's."
    )
    # Table 10 has our 35 and 37 against 35.21 and 42.32, and our 7 on CIFAR-100 against 10.10.
    assert said["10"].endswith(
        "In 3 of its 10 rows, our accuracy is on average 2.9 points below the paper's, "
        "and CBA gains +2.0 (one pair of runs, so no interval) where the paper has +7.1."
    )
    # Table 12 has 37.27 for that 37, and 38.12 for our 39. Both gains are over one run of ER.
    assert said["12"].endswith(
        "In 3 of its 4 rows, our accuracy is on average 0.2 points above the paper's, "
        "and CBA gains +3.0 (one pair of runs, so no interval) where the paper has +2.6."
    )
    status = lines("paper_status", groups)[0]
    assert status.startswith("- **11 of the paper's 60 rows have been run")
    assert lines("paper_tables", [])[0].endswith("None of its 16 rows has been run.")


def test_augmented_reruns_have_their_own_table_which_pairs_obc_with_er_cba(groups):
    assert [row[:5] for row in rows("mai", groups)] == [["`er`", "10", "1", "11.00", "11.20"]]
    assert [[*row[:4], row[5]] for row in rows("reruns", groups)] == [
        ["`er_cba`", "3", "15.00 ± 1.00", "38.00 ± 2.00", ""],
        ["`obc`", "3", "17.00 ± 2.00", "42.00 ± 4.00", "22.10"],
        ["`obc` minus `er_cba`", "", "+2.0 (-0.5, +4.5)", "+4.0 (-1.0, +9.0)", ""],
    ]


def test_the_ablation_pairs_cba_with_the_same_training_by_seed(groups):
    # The gains are 1, 2 and 3, and t(0.975, 2) / sqrt(3) is 2.48.
    assert [(row[0], row[1], row[-1]) for row in rows("ablation", groups)] == [
        ("The core", "3", "31.00 ± 1.00"),
        ("with CBA", "3", "33.00 ± 2.00"),
        ("CBA's gain", "", "+2.0 (-0.5, +4.5)"),
        ("`optimizer=sgd`", "1", "20.00"),
    ]


def test_validation_runs_at_full_width_have_their_own_table(groups):
    assert [(row[0], row[-1]) for row in rows("confirmation", groups)] == [("The core", "45.00")]


def test_a_candidate_and_a_narrow_run_on_another_dataset_stand_apart_from_the_recipe(groups):
    assert rows("candidate", groups) == [["`deep_las`", "muon", "1", "43.00", "47.00"]]
    assert rows("untuned", groups) == [["`deep_las`", "muon", "1", "51.00", "55.00"]]


def test_the_prompts_table_has_a_row_for_each_method_and_columns_for_each_buffer(groups):
    header = cells(lines("prompts", groups)[0])
    assert header[2::3] == ["0 slots: A_AUC", "500 slots: A_AUC", "2,000 slots: A_AUC"]
    assert {row[0]: " / ".join(row[1:]) for row in rows("prompts", groups)} == {
        "`er`": "1 or 2 /  /  /  / 61.00 / 59.00 / 60.0 / 66.00 ± 1.41 / 64.00 ± 1.41 / 65.0",
        "`er_cba`": "1 /  /  /  /  /  /  / 68.00 / 66.00 / 67.0",
        "`slda`": "1 / 56.00 / 54.00 / 55.0 /  /  /  /  /  / ",
    }


def test_the_floor_keeps_its_search_apart_from_its_test_and_from_other_tables(groups):
    assert rows("floor", groups) == [["`slda`", "2", "84.00 ± 1.41", "82.00 ± 1.41", "83.0"]]
    assert cells(lines("floor_search", groups)[0])[0] == "`stream.batch_size`"
    assert [row[2] for row in rows("floor_search", groups)] == ["81.00", "82.00"]
    assert [row[0] for row in rows("mai", groups)] == ["`er`"]
    assert rows("later_rivals", groups) == []
    assert rows("floor", []) == rows("prompts", []) == []


def test_the_recipes_other_sizes_have_a_section_of_their_own(groups):
    assert [*map(cells, lines("sizes", groups)[6:])] == [
        ["CIFAR-100, 1,000 slots", "1", "33.00", "29.00", "39.87, PDFK"]
    ]
