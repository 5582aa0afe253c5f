"""A two-part test of single-cell expression: how often a gene is detected, and how strongly where it is."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, xlogy

_PRIOR_DF = 4  # What the variance pooled over genes is worth. A gene whose counts are all 1 has none of its own.


class DetectionStatistics(NamedTuple):
    """The sufficient statistics of groups of cells, with v the log expression of a cell that has the gene."""

    n_cells: np.ndarray  # (n_groups, 1)
    n_detected: np.ndarray  # (n_groups, n_genes)
    sums: np.ndarray  # (n_groups, n_genes): the sum of v.
    squares: np.ndarray  # (n_groups, n_genes): the sum of v^2.


def compute_hurdle_p_values(groups: DetectionStatistics) -> np.ndarray:
    """Test each group against all others together, and return p-values as (n_groups, n_genes).

    Detection is binomial and v is normal. The statistic is the sum of the two likelihood ratios, with two degrees of
    freedom, or one where a part says nothing: the gene is in every cell, or absent from one side.
    """
    whole = DetectionStatistics(*(part.sum(axis=0, keepdims=True) for part in groups))
    rest = DetectionStatistics(*(total - part for total, part in zip(whole, groups, strict=True)))
    detection = 2 * (
        _compute_binomial_log_likelihood(groups)
        + _compute_binomial_log_likelihood(rest)
        - _compute_binomial_log_likelihood(whole)
    )

    within, residual_df = (
        _compute_sum_of_squares(groups) + _compute_sum_of_squares(rest),
        np.maximum(whole.n_detected - 2, 0),
    )
    pooled = within.sum(axis=1, keepdims=True) / max(residual_df.sum(), 1)
    prior = _PRIOR_DF * pooled + 1e-6
    level = (residual_df + _PRIOR_DF) * np.log((_compute_sum_of_squares(whole) + prior) / (within + prior))

    has_level = (groups.n_detected > 0) & (rest.n_detected > 0)
    df = 1 + (has_level & (whole.n_detected < whole.n_cells))
    return np.asarray(chdtrc(df, np.maximum(detection + level, 0)))


def _compute_binomial_log_likelihood(cells: DetectionStatistics) -> np.ndarray:
    n, k = cells.n_cells, cells.n_detected
    return np.asarray(xlogy(k, k) + xlogy(n - k, n - k) - xlogy(n, n))


def _compute_sum_of_squares(cells: DetectionStatistics) -> np.ndarray:
    return np.asarray(np.maximum(cells.squares - cells.sums**2 / np.maximum(cells.n_detected, 1), 0))
