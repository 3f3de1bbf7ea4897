"""The race at the end of a chapter: its own decoders, beside those of the chapters before."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd

from dspark_mini.completion import Completion
from dspark_mini.drafters.loading import available_drafters, load_drafter
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.speed import PLAIN, engine_decoder, race
from dspark_mini.evaluation.standings import standings
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt, first_per_domain, shipped_prompts
from dspark_mini.sampling import Sampler
from dspark_mini.verify import verify

#: Decodes a prompt's token ids with a sampler, up to a number of new tokens.
Loop = Callable[[list[int], Sampler, int], Completion]
#: Each row that is carried forward: the chapter that builds it, its drafter and its scheduler.
ROWS = {
    "n-gram": (2, "ngram", "fixed"),
    "DFlash": (4, "dflash", "fixed"),
    "DSpark": (6, "dspark", "fixed"),
    "Eagle3": (7, "eagle3", "fixed"),
    "DSpark, Algorithm 1": (9, "dspark", "prefix"),
    "DSpark, default": (11, "dspark", None),
}
PER_DOMAIN, TOKENS = 6, 64


def board_prompts() -> list[Prompt]:
    """Test prompts of each domain. The split ends with those that bring material: half are such."""
    test = shipped_prompts("test")
    return first_per_domain(test, PER_DOMAIN // 2) + first_per_domain(test[::-1], PER_DOMAIN // 2)


def earlier_rows(target: Target, chapter: int) -> dict[str, Engine]:
    """The decoders from before ``chapter``, apart from any that would have to be trained first."""
    ready = available_drafters(target)
    return {
        name: Engine(target, load_drafter(drafter, target), scheduler)
        for name, (built_in, drafter, scheduler) in ROWS.items()
        if built_in < chapter and drafter in ready
    }


def scoreboard(
    target: Target,
    drafters: Mapping[str, Drafter | Engine],
    loops: Mapping[str, Loop],
    chapter: int = 0,
    rival: str = PLAIN,
) -> tuple[pd.DataFrame, str]:
    """The board, and a note on its method. A drafter with no engine verifies whole blocks."""
    engines = earlier_rows(target, chapter) | {
        name: d if isinstance(d, Engine) else Engine(target, d, "fixed")
        for name, d in drafters.items()
    }
    # On a given text, nothing would heed the verdicts of the reader's verifier or loop.
    own = {n: engine_decoder(e) for n, e in engines.items() if e.verifier is not verify}
    own |= {name: partial(_decode, target, loop) for name, loop in loops.items()}
    engines = {name: engine for name, engine in engines.items() if name not in own}
    prompts, rival = board_prompts(), rival if rival in engines else PLAIN
    table = standings(target, engines, prompts, TOKENS, rival=rival)
    note = (
        f"The same responses to {len(prompts)} test prompts, one at a time, of up to {TOKENS} "
        f"tokens at temperature 0.7. Plain decoding wrote {table.tokens_per_s[0]:.0f} tokens/s, "
        "prefill included. Brackets are paired 95% intervals."
    )
    gain = "{0:+.0%} ({1:+.0%} to {2:+.0%})".format
    gains = [gain(*row) for row in table.filter(like="against_rival").to_numpy() - 1]
    column, new = f"speed against {rival}", table.decoder.isin(set(drafters) - {rival})
    table[column] = pd.Series(gains).where(new, "–")
    if own:
        rest = race(target, {PLAIN: engine_decoder(Engine(target))} | own, prompts, TOKENS)[1:]
        rest = rest.assign(decoder=rest.decoder + " *", **{column: "–"})
        table, note = pd.concat([table, rest]), f"{note} * It samples its own text."
    shown = table[["decoder", "accepted_length", "round_ms", "speedup", *[column] * int(new.any())]]
    return shown.rename(columns={"round_ms": "round (ms)", "speedup": "speed-up"}), note


def _decode(
    target: Target, loop: Loop, ids: list[int], limit: int, temperature: float, seed: int
) -> Any:
    done = loop(ids, Sampler(temperature, seed=seed, device=target.device), limit)
    return len(done.token_ids), done.round_lengths
