"""From the `data` settings to a decoded dataset."""

from importlib import import_module

from cba_lightning.datasets import readers
from cba_lightning.datasets.images import Dataset
from cba_lightning.datasets.source import Data


def open_dataset(data: Data, may_download: bool = True) -> Dataset:
    return import_module(f"{readers.__name__}.{data.name}").load(data, may_download)
