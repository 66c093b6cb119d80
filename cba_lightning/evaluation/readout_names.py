"""A readout's name is its stages, joined by "+". This module does not import torch."""

from cba_lightning.common.errors import UserError, suggest

OWN_PREDICTION = "own"  # The name of the method's own prediction among the readouts.
STARTS = ("average", "batchnorm")  # These choose the weights and BatchNorm's statistics.
VIEWS = ("blocks", "root", "unit", "mirror")  # These change the features.
HEADS = ("nearest_mean", "discriminant", "kernel")
STAGES = (*STARTS, *VIEWS, *HEADS)


def needs_average(readout: str) -> bool:
    return "average" in readout.split("+")


def canonical_readout(key: str, name: str) -> str:
    """Check a readout that the setting `key` names, and put its stages in their fixed order."""
    stages = set(name.split("+"))
    for stage in stages.difference(STAGES):
        raise UserError(f"{key}: {stage} is not a readout. {suggest(stage, STAGES)}")
    if len(stages.intersection(HEADS)) > 1:
        raise UserError(f"{key}: {name} names two classifiers. Make them two readouts.")
    if stages & {"blocks", "root", "unit"} and stages.isdisjoint(HEADS):
        raise UserError(
            f"{key}: {name} gives features that the method's own head cannot read. "
            "Add +discriminant, +kernel or +nearest_mean."
        )
    if "average" in stages:
        stages.discard("batchnorm")  # The weight average always renews the statistics.
    return "+".join(stage for stage in STAGES if stage in stages)
