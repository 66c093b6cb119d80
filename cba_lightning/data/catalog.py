"""From the `data` settings to a decoded dataset."""

from pathlib import Path

from platformdirs import user_cache_path

from cba_lightning.config.schema import Data
from cba_lightning.data.cache import cached
from cba_lightning.data.digits import read_digits
from cba_lightning.data.folder import load_folder
from cba_lightning.data.images import Dataset
from cba_lightning.data.layout import find_layout
from cba_lightning.data.published import load_published


def open_dataset(data: Data, may_download: bool = True) -> Dataset:
    cache = Path(data.cache).expanduser() if data.cache else user_cache_path("cba-lightning")
    root = Path(data.root).expanduser() if data.root else None
    if data.name == "digits":
        return cached(cache, "digits", None, read_digits)
    if data.name == "folder":
        assert root is not None
        assert data.size is not None
        layout = find_layout(root)
        return load_folder(layout, cache, data.size, data.test_share, data.skip_unreadable)
    return load_published(data, root, cache, may_download)
