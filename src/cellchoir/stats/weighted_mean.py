"""The normalised weighted mean of a gene set, against all permutations of the genes, in closed form."""

from typing import Any

import numpy as np
from scipy import sparse, special

_BLOCK_SIZE = 1 << 21


def compute_weighted_mean_scores(x: Any, w: np.ndarray) -> np.ndarray:
    """Compute z = (x.w - mean(x) sum(w)) / sqrt(var(x) sum((w - mean(w))^2) G / (G - 1)), shape (n, n_sets).

    x: (n, G), dense or sparse, which is never made dense. w: (G, n_sets), zero outside a set. A constant row scores 0.
    """
    scores = np.empty((x.shape[0], w.shape[1]))
    if sparse.issparse(x):
        from cellchoir.stats.sparse_products import multiply_sparse  # Dense input does not need numba.

        if not (x := sparse.csr_array(x)).has_canonical_format:
            (x := x.copy()).sum_duplicates()
        totals, squares = multiply_sparse(x, sparse.csr_array(w), np.ones(len(w)), scores)
        return _normalize_sums(scores, totals, squares, w)
    row_count = max(1, _BLOCK_SIZE // max(x.shape[1], 1))
    for start in range(0, len(x), row_count):
        rows = x[start : start + row_count].astype(np.float64)
        scores[start : start + row_count] = _normalize_sums(rows @ w, rows.sum(axis=1), np.vecdot(rows, rows), w)
    return scores


def _normalize_sums(products: np.ndarray, totals: np.ndarray, squares: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Compute the z of `compute_weighted_mean_scores` from each row's x.w, sum(x) and sum(x^2)."""
    scatter = squares - totals**2 / len(w)
    scatter[scatter <= 1e-12 * squares] = 0
    sds = np.sqrt(np.outer(scatter, w.var(axis=0) * len(w) / max(len(w) - 1, 1)))
    return np.asarray((products - np.outer(totals, w.mean(axis=0))) / np.where(sds == 0, np.inf, sds))


def compute_permutation_p_values(z: np.ndarray, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Return two-sided p-values for the scores z (n, n_sets) of dense x (n, G) and w (G, n_sets).

    A few genes often have most of the weight, and permuted scores then have heavier tails than a normal distribution.
    So the tail is a gamma's with the permutations' skewness or a Student's with their kurtosis, whichever is heavier.
    """
    gene_count = x.shape[1]
    (x3, x4), (w3, w4) = _compute_shape_moments(x), _compute_shape_moments(w.T)
    skewness = np.outer(x3, w3) * np.sqrt(gene_count - 1) / max(gene_count - 2, 1)
    df = 4 + 6 / np.maximum(np.outer(x4, w4) / gene_count, 1e-6)
    student = special.stdtr(df, -np.abs(z) * np.sqrt(df / (df - 2)))
    shape = 4 / np.maximum(skewness**2, 1e-6)
    gamma = special.gammaincc(shape, shape + np.abs(z) * np.sqrt(shape))
    return np.asarray(np.minimum(2 * np.where(z * skewness > 0, np.maximum(gamma, student), student), 1))


def _compute_shape_moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's skewness and excess kurtosis."""
    u = rows - rows.mean(axis=1, keepdims=True)
    u /= np.maximum(u.std(axis=1, keepdims=True), 1e-300)
    squares = u * u
    return (squares * u).mean(axis=1), (squares * squares).mean(axis=1) - 3
