"""Charts. Figures are made without pyplot, so nothing here touches global state."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from IPython.display import HTML
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from torch import Tensor

from dspark_mini.viz.images import image, numbers_in, rounded
from dspark_mini.viz.style import (
    BLUE,
    GREEN,
    INK,
    ORANGE,
    RED,
    SERIES,
    as_text,
    caption,
    card,
    colours,
    grid,
)


def axes(
    xlabel: str = "", ylabel: str = "", size: tuple[float, float] = (5, 3.1)
) -> tuple[Figure, Axes]:
    """An empty chart in the book's style."""
    figure = Figure(size, layout="constrained")
    ax = figure.subplots()
    ax.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    ax.set_prop_cycle(color=SERIES)
    ax.grid(axis="y", color="#e4e7eb")
    ax.spines[["top", "right"]].set_visible(False)
    return figure, ax


def _legend_above(figure: Figure, count: int) -> None:
    """Outside the axes, where it cannot hide any data."""
    longest = max(map(len, figure.axes[0].get_legend_handles_labels()[1]))
    columns = max(1, min(count, 62 // (longest + 7)))
    figure.legend(frameon=False, loc="outside upper center", ncols=columns, columnspacing=1.2)


def show(figure: Figure, note: str) -> HTML:
    """A figure above a note that says what it is and where its numbers come from."""
    return card(image(figure, note) + caption(note), numbers_in(figure))


def show_table(table: pd.DataFrame, note: str) -> HTML:
    """A small table above such a note. Missing numbers show as a dash."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "–" if np.isnan(value) else f"{value:.{0 if abs(value) >= 100 else 2}f}"
        return re.sub("(?<=[a-z])(?=[A-Z])", "<wbr>", as_text(str(value)))  # a long name can wrap

    rows = [[cell(value) for value in row] for row in table.itertuples(index=False)]
    header = [str(name).replace("_", " ") for name in table]
    numbers = {"columns": header, "data": [[*map(rounded, row)] for row in table.values.tolist()]}
    return card(grid(rows, header) + caption(note), numbers)


def lines(
    series: Mapping[str, pd.Series],
    xlabel: str,
    ylabel: str,
    ylim: tuple[float, float] | None = None,
    log: bool = False,
) -> Figure:
    """One line for each series, against its index. Short series get markers."""
    figure, ax = axes(xlabel, ylabel)
    ax.set_prop_cycle(color=colours(series))
    for (name, values), marker in zip(series.items(), "os^Dv<>", strict=False):
        ax.plot(values.index, values, label=name, marker=marker * (len(values) <= 16), markersize=4)
    if ylim:
        ax.set_ylim(ylim)
    if log:
        ax.loglog()
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    elif all(pd.api.types.is_integer_dtype(values.index) for values in series.values()):
        ax.locator_params(axis="x", integer=True)
    if len(series) > 1:
        _legend_above(figure, len(series))
    return figure


def curves(table: pd.DataFrame, x: str, y: str, series: str) -> Figure:
    """A line of ``y`` against ``x`` for each series, with whiskers from ``low`` and ``high``."""
    parts = {str(name): rows.sort_values(x) for name, rows in table.groupby(series, sort=False)}
    labels = x.replace("_", " "), y.replace("_", " ")
    figure = lines({name: rows.set_index(x)[y] for name, rows in parts.items()}, *labels)
    ax = figure.axes[0]
    for line, rows in zip(ax.lines, parts.values(), strict=True):
        ax.vlines(rows[x], rows.low, rows.high, line.get_color(), alpha=0.45)
    ax.set_xticks(table[x].unique())
    return figure


def bars(
    labels: Sequence[str],
    series: Mapping[str, Any],
    ylabel: str = "probability",
    top: float | None = None,
) -> Figure:
    """Bars side by side: for each label, one from each series."""
    figure, ax = axes(ylabel=ylabel)
    ax.set_prop_cycle(color=colours(series))
    width, crowded = 0.8 / len(series), len(series) * len(labels) > 12
    for index, (name, values) in enumerate(series.items()):
        places = np.arange(len(labels)) + (index + 0.5) * width - 0.4
        group = ax.bar(places, np.asarray(values), width * 0.92, label=name)
        ax.bar_label(group, fmt="%.2f", fontsize=8, rotation=90 * crowded, padding=2 * crowded)
    ax.set_xticks(range(len(labels)), labels, parse_math=False)
    ax.set_ylim(0, top)
    _legend_above(figure, len(series))
    return figure


def intervals(
    table: pd.DataFrame, value: str, group: str, series: str, ylabel: str, top: float = 0
) -> Figure:
    """Bars of ``value`` with whiskers from the ``low`` and ``high`` columns."""
    groups = list(table[group].unique())
    parts = {
        name: rows.set_index(group).loc[groups] for name, rows in table.groupby(series, sort=False)
    }
    figure = bars(groups, {str(name): rows[value] for name, rows in parts.items()}, ylabel)
    ax = figure.axes[0]
    ordered = pd.concat(parts.values())
    for patch, label, row in zip(ax.patches, ax.texts, ordered.itertuples(), strict=True):
        middle = patch.get_center()[0]  # type: ignore[attr-defined]
        ax.plot([middle, middle], [row.low, row.high], color=INK, linewidth=1.2)
        label.xy = (middle, row.high)  # type: ignore[attr-defined]
    ax.set_ylim(0, max(top, 1.15 * table.high.max()))
    return figure


def joint_tables(
    tables: Mapping[str, Tensor], first: Sequence[str], second: Sequence[str]
) -> Figure:
    """Probabilities of (first token, second token) pairs, one heat map for each table."""
    figure = Figure((2.6 * len(tables), 2.4), layout="constrained")
    for index, (title, table) in enumerate(tables.items()):
        ax = figure.add_subplot(1, len(tables), index + 1)
        frame = pd.DataFrame(table.detach().numpy(), first, second)
        sns.heatmap(frame, vmin=0, vmax=1, cmap="Blues", annot=True, fmt=".2f", cbar=False, ax=ax)
        ax.set(title=title, xlabel="second token", ylabel="first token")
    return figure


def mask_map(visible: Tensor, context: int, rows: Sequence[str], columns: Sequence[str]) -> Figure:
    """An attention mask ``[queries, keys]`` whose first ``context`` keys are context rows."""
    figure = Figure((5, 1.1 + 4.3 * len(rows) / len(columns)), layout="constrained")
    ax = figure.subplots()
    shades = visible.cpu().numpy() * np.where(np.arange(len(columns)) < context, 1, 2)
    shading = ListedColormap(["#eef1f4", GREEN, BLUE])
    labels = {"xticklabels": list(columns), "yticklabels": list(rows)}
    sns.heatmap(shades, vmin=0, vmax=2, cmap=shading, linewidths=1, cbar=False, ax=ax, **labels)
    ax.axvline(context, color=INK)
    ax.tick_params(labelsize=8, rotation=0, length=0)
    ax.set(xlabel="keys: context (left of the line), then block slots", ylabel="queries")
    return figure


def overlap_chart(labels: Sequence[str], target_probs: Tensor, draft_probs: Tensor) -> Figure:
    """p and q side by side, each split into the mass that they share and the rest."""
    figure, ax = axes(ylabel="probability")
    shared, places = target_probs.minimum(draft_probs), np.arange(len(labels))
    ax.bar(
        [*(places - 0.2), *(places + 0.2)], shared.repeat(2), 0.36, color=GREEN, label="accepted"
    )
    ax.bar(
        places - 0.2,
        draft_probs - shared,
        0.36,
        shared,
        fc="#fbe0dd",
        ec=RED,
        hatch="//",
        label="rejected",
    )
    ax.bar(
        places + 0.2,
        target_probs - shared,
        0.36,
        shared,
        fc="#fde9c8",
        ec=ORANGE,
        hatch="..",
        label="corrected",
    )
    ax.set_xticks(places, [f"q        p\n{label}" for label in labels], parse_math=False)
    ax.set(ylim=(0, 0.8), title=f"acceptance rate {shared.sum():.2f}")
    ax.legend(frameon=False, ncols=3, loc="upper center", columnspacing=1)
    return figure
