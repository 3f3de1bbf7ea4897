"""``dspark prepare`` and ``dspark export``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dspark_mini.cli import options


def prepare(
    target_name: options.TargetName = None,
    kinds: Annotated[
        list[str] | None,
        Option("--drafter", help="dspark, dflash or eagle3; repeatable. [default: all three]"),
    ] = None,
    minutes: Annotated[float, Option(help="The time for all of them together.")] = 20,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Train and calibrate the drafters that a target lacks, within a time budget."""
    from dspark_mini import load_target
    from dspark_mini.drafters.loading import TRAINED, drafter_folder
    from dspark_mini.prepare import prepare

    target = load_target(target_name, device, dtype)
    prepare(target, kinds or TRAINED, minutes)
    for kind in kinds or TRAINED:
        typer.echo(f"{kind}: {drafter_folder(kind, target)}")


def export(
    out: Annotated[Path, Argument(help="A new folder.")],
    target_name: options.TargetName = None,
    name: Annotated[
        str, Option("--drafter", help="dspark, dflash, eagle3 or a folder.")
    ] = "dspark",
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Write a Qwen3 target's drafter in DeepSpec's format."""
    from dspark_mini import load_target
    from dspark_mini.drafters.checkpoint import export_model, load_model
    from dspark_mini.drafters.loading import drafter_folder
    from dspark_mini.storage import require_unused

    require_unused(out)
    target = load_target(target_name, device, dtype)
    model = load_model(drafter_folder(name, target), target)
    export_model(model, out)
    typer.echo(f"Saved to {out}")
    if model.is_restricted and not model.config.head:
        typer.echo(
            "The format has no draft vocabulary, so other programs will let this drafter guess "
            "tokens that it was not trained on. To avoid that, train with --full-vocabulary.",
            err=True,
        )
