"""``dspark bench``."""

from typing import Annotated

from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, prepare_default
from dspark_mini.cli.output import report


def bench(
    target_name: options.TargetName = None,
    drafters: options.DrafterNames = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = 4,
    requests: Annotated[int, Option(min=0, help="The size of the batched test; 0 skips it.")] = 32,
    repeats: Annotated[int, Option(min=1, help="How many batches to time.")] = 3,
    max_new_tokens: options.MaxNewTokens = 128,
    temperature: options.Temperature = 0.7,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
    save: options.Save = None,
) -> None:
    """Time transformers, plain decoding and each drafter, alone and batched, and split a round."""
    import pandas as pd

    from dspark_mini import Engine, load_drafter, load_target
    from dspark_mini.engine.defaults import has_confidence
    from dspark_mini.evaluation.breakdown import round_breakdown
    from dspark_mini.evaluation.frontier import mixed
    from dspark_mini.evaluation.speed import (
        PLAIN,
        batch_race,
        our_decoders,
        race,
        transformers_decoders,
    )
    from dspark_mini.prompts import first_per_domain

    everything = checked_inputs(files, None, save)
    prompts = first_per_domain(everything, per_domain)
    target = load_target(target_name, device, dtype)
    prepare_default(target, drafters or ["dspark"])
    engines, defaults = {}, {}
    for name in drafters or ["dspark"]:
        drafter, label = load_drafter(name, target), f"{name}, whole block"
        engines[label] = Engine(target, drafter, "fixed")
        if has_confidence(drafter, target):
            engines[label := f"{name}, scheduled"] = Engine(target, drafter)
        defaults[label] = drafter

    sampling = max_new_tokens, temperature, seed
    decoders = transformers_decoders(target) | our_decoders(target, engines)
    table = race(target, decoders, prompts, *sampling, progress=True).assign(requests=1)
    parts = round_breakdown(
        {PLAIN: Engine(target)} | engines, mixed(prompts, 3), max(2, max_new_tokens // 2)
    )
    table = table.merge(parts, how="left")
    if requests:
        batches = batch_race(target, defaults, mixed(everything, requests), repeats, *sampling)
        table = pd.concat([table, batches.assign(requests=requests)])
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    report(table, target, as_json, save, aside=list(parts), prompts=len(prompts), **settings)
