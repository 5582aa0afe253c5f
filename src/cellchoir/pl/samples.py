"""Plots of the samples' scores."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import FigureBase
from matplotlib.patches import Patch

from cellchoir.design.columns import get_sample_column, is_numeric
from cellchoir.errors import InputError
from cellchoir.extras import import_extra
from cellchoir.factor_model.model import FactorModel
from cellchoir.pl.factors import associations, variance
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    GREY,
    MAX_LEGEND_LEVELS,
    MAX_NAMED_SAMPLES,
    compute_heatmap_size,
    draw_coloured_points,
    draw_heatmap,
    draw_strip_plot,
    ensure_axes,
    ensure_figure,
    escape_label,
    escape_labels,
    list_colours,
)

# One colour map for each numeric annotation. None is the scores' red and blue.
_SEQUENTIAL_MAPS = ("Greys", "Purples", "Greens", "Oranges", "RdPu", "YlGn")


def sample_clusters(
    model: FactorModel, covariates: Sequence[str] = (), *, figure: FigureBase | None = None
) -> FigureBase:
    """Draw all scores with the samples clustered by Ward's method, under a strip for each covariate."""
    from scipy.cluster import hierarchy

    figure = ensure_figure(figure, compute_cluster_plot_size(model, covariates))
    heights = [2.5, *[0.8] * len(covariates), max(model.scores.shape[1], 3)]
    tree, *bars, main = figure.subplots(len(heights), height_ratios=heights, gridspec_kw={"hspace": 0})
    branches = hierarchy.dendrogram(hierarchy.ward(model.scores.to_numpy()), no_plot=True)
    # One line with gaps draws much faster than a line for each branch.
    x, y = (np.pad(branches[key], ((0, 0), (0, 1)), constant_values=np.nan).ravel() for key in ("icoord", "dcoord"))
    tree.plot(x, y, color="black", linewidth=0.7)
    tree.set(xlim=(0, 10 * len(model.scores)), ylim=(0, None))
    tree.set_axis_off()
    ordered = model.scores.iloc[branches["leaves"]]
    draw_heatmap(ordered.T, main, label="Score", signed=True, name_columns=len(ordered) <= MAX_NAMED_SAMPLES)
    main.tick_params(axis="x", labelsize="small")
    columns = [get_sample_column(model.samples, name, option="covariate")[ordered.index] for name in covariates]
    # One palette serves all strips, so that no two annotations share a colour.
    # Those with the fewest levels come first, and get its most distinct colours.
    colours = iter(list_colours(sum(column.nunique() for column in columns if not is_numeric(column))))
    colour_maps, strips = cycle(_SEQUENTIAL_MAPS), list(zip(bars, columns, strict=True))
    entries = {
        bar: _draw_annotation_strip(column, colours, colour_maps, bar)
        for bar, column in sorted(strips, key=lambda strip: strip[1].nunique())
    }
    handles = [patch for bar in bars for patch in entries[bar]]
    if handles:
        figure.legend(handles=handles, loc="outside upper center", ncols=3, fontsize="small", frameon=False)
    return figure


def compute_cluster_plot_size(model: FactorModel, covariates: Sequence[str]) -> tuple[float, float]:
    """Return the size in inches that `sample_clusters` needs."""
    levels = [min(model.samples[name].nunique(), MAX_LEGEND_LEVELS) for name in covariates]
    legend = 0.07 * sum(n for n, name in zip(levels, covariates, strict=True) if not is_numeric(model.samples[name]))
    names = 0.065 * max(map(len, escape_labels(model.scores.index))) * (len(model.scores) <= MAX_NAMED_SAMPLES)
    return 10, 1.6 + 0.22 * (max(model.scores.shape[1], 3) + len(covariates)) + legend + names


@fit_new_figure
def sample_map(
    model: FactorModel,
    covariate: str | None = None,
    *,
    method: Literal["mds", "umap"] = "mds",
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the samples in two dimensions by their scores, coloured by a covariate. UMAP needs the `umap` extra."""
    z = model.scores.to_numpy() - model.scores.to_numpy().mean(axis=0)
    if method == "umap":
        mapper = import_extra("umap", extra="umap").UMAP(
            min(15, len(z) - 1), init="random", random_state=seed, n_jobs=1, compatibility_layout=False
        )
        x, y = mapper.fit_transform(z).T
    elif method == "mds":
        # Classical scaling of Euclidean distances is the projection on the principal axes.
        u, s, _ = np.linalg.svd(np.pad(z, ((0, 0), (0, 2))), full_matrices=False)
        x, y = (u * s).T[:2]
    else:
        raise InputError(f"method is {method!r}. Choose 'mds' or 'umap'.")
    ax = ensure_axes(ax, (5, 3.6))
    column = None if covariate is None else get_sample_column(model.samples, covariate, option="covariate")
    draw_coloured_points(x, y, column, ax)
    ax.set(xlabel=f"{method.upper()} 1", ylabel=f"{method.upper()} 2")
    return ax


def overview(model: FactorModel, *, figure: FigureBase | None = None) -> FigureBase:
    """Draw the clustered scores and their covariates, the variance explained, and the model's associations."""
    tests = model.analyses.get("associations", pd.DataFrame(columns=["covariate"]))
    covariates = [name for name in tests["covariate"].unique() if name in model.samples]
    (width, top), bottom = compute_cluster_plot_size(model, covariates), compute_heatmap_size(model.variance)[1]
    figure = ensure_figure(figure, (max(width, 2 * compute_heatmap_size(model.variance)[0]), top + bottom))
    rows = figure.add_gridspec(2, height_ratios=[top, bottom])
    upper, lower = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    sample_clusters(model, covariates, figure=upper)
    variance(model, ax=lower.add_subplot(1, 2, 1))
    if len(tests):
        associations(tests, ax=lower.add_subplot(1, 2, 2))
    return figure


@fit_new_figure
def silhouettes(widths: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the silhouette widths of each label in each embedding, from what `cc.silhouettes` returned."""
    ax = ensure_axes(ax, (6, 3))
    groups = widths["label"] + ": " + widths["embedding"]
    draw_strip_plot(widths["silhouette"], groups, ax, colour_by=widths["embedding"])
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.set(ylabel="Silhouette width")
    return ax


def _draw_annotation_strip(
    column: pd.Series, colours: Iterator[str], colour_maps: Iterator[str], ax: Axes
) -> list[Patch]:
    """Draw a covariate as one row of colours, white where it is missing, and return its legend entries."""
    name, handles = escape_label(column.name, 24), []
    if is_numeric(column):
        low, high = column.min(), column.max()
        # The lightest part of the map is left out, since white is a missing value.
        limits = {"vmin": low - 0.25 * (high - low), "vmax": high}
        ax.imshow(column.to_numpy(float)[None], next(colour_maps), aspect="auto", interpolation="none", **limits)
        name += f" ({low:.3g} light to {high:.3g} dark)"
    else:
        palette = dict(zip(column.dropna().sort_values().unique(), colours, strict=False))
        ax.imshow([[to_rgb(palette.get(level, "white")) for level in column]], aspect="auto", interpolation="none")
        if len(palette) <= MAX_LEGEND_LEVELS:
            levels = zip(escape_labels(palette, 28), palette.values(), strict=True)
            handles = [Patch(color=colour, label=f"{name}: {level}") for level, colour in levels]
    ax.set(xticks=[], yticks=[0], yticklabels=[name])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return handles
