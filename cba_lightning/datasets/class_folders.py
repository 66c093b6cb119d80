"""A folder for each class, with or without train and test splits."""

from collections import Counter
from dataclasses import replace

from cba_lightning.datasets.cache import Decoding, cached, stamp
from cba_lightning.datasets.decode import FileSplits
from cba_lightning.datasets.images import Dataset
from cba_lightning.datasets.layout import ClassFolders, Layout
from cba_lightning.datasets.source import Data
from cba_lightning.errors import UserError, first_few


def load_class_folders(layout: Layout, data: Data, side: int) -> Dataset:
    test_share, skip_unreadable = data.test_share, data.skip_unreadable
    classes = [name for name, _ in layout.train]
    if len(classes) < 2:
        raise UserError(f"{layout.tree.path} has one class. A classifier needs at least two.")
    train = _labelled_files(layout.train, classes, "training")
    test = None if layout.test is None else _labelled_files(layout.test, classes, "test")

    def decode() -> Decoding:
        files = FileSplits(side, skip_unreadable)
        return Decoding(
            classes,
            side,
            most_images=len(train) + len(test or ()),
            train=files.images(train, "Decoding", last=test is None),
            test=test_share if test is None else files.images(test, "Decoding test", last=True),
            unreadable=files.unreadable,
        )

    stamps = [stamp(name for name, _ in split or ()) for split in (train, test)]
    key = (stamps, side, test_share if test is None else None, skip_unreadable)
    dataset = cached(data.cache_path, "folder", key, decode)
    notes = [*layout.notes, *_skipped(layout, used=len(train) + len(test or ()))]
    if test is None:
        notes.append(f"No test split: {test_share:.0%} of each class is held out.")
    if dataset.unreadable:
        notes.append(
            f"Left out as unreadable: {first_few(dataset.unreadable)}. result.json lists them."
        )
    return replace(dataset, notes=notes, test_is_held_out=test is None)


def _labelled_files(folders: ClassFolders, classes: list[str], split: str) -> list[tuple[str, int]]:
    """Classes are matched by name. A difference of case or separators alone is no difference."""

    def loose(name: str) -> str:
        return " ".join(name.casefold().replace("_", " ").split())

    by_name = dict(folders)
    for name, count in Counter(loose(name) for name, _ in folders).items():
        if count > 1:
            twins = " and ".join(str(tree.path) for other, tree in folders if loose(other) == name)
            raise UserError(f"{twins} name one class twice. Merge or rename them.")
    trees = {loose(name): tree for name, tree in folders}
    if missing := [name for name in classes if loose(name) not in trees]:
        raise UserError(f"The {split} split lacks {', '.join(missing)}. Both need every class.")
    known = set(map(loose, classes))
    if extra := [name for name in by_name if loose(name) not in known]:
        raise UserError(f"The training split lacks {', '.join(extra)}. Both need every class.")
    return [
        (file, label)
        for label, name in enumerate(classes)
        for file in trees[loose(name)].all_images()
    ]


def _skipped(layout: Layout, used: int) -> list[str]:
    names = Counter(name for tree in layout.tree.walk() for name in tree.skipped)
    parts = []
    if names:
        shown = ", ".join(sorted(names)[:8]) + (", ..." if len(names) > 8 else "")
        parts.append(f"{names.total()} entries that are not images ({shown})")
    if outside := layout.tree.count - used:
        parts.append(f"{outside} images outside the class folders in use")
    return [f"Skipped {' and '.join(parts)}"] if parts else []
