from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import cellchoir as cc
from cellchoir.design.associations import analyze_associations
from cellchoir.design.options import DesignOptions
from cellchoir.design.specification import Design

ORACLES = Path(__file__).parents[1] / "stats" / "r_oracle"
INTERVAL = ["estimate", "lower", "upper"]


def read_oracle(name):
    return pd.read_table(ORACLES / f"{name}.tsv").rename(index=str)


def run_associate(samples, covariates=(), **options):
    return cc.associate(samples[["y"]], covariates, metadata=samples.drop(columns="y"), **options)


@pytest.fixture
def samples():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"stage": ["mild", "healthy", "severe"] * 12, "day": rng.uniform(1, 20, 36)})
    table["code"] = table["stage"].map({"healthy": 0, "mild": 1, "severe": 2})
    return table.assign(y=table["code"] + rng.normal(size=36), sex=rng.choice([*"FM"], 36)).rename(index=str)


@pytest.mark.parametrize(
    "formula", ["condition * day + age", "stage * day", "condition * bs(day, df=4)", "stage + dose"]
)
def test_mixed_model_terms_match_pbkrtest(formula):
    expected = read_oracle("mixed_model_tests").query("formula == @formula").set_index("term")
    tests = run_associate(read_oracle("mixed_model_data"), formula=formula).set_index("covariate").loc[expected.index]
    f_statistic = tests["statistic"] ** np.where(tests["term_kind"].isin(["quantity", "codes"]), 2, 1)
    assert set(tests["test"]) == {"mixed model"}
    np.testing.assert_allclose(np.transpose([f_statistic, tests["df"], tests["p_value"]]), expected.iloc[:, 1:], 1e-5)


def test_coefficients_of_the_full_model_match_lme4():
    found = run_associate(read_oracle("mixed_model_data"), formula="condition * day + age", table="coefficients")
    terms = ["condition: b vs a at day = 0", "day at condition = a", "age", "condition:day: b vs a"]
    expected = read_oracle("mixed_model_coefficients")[INTERVAL]
    np.testing.assert_allclose(found.set_index("term").loc[terms, INTERVAL], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "adjust", "study"),
    [("plain", (), None), ("adjusted", ["age", "study"], None), ("stratified", "age", "study")],
)
@pytest.mark.parametrize("samples_per_donor", [1, 2])
def test_cox_regression_matches_r(name, adjust, study, samples_per_donor):
    data = read_oracle("cox_data")
    data = data.loc[data.index.repeat(samples_per_donor)].reset_index(names="donor").rename(index=str)
    design = Design.from_samples(data, DesignOptions(survival="time,event", adjust=adjust), study=study)
    found = analyze_associations(data[["y"]], design).coefficients
    expected = read_oracle("cox_tests").query("name == @name")
    np.testing.assert_allclose(found[[*INTERVAL, "p_value"]], expected[[*INTERVAL, "p_value"]], rtol=1e-4)


@pytest.mark.parametrize("codes", [(1, 2), (False, True), ("Alive", "Dead"), ("0:LIVING", "1:DECEASED")])
def test_event_codings_are_equivalent(codes):
    data = read_oracle("cox_data")
    tests = run_associate(data.assign(event=data["event"].map(dict(enumerate(codes)))), survival=("time", "event"))
    assert tests[["covariate", "high_in"]].to_numpy().tolist() == [["time", "short"]]
    assert tests["p_value"].item() == pytest.approx(read_oracle("cox_tests")["p_value"].iloc[0], rel=1e-4)


def test_all_pairs_are_contrasted_from_the_reference_level(samples):
    default = run_associate(samples, "stage", table="coefficients")
    assert default["term"].tolist() == ["stage: mild vs healthy", "stage: severe vs healthy", "stage: severe vs mild"]
    chosen = run_associate(samples, formula="stage", reference_level="stage=severe", table="coefficients")
    expected = smf.ols("y ~ C(stage, Treatment('severe'))", samples).fit()
    rows = ["stage: healthy vs severe", "stage: mild vs severe"]
    np.testing.assert_allclose(
        chosen.set_index("term").loc[rows, INTERVAL], np.column_stack([expected.params, expected.conf_int()])[1:]
    )


def test_an_ordinal_column_gets_the_trend_test_with_or_without_the_option(samples):
    levels = ["healthy", "mild", "severe"]
    ordered = samples.assign(stage=pd.Categorical(samples["stage"], levels, ordered=True))
    for tests in (run_associate(samples, ordinal={"stage": levels}), run_associate(ordered, "stage")):
        assert tests[["term_kind", "high_in", "low_in"]].to_numpy().tolist() == [["trend", "severe", "healthy"]]
        assert tests["p_value"].item() == pytest.approx(stats.pearsonr(samples["code"], samples["y"]).pvalue)
    assert run_associate(ordered, categorical="stage")["term_kind"].item() == "groups"


def test_integer_codes_are_reported_and_adjusted_for_as_groups(samples, caplog):
    assert run_associate(samples, "code")["term_kind"].item() == "codes"
    assert "--categorical code" in caplog.text
    expected = run_associate(samples, "stage")["p_value"].item()
    assert run_associate(samples, categorical="code")["p_value"].item() == pytest.approx(expected)
    by_code, by_name = (run_associate(samples, "day", adjust=name)["p_value"].item() for name in ("code", "stage"))
    assert by_code == pytest.approx(by_name)


@pytest.mark.parametrize(
    ("formula", "full", "reduced"),
    [
        ("stage * sex", "stage * sex", "stage + sex"),
        ("stage + stage:day", "stage * day", "stage"),
        ("~ sex + C(code)", "sex + stage", "sex"),
        ("sex + C(stage, Treatment('mild'))", "sex + stage", "sex"),
        ("sex + np.log(day)", "sex + np.log(day)", "sex"),
        ("day + I(day ** 2)", "day + I(day ** 2)", "day"),
        ("sex + ns(day, 3)", "sex + cr(day, df=3, constraints='center')", "sex"),
        ("sex + poly(`visit day`, 2)", "sex + day + I(day ** 2)", "sex"),
    ],
)
def test_the_last_term_matches_nested_models_in_statsmodels(samples, formula, full, reduced):
    full, reduced = (smf.ols(f"y ~ {terms}", samples).fit() for terms in (full, reduced))
    tests = run_associate(samples.assign(**{"visit day": samples["day"]}), formula=formula)
    assert tests["p_value"].iloc[-1] == pytest.approx(full.compare_f_test(reduced)[1])


def test_an_interaction_with_an_empty_cell_has_only_its_estimable_contrasts(samples):
    kept = samples[(samples["stage"] != "severe") | (samples["sex"] == "F")]
    terms = run_associate(kept, formula="stage * sex", table="coefficients")["term"]
    assert terms[terms.str.startswith("stage:sex")].tolist() == ["stage:sex: mild:M vs healthy:F"]


def test_no_finding_rests_on_a_group_of_one(samples, caplog):
    samples.loc["0", ["stage", "y"]] = "critical", 50
    tests = run_associate(samples, "stage")
    assert tests[["n", "high_in"]].to_numpy().tolist() == [[35, "severe"]]
    for lone in (samples["stage"] == "critical", (samples["stage"] == "critical").astype(int)):
        assert run_associate(samples.assign(lone=lone), "lone")["p_value"].isna().all()
    assert "group of one: lone" in caplog.text


def test_sample_order_does_not_matter():
    data = read_oracle("mixed_model_data")
    data.loc["7", "y"] = 30
    tests = [run_associate(own, formula="stage * day") for own in (data, data.sample(frac=1, random_state=0))]
    assert tests[0]["normal_scores"].all()
    pd.testing.assert_frame_equal(*tests)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "stage * dy"}, "Did you mean 'day'"),
        ({"formula": "bs(dy, df=4)"}, "Did you mean 'day'"),
        ({"formula": "stage +* day"}, "cannot be parsed"),
        ({"formula": "y ~ stage"}, "only the part after"),
        ({"formula": "stage + (1 | donor)"}, "fixed effects only"),
        ({"formula": "1"}, "no term to test"),
        ({"formula": "log(code)"}, "infinite or undefined for 12 samples"),
        ({"formula": "unknown(day)"}, "cannot be evaluated"),
        ({"ordinal": "stage=mild,severe"}, "'healthy', which ordinal does not list"),
        ({"ordinal": "stage"}, "expected COL=LOW,MID,HIGH"),
        ({"covariates": "stage", "reference_level": "stage=well"}, "has the levels"),
        ({"covariates": "stage", "reference_level": "stag=mild"}, "Did you mean 'stage'"),
        ({"survival": "day"}, "expected two columns"),
        ({"survival": "day,stage"}, "expected 1 or true for an event"),
        ({"survival": "sex,day"}, "expected non-negative numbers"),
        ({"covariates": "stage", "table": "tests"}, "expected one of"),
    ],
)
def test_invalid_designs_are_refused(samples, options, message):
    with pytest.raises(cc.InputError, match=message):
        run_associate(samples, **options)


@pytest.mark.parametrize("name", ["percent.mt", "a|b", "IL-6 (pg/ml)", "exit(1)"])
def test_a_function_takes_a_column_of_any_name(samples, name):
    reference = name if name == "percent.mt" else f"`{name}`"
    tests = run_associate(samples.rename(columns={"day": name}), formula=f"sex + bs({reference}, df=4)")
    np.testing.assert_allclose(tests["p_value"], run_associate(samples, formula="sex + bs(day, df=4)")["p_value"])


def test_a_name_with_spaces_outside_backticks_gets_a_hint(samples):
    with pytest.raises(cc.InputError, match="backticks"):
        run_associate(samples.rename(columns={"day": "study day"}), formula="study day * sex")


def test_large_integer_levels_keep_their_names_as_floats(samples):
    options = {"reference_level": {"code": 20200102}, "table": "coefficients"}
    tests = run_associate(samples.assign(code=samples["code"] + 20200101.0), "code", **options)
    assert tests["term"][0] == "code: 20200101 vs 20200102"


def test_comparing_studies_takes_the_design_keywords():
    truth, rng = cc.simulate.simulate_views(n_studies=2, n_genes=60), np.random.default_rng(0)
    model = cc.fit_programs(truth.views, n_factors=2, study="study", metadata=truth.studies.to_frame("study"))
    columns = {"time": rng.exponential(size=40), "event": 1, "dose": np.resize([*"abc"], 40), "code": [1, 2, 3, 4] * 10}
    options = {"formula": "dose + code", "ordinal": "dose=c,b,a", "categorical": "code", "survival": "time,event"}
    options["metadata"] = pd.DataFrame(columns, model.scores.index)
    study = truth.studies.iloc[0]
    tests = cc.compare_studies(model, **options).associations.query("study == @study and fit == 'joint'")
    expected = cc.associate(model.scores[model.studies == study], **options)
    assert tests["term_kind"].unique().tolist() == ["trend", "groups", "survival"]
    np.testing.assert_allclose(tests["p_value"], expected["p_value"])
