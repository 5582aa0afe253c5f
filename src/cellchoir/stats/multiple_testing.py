"""False discovery rates."""

import numpy as np

MAX_FDR = 0.05
# Of a single test, and so of the confidence intervals.
SIGNIFICANCE_LEVEL = 0.05


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Adjust p-values by Benjamini-Hochberg along the last axis. NaN stays NaN and does not count as a test.

    Examples
    --------
    >>> adjust_p_values(np.array([0.01, np.nan, 0.04])).tolist()
    [0.02, nan, 0.04]
    """
    order = np.argsort(p_values, axis=-1)
    n_tests = np.sum(~np.isnan(p_values), axis=-1, keepdims=True)
    scaled = np.take_along_axis(p_values, order, axis=-1) * n_tests / np.arange(1, p_values.shape[-1] + 1)
    adjusted = np.empty_like(scaled)
    np.put_along_axis(adjusted, order, np.fmin.accumulate(scaled[..., ::-1], axis=-1)[..., ::-1], axis=-1)
    return np.asarray(np.minimum(adjusted, 1.0))
