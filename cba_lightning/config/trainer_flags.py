"""The flags of Lightning's Trainer that a run takes, and what to do in place of the others."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from cba_lightning.common.settings import setting

# These are in a run's name, so that a shortened run never meets the whole one's folder.
_shortens = partial(setting, None, added=True)
_watches = partial(setting, None, changes="nothing")


@dataclass(frozen=True)
class TrainerFlags:
    """A flag that is null keeps Lightning's default."""

    max_steps: int | None = _shortens("end after so many updates", least=-1)
    max_time: Any = _shortens("end after DD:HH:MM:SS")
    limit_train_batches: Any = _shortens("end after so many stream batches, or such a share")
    fast_dev_run: Any = _shortens("end after one step, or so many, and without loggers")
    min_steps: int | None = _shortens("updates before a callback may end the run", least=0)
    profiler: Any = _watches("simple, advanced, pytorch, or one by _target_")
    detect_anomaly: bool | None = _watches("find the operation that made a NaN")
    enable_progress_bar: bool | None = _watches("false hides the bar and the line for each task")
    enable_model_summary: bool | None = _watches("true prints the modules' sizes")
    deterministic: Any = _watches("on a GPU, allow only deterministic operations")
    benchmark: bool | None = _watches("on a GPU, let cuDNN search for the fastest kernels")


_WAYS = {
    "A run uses one device: device=cpu or device=cuda:N.": "accelerator devices",
    "A run uses one device. Spread a sweep with hydra/launcher=parallel or slurm.": (
        "strategy num_nodes sync_batchnorm use_distributed_sampler"
    ),
    "Use precision=bf16 or fp32, which keeps the head and the losses in fp32.": "precision",
    "The whole stream is one epoch. stream.epochs repeats each task.": (
        "max_epochs min_epochs reload_dataloaders_every_n_epochs"
    ),
    "Use grad_clip=1.0, which limits the norm.": "gradient_clip_val gradient_clip_algorithm",
    "Each stream batch is a step. Raise stream.batch_size and replay.batch_size.": (
        "accumulate_grad_batches"
    ),
    "A run scores itself as it trains: see eval.every, eval.samples and data.validation.": (
        "val_check_interval check_val_every_n_epoch num_sanity_val_steps limit_val_batches "
        "limit_test_batches limit_predict_batches inference_mode"
    ),
    "A batch comes once. Try stream.updates, or +trainer.max_steps.": "overfit_batches",
    "Use +callbacks.<name>._target_=...": "callbacks",
    "Use logger=csv or logger=tensorboard, and wandb.mode.": "logger enable_autolog_hparams",
    "Use log_every.": "log_every_n_steps",
    "A run saves every checkpoint_seconds. A ModelCheckpoint callback keeps more.": (
        "enable_checkpointing model_registry"
    ),
    "Use out.": "default_root_dir",
    "Use wandb.mode=disabled eval.every=0 +trainer.enable_progress_bar=false.": "barebones",
    "A run brings its own, for safe checkpoints. Use a callback, or a Learner in your own loop.": (
        "plugins"
    ),
}
REFUSED = {f"trainer.{flag}": way for way, flags in _WAYS.items() for flag in flags.split()}
