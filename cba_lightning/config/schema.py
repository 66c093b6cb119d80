"""Every setting of a run, but for those of the method, the backbone and the optimiser."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from cba_lightning.config.fields import setting


@dataclass
class Data:
    name: str = setting(
        MISSING, "the reader", choices=("cifar10", "cifar100", "tinyimagenet", "digits", "folder")
    )
    root: str | None = setting(None, "folder with the archive or the images; else data.cache")
    cache: str | None = setting(None, "for downloads and decoded images; else the user's cache")
    validation: float = setting(
        0.0, "share of the training data scored in place of the test set", least=0, below=1
    )
    url: str | None = setting(None, "a mirror of the archive")
    md5: str | None = setting(None, "the mirror's checksum, if it is not the published one")
    size: int | None = setting(None, "data=folder: the images' side in pixels", least=4, most=2048)
    test_share: float = setting(
        0.2,
        "data=folder: share of each class to test on, if there is no test folder",
        above=0,
        below=1,
    )
    skip_unreadable: bool = setting(False, "leave out images that cannot be decoded")


@dataclass
class Stream:
    tasks: int | None = setting(None, "number of tasks", least=1)
    blur: float = setting(0.0, "Blurry-K: percent of a task dealt to the others", least=0, most=100)
    class_order: Any = setting("label", "label, seed, a number that seeds it, or a list of names")
    batch_size: int = setting(32, "new images per step", least=1)
    epochs: int = setting(1, "passes over each task", least=1)
    updates: int = setting(1, "updates per stream batch, each with fresh draws", least=1)


@dataclass
class Replay:
    batch_size: int = setting(32, "images in a draw from the buffer", least=1)


@dataclass
class Augment:
    padding: int = setting(4, "black pixels added before the random crop", least=0, most=512)
    flip: bool = setting(True, "mirror half of the images")


@dataclass
class CBA:
    enabled: bool = setting(False, "add the Continual Bias Adaptor")
    lr: float = setting(0.001, "the adaptor's Adam rate", least=0)
    width: int = setting(256, "the adaptor's hidden units", least=1)
    period: int = setting(5, "stream batches between outer steps", least=1)
    batch_size: int = setting(32, "images in an outer draw", least=1)
    virtual_lr: float = setting(0.03, "rate of the virtual SGD step on the head", above=0)


@dataclass
class Eval:
    every: int = setting(50, "steps between anytime evaluations; 0 for none", least=0)
    samples: int = setting(1000, "test images that they score; 0 for all", least=0)
    readouts: list[str] = setting([], "readouts to score too, such as [average+discriminant]")
    readouts_each_task: bool = setting(True, "false scores them after the last task alone")
    predict: str | None = setting(None, "a readout to use as the run's prediction")
    average_rate: float = setting(0.01, "rate of the weight average", above=0, most=1)
    shrinkage: float = setting(0.1, "the discriminant's ridge, in variances", above=0)
    shrink_per_feature: bool = setting(False, "each feature's own variance, not their mean")
    batch_size: int = setting(100, "images per evaluation pass", least=1)


@dataclass
class WandB:
    mode: str = setting(
        "auto",
        "auto is online with a key, else offline",
        choices=("auto", "online", "offline", "disabled"),
    )
    project: str = setting("cba-lightning", "the W&B project")
    entity: str | None = setting(None, "the W&B user or team")


@dataclass
class Config:
    """Once checked, `method`, `backbone` and `optimizer` are dicts and `buffer` is an int."""

    method: Any = MISSING
    backbone: Any = MISSING
    optimizer: Any = MISSING
    data: Data = field(default_factory=Data)
    buffer: Any = setting(500, "replay slots: 5000 or 5k")
    seed: int = setting(0, "seeds the weights, the stream and the draws", least=0)
    stream: Stream = field(default_factory=Stream)
    replay: Replay = field(default_factory=Replay)
    augment: Augment = field(default_factory=Augment)
    cba: CBA = field(default_factory=CBA)
    eval: Eval = field(default_factory=Eval)
    precision: str = setting(
        "auto", "auto is bf16 where it is native, else fp32", choices=("auto", "fp32", "bf16")
    )
    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    wandb: WandB = field(default_factory=WandB)
    log_every: int = setting(10, "steps averaged into a point of the loss curves", least=1)
    checkpoint_seconds: float = setting(300.0, "time between checkpoints", least=0)
    out: str = setting("runs", "parent of the run folders")
    rerun: bool = setting(False, "repeat the run even if it is finished")
    grids: list[Any] = setting([], "an experiment's sweep: settings, each with its values")
