import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from cellchoir.stats.linear_model import find_independent_columns, run_linear_test
from cellchoir.stats.mixed_model import run_mixed_test


def add_intercept(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def test_linear_test_matches_statsmodels():
    rng = np.random.default_rng(0)
    design, y = add_intercept(rng.normal(size=(25, 4))), rng.normal(size=(25, 3))
    result = run_linear_test(y, design, 2)
    for k in range(3):
        full, reduced = sm.OLS(y[:, k], design).fit(), sm.OLS(y[:, k], design[:, :-2]).fit()
        np.testing.assert_allclose([result.f_statistic[k], result.p_value[k]], full.compare_f_test(reduced)[:2])
        np.testing.assert_allclose(result.estimates[:, k], full.params[-2:])
        np.testing.assert_allclose(np.transpose(result.confidence_limits)[k], full.conf_int()[-2:])
        assert result.share[k] == pytest.approx(1 - full.ssr / reduced.ssr)


def test_equal_clusters_give_the_exact_tests():
    y = np.random.default_rng(1).normal(size=(16, 20))
    donors = np.arange(16) // 2
    paired = run_mixed_test(y, add_intercept(np.arange(16) % 2), 1, donors)
    np.testing.assert_allclose(paired.p_value, stats.ttest_rel(y[::2], y[1::2]).pvalue, rtol=1e-3)
    means = (y[::2] + y[1::2]) / 2
    groups = np.array([0, 0, 0, 1, 1, 1, 2, 2])
    between = run_mixed_test(y, add_intercept(groups[donors] == 1, groups[donors] == 2), 2, donors)
    np.testing.assert_allclose(
        between.p_value, stats.f_oneway(*(means[groups == g] for g in range(3))).pvalue, rtol=1e-3
    )


@pytest.mark.parametrize("donor_sd", [0.5, 2.0])
def test_unequal_clusters_keep_the_nominal_rate(donor_sd):
    rng = np.random.default_rng(2)
    donors = np.repeat(np.arange(12), rng.integers(1, 7, 12))
    y = donor_sd * rng.normal(size=(12, 1500))[donors] + rng.normal(size=(len(donors), 1500))
    assert 0.03 < np.mean(run_mixed_test(y, add_intercept(donors % 2), 1, donors).p_value < 0.05) < 0.07


def test_a_donor_for_each_group_cannot_be_tested():
    donors = np.arange(8) // 4
    assert run_mixed_test(np.arange(8.0)[:, None], add_intercept(donors), 1, donors) is None


def test_constant_and_exact_responses_stay_finite():
    x, donors = np.arange(8.0) % 2, np.arange(8) // 2
    y = np.column_stack([np.zeros(8), np.full(8, 3.0), x, donors])
    for result in (run_linear_test(y, add_intercept(x), 1), run_mixed_test(y, add_intercept(x), 1, donors)):
        assert np.all(result.p_value[[0, 1, 3]] > 0.9)
        assert result.p_value[2] < 1e-9


def test_dependent_columns_are_found_in_order():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    assert find_independent_columns(np.column_stack([a, 0 * a, b, a - 2 * b, a * b])).tolist() == [
        True,
        False,
        True,
        False,
        True,
    ]
