"""Welch-type tests of a term, for responses that vary most in the samples that weigh most in it.

A pooled variance understates the error of a small group that is more variable than a large one, at any sample size.
"""

import numpy as np
from scipy import special

from cellchoir.stats.linear_model import TermTest, compute_variance_floor, find_independent_columns, run_linear_test
from cellchoir.stats.mixed_model import compute_cluster_means

_MISFIT_P_VALUE = 0.01
_MIN_VARIANCE_RATIO = 1.2
_MIN_RESIDUAL_DF = 4


def run_unequal_variance_test(
    y: np.ndarray, design: np.ndarray, tested_count: int, clusters: np.ndarray | None, contrasts: np.ndarray
) -> tuple[np.ndarray, TermTest] | None:
    """Mark the columns of y (n, k) whose pooled variance is too low for this term, and test those robustly.

    A column is marked if its absolute residuals rise with the term's leverage (Levene's test, one-sided), and the
    sandwich variance (HC2) is over 1.2 times the pooled one. The test uses that variance and Satterthwaite's degrees of
    freedom, so for two groups it is Welch's. A term of several columns gets Box's correction. With `clusters`, their
    means are tested. Returns None if no column is marked, as in balanced designs, or if the term varies within
    clusters. The arguments are those of `run_mixed_test`.
    """
    q = tested_count
    if clusters is not None:
        means = compute_cluster_means(design, clusters)
        is_independent = find_independent_columns(means)
        if not np.allclose(means[clusters, -q:], design[:, -q:]) or not is_independent[-q:].all():
            return None
        y, design = compute_cluster_means(y, clusters), means[:, is_independent]
    basis, triangle = np.linalg.qr(design)
    tested, remainder = basis[:, -q:], 1 - (basis**2).sum(axis=1)
    is_free = remainder > 1e-8
    leverage = (tested**2).sum(axis=1)
    if remainder.sum() < _MIN_RESIDUAL_DF - 0.5 or leverage[~is_free].sum() > 1e-8 or np.ptp(leverage[is_free]) < 1e-8:
        return None

    projected, residuals = tested.T @ y, (y - basis @ (basis.T @ y))[is_free]
    tested, remainder, leverage, floor = (
        tested[is_free],
        remainder[is_free],
        leverage[is_free],
        compute_variance_floor(y),
    )
    squares = residuals**2 / remainder[:, None] + floor
    predictors = np.column_stack([np.ones(len(leverage)), leverage])
    trend = run_linear_test(np.sqrt(squares), predictors, 1)
    is_misfit = special.stdtr(trend.df, -trend.estimates[0] / trend.standard_errors[0]) < _MISFIT_P_VALUE
    is_misfit &= leverage @ squares / q > _MIN_VARIANCE_RATIO * (remainder @ squares) / remainder.sum()
    if not is_misfit.any():
        return None

    projected, squares = projected[:, is_misfit], squares[:, is_misfit]
    variances = np.maximum(predictors @ np.linalg.lstsq(predictors, squares)[0], 1e-3 * squares.mean(axis=0))

    def compute_df(shares: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom of `shares @ squares`, for shares (m, n)."""
        return np.asarray((shares @ variances) ** 2 / (shares**2 / remainder @ variances**2))

    weights = contrasts @ np.linalg.inv(triangle[-q:, -q:])
    shares = (weights @ tested.T) ** 2
    covariance = np.einsum("na,nb,nk->kab", tested, tested, variances, optimize=True)
    rank = np.linalg.trace(covariance) ** 2 / (covariance**2).sum(axis=(1, 2))
    f_statistic = (projected**2).sum(axis=0) / (leverage @ squares)
    errors, df = np.sqrt(shares @ squares), compute_df(leverage[None])[0]
    return is_misfit, TermTest(weights @ projected, errors, compute_df(shares), f_statistic, rank, df)
