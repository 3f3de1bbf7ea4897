"""The ``dspark`` command. Commands import the library when they run, so that help is instant."""

import io
import sys
from importlib import import_module

import typer

from dspark_mini.cli import remake
from dspark_mini.cli.options import with_groups
from dspark_mini.errors import DSparkError, printable

#: Each is the function of its name, in the module of its name.
COMMANDS = (
    "generate",
    "prepare",
    "train",
    "calibrate",
    "fit_lookup",
    "export",
    "profile",
    "load",
    "eval",
    "compare",
    "bench",
    "experiment",
    "check_cuda",
    "rehearse",
)

app = typer.Typer(
    help="Lossless speculative decoding with DSpark.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in COMMANDS:
    command = getattr(import_module(f"{__name__}.{name}"), name)
    app.command(name.replace("_", "-"))(with_groups(command))
app.add_typer(remake.app, name="remake")


def main() -> None:
    """Run the command, turning each error that the user can fix into one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (DSparkError, OSError) as error:
        sys.exit(printable(f"Error: {error}").replace("\n", " "))
