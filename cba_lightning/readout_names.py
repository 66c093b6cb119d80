"""How readouts are named: their stages, joined by "+". Free of torch."""

from cba_lightning.errors import UserError, suggest

STAGES = ("average", "batchnorm", "nearest_mean", "discriminant")


def canonical_readout(key: str, name: str) -> str:
    stages = set(name.split("+"))
    for stage in stages.difference(STAGES):
        raise UserError(f"{key}: {stage} is not a readout. {suggest(stage, STAGES)}")
    if {"nearest_mean", "discriminant"} <= stages:
        raise UserError(f"{key}: {name} names two classifiers. Make them two readouts.")
    if "average" in stages:
        stages.discard("batchnorm")  # The weight average always renews the statistics.
    return "+".join(stage for stage in STAGES if stage in stages)
