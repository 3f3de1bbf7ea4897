"""``dspark generate``."""

import json
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import prepare_default
from dspark_mini.errors import DSparkError, printable

if TYPE_CHECKING:
    from dspark_mini.completion import Completion, Fate
    from dspark_mini.model.tokenizer import TextStream

_STYLES: dict["Fate", dict[str, Any]] = {
    "accepted": {"fg": "green"},
    "corrected": {"fg": "yellow", "underline": True},
    "bonus": {"fg": "cyan", "bold": True},
    "plain": {},
}


def generate(
    model: options.Model,
    prompt: Annotated[str, Argument(help="What to ask.")],
    system: Annotated[str | None, Option(help="A system prompt to put before it.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    drafter: Annotated[
        str | None,
        Option(
            help="dspark, dspark-lookup, dflash, eagle3, ngram, a folder, a hub id, or none "
            "(plain). [default: dspark-lookup if there is one, or else dspark]"
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(help="fixed, prefix, async or online. [default: the fastest lossless one]"),
    ] = None,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: options.Temperature = 0.7,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None,
    seed: Annotated[
        int | None, Option(min=0, help="The same seed repeats a run. [default: a new one]")
    ] = None,
    graphs: Annotated[bool, Option("--graphs", help="Replay passes as CUDA graphs.")] = False,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt, colouring each token by how it came about."""
    from dspark_mini import Engine, load_drafter
    from dspark_mini.decode import begin
    from dspark_mini.drafters.loading import default_drafter
    from dspark_mini.model.device import describe_hardware, dtype_name
    from dspark_mini.model.tokenizer import TextStream
    from dspark_mini.sampling import Sampler, new_seed

    if raw and system is not None:
        raise DSparkError("--system needs the chat template, which --raw leaves out.")
    if drafter == "none" and scheduler not in (None, "fixed"):
        raise DSparkError("--scheduler needs a drafter, and --drafter none decodes plainly.")
    seed = new_seed() if seed is None else seed
    Sampler(temperature, top_k, top_p, seed)  # refuse bad input before anything slow happens
    target = model.load()
    talk: list[Any] = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    ids = target.encode_raw(prompt) if raw else target.encode(prompt if system is None else talk)
    begin(target, ids, max_new_tokens)
    prepare_default(target, [drafter or "dspark"])
    drafter = drafter or default_drafter(target)
    guesser = None if drafter == "none" else load_drafter(drafter, target)
    engine = Engine(target, guesser, scheduler, graphs=graphs)
    stream = engine.stream([ids], max_new_tokens, temperature, top_k, top_p, seed)
    start = time.perf_counter()
    completion = _follow(stream, None if as_json else TextStream(target.tokenizer))
    speed = len(completion.token_ids) / (time.perf_counter() - start)

    rounds = completion.round_lengths
    length = sum(rounds) / len(rounds) if rounds else None
    where = {"target": target.name, "drafter": drafter, "dtype": dtype_name(target.dtype)}
    where["hardware"] = describe_hardware(target.device)
    if as_json:
        fields = (
            "text",
            "token_ids",
            "fates",
            "finish_reason",
            "round_lengths",
            "verified_lengths",
        )
        result = {name: getattr(completion, name) for name in fields}
        typer.echo(
            json.dumps(
                result | {"accepted_length": length, "tokens_per_s": speed, "seed": seed} | where
            )
        )
        return
    counts = {fate: completion.fates.count(fate) for fate in _STYLES}
    legend = ", ".join(_paint(f"{count} {fate}", fate) for fate, count in counts.items() if count)
    typer.echo(f"\n{len(completion.token_ids)} tokens: {legend}", err=True)
    figures = f"accepted length {length:.2f}, " if length else ""
    labels = printable(", ".join([*where.values(), f"seed {seed}"]))
    typer.echo(f"{figures}{speed:.0f} tokens/s ({labels})", err=True)


def _follow(stream: Iterator[tuple[int, "Completion"]], text: "TextStream | None") -> "Completion":
    """Run a one-prompt stream to its end, printing new tokens if there is a ``text`` decoder."""
    shown = 0
    for _, completion in stream:
        if text is not None:
            new = zip(completion.token_ids[shown:], completion.fates[shown:], strict=True)
            painted = "".join(_paint(printable(text.push(token)), fate) for token, fate in new)
            if completion.finish_reason and (rest := text.flush()):
                painted += _paint(printable(rest), completion.fates[-1])
            typer.echo(painted, nl=bool(completion.finish_reason))
            shown = len(completion.token_ids)
    return completion


def _paint(text: str, fate: "Fate") -> str:
    return text if os.environ.get("NO_COLOR") else typer.style(text, **_STYLES[fate])
