"""A real model's time and memory on a device, from random weights, which need no network."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from dspark_mini.drafters.checkpoint import blank_model, load_model, save_model
from dspark_mini.drafters.loading import as_drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.confidence import fit_calibration, record_rounds
from dspark_mini.evaluation.frontier import mixed
from dspark_mini.evaluation.speed import timed
from dspark_mini.model.device import peak_memory
from dspark_mini.model.reference import random_reference, reference_generate
from dspark_mini.model.target import Target
from dspark_mini.prompts import shipped_prompts
from dspark_mini.training.features import FeatureCache
from dspark_mini.training.loop import train
from dspark_mini.training.recipe import SMALL_BUDGET
from dspark_mini.training.responses import respond
from dspark_mini.training.start import draft_config, frequent_tokens, new_model

TIMED_TOKENS = 32


def step_times(target: Target, graphs: bool = False) -> dict[str, float]:
    """Milliseconds for one token, or one round of a whole block, with one request."""
    config = draft_config("dspark", target, SMALL_BUDGET)
    vocabulary = torch.arange(min(8192, target.config.vocab_size))
    drafter, ids = as_drafter(blank_model(config, target, vocabulary)), list(range(16))

    def ours(engine: Engine, tokens: int) -> int:
        return len(engine.generate([ids], tokens, seed=0)[0].rounds)

    decoders: dict[str, Any] = {
        name: partial(ours, Engine(target, guesser, "fixed", graphs=graphs))
        for name, guesser in {"plain": None, "dspark": drafter}.items()
    }
    if not graphs:
        reference = random_reference(target)
        decoders["transformers"] = lambda n: len(reference_generate(reference, ids, n, 0.7)) - 1
    times = {}
    for name, decode in decoders.items():
        decode(3)  # warm up, and record the graphs
        prefill = timed(partial(decode, 1), target.device)[1]
        steps, seconds = timed(partial(decode, TIMED_TOKENS), target.device)
        times[name] = 1e3 * (seconds - prefill) / steps
    return times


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
