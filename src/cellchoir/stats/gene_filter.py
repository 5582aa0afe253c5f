"""Which genes have enough counts to analyse (Chen, Lun and Smyth 2016)."""

import numpy as np

# Up to this many samples, a gene must be expressed in a whole group; beyond it, in a share of the others.
_SMALL_GROUP = 10
_BLOCK_ROW_COUNT = 64


def select_expressed_genes(
    counts: np.ndarray,
    *,
    min_count: float,
    min_prop: float = 0.25,
    min_total_count: float = 15,
    group_size: float | None = None,
) -> np.ndarray:
    """Mark the genes that edgeR's `filterByExpr` keeps, shape (n_genes,).

    A gene is kept if it has `min_total_count` counts in all, and if in min(n, 10 + (n - 10) min_prop) samples its
    counts per million reach what `min_count` amounts to in a library of median size.

    Parameters
    ----------
    counts
        Raw counts, (n_samples, n_genes). A sample with no counts expresses no gene.
    min_count, min_prop, min_total_count
        The thresholds above.
    group_size
        n, the size of the smallest group of a design. By default all samples are one group.

    Examples
    --------
    >>> select_expressed_genes(np.array([[50, 0, 9], [40, 30, 2]]), min_count=10)
    array([ True, False, False])
    """
    library_sizes = counts.sum(axis=1, dtype=np.float64)
    if not library_sizes.any():
        return np.zeros(counts.shape[1], dtype=bool)
    n = len(counts) if group_size is None else group_size
    min_samples = min(n, _SMALL_GROUP + (n - _SMALL_GROUP) * min_prop)
    nonempty_rows = np.flatnonzero(library_sizes)
    min_cpm = min_count / (np.median(library_sizes) or np.median(library_sizes[nonempty_rows])) * 1e6

    n_expressing = np.zeros(counts.shape[1], dtype=np.int64)
    for start in range(0, len(nonempty_rows), _BLOCK_ROW_COUNT):
        rows = nonempty_rows[start : start + _BLOCK_ROW_COUNT]
        # A count of exactly min_count in the median library is decided by rounding, so the order here is edgeR's.
        cpm = counts[rows] * (1e6 / library_sizes[rows, None])
        n_expressing += (cpm >= min_cpm).sum(axis=0)
    keep: np.ndarray = (n_expressing >= min_samples - 1e-14) & (counts.sum(axis=0, dtype=np.float64) >= min_total_count)
    return keep
