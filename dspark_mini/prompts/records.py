"""The records of a text, JSON or table file, read one at a time so that memory stays small."""

import csv
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from dspark_mini.errors import DSparkError

MAX_FILE = 2**30  #: The most characters in a file, after any decompression.
MAX_RECORD = 2**25  #: The most characters in what is parsed at once: a line, a cell, a JSON list.
_SEPARATORS = ",;\t|"
_BLANK = re.compile(r"\s*(?:```\w*\s*)?")  #: Nothing, or the fence around text from a chat window.

#: Each record's place in its file, such as ``"line 3"``, and its fields or its bare prompt.
Records = Iterator[tuple[str, Any]]


def open_text(path: Path, mode: str, compressed: bool) -> IO[str]:
    """Open UTF-8 text to read (``"rt"``), past any byte-order mark, or to write (``"wt"``)."""
    opener: Callable[..., IO[str]] = lzma.open if compressed else open
    if mode == "rt":
        return opener(path, mode, encoding="utf-8-sig")
    return opener(path, mode, encoding="utf-8", newline="\n")


def checked_lines(file: IO[str]) -> Iterator[str]:
    """The lines of ``file``, for as long as they are UTF-8 text within the limits."""
    number = size = 0
    try:
        for number, line in enumerate(iter(partial(file.readline, MAX_RECORD + 1), ""), 1):
            size += len(line)
            if "\0" in line:
                raise DSparkError("it holds NUL bytes, as UTF-16 does. Save the file as UTF-8.")
            if len(line) > MAX_RECORD:
                raise DSparkError(f"line {number} is over the limit of {MAX_RECORD:,} characters.")
            if size > MAX_FILE:
                raise DSparkError(f"it is over the limit of {MAX_FILE:,} characters.")
            yield line
    except UnicodeDecodeError as error:  # its object is the block of bytes that was being read
        number += len(error.object[: error.start + 1].splitlines())
        raise DSparkError(f"line {number} is not UTF-8. Save the file as UTF-8.") from None


def text_records(lines: Iterator[str]) -> Records:
    """Each line that is not blank."""
    return ((f"line {n}", line) for n, line in enumerate(lines, 1) if not _BLANK.fullmatch(line))


def json_records(lines: Iterator[str]) -> Records:
    """The items of one JSON list, or else a value on each line. Both go by either ending."""
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("["):
            items = _parse(_joined(chain([line], lines)), number)
            yield from ((f"item {index}", item) for index, item in enumerate(items, 1))
        elif not _BLANK.fullmatch(line):
            yield f"line {number}", _parse(line.strip(), number)


def _joined(lines: Iterator[str]) -> str:
    text = io.StringIO()
    for line in lines:
        text.write("\n" if _BLANK.fullmatch(line) else line)
        if text.tell() > MAX_RECORD:
            raise DSparkError(
                f"its list is over the limit of {MAX_RECORD:,} characters. Use JSON Lines."
            )
    return text.getvalue()


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DSparkError(
            f"line {line} is not valid JSON ({error.msg}). Give one list, or one object a line."
        ) from None
    except (RecursionError, ValueError):
        raise DSparkError(
            f"the JSON from line {first_line} is nested too deeply, or has too long a number."
        ) from None


def table_records(lines: Iterator[str]) -> Records:
    """The rows under the header: the first line that names a ``prompt`` column."""
    limit = csv.field_size_limit(MAX_RECORD)
    try:
        for above, line in enumerate(lines):
            if (separator := _separator(line)) is not None:
                yield from _rows(chain([line], lines), separator, above)
                return
    finally:
        csv.field_size_limit(limit)
    raise DSparkError("no row names a 'prompt' column.")


def _separator(line: str) -> str | None:
    """What divides a header's cells, or ``None`` if ``line`` is not the header.

    A table of one column has no separator, and NUL, which no line holds, stands for that.
    """
    for separator in "\0" + _SEPARATORS:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if "prompt" in _names(cells):
            return separator
    return None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _rows(lines: Iterator[str], separator: str, above: int) -> Records:
    first = next(lines)
    spaced = f"{separator} " in first  # as typed by hand, with a space before any opening quote
    reader = csv.reader(
        chain([first], lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    start = above + 1
    try:
        header = _names(next(reader))
        if twice := [name for name in ("prompt", "system", "domain") if header.count(name) > 1]:
            raise csv.Error(f"two columns are called {twice[0]!r}")
        start += reader.line_num
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(
                    f"more cells than columns; put quotes around text with {separator!r}"
                )
            if not _BLANK.fullmatch("".join(row).strip(_SEPARATORS)) and _names(row) != header:
                yield f"line {start}", dict(zip(header, row, strict=False))
            start = above + reader.line_num + 1
    except csv.Error as error:
        cause = str(error)
        if "expected" in cause:
            cause = 'a cell that opens with " must end with one, and double any inside it'
        raise DSparkError(f"line {start} is not valid CSV ({cause}).") from None


#: The reader for each file ending.
READERS: dict[str, Callable[[Iterator[str]], Records]] = {
    ".jsonl": json_records,
    ".json": json_records,
    ".csv": table_records,
    ".tsv": table_records,
    ".txt": text_records,
}
