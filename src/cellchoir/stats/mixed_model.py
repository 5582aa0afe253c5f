"""Tests of one term of a linear mixed model with a random intercept, for many responses on one design matrix.

The covariance of a cluster of m rows has the eigenvalue s_error^2 + m s_cluster^2 on the cluster mean, and s_error^2 on
all deviations from it. So the data enter only through one Gram matrix per stratum: the deviations, and the means of
the clusters of each size. The cost of a fit does not depend on the number of rows.
"""

from typing import NamedTuple

import numpy as np

from cellchoir.stats.linear_model import (
    RANK_TOLERANCE,
    TermTest,
    compute_variance_floor,
    run_linear_test,
)

_MAX_LOG_RATIO = 18.0
_GRID_SIZE = 37
_MAX_ITERATIONS, _TOLERANCE = 40, 1e-7
_MAX_BATCH_ELEMENTS = 1_000_000


class _Strata(NamedTuple):
    """Sufficient statistics. `sizes` (s,) is 0 for the deviations, then each cluster size; `counts`, dimensions."""

    sizes: np.ndarray
    counts: np.ndarray
    xx: np.ndarray  # (s, p, p)
    xy: np.ndarray  # (k, s, p)
    yy: np.ndarray  # (k, s)

    def compute_variances(self, log_ratios: np.ndarray) -> np.ndarray:
        """Return each stratum's variance over the error's, (k, s), given its log (k,) in the largest clusters."""
        return np.asarray(1 + np.expm1(log_ratios)[:, None] * self.sizes / self.sizes[-1])

    def select_responses(self, responses: slice | np.ndarray) -> _Strata:
        return self._replace(xy=self.xy[responses], yy=self.yy[responses])


def compute_cluster_means(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Average the rows of (n, k) by cluster. clusters: (n,), codes with no gaps."""
    sizes = np.bincount(clusters)
    sums = np.add.reduceat(values[np.argsort(clusters, kind="stable")], np.cumsum(sizes) - sizes, dtype=float)
    return np.asarray(sums / sizes[:, None])


def run_mixed_test(
    y: np.ndarray, design: np.ndarray, tested_count: int, clusters: np.ndarray, contrasts: np.ndarray | None = None
) -> TermTest | None:
    """Test as `run_linear_test` does, with a random intercept for each cluster. clusters: (n,), codes with no gaps.

    The two variances are REML estimates. The covariance of the coefficients, the scale of F and the degrees of freedom
    follow Kenward and Roger (1997). With equal cluster sizes this is the exact test: a paired test within clusters,
    and a test of cluster means between them.

    Returns None if the term is aliased with the clusters, or no degree of freedom remains for its error.
    """
    basis, triangle = np.linalg.qr(design)
    sizes = np.bincount(clusters)
    deviations = basis - compute_cluster_means(basis, clusters)[clusters]
    within_rank, nuisance_rank = (
        np.linalg.matrix_rank(part, tol=RANK_TOLERANCE) if part.size else 0
        for part in (deviations, deviations[:, :-tested_count])
    )
    within_df, between_df = len(y) - len(sizes) - within_rank, len(sizes) - (design.shape[1] - within_rank)
    is_within = within_rank - nuisance_rank == tested_count
    if between_df < 1 and is_within and within_df > 0:  # The design spans the clusters already.
        return run_linear_test(y, design, tested_count, contrasts)
    if between_df < 1 or (within_df < 1 and is_within):
        return None

    # Working on least-squares residuals avoids cancellation in the Gram matrices.
    offsets = basis.T @ y
    strata = _summarize_strata(basis, y - basis @ offsets, clusters, compute_variance_floor(y))
    weights = np.eye(tested_count) if contrasts is None else contrasts
    weights = np.linalg.solve(triangle[-tested_count:, -tested_count:].T, weights.T).T
    batch_size = max(_MAX_BATCH_ELEMENTS // (design.shape[1] ** 2 + _GRID_SIZE * design.shape[1]), 1)
    batches = [slice(start, start + batch_size) for start in range(0, y.shape[1], batch_size)]
    tests = [
        _run_kenward_roger(strata.select_responses(batch), offsets[-tested_count:, batch].T, weights)
        for batch in batches
    ]
    return TermTest(*(np.concatenate(arrays, axis=-1) for arrays in zip(*tests, strict=True)))


def _summarize_strata(x: np.ndarray, y: np.ndarray, clusters: np.ndarray, floor: np.ndarray) -> _Strata:
    cluster_sizes = np.bincount(clusters)
    x_means, y_means = compute_cluster_means(x, clusters), compute_cluster_means(y, clusters)
    sizes, counts = np.unique(cluster_sizes, return_counts=True)
    parts = [(x - x_means[clusters], y - y_means[clusters])]
    parts += [
        (size**0.5 * x_means[cluster_sizes == size], size**0.5 * y_means[cluster_sizes == size]) for size in sizes
    ]
    counts = np.append(len(x) - len(cluster_sizes), counts)
    squares = np.column_stack([(b**2).sum(axis=0) for _, b in parts])
    return _Strata(
        np.append(0, sizes),
        counts,
        np.stack([a.T @ a for a, _ in parts]),
        np.stack([b.T @ a for a, b in parts], axis=1),
        squares + np.outer(floor + 1e-12 * squares.sum(axis=1) / len(x), counts),
    )


def _estimate_log_ratios(strata: _Strata) -> np.ndarray:
    """Maximize the restricted likelihood: on a grid, then by finding the root of its derivative (Illinois method)."""
    df = strata.counts.sum() - strata.xx.shape[1]
    # Equal cluster sizes allow a negative intraclass correlation, which makes the test exact.
    lower_limit = -_MAX_LOG_RATIO if len(strata.sizes) == 2 else 0.0
    grid = np.linspace(lower_limit, _MAX_LOG_RATIO, _GRID_SIZE)
    precisions = 1 / strata.compute_variances(grid)
    factors = np.linalg.cholesky(np.tensordot(precisions, strata.xx, 1))
    projected = np.linalg.solve(factors, np.tensordot(precisions, strata.xy, (1, 1)).mT)
    squares = np.maximum(precisions @ strata.yy.T - (projected**2).sum(axis=1), 1e-300)
    determinants = 2 * np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1) - np.log(precisions) @ strata.counts
    best = np.argmin(determinants[:, None] + df * np.log(squares), axis=0)

    a, b = grid[np.maximum(best - 1, 0)], grid[np.minimum(best + 1, _GRID_SIZE - 1)]
    slope_a, slope_b = _compute_deviance_slope(strata, a), _compute_deviance_slope(strata, b)
    estimates, active = grid[best], np.flatnonzero((slope_a < 0) & (slope_b > 0))
    a, b, slope_a, slope_b = a[active], b[active], slope_a[active], slope_b[active]
    for _ in range(_MAX_ITERATIONS):
        if not len(active):
            break
        root = estimates[active] = b - slope_b * (b - a) / (slope_b - slope_a)
        slope = _compute_deviance_slope(strata.select_responses(active), root)
        is_crossed, is_open = slope * slope_b < 0, (np.abs(root - b) > _TOLERANCE) & (slope != 0)
        state = np.where(is_crossed, b, a), root, np.where(is_crossed, slope_b, slope_a / 2), slope, active
        a, b, slope_a, slope_b, active = (array[is_open] for array in state)
    return np.asarray(estimates)


def _fit_generalized(strata: _Strata, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (X' V^-1 X)^-1 (k, p, p), the coefficients (k, p), and each stratum's residual sum of squares (k, s)."""
    inverse = np.linalg.inv(np.tensordot(1 / variances, strata.xx, 1))
    coefficients = np.matvec(inverse, np.vecmat(1 / variances, strata.xy))
    fitted = np.tensordot(coefficients, strata.xx, (1, 1))
    return inverse, coefficients, np.maximum(strata.yy + np.matvec(fitted - 2 * strata.xy, coefficients), 1e-300)


def _compute_deviance_slope(strata: _Strata, log_ratios: np.ndarray) -> np.ndarray:
    """Differentiate -2 x the restricted log likelihood, with the error variance profiled out, by `log_ratios`."""
    variances = strata.compute_variances(log_ratios)
    inverse, _, squares = _fit_generalized(strata, variances)
    error = (squares / variances).sum(axis=1, keepdims=True) / (strata.counts.sum() - strata.xx.shape[1])
    terms = strata.counts - (np.tensordot(inverse, strata.xx, ((1, 2), (1, 2))) + squares / error) / variances
    return np.asarray((terms / variances) @ strata.sizes * np.exp(log_ratios) / strata.sizes[-1])


def _run_kenward_roger(strata: _Strata, offsets: np.ndarray, contrasts: np.ndarray) -> TermTest:
    """Test the last q coefficients, to which `offsets` (k, q) is added. contrasts: (contrast_count, q)."""
    q, residual_df = offsets.shape[1], strata.counts.sum() - strata.xx.shape[1]
    variances = strata.compute_variances(_estimate_log_ratios(strata))
    inverse, coefficients, squares = _fit_generalized(strata, variances)
    coefficients, error = coefficients[:, -q:] + offsets, (squares / variances).sum(axis=1) / residual_df

    # Derivatives of the log variances by the two components, orthonormal so that the information is well scaled.
    components = np.column_stack([1 - strata.sizes / strata.sizes[-1], strata.sizes])
    root_counts = np.sqrt(strata.counts)[:, None]
    slopes = (np.linalg.qr(root_counts * components / variances[..., None]).Q / root_counts).mT
    first = inverse[:, None] @ np.tensordot(slopes / variances[:, None], strata.xx, 1)
    slope_products = slopes[:, :, None] * slopes[:, None] / variances[:, None, None]
    second = inverse[:, None, None] @ np.tensordot(slope_products, strata.xx, 1)
    products = first[:, :, None] @ first[:, None]
    information = (np.eye(2) - np.linalg.trace(2 * second - products)) / 2
    weights = np.linalg.pinv(information, rcond=1e-10, hermitian=True)
    plain = inverse[:, -q:, -q:]
    correction = 2 * np.einsum("kij,kijab->kab", weights, (second - products)[..., -q:, :]) @ inverse[..., -q:]
    eigenvalues, vectors = np.linalg.eigh(correction)  # Rounding errors can make it indefinite in an exact fit.
    adjusted = plain + (vectors * eigenvalues.clip(0)[:, None]) @ vectors.mT
    derivatives = first[:, :, -q:] @ inverse[:, None, :, -q:]

    def compute_quadratic_forms(matrices: np.ndarray) -> np.ndarray:
        return np.asarray(np.vecdot(contrasts @ matrices, contrasts))

    relative = compute_quadratic_forms(derivatives) / compute_quadratic_forms(plain)[:, None]
    contrast_df = 2 / np.maximum((relative * (weights @ relative)).sum(axis=1), 2 / residual_df)
    errors = np.sqrt(error[:, None] * compute_quadratic_forms(adjusted))
    f_statistic = np.vecdot(coefficients, np.linalg.solve(adjusted, coefficients[..., None])[..., 0]) / (q * error)
    relative = np.linalg.solve(plain[:, None], derivatives)
    traces = np.linalg.trace(relative)
    a1 = np.vecdot(traces, np.matvec(weights, traces))
    a2 = np.einsum("kij,kiab,kjba->k", weights, relative, relative)
    scale, df = _match_f_moments(a1, np.maximum(a2, 1e-12), q)
    estimates, numerator_df = contrasts @ coefficients.T, np.full(len(df), float(q))
    return TermTest(estimates, errors.T, contrast_df.T, scale * f_statistic, numerator_df, np.minimum(df, residual_df))


def _match_f_moments(a1: np.ndarray, a2: np.ndarray, q: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Kenward and Roger's scale of F and its denominator degrees of freedom, in their notation."""
    with np.errstate(divide="ignore", invalid="ignore"):
        g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        b = (a1 + 6 * a2) / (2 * q) / (3 * q + 2 * (1 - g))
        rho = ((1 - a2 / q) / (1 - (q - g) * b)) ** 2 * (1 + g * b) / (q * (1 - (q + 2 - g) * b))
        df = 4 + (q + 2) / (q * rho - 1)
        scale = df * (1 - a2 / q) / (df - 2)
    # F has no mean at 2 degrees of freedom or fewer. The fallback is the exact result for equal cluster sizes.
    is_matched = (a2 < 0.9 * q) & np.isfinite(scale) & (df > 2)
    return np.where(is_matched, scale, 1), np.where(is_matched, df, 2 * q / a2)
