"""Callbacks, loggers and the Trainer's flags."""

import csv
import logging
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cba_lightning import UserError, compose, load_result, run
from cba_lightning.cli.sweep import Sweep
from cba_lightning.config.compose import Composer
from cba_lightning.report.collect import collect
from tests.support import signal_after, train

BUILT_IN = "lightning.pytorch.callbacks"
STOPPING = (
    f"+callbacks.stop._target_={BUILT_IN}.EarlyStopping +callbacks.stop.monitor=eval/acc "
    "+callbacks.stop.patience=1 +callbacks.stop.min_delta=100"
)


class Watching(Callback):
    def __init__(self):
        self.calls, self.losses = Counter(), []

    def on_after_backward(self, trainer, module):
        self.calls["backward"] += module.learner.model.head.weight.grad is not None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.calls["step"] += 1

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.losses.append(outputs["loss"].item())
        self.metrics = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer, module):
        self.calls["scored"] += 1


def test_a_callback_sees_the_steps_and_the_metrics_even_if_the_plain_run_is_finished(tiny):
    plain, watching = train(*tiny, "log_every=1"), Watching()
    result = run(compose(*tiny), callbacks=[watching])
    assert result.weights_sha256 == plain.weights_sha256
    assert watching.calls == {"backward": 15, "step": 15, "scored": 9}
    assert watching.losses == [row["loss/total"] for row in plain.curves]
    assert watching.metrics["eval/acc"].item() == pytest.approx(result.acc)


class Shrinking(Callback):
    def __init__(self, factor):
        self._by = factor

    def on_train_batch_end(self, trainer, module, *_):
        module.learner.model.head.weight.data *= self._by


def test_a_callback_and_its_settings_are_part_of_the_run(tiny):
    one, again, other = (run(compose(*tiny), Shrinking(factor)) for factor in (0.5, 0.5, 0.9))
    assert one == again
    assert one.weights_sha256 != other.weights_sha256
    with pytest.raises(UserError, match="instances of lightning"):
        run(compose(*tiny), [Shrinking])


def read_csv(folder):
    rows = []
    for file in sorted(folder.glob("csv/version_*/metrics.csv")):
        with file.open(newline="") as opened:
            rows += csv.DictReader(opened)
    return [{key: float(value) for key, value in row.items() if value} for row in rows]


def series(rows, key):
    return [(row["images"], row[key]) for row in rows if key in row]


def test_csv_and_tensorboard_mirror_the_result_across_a_resume(tiny, monkeypatch):
    settings = (*tiny, "logger=[csv,tensorboard]")
    signal_after(monkeypatch, [7])
    with pytest.raises(SystemExit):
        train(*settings)
    result = train(*settings)
    rows = read_csv(result.folder)
    for key in ("loss/total", "cba/gradient_cosine"):
        assert series(rows, key) == series(result.curves, key) != []
    assert series(rows, "anytime/acc") == series(result.anytime, "acc")
    assert (rows[-1]["eval/acc"], rows[-1]["eval/task_il"]) == (result.acc, result.task_il["acc"])

    parts = sorted(result.folder.glob("tensorboard/version_*"))
    events = [e for p in parts for e in EventAccumulator(str(p)).Reload().Scalars("loss/total")]
    assert [4 * (event.step + 1) for event in events] == [row["images"] for row in result.curves]
    losses = [row["loss/total"] for row in result.curves]
    assert [event.value for event in events] == pytest.approx(losses)


def test_what_a_callback_logs_reaches_the_loggers(tiny):
    monitor = f"+callbacks.rate._target_={BUILT_IN}.LearningRateMonitor"
    result = train(*tiny, "logger=csv", monitor)
    assert {row["lr-SGD"] for row in read_csv(result.folder) if "lr-SGD" in row} == {0.03}


def test_model_checkpoint_keeps_the_best_scored_step(tiny, tmp_path):
    keeper = ModelCheckpoint(tmp_path / "kept", monitor="anytime/acc", mode="min")
    result = run(compose(*tiny), [keeper])
    worst = min(result.anytime, key=lambda point: point["acc"])
    assert 4 * torch.load(keeper.best_model_path)["global_step"] == worst["images"]


def test_the_profiler_sees_the_backward_pass_and_the_optimiser(tiny, caplog):
    logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
    try:
        train(*tiny, "+trainer.profiler=simple")
    finally:
        logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    for action in ("backward", "optimizer_step"):
        assert re.search(rf"\|\s+{action}\s+\|[^|]+\|\s+15\s", caplog.text)


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("+trainer.max_steps=7", 7),
        ("+trainer.fast_dev_run=true wandb.mode=offline logger=csv", 1),
        ("+trainer.limit_train_batches=5", 5),
        ("+trainer.max_time=00:00:00:00", 0),
        (STOPPING, 10),
    ],
)
def test_a_shortened_run_ends_cleanly_and_leaves_nothing(tiny, overrides, steps, caplog):
    assert train(*tiny, "checkpoint_seconds=0", *overrides.split()) is None
    assert f"Ended after step {steps} of 15" in caplog.text
    assert list(Path("runs").iterdir()) == []


def test_a_shortened_run_spares_the_whole_ones_files_and_keeps_its_log(tiny, monkeypatch):
    finished = train(*tiny)
    signal_after(monkeypatch, [7])
    with pytest.raises(SystemExit):
        train(*tiny, "seed=1")
    before = {file: file.read_bytes() for file in Path("runs").glob("*/[!.]*")}
    for seed in (0, 1):
        assert train(*tiny, f"seed={seed}", "+trainer.max_steps=3", "logger=csv") is None
    assert {file: file.read_bytes() for file in before} == before
    runs, problems = collect([Path("runs")])
    assert ([*runs["folder"]], len(problems)) == ([str(finished.folder)], 1)
    assert len(list(Path("runs").glob("*/csv/*/metrics.csv"))) == 2


def test_a_limit_that_is_not_reached_leaves_a_whole_run(tiny, monkeypatch):
    config = compose(*tiny, "+trainer.max_steps=15", "rerun=true")
    result = run(config, Callback())
    assert result.weights_sha256 == train(*tiny).weights_sha256

    def stop(self, trainer, module):
        trainer.should_stop = True

    monkeypatch.setattr(Callback, "on_after_backward", stop)
    assert run(config, Callback()) is None
    assert load_result(result.folder) == result


def test_a_shortened_job_is_no_failure_of_its_sweep(tiny, capsys):
    Sweep([*tiny, "+trainer.max_steps=2,99"], Composer()).launch()
    assert "2 jobs: 1 shortened, 1 done" in capsys.readouterr().out


def test_a_monitor_that_is_never_logged_is_named(tiny, caplog):
    run(compose(*tiny), [EarlyStopping("eval/ac")])
    assert "monitors eval/ac, which was never logged. Did you mean eval/acc?" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+trainer.profiler=simpel", "Lightning refuses trainer.profiler=simpel"),
        ("+trainer.limit_train_batches=1.5", "Lightning refuses trainer.limit_train_batches"),
        ("+callbacks.odd._target_=torch.nn.Identity", "callbacks.odd is a Identity, and must be"),
        (f"{STOPPING} +callbacks.stop.patiense=2", "Did you mean callbacks.stop.patience"),
    ],
)
def test_bad_flags_and_callbacks_are_refused_before_anything_is_written(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*tiny, *overrides.split())
    assert not Path("runs").exists()


def test_a_callbacks_function_or_tensor_is_part_of_the_runs_name(tiny):
    class Scaling(Callback):
        def __init__(self, factor):
            self.factor = torch.tensor(factor)

    def halving(trainer, module, *_):
        module.learner.model.head.weight.data.mul_(0.5)

    callbacks = [Scaling(1.0), Scaling(1.0), Scaling(2.0)]
    callbacks += [LambdaCallback(on_train_batch_end=hook) for hook in (lambda *_: None, halving)]
    names = [run(compose(*tiny), callback).name for callback in callbacks]
    assert names[0] == names[1]
    assert len(set(names)) == 4


def test_the_line_for_each_task_is_hidden_with_the_bar_unless_another_bar_is_given(tiny, capsys):
    train(*tiny, "+trainer.enable_progress_bar=false")
    assert "Task 1/" not in capsys.readouterr().err
    train(*tiny, f"+callbacks.bar._target_={BUILT_IN}.TQDMProgressBar")
    assert "Task 1/" in capsys.readouterr().err
