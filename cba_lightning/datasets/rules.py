"""The rules that hold for every form of data: classes by name, the two sides, the hold-out."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cba_lightning.common.errors import UserError, first_few
from cba_lightning.datasets.hold_out import hold_out
from cba_lightning.datasets.manifest import Manifest, Row
from cba_lightning.datasets.names import in_natural_order, loose, numbered, plain
from cba_lightning.datasets.pixels.copies import first_of_each, merged
from cba_lightning.datasets.source import Data


@dataclass
class Selection:
    """The rows that a run uses, in the order in which they are stored. A test split comes last."""

    rows: list[Row]
    classes: list[str]
    labels: np.ndarray
    is_test: np.ndarray
    is_held_out: bool  # Whether we chose the test images, because the data has no test split.
    groups: np.ndarray | None  # The rows that a hold-out keeps together: groups and copies.
    notes: list[str]


def select(
    manifest: Manifest, data: Data, original_of: Mapping[str, str] | None = None
) -> Selection:
    """Numbers the classes and chooses the test images. Every class must be on both sides.

    `original_of` gives the file that a file is a copy of, which is known once they are decoded.
    """
    notes: list[str] = []
    train, test = _train_and_test(manifest.rows, data, notes)
    rows = _respelt(train + test, manifest.classes, data)
    is_held_out = not test
    lacking = dict.fromkeys(manifest.empty_classes, "no image")
    while True:  # Leaving a class out changes the hold-out, so the rest are checked again.
        names = {row.label for row in rows}
        classes = [name for name in manifest.classes if name in names]
        classes += in_natural_order(names.difference(classes))
        if len(classes) < 2:
            raise UserError(f"All images are of the class {classes[0]}. A classifier needs two.")
        labels = numbered([row.label for row in rows], classes)
        groups = _groups_of(rows, original_of or {})
        if is_held_out:
            is_test = hold_out(labels, data.test_share, "test split", groups)
        else:
            is_test = np.array([row.split != "train" for row in rows])
        for side, present in (("training", labels[~is_test]), ("test", labels[is_test])):
            for label in np.setdiff1d(labels, present):
                lacking[classes[label]] = f"no {side} image"
        listed = first_few([f"{name} has {what}" for name, what in lacking.items()])
        if lacking and (len(names - lacking.keys()) < 2 or not data.skip_incomplete_classes):
            advice = _advice(len(names - lacking.keys()), is_held_out, has_groups(rows))
            if is_held_out and original_of:
                advice += " A photo and its copies count as one image."
            raise UserError(f"A class needs images to train and to test on, but {listed}. {advice}")
        if not names & lacking.keys():
            break
        rows = [row for row in rows if row.label not in lacking]

    if lacking:
        notes.append(f"Classes left out: {listed}")
    trained_on = {row.group for row in train if row.group}
    if on_both_sides := len(trained_on & {row.group for row in test}):
        notes.append(f"The data's own split has {on_both_sides:,} groups on both of its sides.")
    return Selection(rows, classes, labels, is_test, is_held_out, groups, notes)


def has_groups(rows: list[Row]) -> bool:
    """Whether the data puts any two rows into one group."""
    named = [row.group for row in rows if row.group]
    return len(set(named)) < len(named)


def _groups_of(rows: list[Row], original_of: Mapping[str, str]) -> np.ndarray | None:
    """One number for the rows that share a group or are copies, or None if no two rows are so."""
    if not (original_of or has_groups(rows)):
        return None
    groups = first_of_each([row.group or place for place, row in enumerate(rows)])
    if original_of:
        groups = merged(groups, first_of_each([original_of.get(r.file, r.file) for r in rows]))
    return groups if len(np.unique(groups)) < len(groups) else None


def _train_and_test(rows: list[Row], data: Data, notes: list[str]) -> tuple[list[Row], list[Row]]:
    splits = defaultdict(list)
    for row in rows:
        splits[row.split].append(row)
    # Competitions publish their whole test split without labels.
    labelled = [name for name in ("test", "val") if any(row.label for row in splits[name])]
    scored = labelled[0] if labelled else None
    if unused := [name for name, own in splits.items() if own and name not in ("train", scored)]:
        notes.append(f"Not used, as unlabelled or not needed: the split {', '.join(unused)}")
    train, test = splits["train"], splits[scored] if scored else []
    if not any(row.label for row in train):
        raise UserError(
            "No labelled image is in a training split. If the splits' column is not meant, set "
            "data.columns.split=none."
        )
    if unlabelled := [row.file for row in train + test if not row.label]:
        if data.unlabelled != "skip":
            raise UserError(
                f"{len(unlabelled):,} images have no label: {first_few(unlabelled)}. Set "
                "data.unlabelled=skip to go on without them. If a table's NA, N/A or NULL is the "
                "name of a class, set data.unlabelled=class."
            )
        notes.append(f"Left out as unlabelled: {len(unlabelled):,} images")
    return [row for row in train if row.label], [row for row in test if row.label]


def _respelt(rows: list[Row], listed: list[str], data: Data) -> list[Row]:
    """Gives each class one spelling, which is the training split's.

    `Sea_lion` in one split or domain is the `sea lion` of another. But side by side they may be
    a slip of the pen, or two classes as the letters `a` and `A` are. Then the user has to say.
    """
    same = plain if data.spellings == "keep" else loose
    spellings: dict[str, dict[tuple[str, str | None], set[str]]] = defaultdict(dict)
    for label, split, domain in {(row.label, row.split, row.domain) for row in rows}:
        spellings[same(label)].setdefault((split, domain), set()).add(label)
    respelt, doubtful = dict[str, str](), []
    for by_place in spellings.values():
        names = in_natural_order(set.union(*by_place.values()))
        if len(names) > 1 and data.spellings == "ask":
            if len(set(map(plain, set(names).intersection(listed)))) > 1:
                continue  # The source itself lists them as different classes.
            if any(len(set(map(plain, found))) > 1 for found in by_place.values()):
                doubtful.append(" and ".join(names))
        in_training = {n for (split, _), own in by_place.items() if split == "train" for n in own}
        preferred = next((name for name in names if name in in_training), names[0])
        respelt |= {name: preferred for name in names if name != preferred}
    if doubtful:
        raise UserError(
            f"Some classes differ only in case, spacing or zeros: {first_few(sorted(doubtful))}. "
            "Set data.spellings=merge if they are one class, or else data.spellings=keep."
        )
    return [row._replace(label=respelt[row.label]) if row.label in respelt else row for row in rows]


def _advice(complete_classes: int, is_held_out: bool, is_grouped: bool) -> str:
    advice = "Set data.skip_incomplete_classes=true to go on without such classes."
    if complete_classes < 2:
        advice = "Check the labels."
    if complete_classes < 2 and not is_held_out:
        advice += (
            " To hold out our own test images, set data.test_labels=none if a table gave these, "
            "or data.columns.split=none if a column did."
        )
    if is_held_out and is_grouped:
        advice += " Each needs two groups, unless data.columns.group=none ignores the groups."
    return advice
