"""The one training step that every method shares, with or without the adaptor."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from cba_lightning.adaptor import BiasAdaptor, Head, gradient_alignment
from cba_lightning.data.stream import StreamBatch
from cba_lightning.history import History
from cba_lightning.methods.base import Batches, Context, Method, Terms
from cba_lightning.methods.step import Batch, Output, Step
from cba_lightning.models.batchnorm import frozen_statistics
from cba_lightning.models.cost import PassCounter
from cba_lightning.seeds import generator, seed_globals

Encoded = dict[str, tuple[Batch, Tensor]]  # each batch with its features


class Learner(LightningModule):
    """Holds all of a run's training state in its `state_dict`, from the first step on."""

    def __init__(
        self,
        method: Method,
        context: Context,
        optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer],
        adaptor: BiasAdaptor | None = None,
        *,
        seed: int = 0,
        draw_size: int = 32,
        outer_draw_size: int = 32,
        outer_period: int = 5,
        updates: int = 1,
        log_every: int = 10,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.buffer, self.adaptor = context.model, context.buffer, adaptor
        self.build_optimizer = optimizer
        self.seed = seed
        self.draw_size, self.outer_draw_size = draw_size, outer_draw_size
        self.outer_period, self.updates, self.log_every = outer_period, updates, log_every
        self.history = History()
        # Before `setup`, so that the copies a method makes there are counted too.
        self.passes = PassCounter()
        self.model.backbone.register_forward_hook(self.passes)
        self.method = method
        method.context, method.task = context, context.tasks[0]
        method.setup()
        self.trained = [weight for weight in self.parameters() if weight.requires_grad]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.build_optimizer(self.trained)

    def transfer_batch_to_device(self, batch: StreamBatch, *_: Any, **__: Any) -> StreamBatch:
        return batch  # It loads its own images, straight onto the device.

    def training_step(self, batch: StreamBatch) -> None:
        method = self.method
        method.task = batch.task
        seed_globals(self.seed, "step", batch.step)
        if batch.step_in_task == 0:
            method.start_task(batch.data, generator(self.seed, "task start", batch.task.index))

        step = self._step_for(batch)
        adapt = batch.task.index > 0 and batch.step_in_task % self.outer_period == 0
        outputs = self._update(batch, step, adapt)
        for _ in range(self.updates - 1):
            self._update(batch, step, adapt=False)
        with torch.no_grad():
            method.after_step(step, outputs)

        if batch.ends_task or (batch.step_in_task + 1) % self.log_every == 0:
            self.history.close_window(batch.images_seen)
        if batch.ends_task:
            method.end_task(batch.data, generator(self.seed, "task end", batch.task.index))

    def _step_for(self, batch: StreamBatch) -> Step:
        images, labels = batch.images.load()
        if len(batch.slots):
            stored = self.buffer.read(batch.slots)
            images = torch.cat([images, stored["images"]])
            labels = torch.cat([labels, stored["labels"]])
        return Step(
            images,
            labels,
            index=batch.step,
            rng=generator(self.seed, "draws", batch.step),
            draw_size=self.draw_size,
            _buffer=self.buffer,
            _augment=self.method.augment,
            _stream_rng=generator(self.seed, "stream augmentation", batch.step),
            _buffer_rng=generator(self.seed, "buffer", batch.step),
        )

    def _update(self, batch: StreamBatch, step: Step, adapt: bool) -> dict[str, Output]:
        encoded = self._encode(self.method.batches(step))
        diagnostics: Terms = {}
        if self.adaptor is not None and adapt:
            diagnostics = self._outer_step(self.adaptor, step, encoded)

        outputs = _score(encoded, self.model.head, self.adaptor)
        terms = self.method.loss(outputs)
        loss = _total(terms)
        optimizer: Any = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

        if diagnostics:
            offsets = torch.cat([out.logits - out.raw_logits for out in outputs.values()])
            diagnostics["cba/offset_old"] = offsets[:, batch.task.old].mean()
            diagnostics["cba/offset_new"] = offsets[:, batch.task.new].mean()
        losses = {f"loss/{name}": term for name, term in terms.items()}
        self.history.record(batch, {"loss/total": loss, **losses, **diagnostics})
        return outputs

    def _encode(self, batches: Batches) -> Encoded:
        present = {name: batch for name, batch in batches.items() if batch is not None}
        features = self.model.features_apart(
            [batch.images for batch in present.values()],
            [batch.passes for batch in present.values()],
        )
        return dict(zip(present, zip(present.values(), features, strict=True), strict=True))

    def _outer_step(self, adaptor: BiasAdaptor, step: Step, encoded: Encoded) -> Terms:
        # The virtual step moves only the head. So the inner step's features serve here too, and
        # the outer draw needs no backward pass through the backbone.
        inner = {name: (batch, features.detach()) for name, (batch, features) in encoded.items()}
        rng = generator(self.seed, "outer draws", step.index)
        outer_step = replace(step, rng=rng, _stream_rng=rng, draw_size=self.outer_draw_size)
        with torch.no_grad(), frozen_statistics(self.model):
            outer = self._encode(self.method.outer_batches(outer_step))

        def train_loss(head: Head) -> Tensor:
            return _total(self.method.loss(_score(inner, head, adaptor)))

        def buffer_loss(head: Head) -> Tensor:
            return _total(self.method.outer_loss(_score(outer, head, adaptor=None)))

        # A method's own modules run again in these losses, and must not count the batch again.
        with frozen_statistics(self.method):
            loss = adaptor.outer_step(self.model.head, train_loss, buffer_loss)
            inner_product, cosine = gradient_alignment(self.model.head, train_loss, buffer_loss)
        return {
            "cba/outer_loss": loss,
            "cba/gradient_inner_product": inner_product,
            "cba/gradient_cosine": cosine,
        }

    def get_extra_state(self) -> dict[str, int]:
        return dict(self.passes.counts)

    def set_extra_state(self, state: dict[str, int]) -> None:
        self.passes.counts = dict(state)


def _score(encoded: Encoded, head: Head, adaptor: BiasAdaptor | None) -> dict[str, Output]:
    outputs = {}
    for name, (batch, features) in encoded.items():
        raw = head(features)
        outputs[name] = Output(batch, features, raw, raw if adaptor is None else adaptor(raw))
    return outputs


def _total(terms: Terms) -> Tensor:
    return torch.stack(list(terms.values())).sum()
