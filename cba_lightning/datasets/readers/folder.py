"""A user's own image files."""

from dataclasses import replace

from cba_lightning.datasets.ambiguity import table_that_names
from cba_lightning.datasets.images import Dataset
from cba_lightning.datasets.layout import find_classes
from cba_lightning.datasets.levels import listing_at_level
from cba_lightning.datasets.listing import Listing, load_listing
from cba_lightning.datasets.scan import scan_root
from cba_lightning.datasets.source import Data


def load(data: Data, may_download: bool) -> Dataset:
    assert data.size is not None
    return load_listing(_listing(data), data, data.size)


def _listing(data: Data) -> Listing:
    assert data.root_path is not None
    if not (data.labels or data.level):
        return find_classes(data.root_path, data.include)
    everything = scan_root(data.root_path)
    included = everything.only(data.include)
    by_level = listing_at_level(included, data.level) if data.level else None
    if by_level and not data.labels:
        if by_level.test is None and (table := table_that_names(by_level)):
            by_level.notes.append(f"Not used: {table}, which data.labels would read")
        return by_level
    from cba_lightning.datasets.label_table import listing_from_table  # pandas is slow to import.

    listing = listing_from_table(everything, included, data)
    if by_level is None:
        return listing
    # The folders then give the classes and the domains, and the table the split.
    files = {file.path: file for file in (*by_level.train, *(by_level.test or ()))}
    train, test = (
        split and [files.get(file.path, file) for file in split]
        for split in (listing.train, listing.test)
    )
    return replace(listing, train=train or [], test=test)
