"""One table that gives image files their labels, and perhaps their splits, domains and groups."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from cba_lightning.common.errors import UserError, first_few
from cba_lightning.datasets.folders.file_index import FileIndex
from cba_lightning.datasets.folders.scan import is_image
from cba_lightning.datasets.manifest import AUTO_SPLIT, HEADER, Row
from cba_lightning.datasets.names import clean_name
from cba_lightning.datasets.source import NONE, Columns, Data
from cba_lightning.datasets.tables.columns import (
    Table,
    choose_columns,
    parts_of,
    refuse_idle_columns,
    role_of,
    rows_of,
    the_column,
    unused_columns,
)
from cba_lightning.datasets.tables.table_text import read_table

_NO_LABEL = {"NA", "N/A", "#N/A", "n/a", "NaN", "nan", "<NA>", "NULL"}


@dataclass
class LabelTable:
    path: Path
    rows: list[Row]
    chosen: dict[str, str]  # For each role, such as "label", the column that was taken.
    unused: list[str]  # The names of the other columns.


def escaped(cell: str) -> str:
    """As in a spreadsheet, a leading apostrophe keeps a manifest's cell from being interpreted."""
    if re.fullmatch(r"[+-]\d+(\.\d+)?", cell):  # A plain number is no formula.
        return cell
    return f"'{cell}" if cell.startswith(tuple("=+-@'")) or cell in _NO_LABEL else cell


def read_labels(
    path: Path, split: str, index: FileIndex, data: Data, first: LabelTable | None = None
) -> LabelTable:
    """Reads one table. Its rows get `split`, unless it has a column of splits.

    If it has none and `split` is "", each image gets the split of its folder, or else "train".

    If another table was read `first`, this one is read by the same columns. It may lack the
    labels, as a competition's test table does.
    """
    beside = str(path.parent)
    table, lines = read_table(
        path, lambda cell: bool(index.candidates(cell, beside)), data.encoding
    )
    is_manifest, is_numbered = set(HEADER) <= table.keys(), all(map(str.isdecimal, table))
    if "split" in table:
        table["split"] = ["train" if cell == AUTO_SPLIT else cell for cell in table["split"]]
    if first:
        shared = {role: name for role, name in first.chosen.items() if parts_of(name, table)}
        ignored = {role: NONE for role, name in vars(data.columns).items() if name == NONE}
        splits = data.splits if "split" in shared else []
        data = replace(data, columns=Columns(**shared, **ignored), splits=splits)
    try:
        file = the_column("file", data.columns.file, _file_columns(table, index, beside), table)
        names = table.pop(file)
        if not first:  # A test table may leave its groups out.
            refuse_idle_columns(table, data)
        if is_numbered and not first:  # A column that counts the rows, as CUB-200 has, is no label.
            table = {name: cells for name, cells in table.items() if not _counts_rows(cells)}
        likely = list(table) if is_numbered else []
        needs_label = not (first or data.level)
        chosen = {"file": file, **choose_columns(table, data, likely, needs_label)}
        rows = rows_of(names, table, chosen, data, split)
        if first:
            _check_against_first(table, chosen, rows, first)
        elif _may_be_an_edited_manifest(table) and not data.columns.split:
            _refuse_parted_groups(rows)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None

    labels = {label: clean_name(label) for label in {row.label for row in rows}}
    labels |= dict.fromkeys(() if data.unlabelled == "class" else _NO_LABEL, "")
    has_labels = "label" in (first.chosen if first else chosen)
    found, missing = [], []
    for line, (name, label, side, domain, group) in zip(lines, rows, strict=True):
        label = labels[label]
        if is_manifest:
            cells = (name, label, domain or "", group or "")
            name, label, domain, group = (cell.removeprefix("'") for cell in cells)
        if (image := index.find(name, beside, side)) is None:
            missing.append(f"{name} (line {line})")
            image = os.path.join(index.root, name)
        if not has_labels:
            label = clean_name(os.path.basename(os.path.dirname(image)))
        if image not in index.excluded:
            side = side or index.split_of.get(image) or "train"
            found.append(Row(image, label, side, domain, group))
    if missing and not data.skip_unreadable and any(row.label for row in found):
        raise UserError(
            f"{path} names {len(missing):,} images that are not in {index.root}: "
            f"{first_few(missing)}. Check data.root and those names, or set "
            "data.skip_unreadable=true."
        )
    return LabelTable(path, found, chosen, unused_columns(table, chosen))


def _may_be_an_edited_manifest(table: Table) -> bool:
    return {"label", "split"} <= table.keys() and ("domain" in table or "group" in table)


def _refuse_parted_groups(rows: list[Row]) -> None:
    """In the manifests of earlier releases, the splits may be a hold-out that knew no groups."""
    trained_on = {row.group for row in rows if row.group and row.split == "train"}
    if parted := trained_on & {row.group for row in rows if row.split in ("test", "val")}:
        raise UserError(
            f"Its column split puts {len(parted):,} groups on both sides. Set "
            "data.columns.split=none to hold out whole groups, or data.columns.split=split to "
            "keep that split."
        )


def _check_against_first(
    table: Table, chosen: dict[str, str], rows: list[Row], first: LabelTable
) -> None:
    """Refuses a further table whose labels or groups would be lost, or taken from elsewhere."""
    label, group = first.chosen.get("label"), first.chosen.get("group")
    if label and chosen.get("label") in first.unused and not chosen["label"].isdecimal():
        raise UserError(
            f"It lacks the column {label} of {first.path.name}. Set "
            f"data.columns.label={chosen['label']}, which both tables have."
        )
    if label and "label" not in chosen:
        classes = {row.label for row in first.rows}
        for name in unused_columns(table, chosen):
            values = set(table[name])
            if name not in first.unused and len(values) > 1 and values <= classes:
                raise UserError(f"If its column {name} has the labels, rename it to {label}.")
    if group and "group" not in chosen and any(row.split in ("", "train") for row in rows):
        raise UserError(
            f"It lacks the column {group} of {first.path.name}. Add it, or set "
            "data.columns.group=none."
        )


def _file_columns(table: Table, index: FileIndex, beside: str) -> list[str]:
    """The columns that may name the images. If there are several, the user has to choose."""
    found = {
        name: [frozenset(index.candidates(cell, beside)) for cell in cells[:: 1 + len(cells) // 99]]
        for name, cells in table.items()
    }
    counts = {name: len(set(filter(None, images))) for name, images in found.items()}
    # A column `id` of numbers may only count the rows, so its name proves nothing.
    usual = [
        name
        for name, cells in table.items()
        if counts[name] and role_of(name) == "file"
        if not (name.lower() == "id" and cells[0].isdecimal())
    ]
    # Where the files are 0.png, 1.png and so on, labels name images too, but fewer of them.
    names = usual or list(table)
    most = max(counts[name] for name in names)
    names = [name for name in names if counts[name] >= 0.9 * most]
    # Columns that agree, as a file's name and its path do, count as one.
    best = max(names, key=lambda name: len(table[name][0]))

    def differs(name: str) -> bool:
        pairs = zip(found[name], found[best], strict=True)
        return any(one and other and one.isdisjoint(other) for one, other in pairs)

    names = [name for name in names if name == best or differs(name)]
    if all(map(str.isdecimal, filter(None, table[best]))):
        # Numbers that count the rows name numbered files by chance. The real names may be in a
        # column that finds no image, as when a labelling tool has put a prefix before each.
        rivals = (name for name in table if name not in names and _is_like_paths(name, table[name]))
        names += [name for name in rivals if not counts[name] or differs(name)]
    return names


def _is_like_paths(name: str, cells: list[str]) -> bool:
    """Whether most cells differ, and are addresses, images' names or words in a column of files."""
    words = {cell for cell in cells if cell and not cell.isdecimal()}
    if role_of(name) != "file" or name.lower() == "name":
        words = {one for one in words if is_image(one) or re.search(r"^/|://|\\.+\\", one)}
    return 2 * len(words) > len(cells)


def _counts_rows(cells: list[str]) -> bool:
    return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
