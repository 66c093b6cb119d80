"""Builds a run's objects from its checked settings."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from cba_lightning.adaptor import Adaptor
from cba_lightning.config.schema import OFFERED, Config
from cba_lightning.config.targets import build, traits_of
from cba_lightning.datasets.images import Dataset
from cba_lightning.errors import UserError
from cba_lightning.evaluation.evaluator import OWN, Evaluator
from cba_lightning.evaluation.readouts import Readouts
from cba_lightning.learner import Learner
from cba_lightning.memory.policies import Policy
from cba_lightning.models.backbones import Frozen
from cba_lightning.models.feature_heads import discriminant_head
from cba_lightning.models.feature_memo import FeatureMemo
from cba_lightning.seeds import seed_globals
from cba_lightning.stream.augment import CropAndFlip, Unaugmented
from cba_lightning.stream.batches import Stream
from cba_lightning.stream.curriculum import Curriculum
from cba_lightning.stream.kinds import StreamKind
from cba_lightning.training.module import LearnerModule


@dataclass(frozen=True)
class Assembly:
    curriculum: Curriculum
    stream: Stream
    module: LearnerModule
    evaluator: Evaluator


def assemble(config: Config, dataset: Dataset, device: torch.device, bf16: bool) -> Assembly:
    curriculum = _curriculum(config, dataset, device)
    learner = _learner(config, dataset, curriculum, bf16)
    mixes = learner.method.mixes(curriculum.phase_images)
    settings = config.stream
    stream = curriculum.stream(
        mixes, settings["batch_size"], settings["epochs"], settings["drop_last"]
    )
    learner.to(device)
    optimizer = build("optimizer", config.optimizer, learner.trained, kind=Optimizer)
    scheduler = _scheduler(config, optimizer, len(stream))
    module = LearnerModule(learner, optimizer, scheduler, config.log_every)
    return Assembly(curriculum, stream, module, _evaluator(config, curriculum, learner))


def _curriculum(config: Config, dataset: Dataset, device: torch.device) -> Curriculum:
    stream, traits = config.stream, traits_of(config.method)
    seed_globals(config.seed, "stream")
    curriculum = Curriculum(
        dataset,
        build("stream", stream, kind=StreamKind, **{key: stream[key] for key in OFFERED}),
        seed=config.seed,
        device=device,
        imbalance=stream["imbalance"],
        validation=config.data.validation,
        joint=traits.tasks == "joint",
    )
    if traits.tasks == "disjoint" and not curriculum.is_disjoint:
        raise UserError(
            f"stream={stream['name']} does not suit {config.method['name']}: its loss and its "
            "buffer quotas assume that each class comes in one task."
        )
    return curriculum


def _learner(config: Config, dataset: Dataset, curriculum: Curriculum, bf16: bool) -> Learner:
    _check_quota(config, curriculum)
    classes, image_shape = len(curriculum.classes), curriculum.train.pixels.shape[1:]
    side = config.data.size or image_shape[-1]
    seed_globals(config.seed, "method")
    method = build("method", config.method)
    memory = build("memory", config.memory, kind=Policy, classes=classes)
    augment = config.augment["_target_"] and build("augment", config.augment)
    adaptor = None
    if config.cba["enabled"]:
        seed_globals(config.seed, "adaptor")
        adaptor = build("cba", config.cba, kind=Adaptor, classes=classes)
    seed_globals(config.seed, "weights")  # For the head too, which the learner builds first.
    backbone = build("backbone", config.backbone, kind=nn.Module, image_size=side)
    return Learner(
        method,
        Frozen(backbone) if config.backbone.get("frozen") else backbone,
        classes=classes,
        image_shape=image_shape,
        buffer=config.buffer,
        adaptor=adaptor,
        memory=memory,
        augment=augment,
        normalization=getattr(backbone, "normalization", None) or (dataset.mean, dataset.std),
        tasks=curriculum.phases,
        most_images=len(curriculum.train) * config.stream["epochs"],
        seed=config.seed,
        draw_size=config.replay.batch_size,
        outer_draw_size=config.cba["batch_size"],
        outer_period=config.cba["period"],
        updates=config.stream["updates"],
        grad_clip=config.grad_clip,
        bf16=bf16,
        input_size=None if side == image_shape[-1] else side,
    )


def _check_quota(config: Config, curriculum: Curriculum) -> None:
    shares = {
        "per_class": ("classes", len(curriculum.classes)),
        "per_task": ("tasks", len(curriculum.phases)),
    }
    groups, count = shares.get(traits_of(config.method).buffer or "", ("", 0))
    if config.buffer < count:
        raise UserError(
            f"buffer={config.buffer} is too small for {config.method['name']}, which needs a slot "
            f"for each of the {count} {groups}."
        )


def _scheduler(config: Config, optimizer: Optimizer, steps: int) -> LRScheduler | None:
    if config.scheduler["_target_"] is None:
        return None
    scheduler = build(
        "scheduler", config.scheduler, optimizer, kind=LRScheduler, total_steps=steps, T_max=steps
    )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UserError(
            "ReduceLROnPlateau needs a validation score, which a stream does not give its learner. "
            "Use a schedule by step, or set the rate in a callback."
        )
    return scheduler


def _evaluator(config: Config, curriculum: Curriculum, learner: Learner) -> Evaluator:
    settings, readouts = config.eval, None
    if settings.readouts:
        readouts = Readouts(
            settings.readouts,
            learner.model,
            learner.buffer,
            len(curriculum.classes),
            settings.average_rate,
            partial(
                discriminant_head,
                shrinkage=settings.shrinkage,
                per_feature=settings.shrink_per_feature,
            ),
            config.seed,
        )
    return Evaluator(
        curriculum,
        every=settings.every,
        every_images=settings.every_images,
        samples=settings.samples,
        batch_size=settings.batch_size,
        readouts=readouts,
        predict=settings.predict or OWN,
        readouts_each_task=settings.readouts_each_task,
        memo=_give_memo(config, curriculum, learner),
    )


def _give_memo(config: Config, curriculum: Curriculum, learner: Learner) -> FeatureMemo | None:
    backbone, augment = learner.model.backbone, learner.method.context.augmentation
    if not isinstance(backbone, Frozen):
        return None
    images_recur = isinstance(augment, Unaugmented) or augment == CropAndFlip(0, flip=False)
    # Readouts may see each image mirrored, and with renewed statistics.
    views = 4 if config.eval.readouts else 1
    backbone.memo.capacities = {
        "training": len(curriculum.train) if images_recur else 0,
        "scoring": views * (len(curriculum.test) + learner.buffer.size),
    }
    return backbone.memo
