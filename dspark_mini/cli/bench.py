"""``dspark bench``."""

from typing import Annotated

from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, held_out
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def bench(
    model: options.Model,
    sampling: options.Sampling,
    output: options.Output,
    drafters: options.DrafterNames = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = 4,
    requests: Annotated[int, Option(min=0, help="The size of the batched test; 0 skips it.")] = 32,
    repeats: Annotated[
        int | None, Option(min=1, help="How many batches to time. [default: 3]")
    ] = None,
) -> None:
    """Time transformers, plain decoding and each drafter, alone and batched, and split a round."""
    import pandas as pd

    from dspark_mini import Engine, load_drafter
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

    if repeats and not requests:
        raise DSparkError("--repeats is for the batched test, which --requests 0 skips.")
    everything, target = checked_inputs(files, None, output.save), model.load()
    everything = held_out(everything, drafters or ["dspark"], target)
    prompts = first_per_domain(everything, per_domain)
    engines, defaults = {}, {}
    for name in drafters or ["dspark"]:
        drafter, label = load_drafter(name, target), f"{name}, whole block"
        engines[label] = Engine(target, drafter, "fixed")
        if has_confidence(drafter, target):
            engines[label := f"{name}, scheduled"] = Engine(target, drafter)
        defaults[label] = drafter

    settings = vars(sampling)
    decoders = transformers_decoders(target) | our_decoders(target, engines)
    table = race(target, decoders, prompts, **settings, progress=True).assign(requests=1)
    parts = round_breakdown(
        {PLAIN: Engine(target)} | engines,
        mixed(prompts, 3),
        **settings | {"max_new_tokens": max(2, sampling.max_new_tokens // 2)},
    )
    table = table.merge(parts, how="left")
    if requests:
        batches = batch_race(
            target, defaults, mixed(everything, requests), repeats or 3, **settings
        )
        table = pd.concat([table, batches.assign(requests=requests)])
    report(
        table,
        target,
        output.as_json,
        output.save,
        aside=list(parts),
        prompts=len(prompts),
        **settings,
    )
