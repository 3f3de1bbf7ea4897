"""``dspark export``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dspark_mini.cli import options


def export(
    model: options.Model,
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    name: Annotated[
        str, Option("--drafter", help="dspark, dflash, eagle3 or a folder.")
    ] = "dspark",
    format: Annotated[str, Option(help="deepspec, sglang or speculators.")] = "deepspec",
) -> None:
    """Write a drafter for DeepSpec, for SGLang, or for vLLM's speculators."""
    from dspark_mini.drafters.checkpoint import export_model, load_model
    from dspark_mini.drafters.loading import drafter_folder
    from dspark_mini.storage import require_unused

    require_unused(out)
    target = model.load()
    weights = load_model(drafter_folder(name, target), target)
    caveats = export_model(weights, out, format)
    typer.echo("\n".join([f"Saved to {out}", *caveats]))
