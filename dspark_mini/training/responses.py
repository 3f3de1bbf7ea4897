"""The target's own responses: the only text that a drafter is trained on."""

import gzip
import json
import lzma
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError
from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar
from dspark_mini.prompts import Content, Prompt
from dspark_mini.storage import DATA, atomic, caching, digest, home

RESPONSE_TOKENS = 200  #: The default limit on a training response.
BATCH = 128
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 20}
_FORMAT = 2
#: Format 1 records only a fingerprint. This is the :func:`_author` of the corpus that ships in it.
_SHIPPED_AUTHOR = "42100db8786dc8b3"


@dataclass(frozen=True)
class Response:
    """A prompt, and the exact tokens that the target generated for it."""

    prompt: Prompt
    token_ids: list[int]


def target_key(target: Target) -> str:
    """A hash of all about a target that what it writes depends on, for the names of caches."""
    model = [target.identity, str(target.dtype), target.device.type]
    return digest([model, target.tokenizer.identity, sorted(target.stop_token_ids)])


def respond(
    target: Target, prompts: Sequence[Prompt], max_new_tokens: int = RESPONSE_TOKENS, seed: int = 0
) -> list[Response]:
    """Sample one response to each prompt, at temperature 0.7 among the top 20 tokens."""
    completions = Engine(target, max_batch=BATCH).generate(
        prompts, max_new_tokens, seed=seed, **SAMPLING
    )
    return [Response(p, c.token_ids) for p, c in zip(prompts, completions, strict=True)]


def gather_responses(
    target: Target,
    prompts: Sequence[Prompt],
    max_new_tokens: int = RESPONSE_TOKENS,
    progress: bool = False,
    afresh: bool = False,
) -> list[Response]:
    """Like :func:`respond`, but saved batch by batch, so that a second call carries on.

    A prompt that the shipped corpus has answered is not answered again, unless ``afresh``.
    """
    known = [] if afresh or max_new_tokens != RESPONSE_TOKENS else shipped_responses(target)
    found = {response.prompt: response for response in known}
    todo = [prompt for prompt in prompts if prompt not in found]
    with progress_bar(
        "responses", len(prompts), "prompt", progress, len(prompts) - len(todo)
    ) as bar:
        for batch in batches(todo):
            responses = saved_batch(target, batch, max_new_tokens)
            found.update({response.prompt: response for response in responses})
            bar.update(len(batch))
    return [found[prompt] for prompt in prompts]


def batches(prompts: Sequence[Prompt]) -> list[list[Prompt]]:
    """Group prompts of similar length, since attention pays for the longest in a batch.

    Sorting stays within windows, so adding prompts at the end leaves earlier batches as they are.
    """
    windows = (prompts[i : i + 8 * BATCH] for i in range(0, len(prompts), 8 * BATCH))
    ordered = [
        p for window in windows for p in sorted(window, key=lambda p: len(p.conversation or p.text))
    ]
    return [ordered[i : i + BATCH] for i in range(0, len(ordered), BATCH)]


def saved_batch(target: Target, batch: Sequence[Prompt], max_new_tokens: int) -> list[Response]:
    """Responses to one batch: read from ``DSPARK_HOME``, after generating them if need be."""
    work = digest([target.fingerprint, max_new_tokens, [(p.content, p.domain) for p in batch]])
    path = home() / "responses" / f"{digest([target_key(target), SAMPLING, work])}.jsonl.gz"
    if path.exists():
        return read_responses(path)
    responses = respond(target, batch, max_new_tokens, seed=int(work[:8], 16))
    with caching():
        write_responses(path, target, responses)
    return responses


def corpus_path(target: Target) -> Path:
    """Where the shipped responses of ``target`` are, if it has any."""
    return DATA / "corpus" / f"{Path(target.name).name}.jsonl.xz"


def shipped_responses(target: Target) -> list[Response]:
    """The responses that ship with the project for exactly this target. Most targets have none."""
    path = corpus_path(target)
    if not path.exists():
        return []
    header, responses = _read(path)
    return responses if header.get("author", _SHIPPED_AUTHOR) == _author(target) else []


def _author(target: Target) -> str:
    """Who wrote a corpus: the weights, the template and the stop tokens, on any machine."""
    return digest([target.identity, target.encode("What is 2 + 2?"), sorted(target.stop_token_ids)])


def write_responses(path: Path, target: Target, responses: Iterable[Response]) -> None:
    """Write JSON Lines, as ``.xz`` or else gzipped: a header, then one response per line."""
    header = {
        "format": _FORMAT,
        "target_fingerprint": target.fingerprint,
        "author": _author(target),
    }
    rows = [
        {"domain": r.prompt.domain, "prompt": r.prompt.content, "token_ids": r.token_ids}
        for r in responses
    ]
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in [header, *rows])
    with atomic(path) as scratch:
        compress = lzma.compress if path.suffix == ".xz" else partial(gzip.compress, mtime=0)
        scratch.write_bytes(compress(text.encode()))


def read_responses(path: Path, target_fingerprint: str | None = None) -> list[Response]:
    """Read a file of responses. Given a fingerprint, another target's file counts as empty."""
    header, responses = _read(path)
    return responses if target_fingerprint in (None, header["target_fingerprint"]) else []


def _read(path: Path) -> tuple[dict[str, Any], list[Response]]:
    decompress = lzma.decompress if path.suffix == ".xz" else gzip.decompress
    try:
        header, *rows = map(json.loads, decompress(path.read_bytes()).splitlines())
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise DSparkError(f"{path} is damaged ({error}). Delete it to have it remade.") from None
    if header["format"] not in (1, _FORMAT):
        raise DSparkError(f"{path} has format {header['format']}: upgrade dspark-mini.")
    return header, [Response(_prompt(r["prompt"], r["domain"]), r["token_ids"]) for r in rows]


def _prompt(content: Content, domain: str) -> Prompt:
    return Prompt(content, domain) if isinstance(content, str) else Prompt.of(content, domain)
