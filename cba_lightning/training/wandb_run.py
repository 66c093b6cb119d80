"""Mirrors a run to Weights & Biases. The result file stays the record."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cba_lightning.config.schema import WandB
from cba_lightning.evaluation.metrics import METRICS, Matrix
from cba_lightning.runs.identity import method_label
from cba_lightning.runs.result import Result
from cba_lightning.runs.run_folder import RunFolder

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20.0


@contextmanager
def wandb_run(
    settings: WandB, config: dict[str, Any], folder: RunFolder, group: str
) -> Iterator[Any]:
    """A W&B run that is always finished, or the next job in this process would join it."""
    import wandb  # Takes over a second, which a run without W&B need not pay.

    def start(mode: Any) -> Any:
        return wandb.init(
            mode=mode,
            project=settings.project,
            entity=settings.entity,
            # Shared by the runs, so that W&B's own viewer compares them. Absolute, because its
            # service keeps the working folder of its first run.
            dir=folder.path.parent.absolute(),
            id=_run_id(folder),
            resume="allow" if mode == "online" else None,
            name=folder.path.name,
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


def _run_id(folder: RunFolder) -> str:
    """One id for a run and its resumptions. A run that starts afresh gets a new one."""
    if not (folder.wandb_id.exists() and folder.checkpoint.exists()):
        folder.wandb_id.write_text(secrets.token_hex(8))
    return folder.wandb_id.read_text()


def log_result(run: Any, result: Result) -> None:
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
    run.log(
        {
            "accuracy_matrix": by_task(result.accuracy_matrix),
            "task_il_matrix": by_task(result.task_il_matrix),
            "confusion_matrix": wandb.Table(["class", "predicted", "images"], confusion),
        }
    )
    summary = {name: getattr(result, name) for name in METRICS}
    summary |= {f"seconds/{name}": value for name, value in result.seconds.items()}
    summary |= {f"cost/{name}": value for name, value in result.cost.items()}
    for name, scores in (result.readouts or {}).items():
        summary |= {f"readouts/{name}/{figure}": scores[figure] for figure in ("acc", "fm")}
    run.summary.update({key: value for key, value in summary.items() if value is not None})
