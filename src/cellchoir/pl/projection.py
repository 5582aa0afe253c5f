"""Plots of new samples on a model's factors."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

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
    ensure_axes,
    escape_labels,
    set_category_ticks,
)
from cellchoir.projection.classification import NEW, REFERENCE, compute_precision_recall
from cellchoir.projection.result import Projection


@fit_new_figure
def projected_samples(result: Projection, *, factors: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Draw the new samples, with one standard deviation each way, over the reference's open markers.

    `factors` names one or two, by default the first two. Colour is the known class, or else the predicted one.
    """
    factor_names = list(result.scores.columns[:2] if factors is None else factors)[:2]
    for factor in factor_names:
        require_column(result.scores.columns, factor, option="factors", where="The table of scores")
    ax = ensure_axes(ax, (7, 4.5))
    scores = pd.concat({REFERENCE: result.reference_scores[factor_names], NEW: result.scores[factor_names]})
    is_new = scores.index.get_level_values(0) == NEW
    sd = result.score_sd[factor_names].to_numpy()
    points = scores.to_numpy()
    if len(factor_names) == 1:
        heights = is_new + np.random.default_rng(0).uniform(-0.3, 0.3, len(scores))
        points, sd = np.column_stack([points, heights]), np.column_stack([sd, 0 * sd])
        ax.set_yticks([0, 1], ["Reference", "New"])
    x, y = points[is_new].T
    ax.errorbar(x, y, xerr=sd[:, 0], yerr=sd[:, 1], fmt="none", ecolor=GREY, elinewidth=0.6, zorder=1)

    groups = pd.Series("", scores.index)
    if result.classes is not None and result.predictions is not None:
        groups = result.classes.fillna(pd.concat({NEW: result.predictions.iloc[:, 0]})).reindex(scores.index).fillna("")
    handles, colour = {}, assign_colours(groups[groups != ""]) | {"": "0.3"}
    for index, name in enumerate(sorted(set(groups))):
        marker, members = MARKERS[index % len(MARKERS)], (groups == name).to_numpy()
        ax.plot(*points[members & ~is_new].T, marker, color=colour[name], markerfacecolor="none", alpha=0.6, ms=5)
        ax.plot(*points[members & is_new].T, marker, color=colour[name], markersize=5)
        if name:
            handles[name] = Line2D([], [], marker=marker, color=colour[name], ls="")
    handles["Reference samples"] = Line2D([], [], marker="o", color="0.3", markerfacecolor="none", ls="")
    handles["New samples"] = Line2D([], [], marker="o", color="0.3", ls="")
    if (flagged := result.diagnostics["flagged"].to_numpy()).any():
        (handles["Fits badly"],) = ax.plot(*points[is_new][flagged].T, "x", color="black", ms=7, mew=0.6)
    ax.set(xlabel=factor_names[0], ylabel=factor_names[1] if len(factor_names) > 1 else "")
    add_side_legend(handles, None, ax)
    return ax


@fit_new_figure
def projection_misfit(result: Projection, *, ax: Axes | None = None) -> Axes:
    """Draw each new sample's misfit, worst first, beside the limit above which it is flagged."""
    table = result.diagnostics.sort_values("misfit", ascending=False, kind="stable")
    ax, positions = ensure_axes(ax, (7, 3.5)), np.arange(len(table))
    ax.axhline(1, color=GREY, linewidth=0.8)
    ax.plot(positions, table["limit"], "_", color="black", label="Limit")
    for label, marker, colour, rows in (
        ("Fits", "o", OKABE_ITO[0], ~table["flagged"]),
        ("Fits badly", "X", OKABE_ITO[3], table["flagged"]),
    ):
        ax.plot(positions[rows], table.loc[rows, "misfit"].clip(lower=0.01), marker, color=colour, ms=5, label=label)
    ax.set(yscale="log", ylabel="Residual variance (typical = 1)", xlabel="Sample")
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, 0.45), max(high, 2.2))
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,)))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.yaxis.set_minor_formatter(NullFormatter())
    if len(table) <= MAX_NAMED_SAMPLES:
        set_category_ticks(escape_labels(table.index, 21), ax)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


@fit_new_figure
def precision_recall(result: Projection, *, reference: bool = False, ax: Axes | None = None) -> Axes:
    """Draw each class's precision-recall curve on the new samples, or out of bag on the `reference`.

    A dotted line is what chance gives.
    """
    if result.performance is None or result.probabilities is None or result.classes is None:
        raise InputError("This projection has no classifier. Run it with classify (--classify).")
    sample_set = REFERENCE if reference else NEW
    evaluated = result.performance[result.performance["set"] == sample_set].dropna(subset="auprc")
    if evaluated.empty:
        raise InputError("A curve needs new samples of two known classes. Give their labels, or set reference=True.")
    classes, colour = result.classes.loc[sample_set], assign_colours(result.classes.dropna())
    classes = classes[classes.isin(result.probabilities.columns)]
    if not reference:
        classes = classes.drop(result.training_samples, errors="ignore")
    probabilities, ax = result.probabilities.loc[sample_set].loc[classes.index], ensure_axes(ax, (6.5, 3.5))
    handles, labels = [], escape_labels(evaluated["class"], 32)
    for index, (name, area) in enumerate(zip(evaluated["class"], evaluated["auprc"], strict=True)):
        precision, recall = compute_precision_recall((classes == name).to_numpy(), probabilities[name].to_numpy())
        label, style = f"{labels[index]} ({area:.2f})", ("-", "--", "-.")[index % 3]
        handles += ax.step([0, *recall], [precision[0], *precision], style, color=colour[name], label=label)
        ax.axhline((classes == name).mean(), color=colour[name], linestyle=":", linewidth=0.9)
    ax.set(xlabel="Recall", ylabel="Precision", xlim=(-0.02, 1.02), ylim=(0, 1.03))
    ax.legend(handles=handles, title="Class (AUPRC)", loc="upper left", bbox_to_anchor=(1, 1))
    return ax
