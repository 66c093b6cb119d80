"""Builds a run's objects from its checked settings."""

from functools import partial

import torch

from cba_lightning.adaptor import BiasAdaptor
from cba_lightning.config.schema import Config
from cba_lightning.config.targets import build, traits_of
from cba_lightning.data.augment import CropAndFlip
from cba_lightning.data.images import Dataset
from cba_lightning.data.module import StreamModule
from cba_lightning.errors import UserError
from cba_lightning.evaluation.evaluator import OWN, Evaluator
from cba_lightning.evaluation.readouts import Readouts
from cba_lightning.learner import Learner
from cba_lightning.memory.buffer import Buffer
from cba_lightning.methods.base import Context, Method
from cba_lightning.models.backbones import build_backbone
from cba_lightning.models.classifier import Classifier
from cba_lightning.models.feature_heads import discriminant_head
from cba_lightning.seeds import seed_globals


def build_data(config: Config, dataset: Dataset, device: torch.device) -> StreamModule:
    assert config.stream.tasks is not None
    return StreamModule(
        dataset,
        tasks=config.stream.tasks,
        seed=config.seed,
        device=device,
        blur=config.stream.blur,
        class_order=config.stream.class_order,
        validation=config.data.validation,
        joint=traits_of(config.method).tasks == "joint",
    )


def build_learner(config: Config, dataset: Dataset, data: StreamModule, bf16: bool) -> Learner:
    _check_quota(config, data)
    image_shape = data.train.pixels.shape[1:]
    seed_globals(config.seed, "method")
    method: Method = build("method", config.method)
    seed_globals(config.seed, "weights")
    backbone, feature_size = build_backbone(config.backbone, side=image_shape[-1])
    mean, std = getattr(backbone, "normalization", None) or (dataset.mean, dataset.std)
    head = method.build_head(feature_size, data.phases)
    context = Context(
        Classifier(backbone, head, mean, std, bf16).train(),
        Buffer(config.buffer, image_shape, most_items=len(data.train) * config.stream.epochs),
        data.phases,
        feature_size,
        CropAndFlip(config.augment.padding, config.augment.flip),
    )
    adaptor, cba = None, config.cba
    if cba.enabled:
        seed_globals(config.seed, "adaptor")
        adaptor = BiasAdaptor(context.classes, cba.width, cba.lr, cba.virtual_lr)
    seed_globals(config.seed, "method setup")
    learner = Learner(
        method,
        context,
        partial(build, "optimizer", config.optimizer),
        adaptor,
        seed=config.seed,
        draw_size=config.replay.batch_size,
        outer_draw_size=cba.batch_size,
        outer_period=cba.period,
        updates=config.stream.updates,
        log_every=config.log_every,
    )
    data.plan_stream(
        method.mixes(data.phase_images), config.stream.batch_size, config.stream.epochs
    )
    return learner.to(data.train.device)


def _check_quota(config: Config, data: StreamModule) -> None:
    shares = {"per_class": ("classes", len(data.classes)), "per_task": ("tasks", len(data.phases))}
    groups, count = shares.get(traits_of(config.method).buffer or "", ("", 0))
    if config.buffer < count:
        raise UserError(
            f"buffer={config.buffer} is too small for {config.method['name']}, which needs a slot "
            f"for each of the {count} {groups}."
        )


def build_evaluator(config: Config, data: StreamModule, learner: Learner) -> Evaluator:
    settings, readouts = config.eval, None
    if settings.readouts:
        readouts = Readouts(
            settings.readouts,
            learner.model,
            learner.buffer,
            len(data.classes),
            settings.average_rate,
            partial(
                discriminant_head,
                shrinkage=settings.shrinkage,
                per_feature=settings.shrink_per_feature,
            ),
            config.seed,
        )
    return Evaluator(
        data.test,
        data.tasks,
        every=settings.every,
        samples=settings.samples,
        batch_size=settings.batch_size,
        readouts=readouts,
        predict=settings.predict or OWN,
        readouts_each_task=settings.readouts_each_task,
    )
