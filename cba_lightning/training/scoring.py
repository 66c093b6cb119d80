"""The callbacks that score a run as it goes, and hand its figures to Lightning's logging."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from cba_lightning.common.errors import suggest
from cba_lightning.evaluation.evaluator import Evaluator
from cba_lightning.evaluation.metrics import METRICS
from cba_lightning.stream.batches import StreamBatch

log = logging.getLogger(__name__)


class Scoring(Callback):
    """Calls the evaluator around each step, and saves its state with the run."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator

    def on_train_batch_start(
        self, trainer: Trainer, module: Any, batch: StreamBatch, index: int
    ) -> None:
        if batch.step == 0:
            self.evaluator.before_first_step(module.learner, batch)

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: StreamBatch, index: int
    ) -> None:
        self.evaluator.after_step(module.learner, batch)

    def state_dict(self) -> dict[str, Any]:
        return self.evaluator.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.evaluator.load_state_dict(state_dict)


class Publishing(Callback):
    """Logs what a step added to the curves and the matrix, with the stream images seen by then.

    There is no validation loop, so this calls `on_validation_end` on the `listeners`, which are a
    user's callbacks. A listener with a `monitor` is called whenever that value is new. Any other
    listener is called whenever the run has been scored.
    """

    def __init__(self, evaluator: Evaluator, listeners: Sequence[Callback]) -> None:
        self.evaluator = evaluator
        # In `on_validation_end`, a progress bar would close a validation bar that it never opened.
        self.listeners = [one for one in listeners if not isinstance(one, ProgressBar)]
        self._rows = self._points = 0
        self._ours: set[str] = set()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._rows, self._points = len(module.history.rows), len(self.evaluator.anytime)

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: StreamBatch, index: int
    ) -> None:
        if not (trainer.loggers or self.listeners):
            return
        values = self._new_scores(batch)
        scored = bool(values)
        for row in module.history.rows[self._rows :]:
            values |= row
        self._rows = len(module.history.rows)
        if not values:
            return
        values["images"] = batch.images_seen
        # The loggers are called directly, because `log_dict` would round the values to fp32.
        for logger in trainer.loggers:
            logger.log_metrics(values, step=batch.step)
            logger.save()
        if self.listeners:  # `log_dict` costs 0.3 ms for each value, and only they read it.
            self._tell_listeners(trainer, module, values, scored)

    def _tell_listeners(
        self, trainer: Trainer, module: LightningModule, values: dict[str, float], scored: bool
    ) -> None:
        module.log_dict({key: float(x) for key, x in values.items()}, logger=False, batch_size=1)
        self._ours.update(values)
        # What a callback logs by itself counts as new in every window.
        fresh = values.keys() | (trainer.callback_metrics.keys() - self._ours)
        for listener in self.listeners:
            monitor = getattr(listener, "monitor", None)
            if scored if monitor is None else monitor in fresh:
                listener.on_validation_end(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        for listener in self.listeners:
            monitor, logged = getattr(listener, "monitor", None), trainer.callback_metrics
            if monitor is not None and logged and monitor not in logged:
                name, advice = type(listener).__name__, suggest(monitor, logged)
                log.warning("%s monitors %s, which was never logged. %s", name, monitor, advice)

    def _new_scores(self, batch: StreamBatch) -> dict[str, float]:
        evaluator = self.evaluator
        values: dict[str, float] = {}
        for point in evaluator.anytime[self._points :]:
            values |= {"anytime/acc": point["acc"], **_by_task("anytime", point["tasks"])}
        self._points = len(evaluator.anytime)
        if evaluator.adds_row_after(batch) and evaluator.predict in evaluator.matrices:
            scores = evaluator.scores()
            figures = {one.logged_as or name: one.of(scores) for name, one in METRICS.items()}
            figures["old_as_new"] = evaluator.old_as_new[-1]
            values |= {f"eval/{name}": x for name, x in figures.items() if x is not None}
            values |= _by_task("eval", scores.matrix[-1])
        return values


def _by_task(prefix: str, accuracies: list[float]) -> dict[str, float]:
    return {f"{prefix}_by_task/{index + 1}": value for index, value in enumerate(accuracies)}
