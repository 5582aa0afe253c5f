import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cellchoir as cc

UNEQUAL = "unequal-variance model"


def simulate_groups(sizes, *, spread, repeats=1, response_count=1500):
    """The first group has `spread` times the standard deviation of the others. No mean differs."""
    groups, rng = np.repeat(list("abc")[: len(sizes)], sizes), np.random.default_rng(0)
    noise = rng.normal(size=(len(groups), response_count)) * np.where(groups == "a", spread, 1)[:, None]
    donors = np.arange(len(groups)).repeat(repeats)
    samples = pd.DataFrame({"group": groups[donors], "donor": donors}).rename(index=str)
    noise = noise[donors] + 0.2 * rng.normal(size=(len(donors), response_count))
    return pd.DataFrame(noise, samples.index), samples


@pytest.mark.parametrize("repeats", [1, 2])
def test_two_groups_get_welchs_test_of_the_donor_means(repeats):
    values, samples = simulate_groups((15, 45), spread=2, repeats=repeats, response_count=100)
    tests, coefficients = (
        cc.associate(values, "group", metadata=samples, table=table) for table in ("associations", "coefficients")
    )
    means = values.groupby(samples["donor"]).mean().to_numpy()
    expected = stats.ttest_ind(means[15:], means[:15], equal_var=False)
    is_welch = (tests["test"] == UNEQUAL) & ~tests["normal_scores"]
    assert is_welch.sum() > 10
    np.testing.assert_allclose(tests["p_value"][is_welch], expected.pvalue[is_welch])
    np.testing.assert_allclose(coefficients["lower"][is_welch], expected.confidence_interval().low[is_welch])


@pytest.mark.parametrize(("sizes", "repeats"), [((20, 100), 1), ((20, 60), 2), ((20, 50, 80), 1)])
@pytest.mark.parametrize("keyword", ["covariates", "formula"])
def test_a_small_variable_group_keeps_the_nominal_rate(sizes, repeats, keyword):
    values, samples = simulate_groups(sizes, spread=3, repeats=repeats)
    rate = (cc.associate(values, metadata=samples, **{keyword: "group"})["p_value"] < 0.05).mean()
    assert 0.03 < rate < 0.075


@pytest.mark.parametrize(("sizes", "spread"), [((20, 20), 3), ((10, 40), 1), ((10, 40), 0.3)])
def test_other_designs_keep_their_test(sizes, spread):
    values, samples = simulate_groups(sizes, spread=spread)
    assert (cc.associate(values, "group", metadata=samples)["test"] == UNEQUAL).mean() < 0.025
