"""A run's folder: its lock, its status until there is a result, and later requests for it."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cba_lightning.common.errors import UserError
from cba_lightning.common.files import STARTED_IN, write_json
from cba_lightning.runs import result

log = logging.getLogger(__name__)

STATUS_FILE = "status.json"
STATUS_FORMAT = 1
REQUEST_FILE = "requested.json"
REQUEST_FORMAT = 1
PREDICTOR_FILE = "predictor.safetensors"
COMMAND_FILE = "command.txt"
SOURCE_FOLDER = "source"


@dataclass(frozen=True)
class Request:
    """When a finished run was asked for, in ISO format, and with which `tuned` setting."""

    at: str
    tuned: list[Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def finished(self) -> bool:
        return (self.path / result.FILE_NAME).exists()

    def mark_requested(self, tuned: Sequence[Any] = ()) -> None:
        """Record that a command asked for this finished run, and was given its stored result.

        The report and `select` use the version of a method that was last asked for. The time is
        written into a file, because copying a folder does not keep modification times.

        `tuned` is the command's setting of that name. It is kept because a wider search can choose
        the same winner again, and the report must then describe the wider search.
        """
        request = {
            "format": REQUEST_FORMAT,
            "at": datetime.now(UTC).isoformat(),
            "tuned": list(tuned) or self.last_request().tuned,
        }
        try:
            write_json(self.path / REQUEST_FILE, request)
        except FileNotFoundError:
            pass  # Another process has just recorded its own request.
        except OSError as error:
            _warn_of_lost_request(self.path.parent, error.strerror)

    def last_request(self) -> Request:
        """What `mark_requested` last recorded. It is empty if there is no readable record."""
        try:
            request = json.loads((self.path / REQUEST_FILE).read_bytes())
            return Request(str(request["at"]), list(request["tuned"]))
        except (OSError, ValueError, KeyError, TypeError):
            return Request(at="", tuned=[])

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def state(self) -> Path:
        return self.path / "state.pt"

    def learning_state(self) -> Path:
        """The learning state's path. This refuses a run that is unfinished or has kept none."""
        if not self.finished:
            raise UserError(f"{self.path} is not the folder of a finished run.")
        if not self.state.exists():
            raise UserError(
                f"{self.path} has kept no learning state. Repeat its command with keep_state=true "
                "rerun=true. A method that is not strictly online keeps none."
            )
        return self.state

    @property
    def wandb_id(self) -> Path:
        return self.path / "wandb-id"

    @property
    def busy(self) -> bool:
        """Whether a live process is training this run."""
        try:
            if (self.path / ".lock").exists():
                with FileLock(self.path / ".lock", blocking=False):
                    pass
        except OSError as error:
            return isinstance(error, Timeout)
        return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The operating system frees the lock if the process is killed."""
        lock = FileLock(self.path / ".lock", timeout=1)  # `busy` may hold it for a moment.
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"{self.path} is being trained by another process.") from None
        except OSError as error:
            raise UserError(f"out={self.path.parent} cannot be written: {error}") from error
        try:
            yield
        finally:
            lock.release()
            with contextlib.suppress(OSError):  # A shortened run may have left nothing else.
                written_first = {".lock", COMMAND_FILE, SOURCE_FOLDER, STARTED_IN}
                if {file.name for file in self.path.iterdir()} <= written_first:
                    shutil.rmtree(self.path)

    @contextlib.contextmanager
    def attempt(self, config: dict[str, Any]) -> Iterator[None]:
        """Mark the run as running, then as stopped or failed, or else clear up after it."""

        def mark(state: str, message: str = "") -> None:
            status = {"format": STATUS_FORMAT, "state": state, "message": message, "config": config}
            write_json(self.path / STATUS_FILE, status)

        # A repeated run's result leaves the tables at once, but is kept until it has a successor.
        previous = self.path / "previous-result.json"
        try:
            mark("running")
            if self.finished:
                (self.path / result.FILE_NAME).replace(previous)
            yield
        except BaseException as error:
            with contextlib.suppress(OSError):
                if isinstance(error, Exception):
                    mark("failed", str(error) or type(error).__name__)
                else:
                    mark("stopped")
            if isinstance(error, OSError):
                raise UserError(f"The run in {self.path} failed: {error}") from error
            raise
        if not self.finished:  # It was shortened.
            self.wandb_id.unlink(missing_ok=True)
            if previous.exists():
                previous.replace(self.path / result.FILE_NAME)
        elif config.get("tuned"):  # The new result's record replaces that of an earlier request.
            (self.path / REQUEST_FILE).unlink(missing_ok=True)
        for leftover in (self.checkpoint, previous, self.path / STATUS_FILE):
            leftover.unlink(missing_ok=True)


@cache  # A sweep warns once, and not for each of its runs.
def _warn_of_lost_request(out: Path, reason: str | None) -> None:
    log.warning(
        "out=%s cannot be written (%s). If it holds several versions of this method, a report "
        "will not know that you asked for this one last: use --all-versions.",
        out,
        reason,
    )
