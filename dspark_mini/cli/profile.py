"""``dspark profile``."""

from typing import Annotated

import typer

from dspark_mini.cli import options
from dspark_mini.cli.output import report


def profile(
    model: options.Model,
    name: options.DrafterName = "dspark",
    as_json: options.Json = False,
    even_if_busy: Annotated[
        bool, typer.Option("--even-if-busy", help="Keep the table even if it was disturbed.")
    ] = False,
) -> None:
    """Time rounds on this machine, and save the table for the schedulers."""
    import pandas as pd

    from dspark_mini import load_drafter
    from dspark_mini.engine.profile import replace_table, table_path

    target = model.load()
    drafter = load_drafter(name, target)
    costs = replace_table(target, drafter, even_if_busy=even_if_busy)
    rows = [
        {"requests": size}
        | {f"ms_at_{n}": 1e3 * float(costs.seconds(size, n, size * n)) for n in costs.lengths}
        for size in costs.requests
    ]
    report(pd.DataFrame(rows), target, as_json, None, drafter=name)
    note = "ms_at_N is a round that drafts and verifies N guesses a request."
    typer.echo(f"{note} Saved to {table_path(target, drafter)}", err=True)
