"""The paper's Table 1, to print beside our own figures."""

import re
from pathlib import Path

import pandas as pd

from dspark_mini.storage import DATA

CONDITIONS = (
    "The column `paper` is the paper's figure for `paper_target`, measured on the whole benchmark "
    "with --temperature 1 --max-new-tokens 2048."
)


def paper_table() -> pd.DataFrame:
    """The paper's ``accepted_length`` by ``target``, ``drafter``, ``domain`` and ``benchmark``."""
    return pd.read_csv(DATA / "paper" / "table1.csv")


def beside_paper(table: pd.DataFrame, target_name: str) -> pd.DataFrame:
    """Add the paper's figure to the rows whose domain and drafter are named as one of its own.

    A target that the paper does not have is put beside Qwen3-4B, its smallest.
    """
    paper = paper_table()
    named = (name for name in paper.target if _plain(name) == _plain(Path(target_name).name))
    paper_target = next(named, "Qwen3-4B")
    rows = list(paper[paper.target == paper_target].itertuples())

    def figure(drafter: str, domain: str) -> float:
        found = (
            row.accepted_length
            for row in rows
            if _plain(Path(drafter).name).startswith(_plain(row.drafter))
            and not drafter.endswith("-lookup")  # ours, which the paper does not have
            and _plain(domain).startswith(_plain(row.benchmark))
        )
        return next(found, float("nan"))

    figures = pd.Series(map(figure, table.drafter, table.domain)).to_numpy()
    if pd.isna(figures).all():
        return table
    return table.assign(paper=figures, paper_target=paper_target)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
