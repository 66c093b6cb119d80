"""Gathers what a finished run measured into its `Result`."""

from dataclasses import fields
from typing import Any

from cba_lightning import hardware
from cba_lightning.evaluation.metrics import METRICS, summarise
from cba_lightning.runs.result import Result
from cba_lightning.training.assemble import Assembly
from cba_lightning.training.plan import Plan
from cba_lightning.training.provenance import environment, weights_sha256


def record(plan: Plan, parts: Assembly, seconds: dict[str, float]) -> Result:
    dataset, data, evaluator = plan.dataset, parts.curriculum, parts.evaluator
    learner, device, scores = parts.module.learner, data.train.device, evaluator.scores()
    readouts = {
        readout: {**summarise(rows), "accuracy_matrix": rows}
        for readout, rows in evaluator.matrices.items()
    }
    adapted = [] if learner.adaptor is None else list(learner.adaptor.parameters())
    stored = (field.name for field in fields(Result) if field.name in METRICS)
    metrics: dict[str, Any] = {name: METRICS[name].of(scores) for name in stored}
    return Result(
        name=plan.folder.path.name,
        config=plan.settings,
        scored_on="validation" if plan.config.data.validation else "test",
        **metrics,
        accuracy_matrix=scores.matrix,
        task_il=summarise(scores.task_il_matrix),
        task_il_matrix=scores.task_il_matrix,
        anytime=scores.anytime or None,
        readouts=readouts if evaluator.readouts else None,
        diagnostics={"confusion_matrix": evaluator.confusion, "old_as_new": evaluator.old_as_new},
        curves=parts.module.history.rows,
        classes=data.classes,
        classes_per_task=[len(task.classes) for task in data.tasks],
        images={"train": len(data.train), "test": len(data.test)},
        steps=len(parts.stream),
        dropped_images=parts.stream.dropped,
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
        sources=plan.sources,
        environment=environment(device, "bf16" if learner.model.bf16 else "fp32"),
    )
