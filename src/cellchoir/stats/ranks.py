"""Rank tests on many columns at once. They need only `scipy.special`; `scipy.stats` takes a second to import."""

from typing import NamedTuple

import numpy as np
from scipy import special

from cellchoir.stats.multiple_testing import SIGNIFICANCE_LEVEL


def compute_average_ranks(values: np.ndarray) -> np.ndarray:
    """Rank each column of (n, k) from 1; ties share their mean rank."""
    ranks = np.empty(values.shape)
    for index, column in enumerate(values.T):
        ordered = np.sort(column)
        ranks[:, index] = (ordered.searchsorted(column, "left") + ordered.searchsorted(column, "right") + 1) / 2
    return ranks


def run_kruskal_wallis(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return H, corrected for ties, and its p-value for each column of (n, k). groups: (n,), codes with no gaps.

    H is n - 1 times the share of the ranks' variance that lies between groups. A constant column has H = 0.
    """
    centred = compute_average_ranks(values) - (len(values) + 1) / 2
    members = groups == np.arange(groups.max() + 1)[:, None]
    between = ((members @ centred) ** 2 / members.sum(axis=1)[:, None]).sum(axis=0)
    statistic = (len(values) - 1) * between / np.maximum((centred**2).sum(axis=0), 1e-300)
    return statistic, special.chdtrc(len(members) - 1, statistic)


class RankShift(NamedTuple):
    """The median difference between two groups, its 95% confidence limits and its p-value. Each array is (k,)."""

    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    p_value: np.ndarray


def estimate_rank_shift(values: np.ndarray, is_level: np.ndarray) -> RankShift:
    """Return Hodges and Lehmann's estimate of the rows `is_level` (n,) less the other rows, for each column of (n, k).

    The interval holds the shifts that the Kruskal-Wallis test of the two groups, which is Wilcoxon's rank-sum test in
    its normal approximation, does not reject. It is infinite if the groups are too small to reject any.
    """
    pair_count = int(is_level.sum() * (~is_level).sum())
    p_value = run_kruskal_wallis(values, is_level.astype(int))[1]
    ranks = compute_average_ranks(values)
    deviations = np.sqrt(pair_count / len(values) * ranks.var(axis=0, ddof=1))
    indices = np.ceil(pair_count / 2 - special.ndtri(1 - SIGNIFICANCE_LEVEL / 2) * deviations).astype(int) - 1
    results = np.empty((3, values.shape[1]))
    for column, (y, index) in enumerate(zip(values.T, indices, strict=True)):
        differences = np.subtract.outer(y[is_level], y[~is_level]).ravel()
        differences.sort()
        limits = differences[[index, -1 - index]] if index >= 0 else (-np.inf, np.inf)
        results[:, column] = differences[[(pair_count - 1) // 2, pair_count // 2]].mean(), *limits
    estimate, lower, upper = results
    # With ties a limit can be a shift of 0 that the test rejects. The interval is open there.
    is_rejected, tiny = p_value < SIGNIFICANCE_LEVEL, np.finfo(float).tiny
    is_higher = ranks[is_level].mean(axis=0) > (len(values) + 1) / 2
    lower[is_rejected & is_higher & (lower == 0)] = tiny
    upper[is_rejected & ~is_higher & (upper == 0)] = -tiny
    return RankShift(estimate, lower, upper, p_value)
