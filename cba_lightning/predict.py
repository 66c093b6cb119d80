"""Classify images with a finished run, and write CSV: file, class, confidence."""

import argparse
import csv
import io
import itertools
import re
import sys
from pathlib import Path

from cba_lightning.cli.console import refusals_exit
from cba_lightning.cli.imports import importing_much
from cba_lightning.cli.spreadsheet import as_text
from cba_lightning.common.errors import UserError, check_line_ending, first_few
from cba_lightning.common.files import PREDICTIONS_HEADER
from cba_lightning.datasets.scan import is_image, scan

_BATCH = 100


def main(argv: list[str] | None = None) -> None:
    with refusals_exit():
        check_line_ending(sys.argv[1:] if argv is None else argv)
        arguments = argument_parser().parse_args(argv)
        _check_output(arguments.output)
        files = [file for path in arguments.images for file in _image_files(path)]
        rows, unreadable = _predict(arguments.run, arguments.trust, arguments.bits, files)
        if not rows:
            raise UserError(f"No image could be read: {first_few(unreadable)}.")
        table = io.StringIO()
        csv.writer(table, lineterminator="\n").writerows([PREDICTIONS_HEADER, *rows])
        if arguments.output is None:
            print(table.getvalue(), end="")
        else:
            try:
                arguments.output.write_text(table.getvalue(), "utf-8", "backslashreplace")
            except OSError as error:
                raise UserError(f"--output {arguments.output}: {error.strerror}.") from error
        if unreadable:
            raise UserError(f"No row for {first_few(unreadable)}.")


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cba-lightning predict", description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("images", type=Path, nargs="+", help="image files, or folders of them")
    parser.add_argument("-o", "--output", type=Path, help="a file to write in place of stdout")
    parser.add_argument(
        "--trust",
        action="extend",
        type=lambda names: names.split(","),
        default=[],
        metavar="CLASSES",
        help="your own classes that the run's file may build, such as my_nets.Net",
    )
    parser.add_argument(
        "--bits",
        type=int,
        choices=range(8, 17),
        metavar="N",
        help="how many bits 16-bit images use; the default is the run's data.bits",
    )
    return parser


def _check_output(path: Path | None) -> None:
    """Refuse to replace anything but an earlier output, before any time is spent."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"--output {path} must be a file in a folder that exists.")
    # A shell pattern after -o makes its first image the output.
    if is_image(path.name) or (path.is_file() and path.stat().st_size and not _is_output(path)):
        raise UserError(
            f"--output {path} is not a table of predictions, and is left as it is. "
            "Name a new .csv file."
        )


def _is_output(path: Path) -> bool:
    """Whether the file is as this command writes it. One with an added column is the user's."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = csv.reader(file)
            return tuple(next(rows)) == PREDICTIONS_HEADER and all(
                len(row) == 3 and re.fullmatch(r"[01]\.\d{4}|nan", row[2]) for row in rows
            )
    except (OSError, UnicodeError, csv.Error):
        return False


def _image_files(path: Path) -> list[str]:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not path.is_dir():
        return [str(path)]
    if not (files := [file for tree in scan(path).walk() for file in sorted(tree.images)]):
        raise UserError(f"{path} holds no images.")
    return files


def _predict(
    run: Path, trust: list[str], bits: int | None, files: list[str]
) -> tuple[list[tuple[str, str, str]], list[str]]:
    """Return the table's rows, and each file that could not be read, with the reason."""
    with importing_much():
        import numpy as np
        import torch

        from cba_lightning.datasets.decode import decode_files, describe
        from cba_lightning.datasets.depth import Depth
        from cba_lightning.device.gpu import restored_flags, set_flags
        from cba_lightning.device.hardware import choose_device
        from cba_lightning.export.trained import load_classifier

    device = choose_device("auto")
    classifier = load_classifier(run, trust).to(device).requires_grad_(False)
    depth = Depth(bits or classifier.bits)
    images = decode_files(files, classifier.image_size, depth, title="Predicting")
    decoded, rows, unreadable = zip(files, images, strict=True), [], []
    while chunk := list(itertools.islice(decoded, _BATCH)):
        unreadable += [f"{file} ({describe(e)})" for file, e in chunk if isinstance(e, Exception)]
        if readable := [(file, pixels) for file, pixels in chunk if isinstance(pixels, np.ndarray)]:
            batch = torch.from_numpy(np.stack([pixels for _, pixels in readable]))
            with restored_flags():
                set_flags(deterministic=True)
                scores = classifier(batch.to(device)).cpu()
            labels, confidences = scores.argmax(dim=1), scores.softmax(dim=1).amax(dim=1)
            for (file, _), label, confidence in zip(readable, labels, confidences, strict=True):
                name = classifier.classes[label]
                rows.append((as_text(file), as_text(name), f"{confidence:.4f}"))
    depth.check("--bits ")
    return rows, unreadable


if __name__ == "__main__":
    main()
