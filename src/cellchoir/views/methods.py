"""The sentences of a report's methods section that describe how the views were built."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

_VARIABLE_GENES = {
    "scran": "Genes above the mean-variance trend were kept (Lun et al. 2016).",
    "pagoda": "Genes with a normalised variance above 1.5 were kept (Mitchel et al. 2022).",
    "all": "All genes that vary were kept.",
}


def describe_view_methods(settings: Mapping[str, Any], preparation: Mapping[str, pd.DataFrame]) -> list[str]:
    """Describe the views with the `settings` that were used. Views given as plain tables get no sentence."""
    if "normalisation" not in preparation or "min_cells" not in settings:
        return []
    lines = [f"Raw counts were summed by sample and cell type, in profiles of {settings['min_cells']} or more cells."]
    for key, label in (("subset", "Samples were restricted to"), ("exclude_cell_type", "Excluded cell types:")):
        if settings.get(key):
            lines.append(f"{label} {', '.join(settings[key])}.")
    if settings.get("exclude_genes"):
        lines.append("The genes that dropped.tsv lists as excluded by the user were removed first.")
    is_count_aware = "dispersions" in preparation
    if settings["min_count"] is None:
        low, high = preparation["normalisation"]["min_count"].agg(["min", "max"])
        count = f"{low:g}" if low == high else f"{low:g} to {high:g} (by cell type)"
        lines.append(f"Genes had to reach a count of {count}, at the median depth, in a quarter of the samples.")
        prior = "a prior of two counts at the median depth (at least 1 CPM)"
    else:
        lines.append(f"Genes were filtered as by edgeR's filterByExpr, with a count of {settings['min_count']:g}.")
        prior = "a prior of 1 CPM"
    method = "negative binomial quasi-likelihood" if is_count_aware else "TMM (Robinson and Oshlack 2010)"
    lines.append(f"Library sizes were estimated by {method}, and counts were logged as CPM with {prior}.")
    lines.append(_VARIABLE_GENES[settings["variable_genes"]])
    if settings["remove_background"] and is_count_aware:
        lines.append(
            "Each cell type's contamination by every other was estimated from their most specific genes, and a gene "
            "was removed as ambient RNA if contamination accounted for a third of its counts."
        )
    elif settings["remove_background"]:
        lines.append("Markers of other cell types (FDR < 0.01, log2 fold change > 1) were removed as background.")
        if settings["min_count"] is None:
            lines.append("So were genes that the same test found at under half of the other types' level.")
    return lines
