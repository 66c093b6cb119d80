"""One run: settings, objects, `Trainer.fit`, result."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from omegaconf import DictConfig

from cba_lightning import assemble, hardware
from cba_lightning.config.checks import check
from cba_lightning.data.catalog import open_dataset
from cba_lightning.data.module import StreamModule
from cba_lightning.learner import Learner
from cba_lightning.result import Result, load_result
from cba_lightning.runs.checkpoint import AtomicCheckpointIO, Checkpointer
from cba_lightning.runs.folder import PREDICTOR_FILE
from cba_lightning.runs.plan import Plan, plan_run
from cba_lightning.runs.predictor_file import save_predictor
from cba_lightning.runs.progress import Progress, Stopwatch
from cba_lightning.runs.record import record
from cba_lightning.runs.tracking import Tracker, wandb_run

log = logging.getLogger(__name__)


def run(config: DictConfig) -> Result:
    """Train the run that `config` describes, resume it, or return its result if it is finished."""
    stopwatch = Stopwatch(started=time.perf_counter())
    checked = check(config)
    device = hardware.choose_device(checked.device)
    plan = plan_run(checked, open_dataset(checked.data))
    if result := _finished_result(plan):
        return result

    # Built before the folder is, so that a refused run leaves nothing behind.
    hardware.prepare(device)
    precision = hardware.choose_precision(checked.precision, device)
    data = assemble.build_data(plan.config, plan.dataset, device)
    learner = assemble.build_learner(plan.config, plan.dataset, data, bf16=precision == "bf16")
    with plan.folder.locked():
        if result := _finished_result(plan):  # Another process may have got there meanwhile.
            return result
        log.info("%s on %s, %s", plan.folder.path, hardware.device_name(device), precision)
        _announce(plan, data)
        return _train(plan, data, learner, stopwatch)


def _finished_result(plan: Plan) -> Result | None:
    if plan.config.rerun or not plan.folder.finished:
        return None
    result = load_result(plan.folder.path)
    log.info("%s is already finished. rerun=true repeats it.", plan.folder.path)
    if result.sources != plan.sources:
        log.warning("The code has changed since this result was made.")
    return result


def _announce(plan: Plan, data: StreamModule) -> None:
    shown = ", ".join(data.classes[:10]) + (", ..." if len(data.classes) > 10 else "")
    log.info("%d classes in %d tasks: %s", len(data.classes), len(data.tasks), shown)
    log.info(
        "%s training and %s %s images; %s steps, with %s images dropped in short last batches",
        *(f"{len(part):,}" for part in (data.train, data.test)),
        "validation" if plan.config.data.validation else "test",
        *(f"{count:,}" for count in (len(data.stream), data.stream.dropped)),
    )
    for note in plan.dataset.notes:
        log.info("%s", note)
    if short := [str(task.index + 1) for task in data.stream.short_tasks]:
        log.warning(
            "Smaller than a batch, so trained as one short batch: task %s", ", ".join(short)
        )


def _train(plan: Plan, data: StreamModule, learner: Learner, stopwatch: Stopwatch) -> Result:
    config, folder = plan.config, plan.folder
    evaluator = assemble.build_evaluator(config, data, learner)
    checkpointer = Checkpointer(folder.checkpoint, config.checkpoint_seconds, plan.sources)
    with checkpointer.deferring_signals(), folder.attempt(plan.settings), ExitStack() as stack:
        trackers = []
        if config.wandb.mode != "disabled":
            session = wandb_run(config.wandb, plan.settings, folder.path, plan.group)
            trackers.append(Tracker(stack.enter_context(session), evaluator))
        callbacks = [stopwatch, evaluator, *trackers, Progress(data, evaluator), checkpointer]
        with _quiet_lightning():
            _trainer(data.train.device, callbacks).fit(
                learner, data, ckpt_path=folder.checkpoint if folder.checkpoint.exists() else None
            )
        result = record(
            name=folder.path.name,
            config=plan.settings,
            sources=plan.sources,
            dataset=plan.dataset,
            data=data,
            learner=learner,
            evaluator=evaluator,
            seconds=stopwatch.seconds(),
        )
        assert evaluator.predictor is not None
        side = data.train.pixels.shape[-1]
        save_predictor(folder.path / PREDICTOR_FILE, evaluator.predictor, result, side)
        result.write(folder.path)
        for tracker in trackers:
            tracker.log_result(result)
    return result


def _trainer(device: torch.device, callbacks: list[Callback]) -> Trainer:
    return Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        # One epoch over the whole stream: with an epoch per task, resuming loses batches.
        max_epochs=1,
        callbacks=callbacks,
        # Without LightningEnvironment, Lightning would add its own requeueing under Slurm.
        plugins=[AtomicCheckpointIO(), LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Silence advice that does not apply: it concerns choices made here on purpose."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in (
            "You have overridden `transfer_batch_to_device`",
            r"Found \d+ module\(s\) in eval mode",
            "GPU available but not used",
            "The `srun` command is available",
            r"`isinstance\(treespec, LeafSpec\)` is deprecated",
        ):
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
