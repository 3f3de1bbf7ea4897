"""``dspark train`` and ``dspark remake``."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dspark_mini.cli import options
from dspark_mini.errors import DSparkError

remake = typer.Typer(help="Remake the shipped data.", no_args_is_help=True, rich_markup_mode=None)
NewPath = Annotated[Path, Argument(help="Where to save it. Nothing may be there yet.")]


def train(
    target_name: options.TargetName = None,
    kind: Annotated[str, Option("--drafter", help="dspark, dflash or eagle3.")] = "dspark",
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = None,
    out: Annotated[
        Path | None, Option(help="A new folder for the drafter. [default: under DSPARK_HOME]")
    ] = None,
    start_from: Annotated[
        str | None, Option(help="A drafter to train further. It keeps its kind and shape.")
    ] = None,
    recipe_name: Annotated[str, Option("--recipe", help="small or paper.")] = "small",
    steps: Annotated[int | None, Option(min=1, help="[default: the recipe's epochs]")] = None,
    layers: Annotated[int | None, Option(min=1, help="[default: the recipe's]")] = None,
    full_vocabulary: Annotated[
        bool, Option("--full-vocabulary", help="Let it guess any token, whatever the recipe.")
    ] = False,
    block_size: Annotated[int, Option(help="Guesses per round.")] = 7,
    head: Annotated[str, Option(help="DSpark's head: vanilla (Markov), gated or rnn.")] = "vanilla",
    max_new_tokens: options.MaxNewTokens = 200,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Train a drafter from prompts. If it is interrupted, the same command carries on."""
    from dspark_mini import load_target
    from dspark_mini.drafters.loading import drafter_folder, trained_folder
    from dspark_mini.prompts import first_per_domain, read_prompts, shipped_prompts
    from dspark_mini.training.pipeline import train_drafter
    from dspark_mini.training.recipe import named_recipe
    from dspark_mini.training.start import draft_config

    if start_from and out is None:
        raise DSparkError("--start-from needs --out, a new folder for the result.")
    recipe = named_recipe(recipe_name, kind)
    recipe = replace(recipe, layers=layers or recipe.layers)
    if full_vocabulary:
        recipe = replace(recipe, draft_vocabulary=None)
    prompts = [p for file in files for p in read_prompts(file)] if files else shipped_prompts()
    prompts = first_per_domain(prompts, per_domain)
    target = load_target(target_name, device, dtype)
    config = draft_config(kind, target, recipe, block_size, head)
    folder = out or trained_folder(kind, target)
    start = None if start_from is None else drafter_folder(start_from, target)
    history = train_drafter(
        target, config, prompts, recipe, folder, steps, max_new_tokens, seed, True, start
    )
    if as_json:
        typer.echo(json.dumps({"folder": str(folder), "steps": len(history), **history[-1]}))
    else:
        typer.echo(f"Saved. Try it with: dspark eval --target {target.name} --drafter {folder}")


@remake.command()
def prompts(path: NewPath, target_name: options.TargetName = "smollm2-135m") -> None:
    """Have a chat model write math, code and chat prompts."""
    from dspark_mini import load_target
    from dspark_mini.training.remake import remake_prompts

    typer.echo(f"{remake_prompts(load_target(target_name), path)} prompts")


@remake.command()
def tasks(
    path: NewPath,
    count: Annotated[int | None, Option(min=1, help="[default: as many as there are]")] = None,
    target_name: options.TargetName = "smollm2-135m",
) -> None:
    """Make prompts that bring material to work on, out of the target's own responses."""
    from dspark_mini import load_target
    from dspark_mini.training.remake import remake_tasks

    typer.echo(f"{remake_tasks(load_target(target_name), path, count)} prompts")


@remake.command()
def corpus(
    path: NewPath,
    afresh: Annotated[bool, Option("--afresh", help="Keep no shipped response.")] = False,
    target_name: options.TargetName = "smollm2-135m",
) -> None:
    """Have a target answer every shipped prompt."""
    from dspark_mini import load_target
    from dspark_mini.training.remake import remake_corpus

    typer.echo(f"{remake_corpus(load_target(target_name), path, afresh)} response tokens")


@remake.command()
def mini(path: NewPath) -> None:
    """Pretrain qwen3-mini on the corpus of smollm2-135m."""
    from dspark_mini import load_target
    from dspark_mini.training.remake import remake_mini

    typer.echo(f"validation loss {remake_mini(load_target('smollm2-135m'), path):.3f}")
