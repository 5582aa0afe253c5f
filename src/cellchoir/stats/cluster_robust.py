"""Cluster-robust tests of a within-cluster term, for responses whose effect varies between clusters.

A random intercept implies that the term's effect is the same in every cluster, up to independent errors. Serial
correlation and cluster-specific slopes violate that, and the mixed model then overstates the evidence.
"""

import numpy as np
from scipy import special

from cellchoir.stats.linear_model import TermTest, compute_orthonormal_basis, compute_variance_floor
from cellchoir.stats.mixed_model import compute_cluster_means

_MISFIT_P_VALUE = 0.01
_MIN_WITHIN_SHARE = 0.5
_MIN_CLUSTER_DF = 2


def run_cluster_robust_test(
    y: np.ndarray, design: np.ndarray, tested_count: int, clusters: np.ndarray, contrasts: np.ndarray
) -> tuple[np.ndarray, TermTest] | None:
    """Mark the columns of y (n, k) that reject compound symmetry for this term, and test those robustly.

    The robust test has a fixed effect per cluster and the bias-reduced sandwich covariance (CR2), with Satterthwaite's
    degrees of freedom; a term of several columns gets the Huynh-Feldt correction. Returns None if no column is marked,
    or if the term varies mostly between clusters. The arguments are those of `run_mixed_test`.
    """
    basis, triangle = np.linalg.qr(design)
    floor = compute_variance_floor(y)
    x, y = (part - compute_cluster_means(part, clusters)[clusters] for part in (basis, y))
    nuisance, tested, q = compute_orthonormal_basis(x[:, :-tested_count]), x[:, -tested_count:], tested_count
    tested, shares, rotation = np.linalg.svd(tested - nuisance @ (nuisance.T @ tested), full_matrices=False)
    if shares.min() ** 2 < 0.01 or (shares**2).mean() < _MIN_WITHIN_SHARE:
        return None
    x = np.column_stack([nuisance, tested])
    residuals, residual_df = y - x @ (x.T @ y), len(y) - clusters.max() - 1 - x.shape[1]
    scores, cluster_df, trace_df = _compute_cluster_scores(x, q, residuals, clusters)
    if cluster_df < _MIN_CLUSTER_DF:
        return None

    covariance = scores @ scores.mT + floor[:, None, None] * np.eye(q)
    variance = np.linalg.trace(covariance) / q
    sphericity = q * variance**2 / (covariance**2).sum(axis=(1, 2)).clip(1e-300)
    is_misfit = np.zeros(y.shape[1], dtype=bool)
    if residual_df > trace_df + 0.5:  # The clusters have replicates from which to estimate the error.
        share = trace_df * variance / ((residuals**2).sum(axis=0) + 2 * residual_df * floor)
        is_misfit |= special.betaincc(trace_df / 2, (residual_df - trace_df) / 2, share.clip(0, 1)) < _MISFIT_P_VALUE
    if q > 1:  # John's test of sphericity.
        statistic = cluster_df * q / 2 * (1 / sphericity.clip(1 / q) - 1)
        is_misfit |= (special.chdtrc(q * (q + 1) / 2 - 1, statistic) < _MISFIT_P_VALUE) & (variance > 2 * floor)
    if not is_misfit.any():
        return None

    covariance, variance, rank = covariance[is_misfit], variance[is_misfit], q * sphericity[is_misfit]
    rank = np.clip(((cluster_df + 1) * rank - 2) / np.maximum(cluster_df - rank, 1e-9), 1, q)
    projected = tested.T @ y[:, is_misfit]
    weights = contrasts @ np.linalg.solve(triangle[-q:, -q:], rotation.T / shares)
    errors = np.sqrt(np.vecdot(weights @ covariance, weights)).T
    f_statistic = (projected**2).mean(axis=0) / variance
    df = np.full(errors.shape, cluster_df)
    return is_misfit, TermTest(weights @ projected, errors, df, f_statistic, rank, rank * cluster_df)


def _compute_cluster_scores(
    x: np.ndarray, q: int, residuals: np.ndarray, clusters: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Return the CR2 scores (k, q, cluster_count) of the last q columns of an orthonormal basis x (n, p).

    Under independent errors their sum of squares and products is unbiased and approximately Wishart. The other two
    results are the degrees of freedom of one of its diagonal entries, on average, and those of its trace.
    """
    sizes, order = np.bincount(clusters), np.argsort(clusters, kind="stable")
    scores, grams, projections = [], [], []
    for size in np.unique(sizes[sizes > 1]):
        rows = order[sizes[clusters[order]] == size].reshape(-1, size)
        vectors, singular_values, _ = np.linalg.svd(x[rows], full_matrices=False)
        remainder = 1 - singular_values**2
        inflation = np.where(remainder > 1e-8, remainder.clip(1e-8) ** -0.5, 0)
        adjusted = vectors @ (inflation[..., None] * (vectors.mT @ x[rows, -q:]))
        scores.append(adjusted.mT @ residuals[rows])
        grams.append(adjusted.mT @ adjusted)
        projections.append(x[rows].mT @ adjusted)
    gram, projection = np.concatenate(grams), np.concatenate(projections)
    # The scores of clusters g and h have the covariance [g = h] gram[g] - projection[g]' projection[h].
    own = projection.mT @ projection
    by_column = projection.transpose(2, 0, 1)
    diagonal_variance = (np.linalg.diagonal(gram - own) ** 2 - np.linalg.diagonal(own) ** 2).sum()
    diagonal_variance += ((by_column.mT @ by_column) ** 2).sum()
    trace_variance = ((gram - own) ** 2 - own**2).sum() + ((by_column.mT @ by_column).sum(axis=0) ** 2).sum()
    if abs(np.linalg.trace(gram - own).sum() - q) > 0.01:  # Some effect is estimated from one cluster alone.
        return np.concatenate(scores).T, 0, 0
    return np.concatenate(scores).T, q / diagonal_variance, q**2 / trace_variance
