import csv
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from cba_lightning import UserError, compose, load_result
from cba_lightning.cli.job import take_seat
from cba_lightning.cli.sweep import Sweep
from cba_lightning.config.compose import Composer
from cba_lightning.config.resolve import resolve
from cba_lightning.training.plan import plan_run
from tests.support import PLUGINS, ROOT, command, finish, outcome, start, train, wait_for


def jobs(*overrides):
    return [dict(o.split("=") for o in job) for job in Sweep(overrides, Composer()).expand()]


@pytest.mark.parametrize("table", [6, 7, 8, 9, 10, 12])
def test_experiments_are_the_papers_grids_over_ten_seeds(table):
    with (ROOT / "cba_lightning/report/papers/published.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["table"] == str(table)]
    columns = ("data", "blur_percent", "buffer", "method", "replay_batch", "outer_batch")
    published = [(*map(row.get, columns), str(seed)) for row in rows for seed in range(10)]
    ours = [
        (
            *(job["data"], job.get("stream.blur", "0"), job["buffer"], job["method"]),
            job.get("replay.batch_size", "32"),
            job.get("cba.batch_size", "32") if job["method"].endswith("_cba") else "",
            job["seed"],
        )
        for job in jobs(f"experiment=table{table}")
    ]
    assert sorted(ours) == sorted(published)


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ("experiment=table11", 40),
        ("experiment=blurry10", 160),
        ("experiment=table6 seed=0 buffer=200", 8),
        ("experiment=table7 method=er,bic seed=range(3)", 6),
        ("experiment=table10 data=cifar100", 20),
        ("experiment=table10 buffer=50", 20),
        ("experiment=table10 buffer=75 seed=0", 6),
        ("experiment=table12 method=er", 10),
        ("experiment=table7,table8 seed=0 backbone.width=8,16", 40),
        ("method=er,der buffer=1,2,3", 6),
    ],
)
def test_any_axis_can_be_narrowed(overrides, count):
    assert len(jobs(*overrides.split())) == count


def test_a_narrowing_that_leaves_nothing_is_refused():
    with pytest.raises(UserError, match="No job"):
        jobs("experiment=table10", "data=cifar100", "buffer=50")


def test_grids_on_the_command_line_replace_the_experiments():
    assert jobs("experiment=table7", "grids=[]", "seed=0,1") == [
        {"experiment": "table7", "seed": seed} for seed in "01"
    ]
    assert jobs("grids=[{method:[er,der]},{buffer:5}]") == [
        {"method": "er"},
        {"method": "der"},
        {"buffer": "5"},
    ]
    with pytest.raises(UserError, match="grids cannot be swept"):
        jobs("grids=[],[{buffer:5}]")


def test_a_dry_run_says_what_is_done_and_trains_nothing(tiny, capsys):
    train(*tiny, "seed=1")
    Sweep([*tiny, "seed=0,1"], Composer()).show()
    lines = capsys.readouterr().out.splitlines()
    assert [(line[:5], line[-6:]) for line in lines[:2]] == [
        ("to do", "seed=0"),
        ("done ", "seed=1"),
    ]
    assert len(list(Path("runs").iterdir())) == 1


def test_a_dry_run_says_why_a_run_failed(tiny, capsys):
    with pytest.raises(UserError, match="not finite"):
        train(*tiny, "optimizer.lr=1e30")
    Sweep([*tiny, "optimizer.lr=1e30"], Composer()).show()
    job, reason, _ = capsys.readouterr().out.splitlines()
    assert job.startswith("failed")
    assert "not finite" in reason


def test_a_bad_value_fails_its_job_alone(tiny, capsys):
    with pytest.raises(SystemExit, match="1"):
        Sweep([*tiny, "method=er,ER", "buffer=5,-1"], Composer()).launch()
    report = capsys.readouterr().out
    assert "buffer=-1 is not a number of slots" in report
    assert "Did you mean er?" in report
    assert [load_result(folder).config["buffer"] for folder in Path("runs").glob("er*")] == [5]


def test_a_comma_between_thousands_is_refused():
    with pytest.raises(UserError, match="Write thousands without one"):
        jobs("buffer=200,5,000")


def test_an_interpolation_follows_each_jobs_own_values():
    sweep = Sweep(["optimizer.lr=0.1,0.2", "cba.virtual_lr=${optimizer.lr}"], Composer())
    assert [compose(*job).cba.virtual_lr for job in sweep.expand()] == [0.1, 0.2]


def planned(tmp_path, grid):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        f"# @package _global_\ngrids:\n- {grid}", "utf-8"
    )
    sweep = Sweep(["experiment=mine", "data=digits"], Composer(tmp_path))
    return [job.plan.settings for job in sweep.plan(download=False)]


def test_a_grid_takes_accents_nulls_and_lists(tmp_path):
    grid = "{out: [~/café (2), '007'], eval.predict: null, eval.readouts: [[average, mirror]]}"
    assert [(one.out, one.eval.predict, one.eval.readouts) for one in planned(tmp_path, grid)] == [
        (out, None, ["average", "mirror"]) for out in ("~/café (2)", "007")
    ]


def test_a_decimal_comma_in_a_grid_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Write 0\.5 or \[0, 5\]"):
        planned(tmp_path, "method.logit_weight: 0,5")


def test_each_job_is_planned_as_its_own_command_would_be(tiny):
    varied = ("method=der_cba,rar", "+optimizer.dampening=0,0.5", "method.logit_weight=0,1")
    found = Sweep([*tiny, *varied, "out=runs/${method.name}"], Composer()).plan(download=False)
    for job in found[::3]:
        config = resolve(compose(*job.overrides))
        assert plan_run(config, job.plan.dataset).folder == job.plan.folder


@pytest.mark.parametrize(
    "overrides", ["seed=range(1000000000)", "seed=range(999) buffer=range(999)"]
)
def test_too_many_jobs_are_refused(overrides):
    with pytest.raises(UserError, match="over 20,000 jobs"):
        jobs(*overrides.split())


def test_too_long_a_stream_is_refused(tiny):
    with pytest.raises(UserError, match="15,000,000 steps, over the limit"):
        train(*tiny, "stream.epochs=1000000")


@pytest.mark.slow
def test_a_killed_submitit_job_does_not_end_the_sweep(tiny):
    sweep = (
        "-m",
        "--config-dir",
        PLUGINS,
        *tiny,
        "method._target_=probes.Killed",
        "method.dies=true,false",
    )
    done = command(*sweep, "hydra/launcher=submitit_local", status=1)
    assert "ended without a result" in done.stdout
    assert "2 jobs: 1 failed, 1 done" in done.stdout


@pytest.mark.slow
def test_optunas_search_goes_on_after_a_diverged_trial(tiny):
    sweeper = ("hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_jobs=1")
    limits = ("hydra.sweeper.n_trials=6", "hydra.sweeper.max_failure_rate=1.0")
    done = command("-m", *tiny, *sweeper, *limits, "optimizer.lr=0.01,1e30")
    assert "ACC" in done.stdout
    (failed,) = Path("runs").glob("*/status.json")
    assert "is not finite" in failed.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["raises", "is_killed"])
def test_a_job_that_ran_out_of_memory_is_tried_again_alone(tiny, failure):
    sweep = ("-m", "--config-dir", PLUGINS, *tiny, "method._target_=probes.Greedy", "seed=0,1")
    done = command(*sweep, "hydra/launcher=parallel", env={"PROBE_FAILURE": failure})
    assert "again, with the machine to itself" in done.stderr
    assert "2 jobs: 2 done" in done.stdout


def seat_of_a_new_worker(folder):
    return take_seat(folder)[0]


@pytest.mark.slow
def test_each_worker_keeps_a_seat_of_its_own(tmp_path):
    assert take_seat(tmp_path)[0] == take_seat(tmp_path)[0] == 0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(seat_of_a_new_worker, tmp_path).result() == 1


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "parallel", "submitit_local"])
def test_failures_are_shown_the_rest_finish_and_a_rerun_does_what_is_missing(tiny, launcher):
    sweep = ("--config-dir", PLUGINS, *tiny, "method=probed", "-m", "method.crash=true,false")
    sweep += ("seed=0,1", f"hydra/launcher={launcher}")
    first = command(*sweep, status=1)
    assert first.stdout.count("RuntimeError: a bug in the user's method") == 2
    assert "4 jobs: 2 failed, 2 done" in first.stdout
    finished = {file: file.stat().st_mtime_ns for file in Path("runs").glob("*/result.json")}
    second = command(*sweep, env={"PROBE_MENDED": "1"})
    assert "4 jobs, of which 2 are to be trained" in second.stderr
    assert [file.stat().st_mtime_ns for file in finished] == list(finished.values())
    alone = train(*tiny, "method=probed", "out=alone", config_dir=PLUGINS)
    assert outcome(load_result(Path("runs", alone.name))) == outcome(alone)


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "running"), [("basic", 1), ("parallel", 2)])
def test_a_signal_saves_the_running_jobs_and_ends_the_sweep(tiny, launcher, running):
    sweep = ("-m", "--config-dir", PLUGINS, *tiny, "method=probed", "seed=0,1,2")
    sweep += (f"hydra/launcher={launcher}", *["hydra.launcher.n_jobs=2"] * (running == 2))
    env = {"PROBE_STEP": "1", "PROBE_MARKER": str(Path.cwd() / "held"), "PROBE_SLEEP": "0.5"}
    process = start(*sweep, env=env)
    wait_for(lambda: len(list(Path().glob("held-*"))) == running, process)
    process.send_signal(signal.SIGTERM)
    for marker in Path().glob("held-*"):
        marker.unlink()
    assert finish(process).returncode == 143
    assert len(list(Path("runs").glob("*/checkpoint.pt"))) == running
    assert f"3 jobs: {running} resume, {3 - running} to do" in command(*sweep, "--dry-run").stdout
