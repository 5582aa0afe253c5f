"""Plots of a factor's genes: loadings, signatures, gene sets, fold changes and cell states."""

import pandas as pd
from matplotlib.axes import Axes

from cellchoir.factor_model.model import FactorModel
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    GREY,
    OKABE_ITO,
    compute_heatmap_size,
    draw_heatmap,
    draw_strip_plot,
    ensure_axes,
    escape_label,
    escape_labels,
    format_significance,
)
from cellchoir.programs.enrichment import select_top_gene_sets
from cellchoir.programs.signatures import NEGATIVE, POSITIVE, select_top_loadings


@fit_new_figure
def loadings(model: FactorModel, factor: str, *, n_genes: int = 40, ax: Axes | None = None) -> Axes:
    """Draw the loadings of a factor's top genes in every view. Grey means that a gene is not in the view."""
    table = select_top_loadings(model, factor, n_genes=n_genes)
    ax = ensure_axes(ax, compute_heatmap_size(table, cell_width=0.2))
    return draw_heatmap(table, ax, label=f"{factor} loading", signed=True)


@fit_new_figure
def signature_sizes(sizes: pd.DataFrame, factor: str, *, ax: Axes | None = None) -> Axes:
    """Draw how many genes go up and down with a factor in each cell type, from what `cc.signature_sizes` returned."""
    own = sizes[sizes["factor"] == factor]
    views = pd.Index(own["view"].unique())
    ax = ensure_axes(ax, (6, 1.3 + 0.25 * len(views)))
    for direction, sign in ((POSITIVE, 1), (NEGATIVE, -1)):
        rows = own[own["direction"] == direction]
        y, shared = views.get_indexer(rows["view"]), sign * rows["n_shared"].to_numpy()
        labels = ("Shared with other types", "Specific") if sign > 0 else (None, None)
        ax.barh(y, shared, color=OKABE_ITO[0], label=labels[0])
        ax.barh(y, sign * rows["n_specific"].to_numpy(), left=shared, color=OKABE_ITO[1], label=labels[1])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(range(len(views)), escape_labels(views))
    ax.locator_params(axis="x", nbins=6, integer=True)
    ax.xaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    ax.set(xlabel=f"Genes down (left) and up (right) with {factor}", ylim=(len(views) - 0.5, -0.5))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax


@fit_new_figure
def signature_overlaps(overlaps: pd.DataFrame, factor: str, *, ax: Axes | None = None) -> Axes:
    """Draw the Jaccard index between cell types' signatures: positive above the diagonal, negative below."""
    own = overlaps[overlaps["factor"] == factor]
    views = pd.Index(sorted({*own["view"], *own["other_view"]}))
    table = pd.DataFrame(index=views, columns=views, dtype=float)
    for row in own.itertuples():
        first, second = sorted((row.view, row.other_view), reverse=row.direction == NEGATIVE)
        table.loc[first, second] = row.jaccard
    ax = draw_heatmap(table, ensure_axes(ax, compute_heatmap_size(table)), label="Jaccard index", signed=False)
    ax.set_title(f"{factor}: genes up (above the diagonal)\nand down (below)", size="medium")
    return ax


@fit_new_figure
def enrichment(tests: pd.DataFrame, factor: str, *, n_sets: int = 12, ax: Axes | None = None) -> Axes:
    """Draw the scores of a factor's most significant gene sets in each cell type, from what `enrich` returned."""
    table = select_top_gene_sets(tests, factor, n_sets=n_sets)
    p_adjusted = tests[tests["factor"] == factor].pivot(index="gene_set", columns="view", values="p_adjusted")
    ax = ensure_axes(ax, compute_heatmap_size(table))
    return draw_heatmap(
        table, ax, label=f"{factor} score", signed=True, text=p_adjusted.loc[table.index].map(format_significance)
    )


@fit_new_figure
def fold_changes(model: FactorModel, tests: pd.DataFrame, factor: str, *, ax: Axes | None = None) -> Axes:
    """Draw a factor's loadings against fold changes, from the rows of `differential_expression` for one contrast."""
    ax = ensure_axes(ax, (4, 3.4))
    both = tests.join(model.loadings[factor], on=["view", "gene"], how="inner")
    ax.hexbin(both["log2_fold_change"], both[factor], gridsize=45, bins="log", mincnt=1, linewidths=0, rasterized=True)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.set(xlabel=f"log2 fold change, {escape_label(tests['contrast'].iloc[0])}", ylabel=f"{factor} loading")
    return ax


@fit_new_figure
def state_independence(variance: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw, by cell type, the log ratios of one factor and covariate in the `variance` of `cell_states`."""
    ax = ensure_axes(ax, (5, 3))
    draw_strip_plot(variance["log2_ratio"].clip(-10, 10), variance["view"], ax)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.set(ylabel="log2 (covariate / state)")
    return ax
