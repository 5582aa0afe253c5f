"""The hypergeometric test of overlap between sets."""

from typing import NamedTuple

import numpy as np
from scipy import special


class Overlaps(NamedTuple):
    """Each field is (n_first, n_second)."""

    overlap: np.ndarray
    expected: np.ndarray
    p_value: np.ndarray


def compute_overlap_tests(first: np.ndarray, second: np.ndarray) -> Overlaps:
    """Test whether sets overlap more than chance. Both are (n_genes, n_sets), true for members."""
    n = len(first)
    overlap = np.rint(first.T.astype(np.float32) @ second.astype(np.float32)).astype(np.int64)
    sizes, log_factorial = second.sum(axis=0)[:, None], special.gammaln(np.arange(n + 1) + 1)

    def compute_log_binomial(total: np.ndarray | int, chosen: np.ndarray) -> np.ndarray:
        inside = np.clip(chosen, 0, total)
        ways = log_factorial[total] - log_factorial[inside] - log_factorial[total - inside]
        return np.where(inside == chosen, ways, -np.inf)

    p_value = np.empty(overlap.shape)
    for row, size in enumerate(first.sum(axis=0)):
        shared = overlap[row][:, None] + np.arange(min(size, sizes.max(initial=0)) + 1)
        log_p = (
            compute_log_binomial(size, shared)
            + compute_log_binomial(n - size, sizes - shared)
            - compute_log_binomial(n, sizes)
        )
        p_value[row] = np.exp(log_p).sum(axis=1)
    return Overlaps(overlap, np.outer(first.sum(axis=0), sizes) / n, np.minimum(p_value, 1))
