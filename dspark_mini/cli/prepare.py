"""``dspark prepare``."""

from typing import Annotated

import typer
from typer import Option

from dspark_mini.cli import options


def prepare(
    model: options.Model,
    kinds: Annotated[
        list[str] | None,
        Option("--drafter", help="dspark, dflash or eagle3; repeatable. [default: all three]"),
    ] = None,
    minutes: Annotated[
        float | None, Option(help="The time for all of them together. [default: 20]")
    ] = None,
) -> None:
    """Train and calibrate the drafters that a target lacks, within a time budget."""
    from dspark_mini.drafters.loading import TRAINED, drafter_folder
    from dspark_mini.prepare import prepare

    target = model.load()
    prepare(target, kinds or TRAINED, minutes)
    for kind in kinds or TRAINED:
        typer.echo(f"{kind}: {drafter_folder(kind, target)}")
