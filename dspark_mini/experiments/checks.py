"""Checks of a device that need no network: qwen3-mini for correctness, random weights for size."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from dspark_mini.drafters.checkpoint import blank_model, load_model, save_model
from dspark_mini.drafters.loading import TRAINED, as_drafter, load_drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.acceptance import accepted_length
from dspark_mini.evaluation.confidence import fit_calibration, record_rounds
from dspark_mini.evaluation.exactness import audit
from dspark_mini.evaluation.frontier import mixed
from dspark_mini.evaluation.speed import timed
from dspark_mini.model.device import peak_memory
from dspark_mini.model.loading import load_target
from dspark_mini.model.reference import random_reference, reference_generate, reference_model
from dspark_mini.model.target import Target
from dspark_mini.prompts import shipped_prompts
from dspark_mini.training.features import FeatureCache, make_example
from dspark_mini.training.loop import train
from dspark_mini.training.recipe import SMALL_BUDGET, named_recipe
from dspark_mini.training.responses import respond
from dspark_mini.training.start import draft_config, frequent_tokens, new_model

AUDIT_SAMPLES, TRAINING_STEPS, TIMED_TOKENS = 2000, 30, 32
Verdict = tuple[str, bool, str]  #: A check, whether it passed, and what it found.


def correctness(device: torch.device, dtype: torch.dtype) -> Iterator[Verdict]:
    """Exactness and the audit in float32, with and without graphs, and then work in ``dtype``."""
    exact = load_target("qwen3-mini", device, "float32")
    prompts = [exact.encode(prompt.text) for prompt in shipped_prompts("test", 2)]
    reference = reference_model(exact)
    expected = [reference_generate(reference, ids, 32, 0) for ids in prompts]
    for name, graphs in product((None, "ngram", *TRAINED, "dspark-lookup"), (False, True)):
        engine = Engine(exact, name and load_drafter(name, exact), "fixed", 4, graphs)  # type: ignore[arg-type]
        run = engine.generate(prompts, 32, 0)
        same = sum(c.token_ids == ids for c, ids in zip(run, expected, strict=True))
        label = f"greedy, {name or 'plain'}" + ", graphs" * graphs
        yield label, same == len(prompts), f"{same} of {len(prompts)} equal those of transformers"
    for name, graphs in product(("dspark", "dspark-lookup"), (False, True)):
        engine = Engine(exact, load_drafter(name, exact), "fixed", 64, graphs)
        result = audit(engine, prompts[0], AUDIT_SAMPLES, seed=0)
        yield f"audit, {name}" + ", graphs" * graphs, result.passed, f"p-value {result.p_value:.3f}"
    yield from _in_precision(load_target("qwen3-mini", device, dtype), prompts)


def _in_precision(target: Target, prompts: list[list[int]]) -> Iterator[Verdict]:
    responses = respond(target, shipped_prompts("train", 6), 48)
    for kind in TRAINED:
        run = Engine(target, load_drafter(kind, target), "fixed").generate(prompts, 48, seed=0)
        length = accepted_length(run)  # an overflow shows as a drafter that is never right
        yield f"decoding, {kind}", length > 1.2, f"accepted length {length:.2f}"

        recipe = named_recipe("small", kind)
        config = draft_config(kind, target, recipe)
        examples = [make_example(target, r, config.feature_layers, 0.7) for r in responses]
        history = train(
            new_model(config, target, recipe, examples), examples, recipe, TRAINING_STEPS
        )
        first, last = history[0]["soft_ce"], history[-1]["soft_ce"]
        yield f"training, {kind}", last < first, f"cross-entropy from {first:.2f} to {last:.2f}"


def step_times(target: Target) -> pd.DataFrame:
    """Milliseconds for one token, or one round of a whole block, with one request."""
    config = draft_config("dspark", target, SMALL_BUDGET)
    vocabulary = torch.arange(min(8192, target.config.vocab_size))
    drafter, ids = as_drafter(blank_model(config, target, vocabulary)), list(range(16))
    reference = random_reference(target)

    def ours(engine: Engine, tokens: int) -> int:
        return len(engine.generate([ids], tokens, seed=0)[0].rounds)

    decoders: dict[str, Any] = {
        "transformers": lambda tokens: len(reference_generate(reference, ids, tokens, 0.7)) - 1
    }
    for (name, guesser), graphs in product({"plain": None, "dspark": drafter}.items(), (0, 1)):
        engine = Engine(target, guesser, "fixed", graphs=bool(graphs))
        decoders[name + ", graphs" * graphs] = partial(ours, engine)
    rows = []
    for name, decode in decoders.items():
        decode(3)  # warm up, and record the graphs
        prefill = timed(partial(decode, 1), target.device)[1]
        steps, seconds = timed(partial(decode, TIMED_TOKENS), target.device)
        rows.append({"decoder": name, "step_ms": 1e3 * (seconds - prefill) / steps})
    return pd.DataFrame(rows)


def rehearsal(target: Target, prompts: int, max_new_tokens: int, steps: int) -> pd.DataFrame:
    """Every stage from prompts to scheduled decoding, with its time and the peak memory so far."""
    rows, recipe = [], SMALL_BUDGET

    def stage(name: str, work: Any, *args: Any) -> Any:
        result, seconds = timed(partial(work, *args), target.device)
        rows.append({"stage": name, "seconds": seconds, **peak_memory(target.device)})
        return result

    chosen, config = (
        mixed(shipped_prompts("train"), prompts),
        draft_config("dspark", target, recipe),
    )
    responses = stage("generation", respond, target, chosen, max_new_tokens)
    with tempfile.TemporaryDirectory() as name:
        folder, layers = Path(name), config.feature_layers
        examples = stage("caching", FeatureCache, target, responses, layers, 0.7, folder)
        vocabulary = frequent_tokens(responses, recipe.draft_vocabulary, target.config.vocab_size)
        model = new_model(config, target, recipe, examples, vocabulary)
        stage("training", train, model, examples, recipe, steps)
        save_model(model, folder / "drafter")
        drafter = as_drafter(load_model(folder / "drafter", target))
    rounds = stage("calibration", record_rounds, drafter, chosen[:16], max_new_tokens)
    engine = Engine(target, drafter.calibrated(fit_calibration(rounds)))
    stage(
        "decoding",
        partial(engine.generate, seed=0),
        [prompt.content for prompt in chosen[:32]],
        max_new_tokens,
    )
    return pd.DataFrame(rows)
