"""The `data` settings: where the images come from. Free of torch."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from cba_lightning.datasets import readers
from cba_lightning.settings import setting

READERS = [module.name for module in pkgutil.iter_modules(readers.__path__)]


@dataclass
class Data:
    """Paths change nothing: a run is known by the images that were decoded from them."""

    name: str = setting("???", "the reader", choices=READERS)
    root: str | None = setting(
        None, "folder with the archive or the images; else data.cache", changes="nothing"
    )
    cache: str | None = setting(
        None, "for downloads and decoded images; else the user's cache", changes="nothing"
    )
    validation: float = setting(
        0.0,
        "share of the training data scored in place of the test set",
        changes="stream",
        least=0,
        below=1,
    )
    url: str | None = setting(None, "a mirror of the archive", changes="nothing")
    md5: str | None = setting(
        None, "the mirror's checksum, if it is not the published one", changes="nothing"
    )
    size: int | None = setting(None, "data=folder: the images' side in pixels", least=4, most=2048)
    test_share: float = setting(
        0.2,
        "data=folder: share of each class to test on, if there is no test folder",
        changes="stream",
        above=0,
        below=1,
    )
    skip_unreadable: bool = setting(False, "leave out images that cannot be decoded")

    @property
    def root_path(self) -> Path | None:
        return Path(self.root).expanduser() if self.root else None

    @property
    def cache_path(self) -> Path:
        return Path(self.cache).expanduser() if self.cache else user_cache_path("cba-lightning")
