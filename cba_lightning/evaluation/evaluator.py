"""Scores a run as it goes, without changing its training."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cba_lightning.common.errors import DivergedError
from cba_lightning.datasets.hold_out import rank_within_class
from cba_lightning.evaluation.accuracy import TaskAccuracy, evaluate
from cba_lightning.evaluation.metrics import Matrix, Scores
from cba_lightning.evaluation.readout_names import OWN_PREDICTION
from cba_lightning.evaluation.readouts import Readouts
from cba_lightning.evaluation.seen_curve import SeenCurve
from cba_lightning.learner.learner import Learner
from cba_lightning.models.classifier import Predictor
from cba_lightning.models.feature_cache import FeatureCache
from cba_lightning.models.readout import as_predictor, in_eval_mode
from cba_lightning.stream.batches import StreamBatch
from cba_lightning.stream.curriculum import Curriculum
from cba_lightning.stream.tasks import Task


class Evaluator:
    """Adds a row to each accuracy matrix at a task's end, and points to the curves on the way.

    Args:
        curriculum: Holds the tasks and the test images.
        every: The number of steps between two points of the anytime curve, or 0 for no curve.
        every_images: The number of stream images between two points of A_AUC's curve.
        samples: How many test images a point of the anytime curve scores, or 0 for all.
        batch_size: The number of test images in a pass.
        readouts: Further predictors that are scored beside the method's own.
        predict: The readout that gives the run's metrics and diagnostics, and is saved.
        readouts_each_task: If false, the readouts are scored only after the last task.
        forward_transfer: Whether to score each task before it is learned, too.
    """

    def __init__(
        self,
        curriculum: Curriculum,
        *,
        every: int = 0,
        every_images: int = 0,
        samples: int = 0,
        batch_size: int = 100,
        readouts: Readouts | None = None,
        predict: str = OWN_PREDICTION,
        readouts_each_task: bool = True,
        forward_transfer: bool = False,
    ) -> None:
        self.test, self.scored_tasks = curriculum.test, curriculum.scored_tasks
        self.test_tasks, self.reached = curriculum.test_tasks, curriculum.reached
        self.seen_curve = SeenCurve(self.test, len(curriculum.classes), every_images, batch_size)
        self.every, self.batch_size = every, batch_size
        self.readouts, self.predict = readouts, predict
        self.readouts_each_task = readouts_each_task
        self.feature_cache: FeatureCache | None = None
        self.in_sample = np.ones(len(self.test), dtype=bool)
        if 0 < samples < len(self.test):
            # Each class gives as many images as any other, in each of its domains.
            strata = self.test_tasks * len(curriculum.classes) + self.test.labels
            each = max(1, samples // len(np.unique(strata)))
            self.in_sample = rank_within_class(strata, "anytime sample") < each

        self.matrices: dict[str, Matrix] = {}
        self.task_il_matrix: Matrix = []
        self.old_as_new: list[float | None] = []
        self.anytime: list[dict[str, Any]] = []
        self.anytime_defined, self.forward_transfer = every > 0, forward_transfer
        self.untrained: list[list[float]] = []  # Each task's class-IL and task-IL accuracy.
        self.transfers: list[list[float]] = []
        self.seconds = 0.0
        # These are replaced at each task's end and read after the last, so no checkpoint has them.
        self.confusion: list[list[int]] = []
        self.calibration_error: float | None = None
        self.predictor: Predictor | None = None

    def scores(self) -> Scores:
        return Scores(
            matrix=self.matrices[self.predict],
            own_matrix=self.matrices[OWN_PREDICTION],
            task_il_matrix=self.task_il_matrix,
            anytime=self.anytime,
            confusion_cells=self.confusion,
            seen_curve=self.seen_curve.points if self.seen_curve.every else None,
            calibration_error=self.calibration_error,
            transfers=self.transfers,
        )

    def before_first_step(self, learner: Learner, batch: StreamBatch) -> None:
        if self.forward_transfer:
            with self._scoring(learner):
                self.untrained = self._by_task(learner.model, batch, self.test_tasks >= 0)

    def adds_row_after(self, batch: StreamBatch) -> bool:
        """Whether the batch ends a task, unless the next task brings nothing new to score."""
        now, *later = self.reached[batch.task.index : batch.task.index + 2]
        return batch.ends_task and later != [now]

    def _current(self, batch: StreamBatch) -> Task:
        """The scored task that this batch belongs to. In joint training it is always the first."""
        return self.scored_tasks[min(self.reached[batch.task.index] - 1, batch.task.index)]

    def after_step(self, learner: Learner, batch: StreamBatch) -> None:
        anytime = self.anytime_defined and (batch.step + 1) % self.every == 0
        if self.readouts:
            self.readouts.after_step(learner.steps - 1)
        row, seen = self.adds_row_after(batch), self.seen_curve.is_due_after(batch)
        if not (anytime or row or seen):
            return
        with self._scoring(learner):
            predictor = as_predictor(learner.method.predictor())
            # Under a mask, nothing has trained the logits of the classes that are still to come.
            kept = None if learner.mask is None else learner.mask.seen
            if anytime:
                self._add_point(predictor, batch, kept)
            if seen:
                self.seen_curve.add_point(predictor, batch)
            if row:
                assert predictor is not None, "A method must be able to predict at a task's end."
                if self.feature_cache:
                    self.feature_cache.check_weights()
                self._add_row(predictor, batch, kept)

    @contextmanager
    def _scoring(self, learner: Learner) -> Iterator[None]:
        if self.test.device.type == "cuda":
            torch.cuda.synchronize()  # Otherwise queued training is timed as evaluation.
        start = time.perf_counter()
        with torch.no_grad(), in_eval_mode(learner), learner.passes.paused():
            yield
        self.seconds += time.perf_counter() - start

    def _so_far(self, batch: StreamBatch) -> np.ndarray:
        """A mask of the test images whose tasks have begun."""
        return self.test_tasks < self.reached[batch.task.index]

    def _accuracies(
        self, predictor: Predictor, batch: StreamBatch, chosen: np.ndarray, kept: Tensor | None
    ) -> dict[str, list[float]]:
        scores = self._score({OWN_PREDICTION: predictor}, batch, chosen, kept)
        return scores[OWN_PREDICTION].compute()

    def _by_task(
        self, predictor: Predictor, batch: StreamBatch, chosen: np.ndarray
    ) -> list[list[float]]:
        """The class-IL and task-IL accuracy of each task that has `chosen` images."""
        scores = self._accuracies(predictor, batch, chosen, kept=None)
        return [list(pair) for pair in zip(scores["class_il"], scores["task_il"], strict=True)]

    def _add_point(
        self, predictor: Predictor | None, batch: StreamBatch, kept: Tensor | None
    ) -> None:
        if predictor is None:
            # A curve of only the steps at which the method can predict would flatter it.
            self.anytime, self.anytime_defined = [], False
            return
        chosen = self._so_far(batch) & self.in_sample
        accuracies = self._accuracies(predictor, batch, chosen, kept)["class_balanced"]
        self.anytime.append(
            {
                "images": batch.images_seen,
                "task": self._current(batch).index,
                "acc": fmean(accuracies),
                "tasks": accuracies,
            }
        )

    def _add_row(self, predictor: Predictor, batch: StreamBatch, kept: Tensor | None) -> None:
        predictors = {OWN_PREDICTION: predictor.snapshot()}
        is_last = batch.task.index + 1 == len(self.reached)
        if self.readouts and (self.readouts_each_task or is_last):
            predictors |= self.readouts.build(predictor, predictors[OWN_PREDICTION], batch.task)
        if self.forward_transfer and (coming := self.reached[batch.task.index]) < len(
            self.scored_tasks
        ):
            (ahead,) = self._by_task(predictors[OWN_PREDICTION], batch, self.test_tasks == coming)
            self.transfers.append(np.subtract(ahead, self.untrained[coming]).tolist())
        scores = self._score(predictors, batch, self._so_far(batch), kept)
        accuracies = {name: score.compute() for name, score in scores.items()}
        for name, own in accuracies.items():
            self.matrices.setdefault(name, []).append(own["class_il"])
        if self.predict not in scores:
            return
        main = scores[self.predict]
        self.task_il_matrix.append(accuracies[self.predict]["task_il"])
        self.old_as_new.append(main.old_as_new(self._current(batch)))
        self.confusion, self.calibration_error = main.confusion_cells(), main.calibration_error()
        self.predictor = predictors[self.predict]

    def _score(
        self,
        predictors: dict[str, Predictor],
        batch: StreamBatch,
        chosen: np.ndarray,
        kept: Tensor | None,
    ) -> dict[str, TaskAccuracy]:
        """Score the `chosen` test images. All predictors but the first must be snapshots."""
        images, tasks = self.test[chosen], self.test_tasks[chosen]
        scores = evaluate(predictors, images, self.scored_tasks, tasks, self.batch_size, kept)
        if any(score.has_nan for score in scores.values()):
            raise DivergedError("The prediction", batch.task.index, batch.step)
        return scores

    _SAVED = ("matrices", "task_il_matrix", "old_as_new", "anytime", "anytime_defined", "seconds")

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self._SAVED}
        state |= {"seen_curve": self.seen_curve.state_dict()}
        state |= {"buffer_rows": self.feature_cache.state_dict() if self.feature_cache else None}
        state |= {"untrained": self.untrained, "transfers": self.transfers}
        return state | {"readouts": self.readouts.state_dict() if self.readouts else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in self._SAVED:
            setattr(self, name, state_dict[name])
        if self.feature_cache:
            self.feature_cache.load_state_dict(state_dict.get("buffer_rows"))
        if self.forward_transfer:
            self.untrained, self.transfers = state_dict["untrained"], state_dict["transfers"]
        if self.seen_curve.every:
            self.seen_curve.load_state_dict(state_dict["seen_curve"])
        if self.readouts:
            self.readouts.load_state_dict(state_dict["readouts"])
