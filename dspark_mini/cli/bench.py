"""``dspark bench``."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, held_out
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError

if TYPE_CHECKING:
    import pandas as pd

    from dspark_mini.model.target import Target
    from dspark_mini.prompts import Prompt

LONG_PROMPT = 2000  #: Tokens.


class Work(StrEnum):
    """What to time."""

    RACE = "race"
    RAGGED = "ragged"
    LONG_PROMPT = "long-prompt"
    FIRST_TOKEN = "first-token"


def bench(
    model: options.Model,
    sampling: options.Sampling,
    output: options.Output,
    drafters: options.DrafterNames = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = 4,
    work: Annotated[
        Work,
        Option(
            help="The race; a ragged pass against an even one; a long prompt among short ones "
            "against running them apart; or the wait for the first token of dspark generate."
        ),
    ] = Work.RACE,
    requests: Annotated[int, Option(min=0, help="The size of the batched test; 0 skips it.")] = 32,
    repeats: Annotated[
        int | None, Option(min=1, help="How many batches to time. [default: 3, or 20 passes]")
    ] = None,
    thin: Annotated[
        int,
        Option(min=1, help="Race plain transformers, whose speed is steady, on every Nth prompt."),
    ] = 1,
    thin_lookup: Annotated[int, Option(min=1, help="The same for its prompt lookup.")] = 1,
    whole_block: Annotated[bool, Option(help="Also race each drafter with no scheduler.")] = True,
) -> None:
    """Time transformers, plain decoding and each drafter, alone and batched, and split a round."""
    from dspark_mini.prompts import first_per_domain

    if repeats and not requests:
        raise DSparkError("--repeats is for the batched test, which --requests 0 skips.")
    if work != Work.RACE and (thin > 1 or thin_lookup > 1 or not whole_block):
        raise DSparkError(f"--thin, --thin-lookup and --no-whole-block do not apply to {work}.")
    if work in (Work.RAGGED, Work.LONG_PROMPT) and requests < 2:
        raise DSparkError(f"--work {work} needs --requests of 2 or more.")
    if work == Work.RAGGED and drafters:
        raise DSparkError("--drafter does not apply to ragged, which times the target alone.")
    everything, target = checked_inputs(files, None, output.save), model.load()
    names, settings = [] if work == Work.RAGGED else drafters or ["dspark"], vars(sampling)
    everything = held_out(everything, names, target)
    if work != Work.RACE:
        table = _overhead(work, target, names, everything, requests, repeats, settings)
        labels = settings if work == Work.LONG_PROMPT else {}
        return report(table, target, output.as_json, output.save, drafters=names, **labels)

    import pandas as pd

    from dspark_mini import Engine, load_drafter
    from dspark_mini.engine.defaults import has_confidence
    from dspark_mini.evaluation.breakdown import round_breakdown
    from dspark_mini.evaluation.frontier import mixed
    from dspark_mini.evaluation.speed import PLAIN, our_decoders, race, transformers_decoders

    prompts, engines, defaults = first_per_domain(everything, per_domain), {}, {}
    for name in names:
        drafter, label = load_drafter(name, target), f"{name}, whole block"
        scheduled = has_confidence(drafter, target)
        if whole_block or not scheduled:
            engines[label] = Engine(target, drafter, "fixed")
        if scheduled:
            engines[label := f"{name}, scheduled"] = Engine(target, drafter)
        defaults[label] = Engine(target, drafter, max_batch=max(1, requests))

    theirs = transformers_decoders(target)
    every = dict(zip(theirs, (thin, thin_lookup), strict=True))
    decoders = theirs | our_decoders(target, engines)
    table = race(target, decoders, prompts, **settings, progress=True, every=every)
    parts = round_breakdown(
        {PLAIN: Engine(target)} | engines,
        mixed(prompts, 3),
        **settings | {"max_new_tokens": max(2, sampling.max_new_tokens // 2)},
    )
    table = table.assign(requests=1).merge(parts, how="left")
    if requests:
        plain = {PLAIN: Engine(target, max_batch=requests)}
        decoders = {"transformers, batched": theirs["transformers"]}
        decoders |= our_decoders(target, plain | defaults)
        batch = mixed(everything, requests)
        batches = race(target, decoders, batch, **settings, progress=True, batches=repeats or 3)
        table = pd.concat([table, batches.assign(requests=requests)])
    labels = {"prompts": len(prompts)} | settings
    report(table, target, output.as_json, output.save, list(parts), drafters=names, **labels)


def _overhead(
    work: Work,
    target: "Target",
    names: list[str],
    prompts: list["Prompt"],
    requests: int,
    repeats: int | None,
    settings: dict[str, Any],
) -> "pd.DataFrame":
    import pandas as pd

    from dspark_mini import Engine, load_drafter
    from dspark_mini.evaluation import overheads
    from dspark_mini.evaluation.frontier import mixed
    from dspark_mini.experiments.timing import lengthened
    from dspark_mini.progress import each

    if work == Work.RAGGED:
        return overheads.ragged_passes(target, requests, repeats or 20)

    def measure(name: str) -> "pd.DataFrame":
        if work == Work.FIRST_TOKEN:
            return overheads.first_token(target, name, repeats or 3)
        drafter = None if name == "plain" else load_drafter(name, target)
        first, *short = mixed(prompts, requests)
        long, engine = (
            lengthened(target, first, LONG_PROMPT),
            Engine(target, drafter, None, requests),
        )
        return overheads.long_among_short(engine, long, short, repeats or 3, **settings)

    names = ["plain"] * (work == Work.LONG_PROMPT) + names
    return pd.concat(measure(name).assign(decoder=name) for name in each(names, work))
