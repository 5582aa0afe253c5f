import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cellchoir as cc


def build_tables(values, **columns):
    return pd.DataFrame(values).rename(index=str, columns=str), pd.DataFrame(columns).rename(index=str)


def assert_nominal_rates(p_values):
    for level in (0.05, 0.005):
        lower, upper = stats.binom.interval(0.999, len(p_values), level)
        assert lower <= (p_values < level).sum() <= upper


@pytest.mark.parametrize("samples_per_donor", [1, 3])
def test_an_outlier_against_a_lognormal_covariate_keeps_the_level(samples_per_donor):
    rng, donors = np.random.default_rng(0), np.arange(30).repeat(samples_per_donor)
    values = (rng.normal(size=(30, 2000))[donors] + rng.normal(size=(len(donors), 2000))) / 2**0.5
    values[rng.integers(len(donors), size=2000), np.arange(2000)] = 12
    scores, samples = build_tables(values, donor=donors, crp=rng.lognormal(size=30)[donors])
    assert (stats.pearsonr(values.T, samples["crp"].to_numpy(), axis=1).pvalue < 0.005).mean() > 0.015
    assert_nominal_rates(cc.associate(scores, "crp", metadata=samples)["p_value"])


def test_clean_scores_keep_the_power_of_the_parametric_test():
    rng = np.random.default_rng(1)
    covariate = rng.lognormal(size=40)
    scores, samples = build_tables(rng.normal(size=(40, 1000)) + 0.4 * stats.zscore(covariate)[:, None], crp=covariate)
    parametric = stats.pearsonr(scores.T, covariate, axis=1).pvalue
    assert (cc.associate(scores, "crp", metadata=samples)["p_value"] < 0.05).mean() > 0.9 * (parametric < 0.05).mean()


def test_a_large_effect_in_a_small_group_is_estimated_without_shrinkage():
    is_case = np.arange(50) < 5
    scores, samples = build_tables(np.random.default_rng(2).normal(size=(50, 100)) + 8 * is_case[:, None], case=is_case)
    estimates = cc.associate(scores, "case", metadata=samples, table="coefficients")["estimate"]
    assert estimates.median() == pytest.approx(8, abs=0.2)


def test_slopes_that_vary_by_donor_do_not_become_an_interaction():
    rng, donors, day = np.random.default_rng(3), np.arange(20).repeat(6), np.tile(np.arange(6.0) * 7, 20)
    values = rng.normal(size=(120, 1000)) + rng.normal(0, 0.1, (20, 1000))[donors] * day[:, None]
    scores, samples = build_tables(values, donor=donors, day=day, arm=np.where(donors % 2, "a", "b"))
    tests = cc.associate(scores, formula="arm * day", metadata=samples).query("covariate == 'arm:day'")
    assert_nominal_rates(tests["p_value"])
    # In a balanced design the robust test is the t-test of the donors' own slopes.
    slopes = np.einsum("dtk,t->dk", values.reshape(20, 6, -1), day[:6] - day.mean())
    is_robust = ((tests["test"] == "cluster-robust model") & ~tests["normal_scores"]).to_numpy()
    assert is_robust.mean() > 0.95
    np.testing.assert_allclose(
        tests["p_value"][is_robust], stats.ttest_ind(slopes[::2], slopes[1::2]).pvalue[is_robust]
    )


def test_serial_correlation_does_not_become_an_effect_of_visit():
    rng, donors = np.random.default_rng(4), np.arange(40).repeat(8)
    values = rng.normal(size=(40, 8, 1000)).cumsum(axis=1).reshape(320, -1)
    scores, samples = build_tables(values, donor=donors, visit=[*"abcdefgh"] * 40)
    assert 0.03 < (cc.associate(scores, "visit", metadata=samples)["p_value"] < 0.05).mean() < 0.075


@pytest.mark.parametrize("type_count", [4, 12])
def test_one_expanding_cell_type_is_the_only_one_reported(type_count):
    rng, is_case, found = np.random.default_rng(5), np.arange(40) % 2 == 1, []
    for _ in range(5):
        shares = rng.lognormal(0, 0.15, (40, type_count))
        shares[is_case, 0] *= 8
        counts, samples = build_tables(rng.multinomial(5000, shares / shares.sum(axis=1, keepdims=True)), case=is_case)
        found.append(cc.associate(counts, "case", metadata=samples, composition=True)["p_adjusted"] < 0.05)
    assert np.all(np.array(found)[:, 0])
    assert np.array(found)[:, 1:].mean() < 0.1
    estimates = cc.associate(counts, "case", metadata=samples, composition=True, table="coefficients")["estimate"]
    assert estimates[0] == pytest.approx(np.log(8), abs=0.15)


def test_real_compositions_take_a_trend_and_an_interaction(public_data):
    def read_tables(name):
        paths = (
            public_data / "atlas/scecoda_compositions" / f"{name}_{part}.tsv" for part in ("cell_counts", "samples")
        )
        return [pd.read_table(path, index_col=0) for path in paths]

    counts, samples = read_tables("stephenson")
    order = "severity=Healthy,Asymptomatic,Mild,Moderate,Severe,Critical"
    tests = cc.associate(counts, ordinal=order, metadata=samples, composition=True).query("p_adjusted < 0.05")
    assert 0 < len(tests) < counts.shape[1] / 2
    assert set(tests.loc[tests["factor"].str.startswith("Plasma"), "high_in"]) == {"Critical"}
    counts, samples = read_tables("gongsharma")
    tests = cc.associate(counts, formula="cmv * visit", metadata=samples[["donor", "cmv", "visit"]], composition=True)
    assert tests.groupby("covariate", sort=False)["p_value"].count().to_dict() == {
        "cmv": 69,
        "visit": 69,
        "cmv:visit": 69,
    }
