import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import cellchoir as cc
from cellchoir.design.associations import analyze_associations
from cellchoir.design.baselines import compute_baselines
from cellchoir.design.metadata import join_metadata
from cellchoir.design.options import DesignOptions
from cellchoir.design.roles import assign_role
from cellchoir.design.specification import Design
from cellchoir.design.summary import (
    describe_associations,
    describe_caveats,
    describe_unmatched_samples,
    is_plain_finding,
)


@pytest.fixture
def cohort():
    """Age and condition are correlated; one score follows each."""
    rng = np.random.default_rng(0)
    age = rng.normal(size=80)
    is_case = age + rng.normal(size=80) > 0
    samples = pd.DataFrame({"age": age, "condition": np.where(is_case, "case", "control"), "lane": [1, 2, 3, 4] * 20})
    scores = pd.DataFrame({"of_age": age, "of_condition": 2 * is_case}) + rng.normal(0, 0.5, (80, 2))
    return scores.rename(index=str), samples.rename(index=str)


def test_only_the_association_that_a_column_accounts_for_is_confounded(cohort):
    scores, samples = cohort
    tests = cc.associate(scores, "condition", metadata=samples)
    assert tests["confounded_with"].tolist() == ["age", ""]
    assert is_plain_finding(tests).tolist() == [False, True]
    assert "adjusted for age (assumed a demographic confounder)" in describe_caveats(tests.iloc[0])
    adjusted = cc.associate(scores, "condition", metadata=samples, table="confounders").set_index("factor")
    expected = smf.ols("of_age ~ condition + age", scores.join(samples)).fit()
    assert adjusted.loc["of_age", "p_value"] == pytest.approx(expected.pvalues.iloc[1])
    assert adjusted.loc["of_age", "estimate"] == pytest.approx(-expected.params.iloc[1])


def test_an_association_that_loses_most_of_its_estimate_is_confounded(cohort):
    """Adjusted for age, both keep an effect. That of the first is barely significant."""
    scores, samples = cohort
    is_case, residuals = samples["condition"] == "case", smf.ols("of_age ~ condition + age", scores.join(samples)).fit()
    base = samples["age"] + residuals.resid
    scores = pd.DataFrame({"weak": base + 2.5 * residuals.bse.iloc[1] * is_case, "conclusive": base + 0.8 * is_case})
    adjusted = cc.associate(scores, "condition", metadata=samples, table="confounders")
    assert (adjusted["p_value"] < 0.05).all()
    assert adjusted["confounded"].tolist() == [True, False]


def test_perfect_separation_of_few_donors_has_a_wide_interval():
    samples = pd.DataFrame({"case": np.arange(16) % 2 == 0}).rename(index=str)
    design = Design.from_samples(samples, DesignOptions(covariate="case"))
    row = compute_baselines({"signal": samples.astype(float)}, design).iloc[0]
    assert row["value"] == row["upper"] == 1
    assert 0.7 < row["lower"] < 0.8


def test_a_batch_that_determines_the_covariate_is_named_before_a_consequence(cohort):
    scores, samples = cohort
    samples = samples.assign(symptoms=samples["condition"] == "case", run=samples["condition"].str[1])
    test = cc.associate(scores, "condition", metadata=samples).iloc[1]
    assert test[["confounded_with", "confounder_role"]].tolist() == ["run, symptoms", "technical"]
    assert "cannot be estimated" in describe_caveats(test)


def test_a_finer_classification_of_the_condition_is_no_confounder(cohort):
    scores, samples = cohort
    subtypes = samples["condition"] + np.resize(["_x", "_y"], 80)
    for name, expected in (("etiology", ""), ("tissue", "tissue")):
        tests = cc.associate(scores[["of_condition"]], "condition", metadata=samples.assign(**{name: subtypes}))
        assert tests["confounded_with"].item() == expected


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [("dx", None, ""), ("Group", ["x", "y"], ""), ("tissue", ["x", "y"], "tissue"), ("run", None, "run")],
)
def test_a_copy_of_the_covariate_is_no_confounder_unless_it_is_technical(cohort, name, labels, expected):
    scores, samples = cohort
    copy = samples["condition"] if labels is None else np.where(samples["condition"] == "case", *labels)
    tests = cc.associate(scores[["of_condition"]], "condition", metadata=samples.assign(**{name: copy}))
    assert tests["confounded_with"].item() == expected


def test_a_line_of_only_confounded_associations_is_not_established(cohort):
    scores, samples = cohort
    for metadata, opening in ((samples, "At 5%"), (samples.assign(run=samples["condition"]), "Not established")):
        tests = cc.associate(scores[["of_condition"]], "condition", metadata=metadata)
        assert describe_associations(tests, "composition")[0].startswith(opening)


def test_a_batch_per_donor_is_no_confounder(cohort):
    scores, samples = (
        table.loc[table.index.repeat(2)].reset_index(names="donor").rename(index=str) for table in cohort
    )
    scores = scores[["of_condition"]] + np.random.default_rng(1).normal(0, 0.1, (160, 1))
    tests = cc.associate(scores, "condition", metadata=samples.assign(batch="run" + samples["donor"]))
    assert tests[["donor", "confounded_with"]].to_numpy().tolist() == [["donor", ""]]


def test_the_screen_covers_every_column_and_reads_lane_numbers_as_groups(cohort):
    scores, samples = cohort
    screen = cc.associate(scores, metadata=samples, table="screen").set_index(["factor", "column"])
    for column, term in {"age": "age", "condition": "condition", "lane": "C(lane)"}.items():
        expected = smf.ols(f"of_age ~ {term}", scores.join(samples)).fit()
        found = screen.loc[("of_age", column), ["r_squared", "p_value"]]
        assert found.tolist() == pytest.approx([expected.rsquared, expected.f_pvalue])


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("SequencingBatch", [*"xyz"], "technical"),
        ("RIN", [7.1, 8.0, 9.2], "technical"),
        ("capture", ["B1", "B2", "B3"], "technical"),
        ("age_at_death", [1.0, 2.0, 3.0], "demographic"),
        ("tumour_stage", ["T1", "T2", "T3"], "consequence"),
        ("urine", [1.0, 2.0, 3.0], "consequence"),
    ],
)
def test_roles(name, values, role):
    assert assign_role(pd.Series(values, name=name)) == role


def test_a_pooled_association_must_hold_in_its_studies():
    samples = pd.DataFrame({"group": [*"ab"] * 30, "study": np.repeat(["x", "y"], 30)}).rename(index=str)
    is_high = samples["group"] == "b"
    scores = pd.DataFrame({"both": 2 * is_high, "one": 4 * (is_high & (samples["study"] == "x"))})
    design = Design.from_samples(samples, DesignOptions(covariate="group"), study="study")
    tests = analyze_associations(scores + np.random.default_rng(0).normal(size=(60, 2)), design).associations
    assert (tests["p_adjusted"] < 0.05).all()
    assert tests["unreplicated_in"].tolist() == ["", "y"]


def test_baselines_hold_donors_out_and_find_the_informative_representation():
    rng, donors = np.random.default_rng(0), np.arange(40).repeat(4)
    risk = rng.normal(size=40)
    columns = {"case": risk > 0, "age": risk, "time": np.exp(-risk), "event": True}
    samples = pd.DataFrame(columns).iloc[donors].reset_index(names="donor").rename(index=str)
    tables = {
        "signal": risk[donors, None] + rng.normal(0, 0.2, (160, 2)),
        "identity": rng.normal(size=(40, 60))[donors],
    }
    representations = {name: pd.DataFrame(table, samples.index) for name, table in tables.items()}
    design = Design.from_samples(samples, DesignOptions(covariate=["case", "age"], survival="time,event"))
    table = compute_baselines(representations, design).set_index(["representation", "metric"])
    assert (table.loc["signal", "lower"] > 0.85).all()
    chance = pd.Series({"auroc": 0.5, "r_squared": 0, "concordance": 0.5})
    assert (table.loc["identity", "lower"] < chance).all()
    assert table["value"].between(table["lower"], table["upper"]).all()


def test_samples_without_metadata_are_counted(cohort):
    scores, samples = cohort
    assert describe_unmatched_samples(join_metadata(scores[[]], samples)[1]) == []
    (line,) = describe_unmatched_samples(join_metadata(scores[[]], samples.rename(index={"3": "x", "4": "y"}))[1])
    assert line.startswith("2 samples have no row in the metadata ('3', '4')")


def find_real_programs(path, **options):
    return cc.find_programs(path, sample="sample", cell_type="cell_type", covariate="condition", **options)


def test_severity_is_confounded_with_batch_in_the_first_covid_cohort(public_data):
    model = find_real_programs(public_data / "atlas/covid_pbmc_two_cohorts/cohort1_pseudobulk.h5ad")
    assert model.analyses["associations"]["confounded_with"].str.startswith("batch").all()
    assert not any(line.startswith("Factor") for line in model.findings())
    assert {"library_size", "n_cells", "batch"} <= set(model.analyses["screen"]["column"])
    assert model.analyses["baselines"]["representation"].tolist() == ["factors", "composition", "pca"]


def test_batch_factors_of_the_second_covid_cohort_are_flagged(public_data):
    model = find_real_programs(public_data / "atlas/covid_pbmc_two_cohorts/cohort2_pseudobulk.h5ad", n_factors=10)
    batch_factors = model.analyses["screen"].query("column == 'batch' and r_squared > 0.8")["factor"]
    assert len(batch_factors) >= 2
    assert model.analyses["diagnostics"].set_index("factor").loc[batch_factors, "flags"].str.contains("batch").all()
    assert len(model.findings()) <= 10


def test_the_interferon_response_is_a_plain_finding(public_data):
    model = find_real_programs(public_data / "atlas/kang2018_ifnb/cells_16samples.h5ad")
    assert model.findings()[1].startswith("Factor1 is higher with condition")
    assert "confounded" not in model.findings()[1]
    assert "Warning" not in model.findings()[1]
