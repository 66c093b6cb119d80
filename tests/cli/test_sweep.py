import csv
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from cba_lightning import UserError, load_result
from cba_lightning.cli.sweep import Sweep
from cba_lightning.cli.workers import take_seat
from cba_lightning.config.composition import hydra_session
from tests.support import PLUGINS, ROOT, command, finish, outcome, start, train, wait_for


def jobs(*overrides):
    with hydra_session():
        return [dict(o.split("=") for o in job) for job in Sweep(list(overrides), None)._expand()]


@pytest.mark.parametrize("table", [6, 7, 8, 9, 10, 12])
def test_experiments_are_the_papers_grids_over_ten_seeds(table):
    with (ROOT / "cba_lightning/report/published.csv").open() as file:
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


def test_a_dry_run_says_what_is_done_and_trains_nothing(tiny, capsys):
    train(*tiny, "seed=1")
    with hydra_session():
        Sweep([*tiny, "seed=0,1"], None).show()
    lines = capsys.readouterr().out.splitlines()
    assert [(line[:5], line[-6:]) for line in lines[:2]] == [
        ("to do", "seed=0"),
        ("done ", "seed=1"),
    ]
    assert len(list(Path("runs").iterdir())) == 1


def test_a_bad_value_fails_its_job_alone(tiny, capsys):
    with hydra_session(), pytest.raises(SystemExit, match="1"):
        Sweep([*tiny, "method=er,ER", "buffer=5,000"], None).launch()
    report = capsys.readouterr().out
    assert "buffer=0 leaves er nothing to replay" in report
    assert "Did you mean er?" in report
    assert [load_result(folder).config["buffer"] for folder in Path("runs").glob("er*")] == [5]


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
