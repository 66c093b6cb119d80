"""Imports torch and what comes with it, once the settings are known to be good."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cba_lightning.common.garbage import collector_paused


@contextmanager
def importing_much() -> Iterator[None]:
    """Keep the garbage collector away from what is imported inside this context.

    Importing torch and Lightning makes very many objects that live as long as the process. The
    collector would walk them again and again, during the import and once more at exit.
    """
    if "lightning" in sys.modules:  # Freezing now would keep an earlier job's garbage for good.
        yield
        return
    with collector_paused():
        try:
            yield
        finally:
            gc.freeze()
