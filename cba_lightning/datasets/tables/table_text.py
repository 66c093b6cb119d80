"""Cuts a text file into columns, at the delimiter that gives the most cells that name images."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cba_lightning.common.errors import UserError
from cba_lightning.datasets.folders.scan import is_image
from cba_lightning.datasets.names import split_of
from cba_lightning.datasets.tables.columns import Table, role_of

log = logging.getLogger(__name__)

NamesAnImage = Callable[[str], bool]
_FOOTER = re.compile(r"(grand )?(totals?|sum):?|```", re.IGNORECASE)
Lines = list[tuple[int, list[str]]]  # Each line's number and its cells.


class NoImagesError(UserError):
    """The file names none of the images, so it may be no table of labels at all."""


def read_table(
    path: Path, names_an_image: NamesAnImage, encoding: str | None
) -> tuple[Table, list[int]]:
    """The columns, by their names or else numbered from 1, and the line that each row is on."""
    lines = _lines(path, names_an_image, encoding)
    with_images = (n for n, (_, cells) in enumerate(lines) if _has_image(cells, names_an_image))
    first = next(with_images, None)
    if first is None:
        raise NoImagesError(f"{path} names no image in data.root, or is neither a CSV nor a list.")
    while _FOOTER.fullmatch(lines[-1][1][0]) and not _has_image(lines[-1][1], names_an_image):
        lines.pop()
    above, lines = lines[:first], lines[first:]
    header = _header(above, lines)
    # Just above the first image that was found, there may be rows whose images are missing.
    if header is None:
        names = [""] * max(len(cells) for _, cells in lines)
        above = [line for line in above if _is_a_row(line, lines)]
    else:
        names, place = above[header][1], list(map(names_an_image, lines[0][1])).index(True)
        above = [line for line in above[header + 1 :] if any(line[1][place : place + 1])]
    lines = [line for line in above + lines if line[1] != names]  # Joined files repeat the header.
    for number, cells in lines:
        if any(cells[len(names) :]):
            raise UserError(
                f"Line {number} of {path} has more fields than the header. Name each column, and "
                "put quotes around a value that holds the delimiter."
            )
    table: Table = {}
    for n, name in enumerate(names):
        column = [cells[n] if n < len(cells) else "" for _, cells in lines]
        # pandas and R put row numbers first, in a column without a name.
        is_index = header is not None and n == 0 and name in ("", "Unnamed: 0")
        if (is_index and all(map(str.isdecimal, column))) or not (name or any(column)):
            continue
        if table.setdefault(name.replace("\n", " ") or str(n + 1), column) != column:
            raise UserError(f"{path} has two columns named {name}. Rename one.")
    return table, [number for number, _ in lines]


def _text(path: Path, encoding: str | None) -> str:
    """A byte-order mark decides, and then `encoding`. Without both: UTF-8, or Windows-1252."""
    try:
        raw = path.read_bytes()
        marked = json.detect_encoding(raw)  # It gives UTF-8 if it finds no byte-order mark.
        if encoding or marked != "utf-8":
            return raw.decode(encoding if encoding and marked == "utf-8" else marked)
        with suppress(UnicodeError):
            return raw.decode("utf-8")
        log.warning(
            "%s is not UTF-8, so it is read as Windows-1252. If that garbles its names, give its "
            "encoding, as in data.encoding=gbk.",
            path,
        )
        return raw.decode("cp1252")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except LookupError as error:
        raise UserError(f"data.encoding={encoding} is not the name of an encoding.") from error
    except UnicodeError as error:
        raise UserError(
            f"{path} is not text that we can decode. Save it as CSV in UTF-8, or set data.encoding "
            "to the encoding that it has."
        ) from error


def _lines(path: Path, names_an_image: NamesAnImage, encoding: str | None) -> Lines:
    if path.suffix.lower() in (".json", ".jsonl"):
        raise UserError(f"{path} is JSON. Save it as CSV, with a row for each image.")
    texts = io.StringIO(_text(path, encoding), newline=None).readlines()
    sample = texts[:50] + texts[50 :: 1 + len(texts) // 50]

    def cut(lines: list[str], delimiter: str, strict: bool = False) -> Lines:
        if delimiter == " ":
            return list(enumerate((_cut_list(line, names_an_image) for line in lines), 1))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]

    def rows_found(delimiter: str) -> int:
        return sum(any(map(names_an_image, cells)) for _, cells in cut(sample, delimiter))

    try:
        delimiter = max(",;\t| ", key=rows_found)
        lines = [line for line in cut(texts, delimiter, strict=True) if any(line[1])]
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as a table: {error}. Check its quotes.") from error
    return _labels_with_spaces(lines, names_an_image) if delimiter == " " else lines


def _cut_list(line: str, names_an_image: NamesAnImage) -> list[str]:
    """Cuts at spaces, except those within the image's name."""
    if line.startswith('"'):  # As R writes it.
        return next(csv.reader([line], delimiter=" "))
    words, spans = line.split(), [word.span() for word in re.finditer(r"\S+", line)]
    with_extension = [n for n, word in enumerate(words) if is_image(word)][:1]
    for last in with_extension or range(len(words)):
        # A number or a label may come before a name that has its extension.
        for first in (0, 1) if with_extension and last else (0,):
            if names_an_image(name := line[spans[first][0] : spans[last][1]]):
                return [*words[:first], name, *words[last + 1 :]]
    if with_extension:  # The image is missing.
        return [line[: spans[last][1]].strip(), *words[last + 1 :]]
    return words


def _labels_with_spaces(lines: Lines, names_an_image: NamesAnImage) -> Lines:
    """If a list's lines have different numbers of words, then those are the words of a label."""
    rows = [cells for _, cells in lines if len(cells) > 1 and names_an_image(cells[0])]
    if len(set(map(len, rows))) < 2 or all("".join(cells[1:]).isdecimal() for cells in rows):
        return lines
    end = -1 if all(map(split_of, {cells[-1] for cells in rows})) else None  # A split may follow.
    return [(n, [one[0], " ".join(one[1:end]), *(one[end:] if end else ())]) for n, one in lines]


def _header(above: Lines, rows: Lines) -> int | None:
    """Which of the lines `above` the first image is the header, if any. Earlier ones are titles."""
    width = sum(map(bool, rows[0][1]))

    def may_be_the_header(cells: list[str]) -> bool:
        if cells[0].startswith("#"):  # A comment, unless it is a header as NumPy writes one.
            return role_of(cells[0]) == "file" and len(cells) == len(rows[0][1])
        return sum(map(bool, cells)) >= min(width, 2)

    places = [n for n, (_, cells) in enumerate(above) if may_be_the_header(cells)]
    named = [n for n in places if any(map(role_of, above[n][1]))]
    others = (n for n in places if not _is_a_row(above[n], rows))
    return max(named or others, default=None)


def _has_image(cells: list[str], names_an_image: NamesAnImage) -> bool:
    """Whether a line names an image. The header `image,0,1,2` does not, even if 0.png exists."""
    is_header = "file" in map(role_of, cells) and not any(map(is_image, cells))
    return not is_header and any(map(names_an_image, cells))


def _is_a_row(line: tuple[int, list[str]], rows: Lines) -> bool:
    """Whether a line is data: it has an image's extension, or a value that recurs in its column."""
    _, cells = line
    repeats = (a == b != "" for _, row in rows for a, b in zip(cells, row, strict=False))
    return not cells[0].startswith("#") and (any(map(is_image, cells)) or any(repeats))
