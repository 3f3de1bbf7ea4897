"""``dspark train``."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from dspark_mini.cli import options
from dspark_mini.errors import DSparkError, printable


def train(
    model: options.Model,
    kind: Annotated[
        str | None, Option("--drafter", help="dspark, dflash or eagle3. [default: dspark]")
    ] = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = None,
    out: Annotated[
        Path | None,
        Option(help="A new or empty folder for the drafter. [default: under DSPARK_HOME]"),
    ] = None,
    start_from: Annotated[
        str | None, Option(help="A drafter to train further. It keeps its kind and shape.")
    ] = None,
    recipe_name: Annotated[str, Option("--recipe", help="small or paper.")] = "small",
    steps: Annotated[int | None, Option(min=1, help="[default: the recipe's epochs]")] = None,
    layers: Annotated[int | None, Option(min=1, help="[default: the recipe's]")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Sequences per step. [default: the recipe's]")
    ] = None,
    anchors: Annotated[
        int | None, Option(min=1, help="Blocks per sequence. [default: the recipe's]")
    ] = None,
    full_vocabulary: Annotated[
        bool, Option("--full-vocabulary", help="Let it guess any token, whatever the recipe.")
    ] = False,
    block_size: Annotated[int | None, Option(help="Guesses per round. [default: 7]")] = None,
    head: Annotated[
        str | None, Option(help="DSpark's head: vanilla (Markov, the default), gated or rnn.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = 200,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train a drafter from prompts. If it is interrupted, the same command carries on."""
    from dspark_mini.drafters.checkpoint import load_model
    from dspark_mini.drafters.finding import drafter_folder, trained_folder
    from dspark_mini.prompts import first_per_domain, read_prompt_files, shipped_prompts
    from dspark_mini.training.pipeline import train_drafter
    from dspark_mini.training.recipe import named_recipe
    from dspark_mini.training.seen import unseen
    from dspark_mini.training.start import draft_config

    if start_from and out is None:
        raise DSparkError("--start-from needs --out, a new folder for the result.")
    if head and kind not in (None, "dspark"):
        raise DSparkError(f"--head does not apply to {kind}, which has no sequential head.")
    named_recipe(recipe_name, kind or "dspark")  # refuse bad names before anything slow happens
    offered, target = read_prompt_files(files) if files else shipped_prompts(), model.load()
    start = drafter_folder(start_from, target) if start_from else None
    if start is not None:
        asked = {"--drafter": kind, "--layers": layers, "--head": head, "--block-size": block_size}
        asked["--full-vocabulary"] = full_vocabulary or None
        kind = _kept_kind(load_model(start, target), asked)
    recipe = named_recipe(recipe_name, kind := kind or "dspark")
    sizes: dict[str, Any] = {"layers": layers, "batch_size": batch_size, "anchors": anchors}
    recipe = replace(recipe, **{name: size for name, size in sizes.items() if size})
    if full_vocabulary:
        recipe = replace(recipe, draft_vocabulary=None)
    size = 7 if block_size is None else block_size
    config = draft_config(kind, target, recipe, size, head or "vanilla")
    folder = (out or trained_folder(kind, target)).expanduser().absolute()
    prompts = first_per_domain(offered, per_domain)
    history = train_drafter(
        target, config, prompts, recipe, folder, steps, max_new_tokens, seed, True, start
    )
    if as_json:
        typer.echo(json.dumps({"folder": str(folder), "steps": len(history), **history[-1]}))
        return
    command = ["dspark", "eval", "--target", target.name, "--drafter", str(folder)]
    if files and unseen(offered, folder):
        command += [word for file in files for word in ("--prompts", str(file))]
    typer.echo(printable(f"Saved. Try it with: {shlex.join(command)}"))


def _kept_kind(start: Any, asked: dict[str, Any]) -> str:
    """The kind of a drafter that is trained further, after refusing any change to its shape."""
    config = start.config
    kind = "eagle3" if config.autoregressive else "dspark" if config.head else "dflash"
    has = {"--drafter": kind, "--layers": config.stack.num_hidden_layers, "--head": config.head}
    has |= {"--block-size": config.block_size, "--full-vocabulary": not start.is_restricted}
    if changed := [option for option in asked if asked[option] not in (None, has[option])]:
        raise DSparkError(
            f"--start-from keeps the drafter's shape, so {' and '.join(changed)} cannot apply."
        )
    return kind
