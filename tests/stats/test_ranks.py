import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cellchoir.stats.multiple_testing import adjust_p_values
from cellchoir.stats.overlap import compute_overlap_tests
from cellchoir.stats.ranks import run_kruskal_wallis


@given(st.integers(0, 1000), st.integers(2, 4))
def test_kruskal_wallis_matches_scipy_with_ties(seed, n_groups):
    values, groups = np.random.default_rng(seed).integers(8, size=(20, 3)).astype(float), np.arange(20) % n_groups
    expected = stats.kruskal(*(values[groups == group] for group in range(n_groups)))
    np.testing.assert_allclose(run_kruskal_wallis(values, groups), [expected.statistic, expected.pvalue], atol=1e-7)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_benjamini_hochberg_matches_scipy_and_skips_missing(p_values):
    adjusted = adjust_p_values(np.array([np.nan, *p_values]))
    assert np.isnan(adjusted[0])
    np.testing.assert_allclose(adjusted[1:], stats.false_discovery_control(p_values), atol=1e-12)


@given(st.integers(0, 1000))
def test_overlaps_match_the_hypergeometric_distribution(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.random((60, 3)) < [0, 0.2, 0.9], rng.random((60, 4)) < [0.05, 0.3, 0.8, 1]
    result = compute_overlap_tests(first, second)
    shared = (first[:, :, None] & second[:, None]).sum(axis=0)
    np.testing.assert_array_equal(result.overlap, shared)
    np.testing.assert_allclose(result.p_value, stats.hypergeom.sf(shared - 1, 60, first.sum(0)[:, None], second.sum(0)))
    np.testing.assert_allclose(result.expected, np.outer(first.mean(axis=0), second.sum(axis=0)))
