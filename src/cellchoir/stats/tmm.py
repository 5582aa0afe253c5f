"""Normalisation by the trimmed mean of M values (Robinson and Oshlack 2010)."""

import math
from collections.abc import Callable

import numpy as np

type _Log2 = Callable[[np.ndarray], np.ndarray]

_RATIO_TRIM = 0.3
_ABUNDANCE_TRIM = 0.05


def compute_tmm_factors(counts: np.ndarray) -> np.ndarray:
    """Compute the factors of edgeR's `calcNormFactors`, shape (n_samples,), with geometric mean 1.

    counts: (n_samples, n_genes). A sample's effective library size is its total count times its factor.

    Examples
    --------
    >>> compute_tmm_factors(np.array([[10, 20, 30, 40, 0], [10, 20, 30, 40, 300]])).round(3)
    array([2. , 0.5])
    """
    factors = compute_relative_tmm_factors(counts, counts[select_tmm_reference(counts)])
    centred: np.ndarray = factors / np.exp(np.log(factors).mean())
    return centred


def select_tmm_reference(counts: np.ndarray) -> int:
    """Choose the row of `counts`, (n_samples, n_genes), that the others are compared with.

    It is the row whose upper quartile, as a share of its total, is nearest the mean of those. Where most quartiles are
    zero, it is the row with the largest sum of square roots. Genes and samples without any count are ignored.
    """
    detected_genes = np.flatnonzero(counts.any(axis=0))
    if not len(detected_genes):
        return 0
    library_sizes = counts.sum(axis=1, dtype=np.float64)
    nonempty_rows = np.flatnonzero(library_sizes)
    below, share = divmod(0.75 * (len(detected_genes) - 1), 1)
    around = [int(below), int(below) + (share > 0)]
    neighbours = np.array(
        [np.sort(counts[row].take(detected_genes))[around] for row in nonempty_rows], dtype=np.float64
    )
    quartiles = neighbours @ [1 - share, share] / library_sizes[nonempty_rows]
    if np.median(quartiles) == 0:
        return int(np.argmax([np.sqrt(row, dtype=np.float64).sum() for row in counts]))
    # Two samples are equally far from their mean, so rounding decides; R takes the mean in extended precision.
    return int(nonempty_rows[np.argmin(np.abs(quartiles - float(quartiles.mean(dtype=np.longdouble))))])


def compute_relative_tmm_factors(counts: np.ndarray, reference_counts: np.ndarray) -> np.ndarray:
    """Compute each row's factor against one reference profile, shape (n_samples,), not centred.

    With p and q a gene's shares of the row and of the reference, the factor is 2 to the mean of M = log2(p / q),
    weighted by inverse binomial variance. Genes that are zero in either, in the outer 30% of M on each side, or in the
    outer 5% of log2(p q) on each side are left out. The factor is 1 if no gene remains. Rows do not affect each other.
    counts: (n_samples, n_genes). reference_counts: (n_genes,).
    """
    reference = np.asarray(reference_counts, dtype=np.float64)
    return np.array([_compute_factor(np.asarray(row, dtype=np.float64), reference) for row in counts])


def _compute_factor(sample: np.ndarray, reference: np.ndarray) -> float:
    shared = np.flatnonzero((sample > 0) & (reference > 0))
    if not len(shared):
        return 1.0
    total, reference_total = sample.sum(), reference.sum()
    p, q = sample.take(shared) / total, reference.take(shared) / reference_total
    kept = np.flatnonzero(
        _select_untrimmed(lambda p, q, log2: log2(p / q), p, q, _RATIO_TRIM)
        & _select_untrimmed(lambda p, q, log2: log2(p) + log2(q), p, q, _ABUNDANCE_TRIM)
    )
    p, q = p.take(kept), q.take(kept)
    variance = (1 / p - 1) / total + (1 / q - 1) / reference_total
    if not len(kept) or not variance.all():
        return 1.0
    return float(2 ** (np.log2(p / q) @ (1 / variance) / (1 / variance).sum()))


def _select_untrimmed(
    statistic: Callable[[np.ndarray, np.ndarray, _Log2], np.ndarray], p: np.ndarray, q: np.ndarray, trim: float
) -> np.ndarray:
    """Mark the genes whose rank by `statistic`, averaged over ties, is in neither tail of share `trim`."""
    values = statistic(p, q, np.log2)
    n_cut = math.floor(len(values) * trim)
    ordered = np.sort(values)
    low, high = ordered[n_cut], ordered[-1 - n_cut]
    keep: np.ndarray = (values >= low) & (values <= high)
    for bound in (low, high):
        first, last = ordered.searchsorted([bound - 1e-10, bound + 1e-10])
        if last - first > 1:
            # Small counts produce many ties, which depend on the last bit of the logarithm.
            # NumPy's vectorised log2 rounds differently on different processors; R uses the C library's.
            near = np.flatnonzero((values >= bound - 1e-10) & (values < bound + 1e-10))
            exact = statistic(p.take(near), q.take(near), _compute_libm_log2)
            tied = np.sort(exact)
            ranks = first + (tied.searchsorted(exact, "left") + tied.searchsorted(exact, "right") + 1) / 2
            keep[near] = (ranks >= n_cut + 1) & (ranks <= len(values) - n_cut)
    return keep


def _compute_libm_log2(values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.log2, values.tolist()), dtype=np.float64, count=len(values))
