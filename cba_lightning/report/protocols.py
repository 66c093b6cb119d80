"""The settings that a protocol prescribes, and where a group of runs departs from them."""

from functools import cache
from typing import Any

from cba_lightning.config.compose import Composer
from cba_lightning.config.resolve import resolve_without_classes
from cba_lightning.config.store import options
from cba_lightning.report.collect import as_setting, settings_in
from cba_lightning.report.dataset_names import is_own_data
from cba_lightning.report.grouping import USUAL_VALUES, Group

# A protocol prescribes these parts with all their arguments, and these single settings.
_PARTS = ("backbone", "optimizer", "scheduler", "augment", "memory", "replay")
_SETTINGS = (
    *("normalize", "normalize_by_weights", "mask", "grad_clip", "cba.batch_size"),
    *("stream.batch_size", "stream.epochs", "stream.updates"),
)
# It prescribes these only for the usual stream of a published dataset.
_SPLIT = ("stream.tasks", "stream.class_order", "stream.drop_last")
# A protocol that chooses the Si-Blurry stream prescribes these too, and the images' size.
_SI_BLURRY = ("stream.blur", "stream.disjoint", "stream.fixed_sizes")


@cache
def settings_given(*overrides: str) -> dict[str, str]:
    """The settings that these overrides lead to, in the form of a group's."""
    settings = settings_in(resolve_without_classes(Composer().compose(overrides)).stored())
    return {key: as_setting(value) for key, value in settings.items()}


def departures(group: Group) -> list[str]:
    """The settings in which the group differs from its protocol, whoever chose them."""
    settings, config = group.settings, group.config
    protocol, is_own = settings["protocol"], is_own_data(config)
    if protocol not in options("protocol"):
        return []  # The file of a user's own protocol is not among the results.
    if is_own and protocol == USUAL_VALUES["protocol"]:
        return []  # Nobody asked for a protocol, and the table names none.
    prescribed = _prescribed(protocol, config)
    has_its_stream = settings["stream.name"] == prescribed["stream.name"]
    covered = [*_SETTINGS, *(_SPLIT if has_its_stream and not is_own else ())]
    if prescribed["stream.name"] == "si_blurry":
        covered += ["data.size", *(_SI_BLURRY if has_its_stream else ["stream._target_"])]

    found = []
    for key, value in settings.items():
        part, _, argument = key.partition(".")
        if value == prescribed.get(key) or not (part in _PARTS or key in covered):
            continue
        # The name of another part stands for its class, and for the arguments that only it has.
        is_other_part = settings.get(f"{part}.name") != prescribed.get(f"{part}.name")
        if part in _PARTS and is_other_part and (argument == "_target_" or key not in prescribed):
            continue
        found.append(key)
    return sorted(found, key=lambda key: key.removesuffix(".name"))


def _prescribed(protocol: str, config: dict[str, Any]) -> dict[str, str]:
    """The protocol's settings for a run's dataset and method. No file of the data is opened."""
    data = "folder" if is_own_data(config) else config["data"]["name"]
    # With a buffer and the adaptor, the settings of both are in effect and so are listed.
    overrides = ["method=er_cba", "buffer=1", f"data={data}", "data.root=unread"]
    if config["method"]["name"] == "mvp":  # protocol=flygcl gives this method another mask.
        overrides.append("method.name=mvp")
    return settings_given(f"protocol={protocol}", *overrides)
