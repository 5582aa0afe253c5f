import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.meta_analysis import combine_effects, effectsize_smd

import cellchoir as cc
from cellchoir.design.contrasts import analyze_contrasts
from cellchoir.design.options import DesignOptions
from cellchoir.design.specification import Design
from cellchoir.stats.meta_analysis import combine_random_effects

RNG = np.random.default_rng


def run_contrasts(values, samples, covariate, *, adjust=()):
    samples = samples.rename(index=str)
    design = Design.from_samples(samples, DesignOptions(covariate=covariate, adjust=adjust))
    studies = samples.get("study", pd.Series("all", samples.index))
    tables = analyze_contrasts(pd.DataFrame(values).rename(index=str, columns=str), design, studies, standardize=True)
    return tables.associations, tables.dropped


def test_combined_effects_match_hartung_knapp_in_statsmodels():
    effects, errors = np.array([0.1, 0.9, 0.4, -0.3]), np.array([0.2, 0.3, 0.1, 0.25])
    expected = combine_effects(effects, errors**2, method_re="dl", use_t=True)
    found = combine_random_effects(np.append(effects, np.nan), np.append(errors, np.nan))
    assert (found.effect, found.lower, found.upper, found.heterogeneity) == pytest.approx(
        (expected.mean_effect_re, *expected.conf_int()[3], expected.i2)
    )


def test_identical_null_studies_do_not_combine_into_a_finding():
    assert combine_random_effects(np.array([0.1, 0.1]), np.array([0.3, 0.3])).p_value > 0.5


def test_effects_and_p_values_match_the_textbook():
    y = RNG(0).normal(size=12)
    samples = pd.DataFrame({"group": ["control", "case"] * 6, "age": RNG(1).normal(size=12)})
    group, age = (row for _, row in run_contrasts(y, samples, ["group", "age"])[0].iterrows())
    case, control = y[1::2], y[::2]
    g, _ = effectsize_smd(case.mean(), case.std(ddof=1), 6, control.mean(), control.std(ddof=1), 6)
    assert group[["effect", "auroc"]].tolist() == pytest.approx([g, (case[:, None] > control).mean()])
    assert group["p_value"] == pytest.approx(stats.ttest_ind(case, control).pvalue)
    t = stats.ttest_ind(case, control).statistic
    assert stats.nct.cdf(t, 10, group[["lower", "upper"]].astype(float) * 3**0.5) == pytest.approx([0.975, 0.025])
    r = stats.pearsonr(samples["age"], y)
    assert age[["effect", "p_value"]].tolist() == pytest.approx(list(r))
    assert age[["lower", "upper"]].tolist() == pytest.approx(list(r.confidence_interval()), abs=0.06)


@pytest.mark.parametrize("covariate", ["group", "age"])
def test_intervals_and_associations_agree_with_the_p_values(covariate):
    rng = RNG(0)
    samples = pd.DataFrame({"group": [*"aaab"] * 5, "age": rng.lognormal(size=20)}).rename(index=str)
    values = pd.DataFrame(rng.standard_t(2, (20, 300))).rename(index=str, columns=str)
    tests, _ = run_contrasts(values, samples, covariate)
    assert 0 < tests["normal_scores"].mean() < 1
    assert (tests["p_value"] < 0.05).equals(tests["lower"] * tests["upper"] > 0)
    np.testing.assert_allclose(tests["p_value"], cc.associate(values, covariate, metadata=samples)["p_value"])


def test_every_kind_of_term_is_tested_in_each_study_and_combined():
    rng = RNG(0)
    samples = pd.DataFrame({"group": [*"aabb"] * 30, "day": rng.uniform(0, 9, 120), "study": [*"xyz"] * 40})
    samples = samples.assign(time=rng.exponential(size=120), event=1).rename(index=str)
    values = pd.DataFrame({"score": np.sin(samples["day"] / 2) - np.log(samples["time"]) / 3 + rng.normal(0, 0.3, 120)})
    options = DesignOptions(formula="group * day + bs(day, df=4)", survival="time,event")
    design = Design.from_samples(samples, options)
    tests = analyze_contrasts(values, design, samples["study"], standardize=True).associations
    assert tests.groupby("covariate").size().eq(4).all()
    combined = tests[tests["study"] == "combined"].set_index("covariate")
    assert combined.loc["bs(day, df=4)", "p_value"] < 1e-6
    assert combined.loc["time", "effect"] > 0.3
    assert combined.loc["group:day", "lower"] < 0 < combined.loc["group:day", "upper"]


def test_a_combined_effect_is_confounded_only_if_the_clean_studies_do_not_show_it():
    samples = pd.DataFrame({"group": [*"ab"] * 40, "study": np.repeat([*"wxyz"], 20)})
    values = RNG(0).normal(0, 0.5, 80) + (samples["group"] == "b")
    for confounded_studies, expected in (("w", ""), ("wxyz", "batch")):
        batches = samples["group"].where(samples["study"].isin([*confounded_studies]), "none")
        tests = run_contrasts(values, samples.assign(batch=batches), "group")[0].set_index("study")
        assert tests.loc[["w", "combined"], "confounded_with"].tolist() == ["batch", expected]


def test_many_samples_of_few_donors_neither_inflate_the_combined_test_nor_contradict_the_interval():
    donor = np.arange(8).repeat(3)
    samples = pd.DataFrame({"donor": donor, "group": np.where(donor % 2, "a", "b"), "study": (donor // 4).astype(str)})
    tests, _ = run_contrasts(RNG(0).normal(0, 2, (8, 400))[donor] + RNG(1).normal(size=(24, 400)), samples, "group")
    assert (tests.query("study == 'combined'")["p_value"] < 0.005).mean() <= 0.01
    assert (tests["p_value"] < 0.05).equals(tests["lower"] * tests["upper"] > 0)


def test_paired_samples_get_the_paired_test():
    y = RNG(0).normal(size=12) + np.repeat(RNG(1).normal(0, 3, 6), 2)
    samples = pd.DataFrame({"group": ["a", "b"] * 6, "donor": np.repeat(list("uvwxyz"), 2)})
    assert run_contrasts(y, samples, "group")[0]["p_value"][0] == pytest.approx(
        stats.ttest_rel(y[::2], y[1::2]).pvalue, 1e-3
    )


@pytest.mark.parametrize("per_donor", [1, 3])
def test_null_effects_are_found_at_the_nominal_rate(per_donor):
    donor, n_columns = np.arange(36).repeat(per_donor), 400
    samples = pd.DataFrame({"donor": donor, "group": np.where(donor % 2, "a", "b"), "study": (donor // 12).astype(str)})
    values = RNG(0).normal(size=(36, n_columns))[donor] + RNG(1).normal(0, 0.5, (len(donor), n_columns))
    tests, _ = run_contrasts(values, samples, "group")
    rates = (tests["p_value"] < 0.05).groupby(tests["study"]).mean()
    assert rates.pop("combined") < 0.05  # Conservative where the studies have one true effect.
    assert rates.between(0.02, 0.085).all()


def test_gaps_constants_and_lone_groups_give_finite_tests_or_a_record():
    samples = pd.DataFrame({"group": [*"aaabbb", *"aaaa"], "study": ["x"] * 6 + ["y"] * 4})
    values = np.column_stack([np.ones(10), [0, 0, 0, 1, 1, 1, 0, 0, 0, 0], [np.nan, *range(9)]])
    tests, dropped = run_contrasts(values, samples, "group")
    assert np.isfinite(tests[["effect", "p_value", "lower", "upper"]]).all(axis=None)
    assert tests["n"].tolist() == [6, 6, 5]
    assert tests["p_value"][0] == pytest.approx(1, abs=1e-5)
    assert [(record.name, record.view) for record in dropped] == [("group: b vs a", "y")]
