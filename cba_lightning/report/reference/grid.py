"""The table that sets a user's runs of `experiment=common` among the stored rows."""

from collections.abc import Sequence

from cba_lightning.report.grouping import Group
from cba_lightning.report.names import Names
from cba_lightning.report.reference.rows import (
    HEADER,
    Row,
    has_common_conditions,
    notes_on,
    stored_rows,
)
from cba_lightning.report.tables.formats import Grid, Text

_NOTE = (
    "A stored row comes with cba-lightning, and was not run here. Its method has the optimiser and "
    "the augmentation of its own paper, but not that paper's network or batches. Nothing was tuned."
)


def reference_grid(groups: Sequence[Group], names: Names, decimals: int) -> Grid | None:
    """It is None if no group has the common table's conditions."""
    # A bound is listed once for each buffer size, and so is told apart by its label.
    own = {one.row(names): Row.of(one) for one in groups if has_common_conditions(one)}
    if not own:
        return None
    stored = stored_rows()
    labelled = [*own.items(), *((f"stored: {row.label(names)}", row) for row in stored)]
    labelled.sort(key=lambda pair: pair[1].rank)
    rows = [[Text(label), *map(Text, row.cells(decimals))] for label, row in labelled]
    title = "Your runs among the stored rows of experiment=common"
    notes = [_NOTE, *notes_on([*stored, *own.values()], names)]
    return Grid(title, [], ["", *HEADER], rows, [False] * len(rows), notes)
