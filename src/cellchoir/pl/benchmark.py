"""Plots of a benchmark of deconvolution methods."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from cellchoir.deconvolution.benchmark.result import BASELINE, OK, Benchmark
from cellchoir.errors import InputError
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    GREY,
    MARKERS,
    OKABE_ITO,
    assign_colours,
    draw_heatmap,
    ensure_axes,
    ensure_figure,
    escape_labels,
)

_LABELS = {"rmse": "RMSE", "bias": "Bias", "correlation": "Correlation", "coverage": "Coverage"}
PANELS_PER_ROW = 3


@fit_new_figure
def method_errors(result: Benchmark, *, ax: Axes | None = None) -> Axes:
    """Draw each method's RMSE as a bar and each sample's as a point, with the baseline as a line."""
    metrics = result.metrics
    ax = ensure_axes(ax, (7, 1 + 0.4 * len(metrics)))
    estimates = result.estimates.astype({"estimate": float, "truth": float})
    squares = (estimates["estimate"] - estimates["truth"]) ** 2
    by_sample = np.sqrt(squares.groupby([estimates["method"], estimates["sample"]]).mean())
    labels = []
    for position, row in enumerate(metrics.itertuples()):
        outcome = f"{row.n_failed} failed" if row.n_failed else row.status
        labels.append(f"{row.Index}  {row.rmse:.3f}" if row.status == OK else f"{row.Index} ({outcome})")
        if row.n_samples:
            colour = GREY if row.Index == BASELINE else OKABE_ITO[5] if row.status == OK else OKABE_ITO[1]
            ax.barh(position, row.rmse, 0.7, color=colour)
            errors = by_sample[row.Index]
            offsets = np.linspace(-0.28, 0.28, len(errors) + 2)[1:-1]
            ax.plot(errors, position + offsets, "o", color="black", markersize=2, alpha=0.6, clip_on=False)
    if BASELINE in metrics.index:
        ax.axvline(metrics.loc[BASELINE, "rmse"], color="black", linestyle="--", linewidth=0.8)
    ax.set_yticks(range(len(metrics)), labels)
    ax.set(ylim=(len(metrics) - 0.5, -0.5), xlim=(0, None), xlabel="RMSE of cell fractions")
    return ax


@fit_new_figure
def method_types(
    result: Benchmark, *, metric: Literal["rmse", "bias", "correlation", "coverage"] = "rmse", ax: Axes | None = None
) -> Axes:
    """Draw one `metric` for each cell type and method. Grey is not defined."""
    table = result.by_type.pivot(index="cell_type", columns="method", values=metric).dropna(axis="columns", how="all")
    if table.empty:
        raise InputError(f"No method has a {metric} by cell type. Choose another metric.")
    table = table[result.metrics.index.intersection(table.columns)]
    ax = ensure_axes(ax, (7, 1.2 + 0.3 * len(table)))
    digits = 3 if metric in ("rmse", "bias") else 2
    text = table.map(lambda value: "" if np.isnan(value) else f"{value:.{digits}f}")
    return draw_heatmap(table, ax, label=_LABELS[metric], signed=metric in ("bias", "correlation"), text=text)


@fit_new_figure
def methods_against_truth(result: Benchmark, *, figure: FigureBase | None = None) -> FigureBase:
    """Draw estimated against true fractions, in a panel for each method that has an answer."""
    scored = result.metrics[result.metrics["n_samples"] > 0]
    n_rows = -(-len(scored) // PANELS_PER_ROW)
    figure = ensure_figure(figure, (8, 1 + 2.6 * n_rows))
    estimates, colour = result.estimates, assign_colours(result.estimates["cell_type"])
    top, handles = 1.05 * estimates[["estimate", "truth"]].max(axis=None), {}
    for position, row in enumerate(scored.itertuples()):
        ax = figure.add_subplot(n_rows, min(PANELS_PER_ROW, len(scored)), position + 1)
        ax.plot([0, top], [0, top], color=GREY, linewidth=1)
        subset = estimates[estimates["method"] == row.Index]
        for k, (name, points) in enumerate(subset.groupby("cell_type")):
            marker = MARKERS[k % len(MARKERS)]
            handles[name] = ax.scatter(
                points["truth"],
                points["estimate"],
                10,
                color=colour[name],
                marker=marker,
                rasterized=len(subset) > 1000,
            )
        ax.set_title(f"{row.Index}: RMSE {row.rmse:.3f}, r {row.correlation:.2f}", size="medium")
        ax.set(xlabel="True share", ylabel="" if position % PANELS_PER_ROW else "Estimated share")
    labels = escape_labels(handles, 32)
    figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    return figure
