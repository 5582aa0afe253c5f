"""Plots of cell weights."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from cellchoir.errors import InputError, format_name_list
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    GREY,
    MARKERS,
    OKABE_ITO,
    assign_colours,
    ensure_axes,
    escape_labels,
)
from cellchoir.weights.result import CellWeights


@fit_new_figure
def type_weights(result: CellWeights, *, ax: Axes | None = None) -> Axes:
    """Draw each type's weight and 90% interval over each sample's own. An open marker is not identified."""
    table, ax = _create_type_rows(result, ax)
    colour = assign_colours(table.index)
    for row, (name, subset) in enumerate(table.iterrows()):
        samples = result.sample_weights[name].dropna()
        ax.plot(samples, np.full(len(samples), row + 0.25), "|", color="0.45", markersize=5)
        ax.plot(
            [subset["lower"], subset["upper"]], [row, row], "-" if subset["identified"] else ":", color=colour[name]
        )
        ax.plot(
            subset["weight"], row, "o", color=colour[name], markerfacecolor=None if subset["identified"] else "white"
        )
    return _set_log_axis(ax)


@fit_new_figure
def weights_against_content(
    result: CellWeights, content: pd.Series | Mapping[str, float], *, ax: Axes | None = None
) -> Axes:
    """Draw the weights beside each type's measured RNA `content`, in any unit, scaled to the same geometric mean."""
    measured = pd.Series(content, dtype=float).reindex(result.weights.index)
    measured = measured[measured > 0]
    if len(measured) < 2:
        raise InputError(f"Give a positive content for two or more of {format_name_list(result.weights.index, 30)}.")
    scaled = measured * np.exp(np.log(result.weights["weight"] / measured).mean())
    table, ax = _create_type_rows(result, ax)
    ax.plot(scaled, table.index.get_indexer(scaled.index), "x", color="black", label="Measured", zorder=3)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return type_weights(result, ax=ax)


@fit_new_figure
def cell_weights(result: CellWeights, *, ax: Axes | None = None) -> Axes:
    """Draw each cell's mean weight, by type, with the type's mean."""
    table, ax = _create_type_rows(result, ax)
    cells = result.cell_weights
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(cells))
    rows = table.index.get_indexer(cells["cell_type"]) + jitter
    ax.scatter(cells["weight"], rows, s=8, c=list(cells["cell_type"].map(assign_colours(table.index))), alpha=0.6, lw=0)
    ax.plot(table["weight"], range(len(table)), "D", color="black", markerfacecolor="white", markersize=4)
    ax.set_xscale("symlog", linthresh=0.1, linscale=0.5)  # Fits give many cells exactly 0.
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.set(xlabel="Weight of a cell (mean cell = 1)", xlim=(-0.01, None))
    return ax


@fit_new_figure
def weight_sensitivity(result: CellWeights, *, ax: Axes | None = None) -> Axes:
    """Draw the weights that the fits of single cells give with each number of cells in a draw."""
    table, ax = _create_type_rows(result, ax)
    for index, (n_drawn, subset) in enumerate(result.sensitivity.groupby("n_drawn")):
        weights = subset.set_index("cell_type")["weight"][table.index]
        rows = np.arange(len(table)) + 0.2 * (index - 1)
        ax.plot(weights, rows, MARKERS[index], color=OKABE_ITO[index], markersize=4, label=f"{n_drawn} cells")
    ax.plot(table["weight"], range(len(table)), "|", color="black", markersize=14, label="Reported")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return _set_log_axis(ax)


@fit_new_figure
def reconstitution(result: CellWeights, *, ax: Axes | None = None) -> Axes:
    """Draw the distribution over draws of the correlation between synthetic and real bulk, with and without weights.

    Each point is a sample's median.
    """
    ax = ensure_axes(ax, (7, 3.2))
    groups = result.reconstitution.groupby(["genes", "n_genes"])
    series = (("r_unweighted", "Without weights", "0.5", -0.2), ("r_weighted", "With weights", OKABE_ITO[0], 0.2))
    for marker, (column, label, colour, shift) in zip(MARKERS, series, strict=False):
        if result.reconstitution_draws is not None:
            draws = [values for _, values in result.reconstitution_draws.groupby(["genes", "n_genes"])[column]]
            ax.violinplot(
                draws, np.arange(len(draws)) + shift, widths=0.38, showextrema=False, facecolor=(colour, 0.35)
            )
        ax.plot(groups.ngroup() + shift, result.reconstitution[column], marker, color=colour, markersize=3, label=label)
    labels = [f"{n}{'*' * bool(subset['chosen'].any())}\n{genes}" for (genes, n), subset in groups]
    ax.axvline(len(labels) / 2 - 0.5, color=GREY, linewidth=0.8)
    ax.set_xticks(range(len(labels)), labels)
    ax.set(
        xlabel="Signature size, and the genes that are scored",
        ylabel="Pearson's r with the real bulk",
        ylim=(min(ax.get_ylim()[0], 0), 1.03),
    )
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _create_type_rows(result: CellWeights, ax: Axes | None) -> tuple[pd.DataFrame, Axes]:
    """Give each type a row, the heaviest on top."""
    table = result.weights.sort_values("weight", ascending=False, kind="stable")
    ax = ensure_axes(ax, (6.5, 1 + 0.35 * len(table)))
    ax.set_yticks(range(len(table)), escape_labels(table.index))
    ax.set_ylim(len(table) - 0.4, -0.6)
    return table, ax


def _set_log_axis(ax: Axes) -> Axes:
    ax.axvline(1, color=GREY, linewidth=0.8, zorder=0)
    ax.set(xscale="log", xlabel="RNA per cell (mean cell = 1)")
    low, high = ax.get_xlim()
    ax.set_xlim(min(low, 0.45), max(high, 2.2))
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,)))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    return ax
