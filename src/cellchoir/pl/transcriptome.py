"""Plots of virtual transcriptomes."""

import pandas as pd
from matplotlib.axes import Axes

from cellchoir.deconvolution.result import Deconvolution
from cellchoir.errors import InputError
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    compute_heatmap_size,
    draw_heatmap,
    ensure_axes,
)

_MAX_NUMBERED = 12


@fit_new_figure
def profile_correlations(
    result: Deconvolution, correlations: pd.DataFrame | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw how each virtual cell type correlates with each real one, as the median over samples.

    The real types are the reference's, or the columns of `correlations`, which `cc.correlate_profiles` returned.
    """
    expression = result.expression
    if expression is None or "r_reference" not in expression.obsm:
        raise InputError("This result has no virtual transcriptomes. Use method 'vscrnaseq', without expression.")
    if correlations is None:
        correlations = pd.DataFrame(
            expression.obsm["r_reference"], expression.obs_names, expression.uns["reference_types"]
        )
    elif not correlations.index.equals(expression.obs_names):
        raise InputError("The correlations are of another result. Give cc.correlate_profiles this one's expression.")
    medians = correlations.groupby(expression.obs["cell_type"].astype("str")).median()
    ax = ensure_axes(ax, compute_heatmap_size(medians, cell_width=0.5))
    text = medians.map("{:.2f}".format) if medians.shape[1] <= _MAX_NUMBERED else None
    draw_heatmap(medians, ax, label="Pearson's r", signed=True, text=text)
    ax.set(xlabel="Real cell type", ylabel="Virtual cell type")
    return ax
