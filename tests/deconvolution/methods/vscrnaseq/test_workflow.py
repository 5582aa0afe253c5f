from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure

import cellchoir as cc
from cellchoir.deconvolution.methods.vscrnaseq import sampler
from cellchoir.deconvolution.methods.vscrnaseq.workflow import _compute_content_sd

CONTENT = {"T/NK": 6, "Mφ": 1, "<b>": 2, "001": 3}
CALIBRATION = [[0.25] * 4, [0.1, 0.4, 0.3, 0.2]]
OTHERS = [[0.7, 0.1, 0.1, 0.1], [0.05, 0.15, 0.2, 0.6], [0, 0.5, 0.5, 0], [0.02, 0.95, 0.02, 0.01]]


@pytest.fixture(scope="module")
def data():
    return cc.simulate.simulate_mixtures(
        content=CONTENT, fractions=CALIBRATION + OTHERS, n_genes=500, n_cells=60, equal_depth=True, platform_spread=0.3
    )


def fit_weights(data, **options):
    return cc.cell_weights(data.reference, data.bulk[:2], data.cell_fractions[:2], cell_type="cell_type", **options)


@pytest.fixture(scope="module")
def weights(data):
    return fit_weights(data)


def run_vscrnaseq(data, weights, **changes):
    inputs = {"reference": data.reference, "bulk": data.bulk[2:3], "draws": 150} | changes
    return cc.deconvolve(**inputs, cell_type="cell_type", method="vscrnaseq", weights=weights)


def compute_errors(result, data):
    return (result.cell_fractions - data.cell_fractions).dropna(how="all").dropna(axis="columns")


@pytest.fixture(scope="module")
def result(data, weights):
    return run_vscrnaseq(data, weights, bulk=data.bulk[2:])


def test_other_mixtures_are_recovered(data, result):
    assert np.sqrt((compute_errors(result, data) ** 2).mean(axis=None)) < 0.02
    assert result.cell_fractions.loc["sample6", "Mφ"] == pytest.approx(0.95, abs=0.03)
    assert (result.rna_fractions - data.rna_fractions[2:]).abs().max(axis=None) < 0.06
    assert result.diagnostics["r_hat"].max() < 1.1
    assert result.diagnostics["ess"].min() > 40


def test_intervals_hold_the_truth(data, result):
    intervals = result.intervals.join(data.cell_fractions.stack().rename("truth"), on=["sample", "cell_type"])
    present = intervals[intervals["truth"] > 0]
    assert present["truth"].between(present["lower"], present["upper"]).mean() > 0.75
    assert (intervals["upper"] - intervals["lower"]).max() < 0.2


def test_intervals_hold_the_truth_far_from_the_calibration():
    fractions = [[0.25] * 4, [0.25] * 4, [0.95, *[0.05 / 3] * 3]]
    data = cc.simulate.simulate_mixtures(fractions=fractions, equal_depth=True)
    intervals = run_vscrnaseq(data, fit_weights(data)).intervals.set_index("cell_type")
    assert data.cell_fractions.iloc[2].between(intervals["lower"], intervals["upper"]).sum() >= 3


def test_the_priors_relative_spread_is_the_same_for_large_and_small_cells(data, weights, monkeypatch):
    models, sample = [], sampler.sample_posterior
    monkeypatch.setattr(sampler, "sample_posterior", lambda model, *rest: models.append(model) or sample(model, *rest))
    run_vscrnaseq(data, weights)
    np.testing.assert_allclose(np.median(np.sqrt(models[0].variances) / models[0].means, axis=1), 0.3, rtol=0.2)


def test_a_new_samples_content_has_the_error_of_a_prediction(weights):
    logs = pd.DataFrame(np.random.default_rng(0).normal(0, 0.5, (5, 4)), columns=weights.weights.index)
    expected = [sm.OLS(logs[name], np.ones(5)).fit().get_prediction([1]).se_obs.item() for name in logs]
    np.testing.assert_allclose(_compute_content_sd(replace(weights, sample_weights=np.exp(logs))), expected)


def test_a_sample_does_not_depend_on_the_others_or_on_gene_order(data, weights, result):
    single = run_vscrnaseq(data, weights, bulk=data.bulk.iloc[3:4, ::-1])
    pd.testing.assert_frame_equal(single.cell_fractions, result.cell_fractions.loc[["sample4"]])


def test_virtual_transcriptomes_add_up_to_the_bulk_and_resemble_their_type(data, result):
    subset = result.expression[result.expression.obs["sample"] == "sample3"]
    np.testing.assert_allclose(subset.X.sum(axis=1), 1e6, rtol=1e-4)
    rebuilt = result.rna_fractions.loc["sample3", subset.obs["cell_type"]].to_numpy() @ subset.X
    assert np.corrcoef(rebuilt, data.bulk.loc["sample3", subset.var_names])[0, 1] > 0.999
    labels = data.reference.obs[["cell_type"]].set_axis(["label"], axis="columns")
    r = cc.correlate_profiles(result.expression, data.reference, cell_type="label", labels=labels)
    assert r.idxmax(axis="columns").tolist() == result.expression.obs["cell_type"].tolist()
    np.testing.assert_allclose(r.max(axis="columns"), result.expression.obs["r_real"])
    subset, other = (cc.pl.profile_correlations(result, table, ax=Figure().subplots()) for table in (None, r))
    np.testing.assert_allclose(subset.images[0].get_array(), other.images[0].get_array())
    medians = result.expression.obs.groupby("cell_type")["r_real"].median()
    np.testing.assert_allclose(subset.images[0].get_array().diagonal(), medians)


def test_another_reference_with_other_names_and_fewer_types(data, weights):
    reference = data.reference[data.reference.obs["cell_type"].isin(["Mφ", "<b>"])][::2, 50:].copy()
    reference.var_names = reference.var_names.str.upper()
    result = run_vscrnaseq(data, weights, reference=reference, bulk=data.bulk[4:5])
    assert compute_errors(result, data).abs().max(axis=None) < 0.05
    assert result.expression.obsm["r_calibration"].shape == (2, 4)


def test_an_asymmetric_prior_decides_between_identical_types(data):
    reference = data.reference[:120].copy()
    reference.obs["cell_type"] = np.repeat(["a", "b", "c"], [30, 30, 60])
    bulk = (1e6 * pd.DataFrame([[0.5, 0.5]], ["mix"], ["T/NK", "Mφ"]) @ data.profiles.iloc[:2]).round()
    weights = cc.cell_weights(reference, bulk, {"a": 0.25, "b": 0.25, "c": 0.5}, cell_type="cell_type")
    bulk = (bulk * np.random.default_rng(0).lognormal(0, 0.3, bulk.shape)).round()
    found = [
        run_vscrnaseq(data, weights, reference=reference, bulk=bulk, prior={"a": a, "b": 0.5 - a, "c": 0.5}, draws=600)
        for a in (0.01, 0.49)
    ]
    assert found[0].cell_fractions.loc["mix", "a"] < 0.15 < 0.35 < found[1].cell_fractions.loc["mix", "a"]
    assert any("not identified" in note for note in found[0].notes)


def test_the_papers_moments_are_used_with_its_estimator(data):
    result = run_vscrnaseq(data, fit_weights(data, estimator="cells"))
    assert result.settings["weights_estimator"] == "cells"
    assert compute_errors(result, data).abs().max(axis=None) < 0.1


def test_the_papers_procedure_returns_the_fractions_of_its_own_hearts(public_data):
    reference, bulk, truth = (
        public_data / "deconv" / "heart_vscrnaseq" / name for name in ("reference.h5ad", "bulk.tsv.gz", "truth.tsv")
    )
    weights = cc.cell_weights(reference, bulk, truth, cell_type="cell_type", estimator="cells")
    result = cc.deconvolve(reference, bulk, cell_type="cell_type", method="vscrnaseq", weights=weights, draws=150)
    np.testing.assert_allclose(result.cell_fractions["cardiac muscle cell"], 0.3, atol=0.06)
    assert result.diagnostics["phi"].max() < 3


def test_a_sample_that_the_model_does_not_fit_is_reported(data, weights, result):
    noisy = data.bulk[2:3] * np.random.default_rng(0).lognormal(0, 2, data.bulk.shape[1])
    assert "does not fit 'sample3'" in run_vscrnaseq(data, weights, bulk=noisy).notes[0]
    assert not any("does not fit" in note for note in result.notes)


def test_real_profiles_are_the_mean_of_the_cells_counts_per_million(data, result):
    counts = data.reference.to_df()[result.expression.var_names]
    means = counts.div(counts.sum(axis="columns"), axis="index").groupby(data.reference.obs["cell_type"]).mean()
    expected = np.corrcoef(result.expression.X[0], means.loc[result.expression.uns["reference_types"]])[0, 1:]
    np.testing.assert_allclose(result.expression.obsm["r_reference"][0], expected, atol=1e-6)


def test_a_signature_table_is_a_reference(data, weights):
    result = run_vscrnaseq(data, weights, reference=1e6 * data.profiles.T)
    assert compute_errors(result, data).abs().max(axis=None) < 0.05


def test_a_calibration_sample_is_reported(data, weights, result):
    assert any("'sample1' calibrated" in note for note in run_vscrnaseq(data, weights, bulk=data.bulk[:1]).notes)
    assert not any("calibrated" in note for note in result.notes)


def test_unmixed_chains_warn(data, weights, monkeypatch):
    monkeypatch.setattr(sampler, "MAX_R_HAT", 0.5)
    with pytest.warns(cc.ConvergenceWarning, match="'sample3' did not converge"):
        run_vscrnaseq(data, weights, draws=20)


def test_errors(data, weights):
    with pytest.raises(cc.InputError, match="Run `cellchoir weights`"):
        run_vscrnaseq(data, None)
    with pytest.raises(cc.InputError, match="draws is 3"):
        run_vscrnaseq(data, weights, draws=3)
    with pytest.raises(cc.InputError, match="the prior: no fraction is given for the reference's '001'"):
        run_vscrnaseq(data, weights, prior={"T/NK": 0.5, "Mφ": 0.3, "<b>": 0.2})
    with pytest.raises(cc.InputError, match="prior has no row for 'sample3'"):
        run_vscrnaseq(data, weights, bulk=data.bulk[2:4], prior=data.cell_fractions[3:])
    with pytest.raises(cc.InputError, match="Only 40 of the weights' 500 signature genes"):
        run_vscrnaseq(data, weights, bulk=data.bulk.iloc[2:3, :40])
