"""Shows how far a long job is: as a bar on a terminal, and as plain lines in a log."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30.0


def progress_bar(title: str | None, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A `tqdm` on stderr, which is never redrawn unless stderr is a terminal.

    Args:
        title: What is being done, such as "Decoding".
        items: What to iterate over. Without them, give `total` and call `update`.
        **options: Further arguments of `tqdm`, such as `unit`, `total` and `disable`.
    """
    if sys.stderr.isatty():
        return tqdm(items, title, leave=False, dynamic_ncols=True, **options)
    return _Lines(
        items,
        title,
        leave=False,
        bar_format="{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
        delay=SECONDS_BETWEEN_LINES,
        mininterval=SECONDS_BETWEEN_LINES,
        miniters=1,
        **options,
    )


class _Lines(tqdm):
    """Prints a whole line wherever `tqdm` would redraw its bar, and never erases anything."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # tqdm passes an empty message to erase the bar.
            self.write(str(self), sys.stderr)

    def clear(self, nolock: bool = False) -> None:
        pass

    @classmethod
    def write(cls, s: Any, file: Any = None, end: Any = "\n", nolock: bool = False) -> None:
        print(s + end, end="", file=file, flush=True)  # One write keeps parallel jobs' lines whole.
