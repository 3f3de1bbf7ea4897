"""The target's own responses: the only text that a drafter is trained on."""

import gzip
import json
import lzma
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError
from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar
from dspark_mini.prompts import Prompt
from dspark_mini.storage import DATA, atomic, digest, home

RESPONSE_TOKENS = 200  #: The default limit on a training response.
BATCH = 128
_FORMAT = 1


@dataclass(frozen=True)
class Response:
    """A prompt, and the exact tokens that the target generated for it."""

    prompt: Prompt
    token_ids: list[int]


def respond(
    target: Target, prompts: Sequence[Prompt], max_new_tokens: int = RESPONSE_TOKENS, seed: int = 0
) -> list[Response]:
    """Sample one response to each prompt, at temperature 0.7 among the top 20 tokens."""
    completions = Engine(target, max_batch=BATCH).generate(
        [prompt.text for prompt in prompts], max_new_tokens, temperature=0.7, top_k=20, seed=seed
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
    ordered = [p for window in windows for p in sorted(window, key=lambda p: len(p.text))]
    return [ordered[i : i + BATCH] for i in range(0, len(ordered), BATCH)]


def saved_batch(target: Target, batch: Sequence[Prompt], max_new_tokens: int) -> list[Response]:
    """Responses to one batch: read from ``DSPARK_HOME``, after generating them if need be."""
    key = digest([target.fingerprint, max_new_tokens, [(p.text, p.domain) for p in batch]])
    path = home() / "responses" / f"{key}.jsonl.gz"
    if not path.exists():
        write_responses(path, target, respond(target, batch, max_new_tokens, int(key[:8], 16)))
    return read_responses(path)


def corpus_path(target: Target) -> Path:
    """Where the shipped responses of ``target`` are, if it has any."""
    return DATA / "corpus" / f"{Path(target.name).name}.jsonl.xz"


def shipped_responses(target: Target) -> list[Response]:
    """The responses that ship with the project for exactly this target. Most targets have none."""
    path = corpus_path(target)
    return read_responses(path, target.fingerprint) if path.exists() else []


def write_responses(path: Path, target: Target, responses: Iterable[Response]) -> None:
    """Write JSON Lines, as ``.xz`` or else gzipped: a header, then one response per line."""
    header = {"format": _FORMAT, "target_fingerprint": target.fingerprint}
    rows = [
        {"domain": r.prompt.domain, "prompt": r.prompt.text, "token_ids": r.token_ids}
        for r in responses
    ]
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in [header, *rows])
    with atomic(path) as scratch:
        compress = lzma.compress if path.suffix == ".xz" else partial(gzip.compress, mtime=0)
        scratch.write_bytes(compress(text.encode()))


def read_responses(path: Path, target_fingerprint: str | None = None) -> list[Response]:
    """Read a file of responses. Given a fingerprint, another target's file counts as empty."""
    decompress = lzma.decompress if path.suffix == ".xz" else gzip.decompress
    try:
        header, *rows = map(json.loads, decompress(path.read_bytes()).splitlines())
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise DSparkError(f"{path} is damaged ({error}). Delete it to have it remade.") from None
    if target_fingerprint not in (None, header["target_fingerprint"]):
        return []
    return [Response(Prompt(row["prompt"], row["domain"]), row["token_ids"]) for row in rows]
