"""Wall-clock speed of the finished drafters. Run these on an idle machine."""

from dataclasses import replace
from itertools import product

import pandas as pd

from dspark_mini.drafters.dspark import BlockDrafter
from dspark_mini.drafters.loading import available_drafters
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.breakdown import drafting_seconds, round_breakdown
from dspark_mini.evaluation.frontier import mixed
from dspark_mini.evaluation.speed import PLAIN, engine_decoder, race
from dspark_mini.evaluation.standings import standings
from dspark_mini.experiments import ablations
from dspark_mini.experiments.study import Study, Tables
from dspark_mini.model.target import Target
from dspark_mini.progress import each
from dspark_mini.prompts import Prompt, shipped_prompts

#: A drafter and a scheduler for each row of ``speed``. ``None`` is the default scheduler.
STEPS = {
    "ngram": ("ngram", None),
    "dflash": ("dflash", None),
    "dspark, whole block": ("dspark", "fixed"),
    "dspark": ("dspark", None),
    "eagle3": ("eagle3", None),
    "dspark-lookup": ("dspark-lookup", None),
}


def speed(study: Study) -> Tables:
    """Every step of the book on the same text, one request at a time, with its time by part."""
    target, ready = study.target, available_drafters(study.target)
    engines = {
        name: Engine(target, study.drafter(drafter), scheduler)
        for name, (drafter, scheduler) in STEPS.items()
        if drafter != "dspark-lookup" or drafter in ready
    }
    sizes = study.max_new_tokens, 0.7, study.seed
    table = standings(target, engines, study.prompts, *sizes, rival="dspark")
    return {"speed": table.assign(temperature=0.7, prompts=len(study.prompts))}


def head_time(study: Study) -> Tables:
    """The sequential head's share of a round in which the whole block is verified."""
    model = study.drafter("dspark").model

    def measure(size: int, head: str, requests: int) -> pd.DataFrame:
        drafter = BlockDrafter(ablations.reshaped(model, size, head == "rnn"))
        engine = Engine(study.target, drafter, "fixed", requests)
        prompts = mixed(study.prompts, requests)
        [row] = round_breakdown({"": engine}, prompts, 24, seed=study.seed).to_dict("records")
        # Without a head the slots would still have to be sampled, so that much is not the head's.
        plain = BlockDrafter(ablations.reshaped(study.drafter("dflash").model, size))
        added = row["head_ms"] - 1e3 * drafting_seconds(plain, requests)["head"]
        row = {"block_size": size, "head": head, "requests": requests, "round_ms": row["round_ms"]}
        return pd.DataFrame([row | {"added_ms": added, "share": added / row["round_ms"]}])

    study.drafter("dflash")
    runs = list(product(ablations.SIZES, ("vanilla", "rnn"), (1, 8)))
    return {"head_time": pd.concat(study.part(run, measure, *run) for run in each(runs, "heads"))}


def lengthened(target: Target, prompt: Prompt, tokens: int) -> Prompt:
    """The same request after a list of other questions, about ``tokens`` tokens in all."""
    others = "\n\n".join(p.text for p in mixed(shipped_prompts("validation"), tokens // 10))
    room = max(0, tokens - len(target.encode(prompt)) - 16)
    filler = target.tokenizer.decode(target.tokenizer.encode(others)[:room])
    text, content = f"{filler}\n\nIgnore the questions above. {prompt.text}", prompt.content
    if isinstance(content, str):
        return replace(prompt, text=text)
    next(message for message in content if message["role"] == "user")["content"] = text
    return Prompt.of(content, prompt.domain)


def long(study: Study) -> Tables:
    """Prompts of 16 times ``max_new_tokens``, and outputs of 8 times it, against plain decoding."""
    target, limit = study.target, study.max_new_tokens
    engines = {PLAIN: Engine(target), "dspark": Engine(target, study.drafter("dspark"))}
    work = {
        "long prompts": ([lengthened(target, p, 16 * limit) for p in study.prompts], limit),
        "long outputs": (study.prompts, 8 * limit),
    }

    def measure(name: str) -> pd.DataFrame:
        decoders = {
            key: engine_decoder(engine, stop_token_ids=[]) for key, engine in engines.items()
        }
        prompts, tokens = work[name]
        table = race(target, decoders, prompts, tokens, seed=study.seed)
        longest = max(len(target.encode(prompt)) for prompt in prompts)
        return table.assign(work=name, prompt_tokens=longest, new_tokens=tokens)

    return {"long": pd.concat(study.part(name, measure, name) for name in each(list(work), "long"))}
