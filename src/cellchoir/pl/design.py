"""Plots of the study design: scores by covariate, over time and against survival, coefficients, and coverage."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from cellchoir.design.columns import get_sample_column, is_numeric, to_categorical
from cellchoir.design.survival import get_survival_columns
from cellchoir.errors import InputError, format_name_list
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.columns import require_column
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    GREY,
    MARKERS,
    MAX_NAMED_SAMPLES,
    OKABE_ITO,
    add_side_legend,
    assign_colours,
    compute_heatmap_size,
    compute_strip_positions,
    draw_coloured_points,
    draw_heatmap,
    draw_strip_plot,
    ensure_axes,
    escape_label,
    escape_labels,
)

_MAX_TIME_POINTS, _TIME_BIN_COUNT = 12, 6


@fit_new_figure
def scores(
    model: FactorModel,
    factor: str,
    covariate: str,
    *,
    donor: str | None = None,
    colour: str | None = None,
    order: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one factor's scores by a covariate's groups, or against its values.

    Parameters
    ----------
    donor
        A sample column. Lines join the samples that share its value.
    colour
        A second sample column that colours the points.
    order
        All levels of the covariate, from left to right.
    """
    column = get_sample_column(model.samples, covariate, option="covariate").dropna()
    if order is not None:
        column, order = to_categorical(column), list(map(str, order))
        if sorted(order) != sorted(column.unique()):
            raise InputError(
                f"order must name each level of {covariate!r} once: {format_name_list(column.unique(), 12)}."
            )
        column = column.cat.set_categories(order)
    values, ax = _get_scores(model, factor)[column.index], ensure_axes(ax, (3.2 if colour is None else 4.6, 3))
    hue = None if colour is None else get_sample_column(model.samples, colour, option="colour")[column.index]
    donors = None if donor is None else get_sample_column(model.samples, donor, option="donor")[column.index]
    if is_numeric(column):
        draw_coloured_points(column, values, hue, ax)
        limits = np.array([column.min(), column.max()])
        ax.plot(limits, np.polynomial.Polynomial.fit(column, values, 1)(limits), color="black", linewidth=1)
    else:
        draw_strip_plot(values, column, ax, colour_by=hue, has_legend=hue is not None, units=donors)
    if donors is not None:
        _join_donors(column if is_numeric(column) else compute_strip_positions(column, donors), values, donors, ax)
    ax.set(xlabel=escape_label(covariate), ylabel=f"{factor} score")
    return ax


@fit_new_figure
def time_course(
    model: FactorModel,
    factor: str,
    time: str,
    *,
    colour: str | None = None,
    donor: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean score and its standard error at each value of the numeric column `time`, by the groups of `colour`.

    Each sample is a point, and grey lines join the samples of each `donor`. Over 12 distinct times are averaged in
    six bins of equal sample count.
    """
    times = get_sample_column(model.samples, time, option="time").dropna()
    if not is_numeric(times):
        raise InputError(f"Column {time!r} is not numeric. For named time points, use `scores` with `order`.")
    values, ax = _get_scores(model, factor)[times.index], ensure_axes(ax, (5.2, 3.2))
    groups = pd.Series("all", times.index)
    if colour is not None:
        groups = to_categorical(get_sample_column(model.samples, colour, option="colour"))[times.index]
    bins = times if times.nunique() <= _MAX_TIME_POINTS else pd.qcut(times, _TIME_BIN_COUNT, duplicates="drop")
    palette, handles = assign_colours(groups.dropna()), {}
    for (level, group), marker in zip(values.groupby(groups, observed=True), cycle(MARKERS)):
        ax.scatter(times[group.index], group, s=8, color=palette[level], marker=marker, alpha=0.4, linewidths=0)
        means = group.groupby(bins, observed=True).agg(["mean", "sem"])
        means.index = times[group.index].groupby(bins, observed=True).mean()
        handles[level] = ax.errorbar(means.index, means["mean"], means["sem"], color=palette[level], marker=marker)
    if donor is not None:
        _join_donors(times, values, get_sample_column(model.samples, donor, option="donor"), ax)
    if colour is not None:
        add_side_legend(handles, colour, ax)
    ax.set(xlabel=escape_label(time), ylabel=f"{factor} score")
    return ax


@fit_new_figure
def survival_curves(
    model: FactorModel, factor: str, time: str, event: str, *, donor: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw Kaplan-Meier curves of the subjects with a score above and below the median. Ticks mark censoring.

    `event` is coded as for `survival=`. A `donor` counts once, with the mean score of its samples with the longest
    follow-up; by default it is the column that the model's tests used. The split is for display: `survival=` tests
    the score itself.
    """
    times, events = get_survival_columns(model.samples, time, event)
    table = pd.DataFrame({"score": _get_scores(model, factor), "time": times, "event": events}).dropna()
    if donor := donor or model.settings.get("donor_used"):
        donors = get_sample_column(model.samples, donor, option="donor")
        table = table[table["time"] == table["time"].groupby(donors, observed=True).transform("max")]
        table = table.groupby(donors, observed=True).agg({"score": "mean", "time": "max", "event": "max"})
    ax, handles = ensure_axes(ax, (5.2, 3.2)), {}
    for is_high, group in table.groupby(table["score"] > table["score"].median()):
        counts = group.groupby("time")["event"].agg(["sum", "size"])
        survival = (1 - counts["sum"] / counts["size"][::-1].cumsum()).cumprod()
        style: dict[str, Any] = {"color": OKABE_ITO[3 if is_high else 0], "linestyle": "-" if is_high else "--"}
        label = f"{'high' if is_high else 'low'} (n = {len(group)})"
        (handles[label],) = ax.step([0, *survival.index], [1, *survival], where="post", **style)
        censored = survival[counts["sum"] < counts["size"]]
        ax.scatter(censored.index, censored, marker="|", color=style["color"])
    add_side_legend(handles, f"{factor} score", ax)
    ax.set(xlabel=escape_label(time), ylabel="Survival probability", ylim=(0, 1.03))
    return ax


@fit_new_figure
def coefficients(table: pd.DataFrame, factor: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a forest plot of the `coefficients` table, for one factor or all, with 95% confidence intervals."""
    labels = table["factor"] + ": " + table["term"]
    if factor is not None:
        require_column(table["factor"].unique(), factor, option="factor", where="The table of coefficients")
        table = table[table["factor"] == factor]
        labels = table["term"]
    ax, y = ensure_axes(ax, (6.5, 1 + 0.25 * len(table))), np.arange(len(table))
    ax.hlines(y, table["lower"], table["upper"], color=OKABE_ITO[0])
    ax.scatter(table["estimate"], y, s=18, color=OKABE_ITO[0])
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.set_yticks(y, escape_labels(labels, 60))
    ax.set(xlabel="Estimate (95% confidence interval)", ylim=(len(table) - 0.5, -0.5))
    return ax


@fit_new_figure
def coverage(model: FactorModel, *, ax: Axes | None = None) -> Axes:
    """Draw the number of cells of each sample and cell type, on a log scale. Grey is no cell."""
    if (counts := model.preparation.get("cell_counts")) is None:
        raise InputError("The model has no cell counts, because its views did not come from build_views.")
    table = np.log10(counts.where(counts > 0)).T
    ax = ensure_axes(ax, compute_heatmap_size(table.iloc[:, :MAX_NAMED_SAMPLES], cell_width=0.2))
    return draw_heatmap(table, ax, label="log10 cells", signed=False, name_columns=len(counts) <= MAX_NAMED_SAMPLES)


def _get_scores(model: FactorModel, factor: str) -> pd.Series:
    require_column(model.scores.columns, factor, option="factor", where="The model")
    return model.scores[factor]


def _join_donors(x: pd.Series, y: pd.Series, donors: pd.Series, ax: Axes) -> None:
    points = pd.DataFrame({"x": x, "y": y}).sort_values("x")
    paths = [path.to_numpy() for _, path in points.groupby(donors, observed=True) if len(path) > 1]
    ax.add_collection(LineCollection(paths, color=GREY, linewidths=0.7, zorder=0))
