"""A user's own image files, in class folders or with tables of their labels."""

from pathlib import Path

import numpy as np

from cba_lightning.common.errors import UserError, first_few
from cba_lightning.common.garbage import collector_paused
from cba_lightning.datasets.folders.file_index import FileIndex
from cba_lightning.datasets.folders.layout import classes_at_level, find_classes
from cba_lightning.datasets.folders.scan import scan_root
from cba_lightning.datasets.manifest import Manifest, Row
from cba_lightning.datasets.names import (
    may_be_a_test_split,
    other_splits_beside,
    split_named_in,
    split_of,
)
from cba_lightning.datasets.pixels.copies import first_of_each
from cba_lightning.datasets.source import NONE, Data
from cba_lightning.datasets.tables.columns import note_on, note_on_unused
from cba_lightning.datasets.tables.label_table import LabelTable, read_labels
from cba_lightning.datasets.tables.table_text import NoImagesError

_TABLES = (".csv", ".tsv", ".txt", ".lst")
_WITHOUT = "data.test_labels=none goes on without it"


@collector_paused()  # It would walk a million rows again and again, and find nothing to free.
def read(data: Data, may_download: bool) -> Manifest:
    assert data.root_path is not None
    assert data.size is not None
    if not (data.labels or data.level):
        return find_classes(data.root_path, data.size, data.include)
    everything = scan_root(data.root_path)
    included = everything.only(data.include)
    by_level = classes_at_level(included, data.level, data.size) if data.level else None
    if by_level and not data.labels:
        return by_level
    tables, rows, unused = _read_tables(FileIndex(everything, included), data)
    notes = [f"From {table.path}, took the {note_on(table.chosen)}" for table in tables]
    unused = note_on_unused(tables[0].unused) + unused
    manifest = Manifest(_each_once(rows), data.size, notes=notes, unused=unused)
    if by_level:
        manifest.notes.append(f"The folders at data.level={data.level} give the labels and domains")
        manifest.rows = _as_in_the_folders(manifest.rows, by_level.rows, data)
    manifest.unused += included.folders_without({row.file for row in manifest.rows})
    manifest.notes += included.note_on_skipped(but=[table.path for table in tables])
    return manifest


def _as_in_the_folders(rows: list[Row], by_level: list[Row], data: Data) -> list[Row]:
    """The tables' rows, with the labels and the domains of the folders at `data.level`."""
    by_file = {row.file: row for row in by_level}
    placed = [by_file.get(row.file, row)._replace(split=row.split, group=row.group) for row in rows]
    for role in ("label", "domain"):
        in_table, in_folders = ([getattr(row, role) or "" for row in own] for own in (rows, placed))
        is_same = np.array_equal(first_of_each(in_table), first_of_each(in_folders))
        if (column := getattr(data.columns, role)) and not is_same:
            raise UserError(
                f"data.columns.{role}={column} has no effect, because the folders at "
                f"data.level={data.level} give other {role}s. Leave out one of the two."
            )
    return placed


def _read_tables(index: FileIndex, data: Data) -> tuple[list[LabelTable], list[Row], list[str]]:
    """The tables that were read, their rows, and the tables that were passed over."""
    root, names = Path(index.root), data.labels if isinstance(data.labels, list) else [data.labels]
    paths = [data.locate("labels", name, root) for name in names]
    siblings = {other: split for one in paths for split, other in other_splits_beside(one).items()}
    tables: list[LabelTable] = []
    for path in paths:
        split = split_named_in(path.stem) or index.split_of_folder(str(path.parent))
        split = split or siblings.get(path, "")
        if split != "train" and len(names) == 1:  # A lone `test.csv` is all the data there is.
            split = ""
        elif split and data.test_labels == NONE:
            split = "train"
        tables.append(read_labels(path, split, index, data, tables[0] if tables else None))
    rows = [row for table in tables for row in table.rows]
    unused: list[str] = []
    if data.test_labels is None:
        beside, unused = _test_tables_beside(tables, rows, index, data)
        rows += [row for table in beside for row in table.rows]
        tables += beside
    elif data.test_labels != NONE:
        path = data.locate("test_labels", data.test_labels, root)
        tables.append(read_labels(path, "test", index, data, tables[0]))
        rows = _with_test_table(rows, tables[-1])
    return tables, rows, unused


def _test_tables_beside(
    tables: list[LabelTable], rows: list[Row], index: FileIndex, data: Data
) -> tuple[list[LabelTable], list[str]]:
    """Reads the `test.csv` beside a `train.csv`, and asks about other likely test tables.

    Returns the tables to test on, and those that were passed over.
    """
    paths, unused = [table.path for table in tables], list[str]()
    siblings = [other_splits_beside(path) for path in paths]
    if any(row.split != "train" for row in rows):
        return [], [str(one["test"]) for one in siblings if one.get("test", paths[0]) not in paths]
    for split in ("test", "val"):
        others = list(dict.fromkeys(one[split] for one in siblings if split in one))
        try:
            found = [read_labels(other, split, index, data, tables[0]) for other in others]
        except UserError as error:
            raise UserError(f"{error} That table looks like the test split; {_WITHOUT}.") from None
        if _has_labels([row for table in found for row in table.rows]):
            return found, unused
        for other in others:  # It may still be a list of some of the labelled images.
            _ask_about(other, tables[0], rows, index, data)
            unused.append(f"{other}, which has no labels")
        paths += others
    for other in sorted({*paths[0].parent.glob("*"), *index.other_files}.difference(paths)):
        is_table = other.suffix.lower() in _TABLES and not other.name.startswith(".")
        in_test_folder = other.suffix == ".csv" and split_of(other.parent.name) in ("test", "val")
        if is_table and (may_be_a_test_split(other) or in_test_folder):
            _ask_about(other, tables[0], rows, index, data)
            unused.append(str(other))
    return [], unused


def _ask_about(
    path: Path, first: LabelTable, rows: list[Row], index: FileIndex, data: Data
) -> None:
    """Raises a question, unless the table at `path` proves to give no labelled test images."""
    try:
        found = read_labels(path, "test", index, data, first).rows
    except NoImagesError:
        if "split" not in path.name.lower():
            return
        advice = "Give your table a column split"  # It may go by row numbers, as in CUB-200.
    except UserError as error:
        raise UserError(f"{error} That table may hold the test split; {_WITHOUT}.") from None
    else:
        labelled = {row.file for row in rows if row.label}
        if not _has_labels(found) and labelled.isdisjoint(row.file for row in found):
            return
        advice = f"Set data.test_labels={path}"
    raise UserError(f"{path} may hold the test split. {advice}; {_WITHOUT}.")


def _has_labels(rows: list[Row]) -> bool:
    """One label throughout is a placeholder, as in a competition's sample submission."""
    return len({row.label for row in rows} - {""}) > 1


def _with_test_table(rows: list[Row], table: LabelTable) -> list[Row]:
    """Adds the table's rows to the others. If it has no labels, its images keep those they have."""
    added, files = table.rows, {row.file for row in table.rows}
    if not any(row.label for row in added):
        known = {row.file: row for row in rows}
        if unknown := sorted(files - known.keys()):
            raise UserError(f"{table.path} gives no label to {first_few(unknown)}.")
        added = [known[row.file]._replace(split=row.split) for row in added]
    if len({row.split for row in added}) == 1:  # Otherwise it has a column that gives both sides.
        added = [row._replace(split="test") for row in added]
    return [row for row in rows if row.file not in files] + added


def _each_once(rows: list[Row]) -> list[Row]:
    unique: dict[tuple[str, str], Row] = {}
    for row in rows:
        if (earlier := unique.setdefault((row.file, row.split), row)).label != row.label:
            raise UserError(
                f"{row.file} is labelled both {earlier.label} and {row.label}. An image needs one "
                "class, so keep one of its rows."
            )
    return list(unique.values())
