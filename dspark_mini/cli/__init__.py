"""The ``dspark`` command. Commands import the library when they run, so that help is instant."""

import io
import sys

import typer

from dspark_mini.cli import (
    bench,
    calibrate,
    checks,
    drafters,
    experiment,
    generate,
    measure,
    serving,
    train,
)
from dspark_mini.errors import DSparkError

app = typer.Typer(
    help="Lossless speculative decoding with DSpark.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("generate")(generate.generate)
app.command("prepare")(drafters.prepare)
app.command("train")(train.train)
app.command("calibrate")(calibrate.calibrate)
app.command("export")(drafters.export)
app.command("profile")(serving.profile)
app.command("load")(serving.load)
app.command("eval")(measure.evaluate)
app.command("bench")(bench.bench)
app.command("experiment")(experiment.experiment)
app.command("check-cuda")(checks.check_cuda)
app.command("rehearse")(checks.rehearse)
app.add_typer(train.remake, name="remake")


def main() -> None:
    """Run the command, turning each error that the user can fix into one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (DSparkError, OSError) as error:
        sys.exit(f"Error: {error}")
