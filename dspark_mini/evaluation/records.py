"""Result tables on disk, each row labelled with where it came from."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from pandas.api.types import is_numeric_dtype

from dspark_mini.drafters.checkpoint import CALIBRATION
from dspark_mini.drafters.finding import drafter_folder, fitted_folder
from dspark_mini.drafters.loading import split_lookup
from dspark_mini.drafters.lookup_file import LOOKUP, LOOKUP_CALIBRATION
from dspark_mini.errors import printable
from dspark_mini.model.device import describe_hardware, dtype_name
from dspark_mini.model.loading import TARGETS
from dspark_mini.model.target import Target
from dspark_mini.storage import DATA, atomic


def labelled(table: pd.DataFrame, target: Target, **settings: object) -> pd.DataFrame:
    """Add columns for the target, precision, hardware and the given settings."""
    where = {"target": Path(target.name).name, "dtype": dtype_name(target.dtype)}
    return table.assign(**where, hardware=describe_hardware(target.device), **settings)


def fingerprint(folder: Path, fitted: Path | None = None) -> str:
    """A hash of all that decides what a drafter does: its weights, its shape and what was fitted.

    Files in ``fitted`` take the place of those in ``folder``. Line ends do not count.
    """
    names = "model.safetensors", "config.json", CALIBRATION, LOOKUP, LOOKUP_CALIBRATION
    files = {
        n: place / n for place in (folder, fitted) for n in names if place and (place / n).exists()
    }
    total = hashlib.sha256()
    for name, path in sorted(files.items()):
        total.update(
            path.read_bytes().replace(b"\r\n", b"\n") if ".json" in name else path.read_bytes()
        )
    return total.hexdigest()[:12]


def weights_of(names: Iterable[str], target: Target) -> str:
    """The label of a table that used these drafters, such as ``dspark=1a2b3c4d5e6f``."""
    bases = dict.fromkeys(
        split_lookup(n)[0] for n in names if n not in ("ngram", "plain", *TARGETS)
    )
    folders = {base: drafter_folder(base, target) for base in bases}
    labels = [f"{Path(b).name}={fingerprint(f, fitted_folder(b, f))}" for b, f in folders.items()]
    return " ".join(labels) or "none"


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
