"""Plots of deconvolved fractions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from cellchoir.deconvolution.result import Deconvolution
from cellchoir.deconvolution.scoring import FractionScore
from cellchoir.design.columns import is_numeric
from cellchoir.errors import InputError
from cellchoir.identifiers.columns import require_column
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    GREY,
    MARKERS,
    MAX_NAMED_SAMPLES,
    OKABE_ITO,
    add_side_legend,
    assign_colours,
    draw_strip_plot,
    ensure_axes,
    escape_label,
    escape_labels,
    wrap_label,
)

_MAX_RANKS = 40


@fit_new_figure
def stacked_fractions(result: Deconvolution, *, rna: bool = False, ax: Axes | None = None) -> Axes:
    """Draw each sample's `fractions`, or `rna` fractions, as a bar. Many samples are sorted by the main type."""
    ax = ensure_axes(ax, (8, 4))
    types = result.fractions.mean().sort_values(ascending=False, kind="stable").index
    is_named = len(result.fractions) <= MAX_NAMED_SAMPLES
    samples = (result.fractions if is_named else result.fractions.sort_values(types[0])).index
    fractions = (result.rna_fractions if rna else result.fractions).loc[samples, types]
    colour, positions, bottom = assign_colours(types), np.arange(len(samples)), np.zeros(len(samples))
    handles: list[Any] = []
    for name, column in fractions.items():
        heights = column.to_numpy()
        if is_named:
            handles.append(ax.bar(positions, heights, bottom=bottom, color=colour[name], edgecolor="white", lw=0.4))
        else:  # One shape for each type, and not thousands of bars.
            area = ax.fill_between(positions, bottom, bottom + heights, step="mid", color=colour[name], linewidth=0)
            area.set_rasterized(fractions.size > 5000)
            handles.append(area)
        bottom = bottom + heights
    if is_named:
        ax.set_xticks(positions, escape_labels(samples, 24), rotation=90)
        margin = max(0.6, (5 - len(samples)) / 2)
        ax.set_xlim(-margin, len(samples) - 1 + margin)
    else:
        ax.set(
            xticks=[], xlim=(0, len(samples) - 1), xlabel=f"{len(samples):,} samples, by {escape_label(types[0])} cells"
        )
    ax.set(ylim=(0, 1), ylabel="Share of RNA" if rna else _get_share_label(result))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_side_legend(dict(zip(types[::-1], handles[::-1], strict=True)), None, ax)
    return ax


@fit_new_figure
def fraction_intervals(result: Deconvolution, *, ax: Axes | None = None) -> Axes:
    """Draw a row for each type, in which samples' fractions rise from top to bottom, with their 90% intervals."""
    fractions = result.fractions
    ax = ensure_axes(ax, (7, 1 + 0.5 * fractions.shape[1]))
    types = fractions.mean().sort_values(ascending=False, kind="stable").index
    ends = ("lower", "upper") if len(result.intervals) else ()
    limits = [result.intervals.pivot(index="sample", columns="cell_type", values=end) for end in ends]
    _draw_ranked_rows(ax, fractions[types], limits, assign_colours(types))
    ax.set(xlim=(0, None), xlabel=_get_share_label(result))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


@fit_new_figure
def score_intervals(result: Deconvolution, *, ax: Axes | None = None) -> Axes:
    """Draw a row for each factor, in which the scores rise from top to bottom, give or take a standard deviation."""
    if result.scores is None or result.score_sd is None or result.scores.columns.empty:
        raise InputError("This result has no scores. Give deconvolve a model with factors as programs.")
    ax = ensure_axes(ax, (7, 1 + 0.5 * result.scores.shape[1]))
    limits = result.scores - result.score_sd, result.scores + result.score_sd
    _draw_ranked_rows(ax, result.scores, limits, dict.fromkeys(result.scores.columns, OKABE_ITO[0]))
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.set(xlabel="Score")
    return ax


@fit_new_figure
def group_values(
    result: Deconvolution, name: str, covariate: str, *, state: bool = False, ax: Axes | None = None
) -> Axes:
    """Draw a type's fractions, or with `state` a factor's scores, by a covariate that was tested."""
    table = result.scores if state else result.fractions
    if result.samples is None or table is None:
        raise InputError("This result lacks the values to draw. Give deconvolve a covariate, and programs for state.")
    require_column(result.samples.columns, covariate, option="covariate", where="The table of samples")
    require_column(table.columns, name, option="name", where="The result")
    ax, column = ensure_axes(ax, (3.2, 3)), result.samples[covariate].dropna()
    if is_numeric(column):
        ax.scatter(column, table.loc[column.index, name], s=14, color=OKABE_ITO[0])
    else:
        draw_strip_plot(table.loc[column.index, name], column, ax)
    ax.set(
        title=wrap_label(name),
        xlabel=escape_label(covariate, 22),
        ylabel="Score" if state else _get_share_label(result),
    )
    if not state:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


@fit_new_figure
def fit_diagnostics(result: Deconvolution, *, ax: Axes | None = None) -> Axes:
    """Draw each sample's fit against its unexplained RNA, and name the worst sample on each count."""
    ax, table = ensure_axes(ax, (6, 3.5)), result.diagnostics
    is_flagged = table.get("flagged", pd.Series(False, table.index))
    for rows, marker, colour, label in ((~is_flagged, "o", 0, None), (is_flagged, "X", 1, "Flagged")):
        x, y = table.loc[rows, "correlation"], table.loc[rows, "unexplained"]
        ax.plot(x, y, marker, color=OKABE_ITO[colour], markersize=4 + 2 * colour, alpha=0.7, clip_on=False, label=label)
    if is_flagged.any():
        ax.legend(loc="lower left")
    for name, rise in {table["correlation"].idxmin(): 0, table["unexplained"].idxmax(): 8}.items():
        point = table.loc[name, "correlation"], table.loc[name, "unexplained"]
        ax.annotate(escape_label(name, 24), point, (-6, rise), textcoords="offset points", ha="right", size="small")
    ax.set(xlabel="Correlation with the fitted mixture (logs)", ylabel="Unexplained RNA")
    ax.set(
        xlim=(min(0, table["correlation"].min()), 1), ylim=(0, np.clip(1.15 * table["unexplained"].max(), 0.25, 1.05))
    )
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return ax


@fit_new_figure
def fractions_against_truth(score: FractionScore, *, ax: Axes | None = None) -> Axes:
    """Draw estimated against true fractions, from the result of `score_fractions`."""
    ax, types = ensure_axes(ax, (6, 4.5)), score.truth.columns
    colour, top = assign_colours(types), 1.05 * max(score.truth.max(axis=None), score.estimate.max(axis=None))
    ax.plot([0, top], [0, top], color=GREY, linewidth=1)
    handles: list[Any] = [
        ax.scatter(score.truth[name], score.estimate[name], 16, color=colour[name], marker=MARKERS[k % len(MARKERS)])
        for k, name in enumerate(types)
    ]
    ax.set(xlabel="True fraction", ylabel="Estimated fraction", aspect="equal")
    ax.set_title(f"RMSE {score.rmse:.3f}, r = {score.correlation:.2f}")
    add_side_legend(dict(zip(types, handles, strict=True)), None, ax)
    return ax


def _get_share_label(result: Deconvolution) -> str:
    return "Share of RNA" if result.cell_fractions is None else "Share of cells"


def _draw_ranked_rows(ax: Axes, values: pd.DataFrame, limits: Sequence[pd.DataFrame], colour: dict[str, str]) -> None:
    """Draw each column as a row of sorted points, on lines between the lower and upper `limits` if there are any."""
    # Of many samples, evenly spaced ranks show the same shape.
    ranks = np.unique(np.linspace(0, len(values) - 1, min(_MAX_RANKS, 600 // values.shape[1] + 2)).round())
    offsets = np.linspace(-0.4, 0.4, len(ranks) + 2)[1:-1]
    for row, name in enumerate(values.columns):
        shown = values[name].sort_values().iloc[ranks.astype(int)]
        if limits:
            lower, upper = (table.loc[shown.index, name] for table in limits)
            ax.hlines(row + offsets, lower, upper, color=colour[name], linewidth=1 if len(ranks) > 3 else 3)
        ax.plot(shown, row + offsets, "o", color="black", markersize=1.8 if len(ranks) > 3 else 4, clip_on=False)
    ax.set_yticks(range(values.shape[1]), escape_labels(values.columns))
    ax.set_ylim(values.shape[1] - 0.5, -0.5)
