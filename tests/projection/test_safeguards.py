"""What projection does with training samples, platform shifts, stored filters and extreme samples."""

from dataclasses import replace

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import cellchoir as cc


def scale_genes(profiles, log_factors):
    scaled = profiles.copy()
    scaled.X = np.round(profiles.X * np.exp(log_factors))
    return scaled


def test_training_samples_are_recognised_by_their_counts_and_not_evaluated(cohorts, classified):
    profiles = cc.pseudobulk(cohorts.truth.atlas, sample="sample", cell_type="cell_type")
    # Reversed names: every new sample gets the name of a fitted one, and every fitted one a new name.
    names = dict(zip(cohorts.truth.scores.index, cohorts.truth.scores.index[::-1], strict=True))
    profiles.obs["sample"] = profiles.obs["sample"].map(names)
    result = cc.project(cohorts.model, profiles, classify="condition")
    repeated = result.diagnostics["training_sample"].loc[lambda column: column != ""]
    assert repeated.to_dict() == {names[name]: name for name in cohorts.model.scores.index}
    assert set(result.performance.query("set == 'new'")["n"]) == {30}
    assert "30 of 60 samples are training samples" in result.findings()[1]
    assert classified.training_samples.empty


def test_projecting_only_training_samples_reports_no_performance_on_new_ones(cohorts):
    result = cc.project(cohorts.model, cohorts.fitted, classify="condition")
    assert set(result.performance["set"]) == {"reference"}
    assert "AUROC" not in repr(result)


def test_no_class_is_written_across_a_platform_shift_unless_centred(cohorts, tmp_path):
    shifted = scale_genes(cohorts.new, np.random.default_rng(0).normal(0, 0.6, cohorts.new.n_vars))
    result = cc.project(cohorts.model, shifted, classify="condition")
    assert result.predictions["predicted"].isna().all()
    assert result.performance.query("set == 'new'")["recall"].isna().all()
    assert "No condition is predicted for 30 samples" in repr(result)
    cc.write_report(result, tmp_path / "report.html")
    centred = cc.project(cohorts.model, shifted, classify="condition", centre=True)
    assert (centred.predictions["predicted"] == centred.samples["condition"]).mean() > 0.9
    assert_frame_equal(result.probabilities, centred.probabilities)


def test_a_shifted_cohort_does_not_change_the_probabilities_of_another(cohorts):
    is_first = cohorts.new.obs["sample"].isin(cohorts.truth.scores.index[30:45])
    shifted = scale_genes(cohorts.new[~is_first], np.random.default_rng(0).normal(0, 0.6, cohorts.new.n_vars))
    alone, both = (
        cc.project(cohorts.model, [cohorts.new[is_first].copy(), *others], classify="condition")
        for others in ([], [shifted])
    )
    assert both.cohorts["shifted"].tolist() == [False, True]
    assert_frame_equal(both.predictions.loc[alone.scores.index], alone.predictions)


@pytest.mark.parametrize("has_shared_donors", [True, False])
def test_further_samples_of_a_training_donor_are_not_evaluated(cohorts, has_shared_donors):
    donor_indices = dict(zip(cohorts.truth.scores.index, np.arange(60) % 30, strict=True))
    effects = np.random.default_rng(0).normal(0, 0.15, (60, cohorts.new.n_vars))
    parts = []
    for part, first_effect in ((cohorts.fitted, 0), (cohorts.new, 0 if has_shared_donors else 30)):
        indices = part.obs["sample"].map(donor_indices).to_numpy(int)
        parts.append(scale_genes(part, effects[first_effect + indices]))
        parts[-1].obs["donor"] = [f"D{index}" for index in indices]
    model = cc.fit_programs(cc.build_views(parts[0]), n_factors=3)
    result = cc.project(model, parts[1], classify="condition")
    excluded_count = (result.dropped["code"] == "training_sample").sum()
    assert result.training_samples.empty
    assert excluded_count == 30 * has_shared_donors


def test_nuisance_effects_and_filters_are_applied_to_new_samples(cohorts):
    slopes = np.random.default_rng(0).normal(0, 0.3, cohorts.new.n_vars)
    quality = dict(zip(cohorts.truth.scores.index, np.random.default_rng(1).normal(size=60), strict=True))
    fitted, new = (
        scale_genes(part, np.outer(part.obs["sample"].map(quality).astype(float), slopes))
        for part in (cohorts.fitted, cohorts.new)
    )
    for part in (fitted, new):
        part.obs["rin"] = part.obs["sample"].map(quality).astype(float)
    views = cc.build_views(fitted, exclude_genes="^G000", exclude_cell_type="B", subset="batch=A")
    model = cc.fit_programs(views, n_factors=3, regress_out="rin")
    result = cc.project(model, new)
    assert set(result.samples["batch"]) == {"A"}
    assert "B" not in result.view_misfit
    assert len(cc.project(model, new, subset="none").scores) == 30

    new.X[:, :99] *= 50
    assert_frame_equal(cc.project(model, new).scores, result.scores)
    del new.obs["rin"]
    uncorrected = cc.project(model, new)
    assert "no known value of 'rin'" in repr(uncorrected)
    assert uncorrected.diagnostics["misfit"].mean() > 1.5 * result.diagnostics["misfit"].mean()


def test_imputed_values_are_possible_and_their_deviations_are_calibrated(cohorts):
    is_held_out = cohorts.new.obs["cell_type"] == "B"
    result = cc.project(cohorts.model, cohorts.new[~is_held_out])
    counts = cohorts.new[is_held_out].to_df().set_axis(cohorts.new.obs.loc[is_held_out, "sample"].astype("str"))
    expressed = cohorts.model.preparation["tmm_reference"].loc["B"].index
    prior = cohorts.model.preparation["normalisation"].loc["B", "prior_cpm"].item()
    actual = np.log(1e6 * counts[expressed].div(counts[expressed].sum(axis="columns"), axis="index") + prior)
    errors = ((result.imputed["B"] - actual) / result.imputed_sd["B"]).stack().dropna()
    assert (errors.abs() < 1.96).mean() == pytest.approx(0.95, abs=0.04)

    loadings = cohorts.model.loadings.copy()
    loadings.loc["B"] = 100 * loadings.loc["B"].to_numpy()
    extreme = cc.project(replace(cohorts.model, loadings=loadings), cohorts.new[~is_held_out]).imputed["B"]
    assert (extreme.min(axis=None), extreme.max(axis=None)) == pytest.approx((np.log(prior), np.log(1e6)))
