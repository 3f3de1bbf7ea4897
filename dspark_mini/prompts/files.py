"""Reading and writing files of prompts."""

import json
import lzma
import os
import sys
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from dspark_mini.errors import DSparkError
from dspark_mini.prompts.prompt import Prompt, Split, check_conversation, first_per_domain
from dspark_mini.prompts.records import READERS, checked_lines, open_text
from dspark_mini.storage import DATA, atomic

MAX_PROMPTS = 2_000_000  #: The most prompts in a file.


def shipped_prompts(split: Split | None = None, per_domain: int | None = None) -> list[Prompt]:
    """The project's model-generated prompts: all, or one split, or its first few of each domain."""
    if split not in (None, "train", "validation", "test"):
        raise DSparkError(f"split must be train, validation, test or None, got {split!r}.")
    return first_per_domain(_shipped(split), per_domain)


@cache
def _shipped(split: Split | None) -> list[Prompt]:
    if split is not None:
        return [prompt for prompt in _shipped(None) if prompt.split == split]
    files = [DATA / "prompts.jsonl", DATA / "tasks.jsonl.xz"]
    return read_prompt_files(file for file in files if file.exists())


def read_prompts(path: Path | str, domain: str | None = None) -> list[Prompt]:
    """Read a UTF-8 file of prompts, which may be compressed as ``.xz``.

    A ``.jsonl`` file has one object per line, with ``prompt``, ``turns`` or ``messages``, and a
    ``.json`` file has a list of them. A ``.csv`` or ``.tsv`` file has a ``prompt`` column. A
    ``.txt`` file has one prompt per line. A prompt's domain is its ``domain`` field, or else
    ``domain``, or else the file's name.
    """
    path = Path(path)
    plain = _uncompressed(path)
    if not path.is_file():
        raise DSparkError(f"There is no prompt file {path}.")
    if plain.suffix.lower() not in READERS:
        raise DSparkError(f"{path}: a prompt file must end in {', '.join(READERS)}.")
    domain = domain or plain.stem
    try:
        with open_text(path, "rt", plain != path) as file:
            records = islice(READERS[plain.suffix.lower()](checked_lines(file)), MAX_PROMPTS + 1)
            prompts = [_prompt(place, record, domain) for place, record in records]
    except (DSparkError, OSError, EOFError, lzma.LZMAError) as error:
        raise DSparkError(f"{path}: {error}") from None
    if not prompts:
        raise DSparkError(f"{path} holds no prompts.")
    if len(prompts) > MAX_PROMPTS:
        raise DSparkError(f"{path} is over the limit of {MAX_PROMPTS:,} prompts.")
    return prompts


def read_prompt_files(paths: Iterable[Path | str]) -> list[Prompt]:
    """Read each file once. Files of one name are told apart by their folders or endings."""
    files = {Path(path).resolve(): Path(path) for path in paths}.values()
    stems = {file: _uncompressed(Path(os.path.abspath(file))).with_suffix("") for file in files}
    prompts = []
    for file, stem in stems.items():
        namesakes = [other for other in stems.values() if other.name == stem.name]
        shared = len(Path(os.path.commonpath([other.parent for other in namesakes])).parts)
        name = stem.name if namesakes.count(stem) == 1 else file.name
        prompts += read_prompts(file, "/".join([*stem.parent.parts[shared:], name]))
    return prompts


def write_prompt_file(path: Path, prompts: Iterable[Prompt]) -> None:
    """Write prompts as JSON Lines, compressed if ``path`` ends in ``.xz``."""
    with atomic(path) as scratch, open_text(scratch, "wt", _uncompressed(path) != path) as file:
        for prompt in prompts:
            field = "messages" if prompt.conversation else "prompt"
            file.write(json.dumps({"domain": prompt.domain, field: prompt.content}) + "\n")


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".xz" else path


def _prompt(place: str, record: Any, default_domain: str) -> Prompt:
    fields = {"prompt": record}
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
    domain = "" if fields.get("domain") is None else str(fields["domain"]).strip()
    domain = sys.intern(unicodedata.normalize("NFC", domain or default_domain))  # one é, not two
    try:
        prompt = Prompt.of(_content(fields), domain)
    except DSparkError as error:
        raise DSparkError(f"{place}: {error}") from None
    if not (prompt.text or prompt.conversation):
        raise DSparkError(f"{place} has no text under 'prompt', 'turns' or 'messages'.")
    return prompt


def _content(fields: dict[str, Any]) -> Any:
    """The text or the messages of a record, after any ``system`` field."""
    content: Any
    match fields:
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            content = text.strip()
            with suppress(DSparkError):  # data sets often repeat a conversation's opening there
                if Prompt.of(fields.get("messages", ""), "").text == content:
                    content = fields["messages"]
        case {"messages": [*messages]} | {"prompt": [*messages]} | {"turns": [*messages]}:
            content = check_conversation(messages)
        case _:
            return ""
    system = fields.get("system")
    if not system or not str(system).strip():
        return content
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    opening = {"role": "system", "content": system}
    return messages if messages[0] == opening else [opening, *messages]
