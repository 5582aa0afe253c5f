"""Plots of a factor model as a whole: variance, associations, and the evidence for its factors."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from cellchoir.errors import InputError
from cellchoir.factor_model.model import FactorModel
from cellchoir.pl.circle import draw_labelled_circle
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    GREY,
    OKABE_ITO,
    assign_colours,
    compute_heatmap_size,
    draw_heatmap,
    ensure_axes,
    format_significance,
    set_category_ticks,
)
from cellchoir.programs.coordination import coordination

_MIN_LINK = 0.5


@fit_new_figure
def variance(model: FactorModel, *, study: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the share of each view's variance that each factor explains, in all samples or in one study."""
    shares = model.variance if study is None else model.study_variance.loc[study].drop(columns="total")
    return draw_variance_heatmap(shares, ax=ax)


def draw_variance_heatmap(shares: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw any table of shares of variance, in percent."""
    percent = 100 * shares
    text = percent.map(lambda value: f"{value:.0f}" if value >= 0.5 else "")
    ax = ensure_axes(ax, compute_heatmap_size(shares))
    return draw_heatmap(percent, ax, label="Variance explained (%)", signed=False, text=text)


@fit_new_figure
def associations(tests: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the significance of each factor against each covariate, from what `associate` returned."""
    table = tests.pivot_table("p_adjusted", "covariate", "factor", sort=False)
    ax = ensure_axes(ax, compute_heatmap_size(table))
    values, stars = -np.log10(table.clip(lower=1e-20)), table.map(format_significance)
    return draw_heatmap(values, ax, label="-log10 adj. p", signed=False, text=stars, min_range=3)


@fit_new_figure
def factor_evidence(model: FactorModel, *, ax: Axes | None = None) -> Axes:
    """Draw each candidate factor's strength beside the threshold that noise sets."""
    evidence = model.factor_evidence
    if evidence is None:
        raise InputError("The model has no evidence to show, because its number of factors was given. Fit with 'auto'.")
    ax = ensure_axes(ax, (6, 3))
    for kept, colour, marker, label in ((True, OKABE_ITO[0], "o", "Kept"), (False, GREY, "X", "Not kept")):
        rows = evidence[evidence["kept"] == kept]
        ax.scatter(rows["candidate"], rows["strength"], color=colour, marker=marker, label=label, zorder=2)
    ax.step(evidence["candidate"], evidence["threshold"], where="mid", color=OKABE_ITO[3], label="Threshold")
    ax.set(xlabel="Candidate", ylabel="Strength (random direction = 1)", ylim=(0, None))
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def network(model: FactorModel, factor: str, *, ax: Axes | None = None) -> Axes:
    """Draw how the views coordinate in a program, as `cc.coordination` measures it.

    A node's area is the variance that the factor explains in the view. Views are linked where they correlate at 0.5 or
    more, each to at most its three closest; a thicker link is a higher correlation.
    """
    r, shares = coordination(model, factor), model.variance[factor]
    links = (
        r.mask(np.eye(len(r), dtype=bool) | (r < _MIN_LINK)).rank(axis="columns", ascending=False, method="first") <= 3
    )
    ax, points = draw_labelled_circle(list(r.index), ax, label_radius=1.2)
    first, second = np.nonzero(np.triu(links | links.T))
    widths = 0.4 + 4 * (r.to_numpy()[first, second] - _MIN_LINK) / (1 - _MIN_LINK)
    ax.add_collection(LineCollection(list(points[np.column_stack([first, second])]), linewidths=widths, color=GREY))
    palette, largest = assign_colours(r.index), 500 * min(1, 10 / len(r))
    sizes = 15 + largest * shares / max(shares.max(), 1e-9)
    ax.scatter(points[:, 0], points[:, 1], s=sizes, c=[palette[name] for name in r], zorder=2)
    return ax


@fit_new_figure
def stability(factors: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw how well each factor is reproduced, from the `factors` of `assess_stability`."""
    ax = ensure_axes(ax, (6, 3))
    x = np.arange(len(factors))
    ax.vlines(x - 0.12, factors["lower"], factors["upper"], color=OKABE_ITO[0])
    ax.scatter(x - 0.12, factors["reproducibility"], color=OKABE_ITO[0], label="Half against the model")
    ax.scatter(x + 0.12, factors["agreement"], color=OKABE_ITO[1], marker="s", label="Half against the other half")
    ax.axhline(0, color=GREY, linewidth=0.8)
    set_category_ticks(list(factors["factor"]), ax)
    ax.set(ylabel="Correlation of loadings", ylim=(None, 1.05), xlim=(-0.6, len(x) - 0.4))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax
