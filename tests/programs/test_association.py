import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import cellchoir as cc
from cellchoir.design.associations import compute_associations
from cellchoir.design.options import DesignOptions
from cellchoir.design.specification import Design


def build_tables(scores, **columns):
    index = [f"s{n}" for n in range(len(scores))]
    return pd.DataFrame(scores, index).add_prefix("Factor"), pd.DataFrame(columns, index)


def test_plain_tests_match_scipy_and_skip_missing_values_per_test():
    rng = np.random.default_rng(0)
    scores, samples = build_tables(
        rng.normal(size=(30, 2)), group=rng.choice(list("abc"), 30), age=rng.normal(50, 9, 30)
    )
    samples.iloc[:3, 0], samples.iloc[-5:, 1] = None, np.nan
    table = cc.associate(scores, ["group", "age"], metadata=samples[::-1])
    groups, numbers = table.iloc[1], table.iloc[3]
    kruskal = stats.kruskal(*(part for _, part in scores["Factor1"].groupby(samples["group"])))
    pearson = stats.pearsonr(samples["age"][:-5], scores["Factor1"][:-5])
    assert (groups["test"], groups["n"], numbers["test"], numbers["n"]) == ("kruskal-wallis", 27, "linear model", 25)
    np.testing.assert_allclose([groups["statistic"], groups["p_value"]], kruskal)
    np.testing.assert_allclose([numbers["effect"], numbers["p_value"]], pearson)
    np.testing.assert_allclose(table["p_adjusted"], stats.false_discovery_control(table["p_value"]))


def test_adjustment_matches_statsmodels_and_removes_a_confounder():
    rng = np.random.default_rng(1)
    age = rng.normal(size=80)
    scores, samples = build_tables(
        age + rng.normal(0, 0.5, 80), age=age, ill=np.where(age + rng.normal(size=80) > 0, "yes", "no")
    )
    assert cc.associate(scores, "ill", metadata=samples).loc[0, ["high_in", "low_in"]].tolist() == ["yes", "no"]
    assert cc.associate(scores, "ill", metadata=samples)["p_value"].item() < 1e-3
    adjusted = cc.associate(scores, "ill", adjust="age", metadata=samples)["p_value"].item()
    assert adjusted == pytest.approx(smf.ols("Factor0 ~ age + ill", scores.join(samples)).fit().pvalues["ill[T.yes]"])
    assert adjusted > 0.05


def test_random_donor_labels_are_significant_at_the_nominal_rate():
    rng = np.random.default_rng(2)
    donors = np.arange(40) // 4
    labels = {f"label{n}": rng.permutation(list("aaaaabbbbb"))[donors] for n in range(20)}
    scores, samples = build_tables(
        rng.normal(size=(10, 100))[donors] + 0.7 * rng.normal(size=(40, 100)), patient_id=donors, **labels
    )
    table = cc.associate(scores, list(labels), metadata=samples)
    assert set(table["donor"]) == {"patient_id"}
    assert 0.03 < (table["p_value"] < 0.05).mean() < 0.07
    assert (cc.associate(scores, list(labels), donor="none", metadata=samples)["p_value"] < 0.05).mean() > 0.15


def test_pairing_gains_power():
    rng = np.random.default_rng(3)
    donors, treated = np.arange(16) // 2, np.arange(16) % 2
    values = 2 * rng.normal(size=(8, 200))[donors] + rng.normal(0, 0.5, (16, 200)) + treated[:, None]
    scores, samples = build_tables(values, person=donors, treated=treated.astype(bool))
    paired, plain = (cc.associate(scores, "treated", donor=name, metadata=samples) for name in ("person", None))
    assert (paired["p_value"] < 0.05).mean() > 0.8
    assert (plain["p_value"] < 0.05).mean() < 0.2


@pytest.mark.parametrize(
    ("column", "values", "is_used"),
    [
        ("Donor", list("aabbccdd"), True),
        ("replicate", [f"patient_{n // 2}" for n in range(8)], True),
        ("donor", ["donor"] * 4 + ["failing"] * 4, False),
        ("donor", list("abcdefgh"), False),
        ("site", list("aabbccdd"), False),
    ],
)
def test_only_a_plain_donor_column_is_found(column, values, is_used):
    scores, samples = build_tables(np.arange(8.0), group=list("xy" * 4), **{column: values})
    assert cc.associate(scores, "group", metadata=samples)["donor"].item() == column * is_used


def test_the_planted_factors_go_with_their_covariates(planted, planted_model):
    table = planted_model.analyses["associations"]
    for covariate, program in (("condition", "Program1"), ("age", "Program2")):
        r = planted_model.scores.corrwith(planted.scores[program])
        best = table[table["covariate"] == covariate].nsmallest(1, "p_value").squeeze()
        assert best["factor"] == r.abs().idxmax()
        assert (best["high_in"] in ("disease", "high")) == (r[best["factor"]] > 0)
    shares = planted_model.analyses["covariate_variance"].query("covariate == 'condition'").set_index("view")
    np.testing.assert_allclose(shares["variance"], planted_model.variance[shares["factors"].iloc[0]], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": "Group"}, "Did you mean 'group'"),
        ({"covariates": "same"}, "too few values"),
        ({"covariates": "name"}, "another value in every sample"),
        ({"covariates": "group", "adjust": "copy"}, "they determine it"),
        ({"covariates": "group", "donor": "copy"}, "no group has a second donor"),
    ],
)
def test_mistakes_are_named(options, message):
    scores, samples = build_tables(
        np.arange(8.0), group=list("xy" * 4), copy=list("pq" * 4), same="a", name=list("abcdefgh")
    )
    with pytest.raises(cc.InputError, match=message):
        cc.associate(scores, **options, metadata=samples)


def test_a_cell_level_column_and_a_confounded_batch_are_refused(planted_model, planted_profiles):
    with pytest.raises(cc.InputError, match="'cell_type'"):
        cc.associate(planted_model, "cell_type")
    runs = planted_model.samples[["condition"]].astype("str").rename(columns={"condition": "run"})
    runs.iloc[0] = "disease"
    model = cc.fit_programs(cc.build_views(planted_profiles), batch="run", metadata=runs)
    with pytest.raises(cc.InputError, match="'run' is confounded with 'condition'"):
        cc.associate(model, "condition")
    assert set(cc.associate(model, "age")["adjusted_for"]) == {"run"}


def test_missing_values_saved_as_text_are_no_group():
    groups = ["nan", "<NA>", " ", "NA", *["None", "-"] * 4]
    scores, samples = build_tables(np.arange(12.0), group=groups)
    from_obs = compute_associations(scores, Design.from_samples(samples, DesignOptions(covariate="group")))
    for tests in (from_obs, cc.associate(scores, "group", metadata=samples)):
        assert tests[["n", "high_in", "low_in"]].to_numpy().tolist() == [[8, "-", "None"]]


def test_the_sample_and_cell_type_columns_as_terms(planted_model):
    assert set(cc.associate(planted_model, "condition", donor="sample", adjust=None)["donor"]) == {""}
    with pytest.raises(cc.InputError, match="'sample' has another value in every sample"):
        cc.associate(planted_model, "sample")
    with pytest.raises(cc.InputError, match="'cell_type' varies within a sample"):
        cc.associate(planted_model, "cell_type")


def test_the_summary_says_when_metadata_covers_few_samples(planted_profiles):
    metadata = pd.DataFrame({"diet": ["a", "b"] * 4}, planted_profiles.obs["sample"].astype("str").unique()[:8])
    model = cc.find_programs(
        planted_profiles, sample="sample", cell_type="cell_type", covariate="diet", metadata=metadata, n_factors=1
    )
    assert any(line.endswith("samples to test: diet on 8.") for line in model.findings())


def test_a_stray_word_does_not_turn_a_quantity_into_groups():
    scores, samples = build_tables(np.arange(8.0), age=[*"3344567", ">89"], stage=[*"112233", "none", "none"])
    with pytest.raises(cc.InputError, match="'age' holds numbers, but also '>89'"):
        cc.associate(scores, "age", metadata=samples)
    assert cc.associate(scores, "stage", metadata=samples)["term_kind"].item() == "groups"
