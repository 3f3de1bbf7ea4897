"""``dspark export``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dspark_mini.cli import options


def export(
    model: options.Model,
    out: Annotated[Path, Argument(help="A new folder.")],
    name: Annotated[
        str, Option("--drafter", help="dspark, dflash, eagle3 or a folder.")
    ] = "dspark",
) -> None:
    """Write a Qwen3 target's drafter in DeepSpec's format."""
    from dspark_mini.drafters.checkpoint import export_model, load_model
    from dspark_mini.drafters.loading import drafter_folder
    from dspark_mini.storage import require_unused

    require_unused(out)
    target = model.load()
    weights = load_model(drafter_folder(name, target), target)
    export_model(weights, out)
    typer.echo(f"Saved to {out}")
    if weights.is_restricted and not weights.config.head:
        typer.echo(
            "The format has no draft vocabulary, so other programs will let this drafter guess "
            "tokens that it was not trained on. To avoid that, train with --full-vocabulary.",
            err=True,
        )
