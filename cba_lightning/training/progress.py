"""The progress bar, the progress in the status file, and a clock that survives interruptions."""

import sys
import time
from statistics import fmean
from typing import Any

from lightning import Callback, Trainer
from tqdm import tqdm

from cba_lightning.common.progress import progress_bar
from cba_lightning.evaluation.readout_names import OWN_PREDICTION
from cba_lightning.runs.run_folder import Position, RunFolder
from cba_lightning.stream.batches import Stream, StreamBatch
from cba_lightning.training.objects import RunObjects

_SECONDS_BETWEEN_NOTES = 10


class Progress(Callback):
    """Shows one bar over the whole stream, and prints a line for each finished task.

    Without `bar` it shows no bar, and prints the lines only if the user has brought another one.
    """

    def __init__(self, objects: RunObjects, bar: bool) -> None:
        self.stream, self.evaluator, self.bar = objects.stream, objects.evaluator, bar
        self.tasks = len(objects.curriculum.tasks)
        self.scored = "domains" if objects.curriculum.domains else "classes"
        self._bar: tqdm[Any] | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._bar = progress_bar(
            "Training",
            total=len(self.stream),
            initial=self.stream.position,
            disable=not self.bar,
            unit="step",
            smoothing=0.02,
        )

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: StreamBatch, index: int
    ) -> None:
        assert self._bar is not None
        task = f"Task {batch.task.index + 1}/{self.tasks}"
        self._bar.set_description_str(task, refresh=False)
        if (rows := module.history.rows) and "loss/total" in rows[-1]:
            self._bar.set_postfix_str(f"loss {rows[-1]['loss/total']:.3f}", refresh=False)
        self._bar.update()
        if (self.bar or trainer.progress_bar_callback) and self.evaluator.adds_row_after(batch):
            matrices = self.evaluator.matrices
            matrix = matrices.get(self.evaluator.predict)
            accuracy = fmean((matrix or matrices[OWN_PREDICTION])[-1])
            caveat = "" if matrix else ", without the readout"
            self._bar.write(
                f"{task}: {accuracy:.2f}% on the {self.scored} so far{caveat}", sys.stderr
            )

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


class ProgressNotes(Callback):
    """Notes in the run's folder how far it has come, for `cba-lightning status` to read."""

    def __init__(self, folder: RunFolder, stream: Stream) -> None:
        self.folder, self.stream = folder, stream
        self._first_step = 0
        self._started_at = self._noted_at = 0.0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._first_step, self._started_at = self.stream.position, time.monotonic()
        self._note(self._first_step, seconds_left=None)

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: StreamBatch, index: int
    ) -> None:
        now, step = time.monotonic(), batch.step + 1
        if now - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            # Only this attempt gives the pace, since an earlier one may have had other hardware.
            pace = (now - self._started_at) / (step - self._first_step)
            self._note(step, seconds_left=pace * (len(self.stream) - step))

    def _note(self, step: int, seconds_left: float | None) -> None:
        self.folder.note_progress(Position(step, len(self.stream), seconds_left, time.time()))
        self._noted_at = time.monotonic()


class Stopwatch(Callback):
    """Seconds in the training loop and in the whole run, summed over the run's attempts."""

    def __init__(self, started: float) -> None:
        self._started = {"total": started}
        self._earlier = {"total": 0.0, "loop": 0.0}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._started["loop"] = time.perf_counter()

    def seconds(self) -> dict[str, float]:
        now = time.perf_counter()
        return {name: self._earlier[name] + now - start for name, start in self._started.items()}

    def state_dict(self) -> dict[str, float]:
        return self.seconds()

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self._earlier = state_dict
