"""Pictures of confidence, scheduling and load."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from dspark_mini.calibration import reliability
from dspark_mini.viz.plots import axes, lines
from dspark_mini.viz.style import BLUE, GREEN, GREY, ORANGE, as_text, grid
from dspark_mini.viz.tokens import chip


def reliability_chart(predictions: Mapping[str, Tensor], labels: Tensor) -> Figure:
    """What was promised against what happened. A marker's area shows its bin's share of rounds."""
    figure, ax = axes("predicted chance that the prefix passes", "share that did pass", (4.6, 3.8))
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    for (name, predicted), marker in zip(predictions.items(), "os^", strict=False):
        counts, promised, delivered = reliability(predicted, labels, bins=10)
        [line] = ax.plot(promised, delivered, label=name, linewidth=1, marker=marker, markersize=3)
        sizes = 10 + 300 * counts / counts.sum()
        ax.scatter(promised, delivered, sizes, line.get_color(), marker=marker, alpha=0.5)
    ax.legend(frameon=False, loc="upper left")
    return figure


def schedule_table(survival: np.ndarray, lengths: Sequence[int]) -> str:
    """Each request's guesses with their ``survival [B, K]``, marked as verified or cut."""
    rows = []
    for b, (row, length) in enumerate(zip(survival, lengths, strict=True)):
        kinds = ["drafted" if k < length else "unverified" for k in range(len(row))]
        cells = [chip(f" {a:.2f} ", kind) for a, kind in zip(row, kinds, strict=True)]
        rows.append([as_text(f"request {b + 1}"), *cells])
    return grid(rows, ["", *(f"guess {k + 1}" for k in range(survival.shape[1]))])


def budget_chart(theta: np.ndarray, marks: Mapping[str, int]) -> Figure:
    """Throughput against the number of guesses verified, with some budgets pointed out."""
    figure = lines(
        {"throughput": pd.Series(theta)}, "guesses verified", "expected tokens per second"
    )
    ax = figure.axes[0]
    for (name, budget), marker, colour in zip(marks.items(), "vs", (ORANGE, GREEN), strict=False):
        ax.plot(budget, theta[budget], marker, color=colour, markersize=10, label=name)
    ax.legend(frameon=False)
    return figure


def timeline(requests: pd.DataFrame) -> Figure:
    """When each request of a load test waited, and when it was being answered."""
    figure, ax = axes("seconds", "request")
    spans = [("arrived", "first", ORANGE, "//", "waiting"), ("first", "last", BLUE, "", "decoding")]
    for start, end, colour, hatch, name in spans:
        widths = requests[end] - requests[start]
        ax.barh(
            requests.index + 1, widths, left=requests[start], fc=colour, hatch=hatch, label=name
        )
    ax.invert_yaxis()
    ax.locator_params(axis="y", integer=True)
    ax.legend(frameon=False)
    return figure


def by_load(table: pd.DataFrame, column: str, ylabel: str) -> Figure:
    """One line for each policy, against the number of requests at once."""
    groups = table.set_index("concurrency").groupby("policy", sort=False)
    figure = lines({str(name): rows[column] for name, rows in groups}, "requests at once", ylabel)
    ax, levels = figure.axes[0], sorted(set(table.concurrency))
    ax.set_xscale("log", base=2)
    ax.set_xticks(levels, levels)
    ax.set_ylim(bottom=0)
    return figure


def frontier_chart(table: pd.DataFrame, highlight: int | None = None) -> Figure:
    """Total throughput against each user's speed. ``highlight`` rings one concurrency."""
    groups = table.set_index("tokens_per_s_per_user").groupby("policy", sort=False)
    series = {str(name): rows.throughput for name, rows in groups}
    figure = lines(series, "tokens per second for each user", "tokens per second in all")
    ringed, ax = table[table.concurrency == highlight], figure.axes[0]
    ax.scatter(ringed.tokens_per_s_per_user, ringed.throughput, 120, "none", edgecolors=GREY)
    ax.set(xlim=(0, None), ylim=(0, None))
    return figure
