"""Rank-based inverse normal transformation of the responses for which an F-test would not keep its level.

The decision and the transformation use the residuals of the null model, and not their pairing with the tested
columns, so they do not favour either outcome of the test.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from cellchoir.stats.linear_model import compute_orthonormal_basis, compute_variance_floor
from cellchoir.stats.mixed_model import compute_cluster_means
from cellchoir.stats.ranks import compute_average_ranks

# An excess kurtosis of 0.15 in the test statistic raises a nominal rate of 0.005 to about 0.0065.
_MAX_STATISTIC_KURTOSIS = 0.15
_OUTLIER_P_VALUE = 0.002
_MIN_DF = 4
_MIN_BETWEEN_SHARE = 0.2


class Transformation(NamedTuple):
    """The responses (n, k), which of them were transformed (k,), and which have heavy tails under the full model."""

    y: np.ndarray
    is_transformed: np.ndarray
    has_heavy_tails: np.ndarray


class _Stratum(NamedTuple):
    """Rows with exchangeable errors: all rows, deviations from cluster means, or cluster means."""

    y: np.ndarray
    basis: np.ndarray  # Of the design; the tested columns are last.
    leverage: np.ndarray  # Of the cluster means that were subtracted.
    rows: np.ndarray  # Each sample's row.
    is_independent: bool = True


def transform_heavy_tails(
    y: np.ndarray, design: np.ndarray, tested_count: int, clusters: np.ndarray | None
) -> Transformation:
    """Replace residuals by normal scores of the same robust spread, in the columns of y (n, k) that need it.

    A column needs it if Grubbs' test finds an outlier, or if the test statistic would have an excess kurtosis of over
    0.15 under permutation. That is the product of the excess kurtoses of the residuals and of the tested columns,
    divided by n. With `clusters`, the cluster means and the deviations from them are treated separately.
    """
    result = Transformation(y.copy(), np.zeros(y.shape[1], dtype=bool), np.zeros(y.shape[1], dtype=bool))
    floor = compute_variance_floor(y)
    for stratum in _split_strata(result.y, np.linalg.qr(design).Q, tested_count, clusters):
        nuisance, tested = compute_orthonormal_basis(stratum.basis[:, :-tested_count]), stratum.basis[:, -tested_count:]
        tested = compute_orthonormal_basis(tested - nuisance @ (nuisance.T @ tested))
        variances = 1 - stratum.leverage - (nuisance**2).sum(axis=1)
        if not (q := tested.shape[1]) or variances.sum() - q < _MIN_DF - 0.5:
            continue
        residuals, leverage = stratum.y - nuisance @ (nuisance.T @ stratum.y), (tested**2).sum(axis=1)
        is_free = variances > 1e-8
        design_kurtosis = 3 * is_free.sum() * (leverage @ leverage) / (q * (q + 2)) - 3
        design_kurtosis *= stratum.is_independent
        is_needed = _detect_heavy_tails(residuals, variances, design_kurtosis, floor)
        if not is_needed.any():
            continue
        residuals = residuals[:, is_needed]
        remainder = residuals - tested @ (tested.T @ residuals)
        result.has_heavy_tails[is_needed] |= _detect_heavy_tails(remainder, variances - leverage, 0, floor[is_needed])
        deviations = np.sqrt(variances[is_free, None])
        change = np.zeros_like(residuals)
        change[is_free] = _compute_normal_scores(residuals[is_free] / deviations) * deviations - residuals[is_free]
        if clusters is not None and stratum.leverage.any():
            change -= compute_cluster_means(change, clusters)[clusters]
        result.y[:, is_needed] += change[stratum.rows]
        result.is_transformed[is_needed] = True
    return result


def _split_strata(
    y: np.ndarray, basis: np.ndarray, tested_count: int, clusters: np.ndarray | None
) -> Iterator[_Stratum]:
    """Yield each stratum from the current `y`, which the caller updates in between."""
    rows = np.arange(len(y))
    if clusters is None:
        yield _Stratum(y, basis, np.zeros(len(y)), rows)
        return
    sizes, means = np.bincount(clusters), compute_cluster_means(basis, clusters)
    is_between = (sizes @ means[:, -tested_count:] ** 2).mean() > _MIN_BETWEEN_SHARE
    if is_between:  # The mean of a cluster dilutes an outlying row.
        yield _Stratum(y, basis, np.zeros(len(y)), rows, is_independent=False)
    yield _Stratum(y - compute_cluster_means(y, clusters)[clusters], basis - means[clusters], 1 / sizes[clusters], rows)
    if is_between:
        yield _Stratum(compute_cluster_means(y, clusters), means, np.zeros(len(sizes)), clusters)


def _detect_heavy_tails(
    residuals: np.ndarray, variances: np.ndarray, design_kurtosis: float, floor: np.ndarray
) -> np.ndarray:
    """Mark the columns of residuals (n, k), whose rows have the relative `variances` (n,), that are not normal."""
    is_free, df = variances > 1e-8, variances.sum()
    row_count, total = is_free.sum(), (residuals**2).sum(axis=0)
    shares = residuals[is_free] ** 2 / variances[is_free, None] / (total + row_count * floor)
    outlier_p_value = row_count * special.betainc((df - 1) / 2, 0.5, np.clip(1 - shares.max(axis=0), 0, 1))
    kurtosis = df**2 * (shares**2).mean(axis=0) - 3 * df / (df + 2)
    is_leptokurtic = max(design_kurtosis, 0) * kurtosis > _MAX_STATISTIC_KURTOSIS * row_count
    return np.asarray((outlier_p_value < _OUTLIER_P_VALUE) | is_leptokurtic)


def _compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Return Blom's normal scores of (n, k), scaled to match the central 80% of each column."""
    centre = np.median(values, axis=0)
    ranks = compute_average_ranks(np.round(values / np.abs(values).max(axis=0), 12))  # Equal values must tie.
    scores = special.ndtri((ranks - 0.375) / (len(values) + 0.25))
    distances, score_distances = np.abs(values - centre), np.abs(scores - np.median(scores, axis=0))
    is_central = np.abs(scores) < special.ndtri(0.9)
    is_central |= (score_distances * is_central).sum(axis=0) == 0
    scale = (distances * is_central).sum(axis=0) / np.maximum((score_distances * is_central).sum(axis=0), 1e-300)
    return np.asarray(centre + scale * scores)
