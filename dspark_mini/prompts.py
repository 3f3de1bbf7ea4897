"""Prompt files, and the split of prompts into training and held-out sets."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dspark_mini.errors import DSparkError
from dspark_mini.storage import DATA, atomic, digest

Split = Literal["train", "validation", "test"]
MAX_FILE_BYTES = 2**30


@dataclass(frozen=True)
class Prompt:
    """A user's turn, and the domain under which it is reported."""

    text: str
    domain: str

    @property
    def split(self) -> Split:
        """94% train, 3% validation and 3% test, by a hash of the text, so order cannot matter."""
        bucket = int(digest(self.text), 16) % 100
        return "test" if bucket < 3 else "validation" if bucket < 6 else "train"


def shipped_prompts(split: Split | None = None, per_domain: int | None = None) -> list[Prompt]:
    """The project's model-generated prompts: all, or one split, or its first few of each domain."""
    prompts = read_prompts(DATA / "prompts.jsonl")
    return first_per_domain([p for p in prompts if split in (None, p.split)], per_domain)


def first_per_domain(prompts: Iterable[Prompt], count: int | None) -> list[Prompt]:
    """Keep the first ``count`` prompts of each domain, in their order."""
    seen: dict[str, int] = defaultdict(int)
    kept = []
    for prompt in prompts:
        seen[prompt.domain] += 1
        if count is None or seen[prompt.domain] <= count:
            kept.append(prompt)
    return kept


def read_prompts(path: Path | str) -> list[Prompt]:
    """Read a UTF-8 file of prompts.

    A ``.jsonl`` file has one object per line, with ``prompt``, ``turns`` or ``messages``; the
    first user turn is taken. A ``.csv`` file has a ``prompt`` column. A ``.txt`` file has one
    prompt per line. The domain is the ``domain`` field, or else the file's name.
    """
    path = Path(path)
    readers = {".jsonl": _json_rows, ".csv": _csv_rows, ".txt": _text_rows}
    if not path.is_file():
        raise DSparkError(f"There is no prompt file {path}.")
    if path.suffix.lower() not in readers:
        raise DSparkError(f"{path}: a prompt file must end in {', '.join(readers)}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DSparkError(f"{path} is larger than the limit of 1 GiB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise DSparkError("it holds NUL bytes, as UTF-16 does. Save it as UTF-8")
        prompts = [
            _prompt(line, row, path.stem) for line, row in readers[path.suffix.lower()](text)
        ]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DSparkError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except DSparkError as error:
        raise DSparkError(f"{path}: {error}.") from None
    if not prompts:
        raise DSparkError(f"{path} holds no prompts.")
    return prompts


def write_prompt_file(path: Path, prompts: Iterable[Prompt]) -> None:
    """Write prompts as JSON Lines."""
    rows = [{"domain": prompt.domain, "prompt": prompt.text} for prompt in prompts]
    with atomic(path) as scratch:
        scratch.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _text_rows(text: str) -> Iterator[tuple[int, Any]]:
    lines = enumerate(text.split("\n"), 1)
    return ((number, {"prompt": line}) for number, line in lines if line.strip())


def _json_rows(text: str) -> Iterator[tuple[int, Any]]:
    for number, row in _text_rows(text):
        try:
            yield number, json.loads(row["prompt"])
        except json.JSONDecodeError as error:
            raise DSparkError(f"line {number} is not a JSON object ({error.msg})") from None


def _csv_rows(text: str) -> Iterator[tuple[int, Any]]:
    reader = csv.reader(io.StringIO(text), strict=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header = [cell.strip().lower() for cell in next(rows, [])]
        if header.count("prompt") != 1:
            raise DSparkError(
                f"the first row must name one 'prompt' column, with commas between columns; "
                f"found {header}"
            )
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("more cells than columns; put quotes around text with commas")
            yield reader.line_num, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise DSparkError(f"line {reader.line_num} is not valid CSV ({error})") from None


def _prompt(line: int, row: Any, default_domain: str) -> Prompt:
    fields = {key.strip().lower(): value for key, value in row.items()} if type(row) is dict else {}
    match fields:
        case {"prompt": str(text)} | {"turns": [str(text), *_]}:
            pass
        case {"messages": [*messages]}:
            users = (m for m in messages if isinstance(m, dict) and m.get("role") == "user")
            text = next(users, {}).get("content", "")
        case _:
            text = ""
    if not isinstance(text, str) or not text.strip():
        raise DSparkError(f"line {line} has no text under 'prompt', 'turns' or 'messages'")
    return Prompt(text.strip(), str(fields.get("domain") or "").strip() or default_domain)
