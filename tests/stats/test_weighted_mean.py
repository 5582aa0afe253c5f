import numpy as np
import pytest
from scipy import stats

from cellchoir.stats.weighted_mean import compute_permutation_p_values, compute_weighted_mean_scores


@pytest.mark.parametrize("sign", [1, -1])
def test_the_long_tail_of_skewed_values_is_that_of_their_exact_sum(sign):
    """The sum of 10 exponential values is a gamma variable."""
    x = stats.expon.ppf((np.arange(5000) + 0.5) / 5000)[None]
    w = (np.abs(np.arange(5000) - 4450.5) < 5)[:, None] * 1.0
    p_value = compute_permutation_p_values(compute_weighted_mean_scores(sign * x, w), sign * x, w)
    assert p_value.item() == pytest.approx(2 * stats.gamma.sf((x @ w).item(), 10), rel=0.1)
