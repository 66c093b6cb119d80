"""Mirrors a run to Weights & Biases. The result file stays the record."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from cba_lightning.config.schema import WandB
from cba_lightning.data.stream import StreamBatch
from cba_lightning.evaluation.evaluator import Evaluator
from cba_lightning.evaluation.metrics import summarise
from cba_lightning.result import Matrix, Result
from cba_lightning.runs.folder import RunFolder
from cba_lightning.runs.identity import method_label

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20.0


@contextmanager
def wandb_run(settings: WandB, config: dict[str, Any], folder: Path, group: str) -> Iterator[Any]:
    """A W&B run that is always finished, or the next job in this process would join it."""
    import wandb  # Takes over a second, which a run without W&B need not pay.

    def start(mode: Any) -> Any:
        return wandb.init(
            mode=mode,
            project=settings.project,
            entity=settings.entity,
            dir=folder.absolute(),  # W&B's service keeps the working folder of its first run.
            id=_run_id(folder),
            resume="allow" if mode == "online" else None,
            name=folder.name,
            group=group,
            config={**config, "label": method_label(config)},
            allow_val_change=True,
            settings=wandb.Settings(silent=True, console="off", init_timeout=CONNECT_SECONDS),
        )

    run = None
    if settings.mode != "offline":
        try:
            if wandb.login(prompt=False, verify=False):
                run = start("online")
                log.info("W&B: %s", run.url)
            elif settings.mode == "online":
                log.warning("W&B has no key, so this run is logged offline. Run `wandb login`.")
        except wandb.Error as error:
            log.warning("W&B is out of reach, so this run is logged offline: %s", error)
    run = run or start("offline")
    exit_code = 1
    try:
        run.define_metric("*", step_metric="images")
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)


def _run_id(folder: Path) -> str:
    """One id for a run and its resumptions. A run that starts afresh gets a new one."""
    file = folder / "wandb-id"
    if not (file.exists() and RunFolder(folder).checkpoint.exists()):
        file.write_text(secrets.token_hex(8))
    return file.read_text()


class Tracker(Callback):
    """Logs what the step added to the curves and the matrix, against stream images seen."""

    def __init__(self, run: Any, evaluator: Evaluator) -> None:
        self.run, self.evaluator = run, evaluator
        self._rows = self._points = 0

    def on_train_start(self, trainer: Trainer, learner: Any) -> None:
        self._rows, self._points = len(learner.history.rows), len(self.evaluator.anytime)

    def on_train_batch_end(
        self, trainer: Trainer, learner: Any, outputs: Any, batch: StreamBatch, index: int
    ) -> None:
        evaluator = self.evaluator
        values: dict[str, float] = {}
        for row in learner.history.rows[self._rows :]:
            values |= row
        for point in evaluator.anytime[self._points :]:
            values |= {"anytime/acc": point["acc"], **_by_task("anytime", point["tasks"])}
        self._rows, self._points = len(learner.history.rows), len(evaluator.anytime)
        if batch.ends_task and (matrix := evaluator.matrices.get(evaluator.predict)):
            scores = summarise(matrix) | {
                "task_il": summarise(evaluator.task_il_matrix)["acc"],
                "old_as_new": evaluator.old_as_new[-1],
            }
            values |= {f"eval/{name}": value for name, value in scores.items() if value is not None}
            values |= _by_task("eval", matrix[-1])
        if values:
            self.run.log({**values, "images": batch.images_seen})

    def log_result(self, result: Result) -> None:
        import wandb

        def by_task(matrix: Matrix) -> Any:
            cells = [[len(row), j + 1, a] for row in matrix for j, a in enumerate(row)]
            return wandb.Table(columns=["after_task", "task", "accuracy"], data=cells)

        names = result.classes
        confusion = [
            [names[true], names[predicted], count]
            for true, row in enumerate(result.diagnostics["confusion_matrix"])
            for predicted, count in enumerate(row)
            if count
        ]
        self.run.log(
            {
                "accuracy_matrix": by_task(result.accuracy_matrix),
                "task_il_matrix": by_task(result.task_il_matrix),
                "confusion_matrix": wandb.Table(["class", "predicted", "images"], confusion),
            }
        )
        figures = ("acc", "fm", "bwt", "anytime_acc", "worst_case_acc")
        summary = {name: getattr(result, name) for name in figures}
        summary |= {f"seconds/{name}": value for name, value in result.seconds.items()}
        summary |= {f"cost/{name}": value for name, value in result.cost.items()}
        for name, scores in (result.readouts or {}).items():
            summary |= {f"readouts/{name}/{figure}": scores[figure] for figure in ("acc", "fm")}
        self.run.summary.update({key: value for key, value in summary.items() if value is not None})


def _by_task(prefix: str, accuracies: list[float]) -> dict[str, float]:
    return {f"{prefix}_by_task/{index + 1}": value for index, value in enumerate(accuracies)}
