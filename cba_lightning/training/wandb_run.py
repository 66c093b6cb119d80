"""Mirrors a run to Weights & Biases. The result file stays the record."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cba_lightning.config.schema import WandB
from cba_lightning.evaluation.metrics import METRICS, Matrix
from cba_lightning.runs.identity import method_label
from cba_lightning.runs.result import Result
from cba_lightning.runs.run_folder import RunFolder

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20.0
FINISH_SECONDS = 120.0


@contextmanager
def wandb_run(
    settings: WandB, config: dict[str, Any], folder: RunFolder, group: str
) -> Iterator[Any]:
    """One that is started here is always finished, or this process's next job would join it."""
    import wandb  # Takes over a second, which a run without W&B need not pay.

    labelled = {**config, "label": method_label(config)}
    if wandb.run is not None:  # The caller's, as under a sweep's agent. It stays open.
        wandb.run.config.update(labelled, allow_val_change=True)
        for ours in ("loss/*", "cba/*", "method/*", "anytime*", "eval/*", "eval_by_task/*"):
            wandb.run.define_metric(ours, step_metric="images")
        yield wandb.run
        return

    def start(mode: Any) -> Any:
        return wandb.init(
            mode=mode,
            project=settings.project_in_effect,
            entity=settings.entity,
            # Shared by the runs, so that W&B's own viewer compares them. Absolute, because its
            # service keeps the working folder of its first run.
            dir=folder.path.parent.absolute(),
            id=_run_id(folder, config["seed"]),
            resume="allow" if mode == "online" else None,
            name=folder.path.name,
            group=group,
            config=labelled,
            allow_val_change=True,
            settings=wandb.Settings(
                silent=True,
                console="off",
                init_timeout=CONNECT_SECONDS,
                finish_timeout=FINISH_SECONDS,
                finish_timeout_raises=True,
            ),
        )

    run = None
    if settings.mode_in_effect not in ("offline", "dryrun"):
        try:
            if wandb.login(prompt=False, verify=False):
                run = start("online")
                log.info("W&B: %s", run.url)
            elif settings.mode_in_effect == "online":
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
        files = Path(run.dir).parent
        try:
            run.finish(exit_code=exit_code)
        except TimeoutError:
            log.warning("W&B did not take all of this run. Later, run: wandb sync %s", files)


def _run_id(folder: RunFolder, seed: int) -> str:
    """One id for a run and its resumptions. A run that starts afresh gets a new one."""
    if not (folder.wandb_id.exists() and folder.checkpoint.exists()):
        # W&B's own viewer lists offline runs by their ids.
        label = folder.path.name.partition("-")[0][:20]
        folder.wandb_id.write_text(f"{label}-s{seed}-{secrets.token_hex(8)}")
    return folder.wandb_id.read_text()


def log_result(run: Any, result: Result) -> None:
    import wandb

    def by_task(matrix: Matrix) -> Any:
        cells = [[len(row), j + 1, a] for row in matrix for j, a in enumerate(row)]
        return wandb.Table(columns=["after_task", "task", "accuracy"], data=cells)

    names = result.classes
    confusion = [
        [names[true], names[predicted], n] for true, predicted, n in result.confusion_cells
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
