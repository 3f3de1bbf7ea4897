"""Letting a chat model write its own training prompts, by continuing an unfinished user turn."""

import random
import re
import tomllib
from typing import Any

from dspark_mini.engine.engine import Engine
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.storage import DATA

BATCH = 128


def write_prompts(target: Target, seed: int) -> list[Prompt]:
    """Write up to ``BATCH`` prompts in one style of ``data/openers.toml``, which ``seed`` picks."""
    table = tomllib.loads((DATA / "openers.toml").read_text(encoding="utf-8"))
    styles, rng = table["styles"], random.Random(seed)
    turns = [style for style in styles for _ in range(style["weight"])]
    style = turns[seed * 37 % len(turns)]  # a stride visits the styles evenly, in mixed order
    openers = [_expand(rng.choice(style["openers"]), table["words"], rng) for _ in range(BATCH)]

    tokenizer = target.tokenizer
    before_user_text = tokenizer.chat_text("\0").partition("\0")[0]
    completions = Engine(target, max_batch=BATCH).generate(
        [tokenizer.encode(before_user_text + opener) for opener in openers],
        max_new_tokens=style["max_tokens"],
        temperature=0.8,
        top_k=40,
        seed=seed,
        stop_token_ids=[
            *target.stop_token_ids,
            *(tokenizer.encode(s)[0] for s in style["stop_at"]),
        ],
    )
    prompts = []
    for opener, completion in zip(openers, completions, strict=True):
        text = completion.text
        if completion.finish_reason == "length":  # keep its whole sentences, if it has any
            text = text[: text.rfind(". ") + 1]
        if text.strip():
            ending = rng.choice(style["endings"])
            prompts.append(Prompt((opener + text).strip() + ending, style["domain"]))
    return prompts


def _expand(opener: str, words: dict[str, Any], rng: random.Random) -> str:
    def fill(match: re.Match[str]) -> str:
        if match[1] == "n":
            return str(
                rng.choice([rng.randint(2, 12), rng.randint(2, 60), 10 * rng.randint(1, 30)])
            )
        return str(rng.choice(words[match[1]]))

    return re.sub(r"\{(\w+)\}", fill, opener)
