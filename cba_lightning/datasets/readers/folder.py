"""A user's own images."""

from cba_lightning.datasets.class_folders import load_class_folders
from cba_lightning.datasets.images import Dataset
from cba_lightning.datasets.layout import find_layout
from cba_lightning.datasets.source import Data


def load(data: Data, may_download: bool) -> Dataset:
    assert data.root_path is not None
    assert data.size is not None
    return load_class_folders(find_layout(data.root_path), data, data.size)
