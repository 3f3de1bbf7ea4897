"""``dspark remake``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dspark_mini.cli import options

app = typer.Typer(help="Remake the shipped data.", no_args_is_help=True, rich_markup_mode=None)
NewPath = Annotated[Path, Argument(help="Where to save it. Nothing may be there yet.")]


@app.command()
def prompts(path: NewPath, target_name: options.TargetName = "smollm2-135m") -> None:
    """Have a chat model write math, code and chat prompts."""
    from dspark_mini import load_target
    from dspark_mini.training.remake import remake_prompts

    typer.echo(f"{remake_prompts(load_target(target_name), path)} prompts")


@app.command()
def tasks(
    path: NewPath,
    count: Annotated[int | None, Option(min=1, help="[default: as many as there are]")] = None,
    target_name: options.TargetName = "smollm2-135m",
) -> None:
    """Make prompts that bring material to work on, out of the target's own responses."""
    from dspark_mini import load_target
    from dspark_mini.training.remake import remake_tasks

    typer.echo(f"{remake_tasks(load_target(target_name), path, count)} prompts")


@app.command()
def corpus(
    path: NewPath,
    afresh: Annotated[bool, Option("--afresh", help="Keep no shipped response.")] = False,
    target_name: options.TargetName = "smollm2-135m",
) -> None:
    """Have a target answer every shipped prompt."""
    from dspark_mini import load_target
    from dspark_mini.training.remake import remake_corpus

    typer.echo(f"{remake_corpus(load_target(target_name), path, afresh)} response tokens")


@app.command()
def mini(
    path: NewPath,
    responses: Annotated[
        int | None, Option(min=1000, help="Use only the first so many. [default: all]")
    ] = None,
) -> None:
    """Pretrain qwen3-mini on the corpus of smollm2-135m."""
    from dspark_mini import load_target
    from dspark_mini.training.remake import remake_mini

    loss = remake_mini(load_target("smollm2-135m"), path, responses=responses)
    typer.echo(f"validation loss {loss:.3f}")
