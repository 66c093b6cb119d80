"""Gathers what a finished run measured into its `Result`."""

from typing import Any

from cba_lightning import hardware
from cba_lightning.data.images import Dataset
from cba_lightning.data.module import StreamModule
from cba_lightning.evaluation.evaluator import Evaluator
from cba_lightning.evaluation.metrics import anytime_accuracy, summarise, worst_case_accuracy
from cba_lightning.learner import Learner
from cba_lightning.result import Result
from cba_lightning.runs.provenance import environment, weights_sha256


def record(
    *,
    name: str,
    config: dict[str, Any],
    sources: dict[str, str | None],
    dataset: Dataset,
    data: StreamModule,
    learner: Learner,
    evaluator: Evaluator,
    seconds: dict[str, float],
) -> Result:
    device = data.train.device
    matrix = evaluator.matrices[evaluator.predict]
    readouts = {
        readout: {**summarise(rows), "accuracy_matrix": rows}
        for readout, rows in evaluator.matrices.items()
    }
    adapted = list(learner.adaptor.parameters()) if learner.adaptor else []
    scores: dict[str, Any] = summarise(matrix)
    return Result(
        name=name,
        config=config,
        scored_on="validation" if config["data"]["validation"] else "test",
        **scores,
        anytime_acc=anytime_accuracy(evaluator.anytime),
        worst_case_acc=worst_case_accuracy(evaluator.anytime),
        accuracy_matrix=matrix,
        task_il=summarise(evaluator.task_il_matrix),
        task_il_matrix=evaluator.task_il_matrix,
        anytime=evaluator.anytime or None,
        readouts=readouts if evaluator.readouts else None,
        diagnostics={"confusion_matrix": evaluator.confusion, "old_as_new": evaluator.old_as_new},
        curves=learner.history.rows,
        classes=data.classes,
        classes_per_task=[len(task.classes) for task in data.tasks],
        images={"train": len(data.train), "test": len(data.test)},
        steps=len(data.stream),
        dropped_images=data.stream.dropped,
        unreadable_files=dataset.unreadable,
        seconds={
            "train": seconds["loop"] - evaluator.seconds,
            "eval": evaluator.seconds,
            "total": seconds["total"],
        },
        cost={
            **learner.passes.counts,
            "parameters": sum(weight.numel() for weight in learner.trained + adapted),
            "peak_memory_mb": round(hardware.peak_memory_mb(device), 1),
        },
        data_fingerprint=dataset.fingerprint,
        weights_sha256=weights_sha256(learner.model),
        sources=sources,
        environment=environment(device, "bf16" if learner.model.bf16 else "fp32"),
    )
