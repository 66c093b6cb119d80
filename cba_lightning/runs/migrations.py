"""Brings stored files of earlier formats up to today's."""

from pathlib import Path
from typing import Any

from cba_lightning.errors import UserError

CHECKPOINT_FORMAT = 2


def check_format(file: Path, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(f"{file} has format {found}, from a later release. Upgrade cba-lightning.")


def upgrade_checkpoint(checkpoint: dict[str, Any], optimizer: dict[str, Any], stream: Any) -> None:
    """In place. The run's optimiser settings and stream batches tell what the file does not."""
    if checkpoint["format"] == 1:
        _nest_learner(checkpoint, stream)
        checkpoint["callbacks"]["Scoring"] = checkpoint["callbacks"].pop("Evaluator")
        if optimizer["_target_"] == "cba_lightning.muon.Muon":
            saved = checkpoint["optimizer_states"]
            saved[0] = _group_muon(saved[0], optimizer)


def _nest_learner(checkpoint: dict[str, Any], stream: Any) -> None:
    """In format 1 the LightningModule was the learner, and the stream counted its steps."""
    (loader,) = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    last, state = stream[loader["position"] - 1], checkpoint["state_dict"]
    state["_extra_state"] = {
        "steps": last.step + 1,
        "steps_in_task": last.step_in_task + 1,
        "task": [last.task.index, last.task.classes.start, last.task.classes.stop],
        "passes": state["_extra_state"],
    }
    filled, offered = state["buffer._extra_state"]
    state["buffer._extra_state"] = {"filled": list(range(filled)), "offered": offered}
    checkpoint["state_dict"] = {
        key if key.startswith("history.") else f"learner.{key}": value
        for key, value in state.items()
    }


def _group_muon(saved: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """In format 1 Muon kept a list of momenta, and an AdamW of its own."""
    filters, (others,) = len(saved["filters"]), saved["others"]["param_groups"]
    state = {index: {"momentum_buffer": value} for index, value in enumerate(saved["filters"])}
    state |= {filters + index: value for index, value in saved["others"]["state"].items()}
    shared = {key: settings[key] for key in ("lr", "momentum", "ns_steps", "weight_decay")}
    numbers = [filters + index for index in others["params"]]
    return {
        "state": state,
        "param_groups": [
            shared | {"params": list(range(filters))},
            shared | {"params": numbers, "lr": others["lr"], "fused": True},
        ],
    }
