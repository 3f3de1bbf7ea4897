"""Printing to a terminal."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from dspark_mini.errors import printable

if TYPE_CHECKING:
    import pandas as pd

    from dspark_mini.model.target import Target


def _number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1 else f"{value:.2f}"


def report(
    table: "pd.DataFrame",
    target: "Target",
    as_json: bool,
    save: Path | None,
    aside: Any = (),
    keys: Any = 1,
    drafters: Any = (),
    **settings: object,
) -> None:
    """Print a measured table with its labels, and save it if asked.

    The columns in ``aside`` are printed as a second table, whose first ``keys`` are in both. A
    saved table records the command, and which weights the named ``drafters`` had.
    """
    from dspark_mini.evaluation.records import labelled, weights_of, write_table

    full = labelled(table, target, **settings)
    if as_json:
        typer.echo(full.to_json(orient="records", indent=2))
    else:
        labels = full.drop(columns=table.columns).iloc[0]
        caption = "; ".join(f"{key} {value}" for key, value in labels.items())
        typer.echo(printable(f"Measured with {caption}"))
        parts = [table.drop(columns=list(aside[keys:]))]
        parts += [table[list(aside)].dropna()] * bool(aside)
        texts = (part.to_string(index=False, float_format=_number, na_rep="-") for part in parts)
        typer.echo(printable("\n\n".join(texts)))
    if save is not None:
        command = shlex.join(["dspark", *sys.argv[1:]])
        write_table(save, full.assign(weights=weights_of(drafters, target), command=command))
