"""Plots of weight ratios between groups."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from cellchoir.errors import InputError, format_name_list
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    OKABE_ITO,
    draw_heatmap,
    draw_strip_plot,
    ensure_axes,
    ensure_figure,
    escape_labels,
    format_significance,
    wrap_label,
)
from cellchoir.weights.comparison.result import WeightComparison

_KEYS = ["organ", "numerator", "denominator"]
MAX_ROWS, MAX_PANELS, MAX_BARS = 40, 6, 15


@fit_new_figure
def ratio_heatmap(result: WeightComparison, *, ax: Axes | None = None) -> Axes:
    """Draw each group's median ratio for the 40 pairs of types with the lowest p-values, coloured by its change."""
    best = rank_pairs(result)[:MAX_ROWS]
    medians = result.ratios.pivot_table("log2_ratio", _KEYS, "group", "median").loc[best.index]
    medians = medians[[group for group in result.settings["groups"] if group in medians]]
    ax = ensure_axes(ax, (5 + 0.6 * medians.shape[1], 1.5 + 0.24 * len(best)))
    text = medians.map(lambda value: "" if np.isnan(value) else f"{2**value:.3g}")
    changes = medians.sub(medians.mean(axis="columns"), axis="index")
    draw_heatmap(changes, ax, label="log2 of ratio / row mean", signed=True, text=text, min_range=0.5)
    labels = escape_labels([_join_pair(result, pair) for pair in best.index], 28)
    ax.set_yticks(
        range(len(best)), [f"{format_significance(p)} {label}" for label, p in zip(labels, best, strict=True)]
    )
    return ax


@fit_new_figure
def ratios_by_group(result: WeightComparison, *, figure: FigureBase | None = None) -> FigureBase:
    """Draw each replicate's ratio by group, for the six pairs of types with the lowest p-values."""
    best = rank_pairs(result)[:MAX_PANELS]
    n_columns, n_rows = min(len(best), 3), -(-len(best) // 3)
    figure = ensure_figure(figure, (2.7 * n_columns, 2.8 * n_rows))
    by_pair = result.ratios.groupby(_KEYS)
    for index, (pair, p_value) in enumerate(best.items(), 1):
        subset, ax = by_pair.get_group(pair), figure.add_subplot(n_rows, n_columns, index)
        in_order = subset["group"].astype(pd.CategoricalDtype(result.settings["groups"]))
        draw_strip_plot(subset["log2_ratio"], in_order, ax, colour_by=subset["group"])
        title = "\n".join(map(wrap_label, re.split("(?<=:) | (?=÷ )", _join_pair(result, pair))))
        ax.set_title(f"{title}\nadjusted p = {p_value:.2g}", size="medium")
        ax.set_ylabel("log2 ratio of weights")
    return figure


@fit_new_figure
def ratio_importances(result: WeightComparison, *, model: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the 15 largest shares of a classifier's gain. `model` is a row of `classifier`, by default the last."""
    models = list(result.classifier["organ"])
    if not models or model not in (None, *models):
        raise InputError(f"There is no such classifier. Found: {format_name_list(models)}. The findings say why.")
    subset = result.importances[result.importances["model"] == (models[-1] if model is None else model)]
    subset = subset[subset["gain"] > 0][:MAX_BARS] if subset["gain"].any() else subset[:MAX_BARS]
    ax = ensure_axes(ax, (6.5, 0.9 + 0.25 * len(subset)))
    ax.barh(range(len(subset)), 100 * subset["share"], color=OKABE_ITO[0])
    ax.set_yticks(
        range(len(subset)), escape_labels([_join_pair(result, pair) for pair in subset[_KEYS].to_numpy()], 28)
    )
    if not subset["gain"].any():
        ax.text(0.5, 0.5, "The classifier uses no ratio", ha="center", transform=ax.transAxes)
    ax.set(
        xlabel="Share of the gain (%)", xlim=(0, None if subset["gain"].any() else 100), ylim=(len(subset) - 0.4, -0.6)
    )
    return ax


def rank_pairs(result: WeightComparison) -> pd.Series:
    """Give each tested pair's lowest adjusted p-value over the comparisons of groups, lowest first."""
    ranked = result.tests.dropna(subset="p_value").sort_values("p_value", kind="stable")
    return ranked.groupby(_KEYS, sort=False)["p_adjusted"].first()


def _join_pair(result: WeightComparison, pair: Iterable[str]) -> str:
    organ, numerator, denominator = pair
    prefix = f"{organ}: " if result.tests["organ"].nunique() > 1 else ""
    return f"{prefix}{numerator} ÷ {denominator}"
