"""``dspark prepare``."""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def prepare(
    model: options.Model,
    kinds: Annotated[
        list[str] | None,
        Option("--drafter", help="dspark, dflash or eagle3; repeatable. [default: all three]"),
    ] = None,
    minutes: Annotated[
        float | None, Option(help="The time for all of them together. [default: 20]")
    ] = None,
    save: Annotated[
        Path | None,
        Option(help="Afterwards, time the new drafters too, and write all to this new CSV file."),
    ] = None,
) -> None:
    """Train, calibrate and score the drafters that a target lacks, within a time budget."""
    start = time.monotonic()
    from dspark_mini.drafters.loading import TRAINED, drafter_folder, load_drafter
    from dspark_mini.evaluation.speed import our_decoders, race
    from dspark_mini.prepare import MINUTES, prepare
    from dspark_mini.prompts import shipped_prompts
    from dspark_mini.storage import require_new_file

    if save is not None:
        require_new_file(save)
    target = model.load()
    table = prepare(target, kinds or TRAINED, minutes)
    taken = round((time.monotonic() - start) / 60, 2)
    for kind in kinds or TRAINED:
        typer.echo(f"{kind}: {drafter_folder(kind, target)}")
    if save is None:
        return
    if table is None:
        raise DSparkError("No drafter was missing, so there is nothing to save. Use dspark bench.")
    decoders = our_decoders(target, {name: load_drafter(name, target) for name in table.drafter})
    speeds = race(target, decoders, shipped_prompts("test", 3), 64, progress=True)
    table = table.drop(columns=table.filter(like="difference").columns)
    table = table.join(speeds.set_index("decoder")[["tokens_per_s", "speedup"]], on="drafter")
    report(table, target, False, save, budget=minutes or MINUTES, minutes=taken)
