"""Cell-type markers, and the paper's rule that removes them from the views of other types."""

import numpy as np
import pandas as pd

from cellchoir.stats.markers import run_marker_tests
from cellchoir.stats.multiple_testing import adjust_p_values

MAX_MARKER_FDR = 0.01
MIN_LOG2_FOLD_CHANGE = 1


def build_marker_table(
    counts: np.ndarray, cell_types: pd.Categorical, genes: pd.Index, measured: np.ndarray, *, prefilter: bool = False
) -> pd.DataFrame:
    """Test each cell type against the rest, and list the genes that are clearly higher or lower in it.

    counts: profiles x genes. measured: types x genes, in the order of the categories. With `prefilter`, only
    the genes that may be higher are tested.

    Returns
    -------
    `cell_type`, `gene`, `log2_fold_change` and `p_adjusted`. The rows with a positive change are the markers.
    """
    if not measured.all():
        counts = _fill_unmeasured(counts, cell_types.codes, measured)
    log2_fold_change, p_value = run_marker_tests(
        counts, cell_types.codes.astype(np.int64), min_fold_change=1.6 if prefilter else 0
    )
    p_adjusted = adjust_p_values(np.where(measured, p_value, np.nan))
    type_indices, columns = np.nonzero(
        (p_adjusted < MAX_MARKER_FDR) & (np.abs(log2_fold_change) > MIN_LOG2_FOLD_CHANGE)
    )
    return pd.DataFrame(
        {
            "cell_type": cell_types.categories[type_indices],
            "gene": genes[columns],
            "log2_fold_change": log2_fold_change[type_indices, columns],
            "p_adjusted": p_adjusted[type_indices, columns],
        }
    )


def find_background_genes(differences: pd.DataFrame, cell_type: str) -> pd.Series:
    """Map each marker of another type that is not also this type's own to the type that it marks most strongly.

    differences: rows of `build_marker_table`. A gene that most types share is a marker of none of them, since
    each is compared with a rest that expresses it too. It is detected as depleted in this type.
    """
    is_marker, is_own = differences["log2_fold_change"] > 0, differences["cell_type"] == cell_type
    others = differences[is_marker & ~differences["gene"].isin(differences.loc[is_marker & is_own, "gene"])]
    depleted = differences[~is_marker & is_own].assign(cell_type="most other types")
    ranked = pd.concat([others, depleted]).sort_values("log2_fold_change", ascending=False, kind="stable")
    return ranked.drop_duplicates("gene").set_index("gene")["cell_type"]


def _fill_unmeasured(counts: np.ndarray, codes: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Give an unmeasured gene the rate of the lowest type that measured it. Zeros would make it a marker of those."""
    totals = counts.sum(axis=1)
    rates = np.stack([counts[codes == k].sum(axis=0) / max(totals[codes == k].sum(), 1) for k in range(len(measured))])
    lowest = rates.min(axis=0, where=measured, initial=1.0)
    return np.where(measured[codes], counts, np.rint(np.outer(totals, lowest)).astype(counts.dtype))
