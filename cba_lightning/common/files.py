"""Writing a file so that readers see the old one or the whole new one, whatever happens."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

# Lists what a report wrote, so that nothing else is replaced, and none of it is taken for data.
REPORT_MANIFEST = ".written"
# This file in a run's folder holds the relative path to the directory where the run was started.
STARTED_IN = "started-in"
PREDICTIONS_HEADER = ("file", "class", "confidence")


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and then replace it. The caller must be the only writer of `path`."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Put each top-level key on a line of its own, which keeps a file of matrices easy to skim."""
    lines = (
        f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}"
        for key, value in content.items()
    )
    with atomic_file(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())
