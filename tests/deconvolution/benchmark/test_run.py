from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app
from cellchoir.deconvolution.methods import dwls, music

METHODS = ["choir", "music", "scdc", "bisque", "dwls"]
benchmark = partial(cc.benchmark, cell_type="cell_type")


@pytest.fixture(scope="module")
def data():
    content = {"T/NK": 6, "Mφ": 1, "$5_$": 2, "<b>": 3}
    return cc.simulate.simulate_mixtures(content=content, n_samples=8, n_genes=500, n_cells=60)


@pytest.fixture(scope="module")
def run_on_bulk(data):
    return partial(benchmark, data.reference, bulk=data.bulk, truth=data.cell_fractions)


@pytest.fixture(scope="module")
def atlas():
    return cc.simulate.simulate_atlas(n_samples=8, samples_per_donor=2, n_genes=400, n_cells=40).atlas


def get_estimates(result, method):
    subset = result.estimates[result.estimates["method"] == method]
    return subset.pivot(index="sample", columns="cell_type", values="estimate")


def test_figures_are_those_of_deconvolve(data, run_on_bulk):
    result = run_on_bulk()
    assert result.metrics["rmse"].is_monotonic_increasing
    for method in METHODS:
        direct = cc.deconvolve(data.reference, data.bulk, cell_type="cell_type", donor="donor", method=method)
        score = cc.score_fractions(direct, data.cell_fractions)
        found = result.metrics.loc[method, ["rmse", "correlation", "coverage"]].astype(float)
        np.testing.assert_allclose(found, [score.rmse, score.correlation, score.coverage])
        median = score.estimate.corrwith(score.truth, axis="columns").median()
        assert result.metrics.loc[method, "median_correlation"] == pytest.approx(median)
    assert result.metrics.loc["trivial", "rmse"] == pytest.approx(score.trivial_rmse)


def test_held_out_donors_equal_references_built_without_them(atlas):
    result = benchmark(atlas, atlas=atlas, sample="sample")
    assert (result.settings["donor"], result.settings["held_out_donors"]) == ("donor", 4)
    bulk = atlas.to_df().groupby(atlas.obs["sample"].astype("str")).sum()
    truth = pd.crosstab(atlas.obs["sample"], atlas.obs["cell_type"], normalize="index")
    for donor in atlas.obs["donor"].unique()[:2]:
        is_own = atlas.obs["donor"] == donor
        samples, reference = atlas.obs.loc[is_own, "sample"].unique().tolist(), atlas[~is_own].copy()
        for method in METHODS:
            cohort = bulk.loc[samples] if method == "choir" else bulk
            direct = cc.deconvolve(reference, cohort, cell_type="cell_type", donor="donor", method=method).fractions
            np.testing.assert_allclose(get_estimates(result, method).loc[samples], direct.loc[samples], atol=1e-6)
        others = truth.drop(samples).mean()
        np.testing.assert_allclose(get_estimates(result, "trivial").loc[samples[0], others.index], others)


def test_donors_are_found_through_the_reference_or_named_after_samples(atlas):
    unlabelled = atlas.copy()
    del unlabelled.obs["donor"]
    run = partial(benchmark, atlas=unlabelled, sample="sample", method="music")
    assert run(atlas).settings["held_out_donors"] == 4
    first, again, other = (run(unlabelled, folds=2, seed=seed) for seed in (0, 0, 2))
    assert first.settings["held_out_donors"] == 8
    assert first.estimates.equals(again.estimates)
    assert not first.estimates.equals(other.estimates)
    foreign = unlabelled.copy()
    del foreign.obs["sample"]
    result = run(foreign, method=None)
    assert "taken as independent" in repr(result)
    assert "music was not run: It needs several donors" in repr(result)


def test_a_type_of_one_donor_is_estimated_as_absent_there(atlas):
    cells, is_own = atlas.copy(), atlas.obs["donor"] == atlas.obs["donor"].iloc[0]
    cells.obs["cell_type"] = cells.obs["cell_type"].astype("str").mask(is_own & (cells.obs["cell_type"] == "B"), "rare")
    result = benchmark(cells, atlas=cells, sample="sample", method=["choir", "scdc"])
    assert (result.metrics["status"] == "ok").all()
    assert (get_estimates(result, "choir").loc[atlas.obs.loc[is_own, "sample"].unique(), "rare"] == 0).all()


def test_failures_are_counted_and_rank_last(run_on_bulk, monkeypatch, tmp_path):
    working = music.estimate_fractions

    def estimate_partially(problem):
        estimate = working(problem)
        return replace(estimate, cell_fractions=estimate.cell_fractions[2:])

    monkeypatch.setattr(music, "estimate_fractions", estimate_partially)
    monkeypatch.setattr(dwls, "estimate_fractions", lambda problem: 1 / 0)
    result = run_on_bulk(method=["dwls", "music", "bisque"])
    assert result.metrics["n_failed"][-2:].to_dict() == {"music": 2, "dwls": 8}
    assert result.best == "bisque"
    assert "dwls failed on 8 of 8 samples: ZeroDivisionError" in repr(result)
    cc.write_report(result, tmp_path / "some.html")

    empty_result = run_on_bulk(method="dwls", bulk=run_on_bulk.keywords["bulk"][:1])
    assert empty_result.findings()[0] == "No method returned an estimate for every sample."
    empty_result.save(tmp_path / "none")
    cc.write_report(cc.load(tmp_path / "none"), tmp_path / "none.html")


def test_two_donors_leave_too_few_for_music(atlas):
    two = atlas[atlas.obs["donor"].isin(atlas.obs["donor"].unique()[:2])].copy()
    metrics = benchmark(two, atlas=two, sample="sample", method=["music", "choir"]).metrics
    assert metrics["status"][["choir", "music"]].tolist() == ["ok", "failed"]
    assert "at least 2 donors" in metrics.loc["music", "reason"]


def test_calibration_samples_are_not_scored(data, run_on_bulk):
    weights = cc.cell_weights(data.reference, data.bulk[:3], data.cell_fractions[:3], cell_type="cell_type")
    result = run_on_bulk(weights=weights, method=["choir", "music"])
    assert set(result.estimates["sample"]) == set(data.bulk.index[3:])
    assert (result.dropped["reason"] == "calibrated the weights").sum() == 3
    with pytest.raises(cc.InputError, match="No sample is left to score"):
        run_on_bulk(weights=weights, bulk=data.bulk[:3])


def test_labels_are_merged_and_omissions_recorded(data, run_on_bulk):
    truth = data.cell_fractions[1:].assign(both=lambda t: t["T/NK"] + t["Mφ"], other=0.1).drop(columns=["T/NK", "Mφ"])
    truth.iloc[0] = np.nan
    result = run_on_bulk(truth=100 * truth, label_map={"T/NK": "both", "Mφ": "both"}, method="choir")
    assert set(result.by_type["cell_type"]) == {"both", "$5_$", "<b>"}
    assert set(result.dropped["name"]) == {"other", *data.bulk.index[:2]}
    assert result.metrics.loc["choir", "rmse"] < 0.03


def test_a_finer_truth_is_summed(data, run_on_bulk):
    halves = data.cell_fractions["Mφ"] / 2
    truth = data.cell_fractions.drop(columns="Mφ").assign(M1=halves, M2=halves)
    result = run_on_bulk(truth=truth, label_map={"M1": "Mφ", "M2": "Mφ"}, method="music")
    np.testing.assert_allclose(result.metrics["rmse"], run_on_bulk(method="music").metrics["rmse"])


def test_a_constant_truth_is_reported(data, run_on_bulk):
    assert "All samples have one composition" in repr(run_on_bulk(truth=data.cell_fractions * 0 + 1, method="music"))


def test_input_errors_name_their_fix(data, run_on_bulk, atlas):
    one = atlas[atlas.obs["donor"] == atlas.obs["donor"].iloc[0]].copy()
    for attempt, message in (
        (partial(run_on_bulk, truth=None), "either atlas and sample"),
        (partial(run_on_bulk, atlas=atlas, sample="sample"), "either atlas and sample"),
        (partial(run_on_bulk, method="cibersort"), "There is no method"),
        (partial(run_on_bulk, method="vscrnaseq"), "needs weights"),
        (partial(run_on_bulk, folds=1), "2 or more"),
        (partial(run_on_bulk, truth=data.cell_fractions.add_prefix("x")), "share no cell type"),
        (partial(run_on_bulk, truth=data.cell_fractions[["Mφ"]]), "share fewer than 2 cell types"),
        (partial(run_on_bulk, truth=data.cell_fractions.add_prefix("x", axis="index")), "share no sample"),
        (partial(benchmark, atlas, atlas=atlas, sample="condition"), "hold several donors"),
        (partial(benchmark, one, atlas=one, sample="sample", donor="donor"), "leaves nothing"),
        (partial(benchmark, one, atlas=atlas, sample="sample", donor="donor", method="music"), "at least 2 donors"),
    ):
        with pytest.raises(cc.InputError, match=message):
            attempt()


def test_command_writes_a_directory_that_loads(data, run_on_bulk, tmp_path):
    data.reference.copy().write_h5ad(tmp_path / "cells.h5ad")
    data.bulk.T.to_csv(tmp_path / "bulk.tsv", sep="\t")
    data.cell_fractions.to_csv(tmp_path / "truth.tsv", sep="\t")
    arguments = ["benchmark", tmp_path / "cells.h5ad", "--cell-type", "cell_type", "--out", tmp_path / "out"]
    arguments += ["--bulk", tmp_path / "bulk.tsv", "--truth", tmp_path / "truth.tsv", "--method", "dwls"]
    run = CliRunner().invoke(app, list(map(str, arguments)))
    assert "dwls beats the trivial baseline" in run.output
    loaded, expected = cc.load(tmp_path / "out"), run_on_bulk(method="dwls")
    pd.testing.assert_frame_equal(loaded.metrics.drop(columns="seconds"), expected.metrics.drop(columns="seconds"))
    assert pd.read_csv(tmp_path / "out" / "metrics.tsv", sep="\t")["method"].tolist() == ["dwls", "trivial"]
    assert "<td><b>" not in (tmp_path / "out" / "report.html").read_text()


def test_a_word_in_the_truth_does_not_cost_a_cell_type(data, run_on_bulk):
    truth = data.cell_fractions.astype("str")
    truth.iloc[-1, 0] = "about 0.3"
    with pytest.raises(cc.InputError, match=r"holds 'about 0\.3'"):
        run_on_bulk(truth=truth)


def test_labels_reach_the_atlas_if_it_is_the_reference(atlas):
    labels = atlas.obs[["cell_type"]].add_prefix("my_")
    result = cc.benchmark(atlas, cell_type="my_cell_type", atlas=atlas, sample="sample", labels=labels, method="choir")
    assert result.best == "choir"
    assert result.dropped["kind"].ne("labels").all()


@pytest.mark.parametrize("column", ["donor", "Mouse ID"])
def test_a_bulk_named_after_a_donor_is_scored_without_that_donor(column):
    data = cc.simulate.simulate_mixtures(n_genes=300, n_cells=60, n_samples=3)
    cells, subset = data.reference.copy(), data.reference.obs["donor"].iloc[0]
    cells.obs = cells.obs.rename(columns={"donor": column})
    bulk, truth = (table.rename(index={data.bulk.index[0]: subset}) for table in (data.bulk, data.cell_fractions))
    result = cc.benchmark(cells, cell_type="cell_type", bulk=bulk, truth=truth, method="choir")
    found = result.estimates.query("method == 'choir'").pivot(index="sample", columns="cell_type", values="estimate")
    for reference, samples in ((cells[cells.obs[column] != subset].copy(), [subset]), (cells, bulk.index[1:])):
        expected = cc.deconvolve(reference, bulk.loc[samples], cell_type="cell_type").cell_fractions[found.columns]
        np.testing.assert_allclose(found.loc[samples], expected, atol=1e-6)


def test_a_signature_table_is_scored_by_rna_fractions_unless_content_is_given(data):
    run = partial(cc.benchmark, 1e6 * data.profiles.T, bulk=data.bulk)
    by_rna, by_cells = run(truth=data.rna_fractions), run(truth=data.cell_fractions, content=data.content)
    for result in (by_rna, by_cells):
        assert result.metrics.loc[["choir", "dwls"], "rmse"].max() < 0.03
        assert "not a signature table" in result.metrics.loc["music", "reason"]
    assert "RNA fractions of 'choir', 'dwls' were scored" in repr(by_rna)
    assert "RNA fractions" not in repr(by_cells)


def test_a_signature_table_is_scored_on_an_atlas(data):
    run = partial(cc.benchmark, 1e6 * data.profiles.T, atlas=data.reference, sample="donor", content=data.content)
    assert run(cell_type="cell_type", donor="donor").metrics.loc["choir", "rmse"] < 0.05
    with pytest.raises(cc.InputError, match="Set cell_type"):
        run()


def test_plots_show_the_scores(run_on_bulk):
    result = run_on_bulk(method="music")
    bars = cc.pl.method_errors(result, ax=Figure().subplots()).patches
    np.testing.assert_allclose([bar.get_width() for bar in bars], result.metrics["rmse"])
    image = cc.pl.method_types(result, metric="bias", ax=Figure().subplots()).images[0].get_array()
    np.testing.assert_allclose(image[:, 0], result.by_type.query("method == 'music'").sort_values("cell_type")["bias"])
    collections = cc.pl.methods_against_truth(result, figure=Figure(layout="constrained")).axes[0].collections
    expected = result.estimates.query("method == 'music'").sort_values("cell_type", kind="stable")
    np.testing.assert_allclose(np.vstack([one.get_offsets() for one in collections]), expected[["truth", "estimate"]])
