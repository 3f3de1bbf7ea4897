"""Result tables on disk, each row labelled with where it came from."""

from pathlib import Path

import pandas as pd
from pandas.api.types import is_numeric_dtype

from dspark_mini.errors import printable
from dspark_mini.model.device import describe_hardware, dtype_name
from dspark_mini.model.target import Target
from dspark_mini.storage import DATA, atomic


def labelled(table: pd.DataFrame, target: Target, **settings: object) -> pd.DataFrame:
    """Add columns for the target, precision, hardware and the given settings."""
    where = {"target": Path(target.name).name, "dtype": dtype_name(target.dtype)}
    return table.assign(**where, hardware=describe_hardware(target.device), **settings)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Save a table as CSV, all or nothing. Text that a spreadsheet would run gets an apostrophe."""
    table = table.rename(columns=_inert).apply(
        lambda column: column if is_numeric_dtype(column) else column.map(_inert)
    )
    with atomic(path) as scratch:
        table.to_csv(scratch, index=False, float_format="%.5g")


def _inert(value: object) -> object:
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def where(table: pd.DataFrame) -> str:
    """The sentence that says where a recorded table was measured."""
    first = table.iloc[0]
    return f"Recorded on {first.target} in {first['dtype']} ({first.hardware})."


def recorded(name: str) -> pd.DataFrame:
    """A table from ``data/results``."""
    return pd.read_csv(DATA / "results" / f"{name}.csv")
