import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import cellchoir as cc


def build_profiles(means, rng, **columns):
    obs = pd.DataFrame({"sample": [f"s{n:02}" for n in range(len(means))], "cell_type": "Mφ", "n_cells": 50, **columns})
    return AnnData(rng.negative_binomial(20, 20 / (20 + means)), obs.rename(index=str))


def test_fold_changes_recover_the_planted_loadings(planted, planted_profiles, planted_model):
    table = cc.differential_expression(planted_profiles, ["condition"], batch="batch", adjust="age")
    assert set(table["contrast"]) == {"disease vs healthy"}
    assert set(table["design"]) == {"condition + age + batch"}
    both = table.join(planted.loadings["Program1"], on=["view", "gene"]).query("Program1 != 0")
    assert both["log2_fold_change"].corr(both["Program1"]) > 0.95
    agreement = cc.loading_agreement(planted_model, table).groupby("factor")["correlation"].mean()
    r = planted_model.scores.corrwith(planted.scores["Program1"])
    assert agreement[r.abs().idxmax()] * np.sign(r[r.abs().idxmax()]) > 0.85


def test_repeated_donors_are_not_replicates():
    rng, donors = np.random.default_rng(0), np.arange(32) // 4
    means = 200 * rng.lognormal(0, 0.4, (8, 2000))[donors]
    profiles = build_profiles(means, rng, donor=donors, group=np.where(donors % 2, "a", "b"))
    table = cc.differential_expression(profiles, "group")
    assert set(table["n"]) == {8}
    assert 0.03 < (table["p_value"] < 0.05).mean() < 0.07
    assert (cc.differential_expression(profiles, "group", donor="none")["p_value"] < 0.05).mean() > 0.2


def test_paired_groups_get_donor_terms_and_every_contrast():
    rng, donors, dose = np.random.default_rng(1), np.arange(18) // 3, np.arange(18) % 3
    means = 200 * rng.lognormal(0, 1, (6, 600))[donors]
    means[:, :20] *= 2.0 ** dose[:, None]
    profiles = build_profiles(means, rng, donor=donors, dose=dose, group=np.array(["a", "b", "c"])[dose])
    table = cc.differential_expression(profiles, ["group", "dose"])
    assert set(table["design"]) == {"group + donor", "dose + donor"}
    changes = table[table["gene"].astype(int) < 20].groupby("contrast")["log2_fold_change"].mean()
    assert changes.to_dict() == pytest.approx({"b vs a": 1, "c vs a": 2, "c vs b": 1, "per unit": 1}, abs=0.12)


def test_a_type_that_one_group_lacks_is_recorded(planted_profiles):
    obs = planted_profiles.obs
    table = cc.differential_expression(
        planted_profiles[(obs["cell_type"] != "B") | (obs["condition"] == "disease")], "condition"
    )
    assert "B" not in set(table["view"])
    assert ("differential test", "condition", "B") in [record[:3] for record in table.attrs["dropped"]]
    with pytest.raises(cc.InputError, match="Nothing could be tested"):
        cc.differential_expression(planted_profiles, "condition", min_cells=10_000)
    with pytest.raises(cc.InputError, match="confounded"):
        cc.differential_expression(planted_profiles, "condition", batch="condition")


def test_visits_of_one_donor_are_not_replicates_of_age():
    rng, donors = np.random.default_rng(0), np.repeat(np.arange(11), [1] * 8 + [6, 8, 5])
    means = 200 * rng.lognormal(0, 0.4, (11, 1500))[donors]
    profiles = build_profiles(means, rng, donor=donors, age=rng.normal(50, 10, 11)[donors] + rng.random(len(donors)))
    table = cc.differential_expression(profiles, "age")
    assert set(table["n"]) == {11}
    assert 0.025 < (table["p_value"] < 0.05).mean() < 0.075


def build_time_course(effect):
    """12 donors in two groups at 5 days. `effect(is_treated, day)` is the log2 change of the first 20 genes."""
    rng, donors, day = np.random.default_rng(0), np.arange(60) // 5, np.arange(60) % 5 * 1.5
    means = 200 * rng.lognormal(0, 0.5, (12, 800))[donors]
    means[:, :20] *= 2.0 ** effect(donors % 2, day)[:, None]
    return build_profiles(means, rng, donor=donors, day=day, group=np.where(donors % 2, "treated", "control"))


def split_planted_genes(table, covariate):
    rows = table[table["covariate"] == covariate]
    is_planted = rows["gene"].astype(int) < 20
    assert 0.025 < (rows.loc[~is_planted, "p_value"] < 0.05).mean() < 0.08
    assert (rows.loc[is_planted, "p_adjusted"] < 0.05).all()
    return rows[is_planted]


def test_an_interaction_is_tested_within_donors():
    table = cc.differential_expression(build_time_course(lambda group, day: 0.3 * group * day), formula="group * day")
    planted = split_planted_genes(table, "group:day")
    assert planted["log2_fold_change"].mean() == pytest.approx(0.3, abs=0.03)
    assert set(planted["contrast"]) == {"treated vs control"}
    assert set(table.loc[table["covariate"] == "group", "n"]) == {12}


def test_a_spline_is_tested_by_all_its_coefficients():
    profiles = build_time_course(lambda _, day: 1.0 * (day == 3))
    assert (
        len(split_planted_genes(cc.differential_expression(profiles, formula="bs(day, df=4)"), "bs(day, df=4)")) == 20
    )


def test_trends_reference_levels_and_survival_have_the_planted_sign():
    rng, stage = np.random.default_rng(0), np.arange(30) % 3
    means = np.full((30, 600), 200.0)
    means[:, :20] *= 2.0 ** stage[:, None]
    levels, time = np.array(["mild", "moderate", "severe"]), rng.uniform(1, 2, 30) * 3.0**-stage
    profiles = build_profiles(means, rng, stage=levels[stage], time=time, event=1)
    trend = cc.differential_expression(profiles, ordinal="stage=mild,moderate,severe")
    assert split_planted_genes(trend, "stage")["log2_fold_change"].mean() == pytest.approx(1, abs=0.1)
    hazard = cc.differential_expression(profiles, survival="time,event")
    assert (split_planted_genes(hazard, "time")["log2_fold_change"] > 0).all()
    pairs = cc.differential_expression(profiles, "stage", reference_level="stage=severe")
    assert set(pairs["contrast"]) == {"mild vs severe", "moderate vs severe", "moderate vs mild"}
