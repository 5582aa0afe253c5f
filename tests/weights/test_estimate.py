from dataclasses import fields

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, concat
from matplotlib.figure import Figure

import cellchoir as cc

CONTENT = {"T/NK": 1, "Mφ": 6, "<b>": 2, "001": 3}


def simulate_data(**options):
    return cc.simulate.simulate_mixtures(**{"n_genes": 400, "n_cells": 60, "equal_depth": True} | options)


def fit_weights(data, **changes):
    inputs = {"reference": data.reference, "bulk": data.bulk, "known_fractions": data.cell_fractions}
    return cc.cell_weights(**inputs | changes, cell_type="cell_type")


def aggregate_reference(data):
    return cc.pseudobulk(data.reference, sample="donor", cell_type="cell_type")


def compute_fold_error(weights, content):
    return np.exp(np.ptp(np.log(weights / content)))


@pytest.fixture(scope="module")
def data():
    return simulate_data(content=CONTENT, n_samples=3)


@pytest.fixture(scope="module")
def result(data):
    return fit_weights(data)


@pytest.mark.parametrize("big", [0.2, 0.8])
def test_hidden_sixfold_difference(big):
    data = simulate_data(content=[6, 1], fractions=[[big, 1 - big]])
    result = fit_weights(data)
    assert compute_fold_error(result.weights["weight"], data.content) < 1.3
    assert result.weights["identified"].all()
    assert any("one bulk sample" in line for line in result.findings())


def test_equal_content_gives_equal_weights():
    np.testing.assert_allclose(
        fit_weights(simulate_data(content=[1, 1, 1], n_samples=3)).weights["weight"], 1, rtol=0.08
    )


def test_the_papers_estimator_works_on_deep_cells():
    data = simulate_data(content=[6, 1], fractions=[[0.2, 0.8], [0.3, 0.7]], depth=50_000)
    result = fit_weights(data, estimator="cells")
    assert compute_fold_error(result.weights["weight"], data.content) < 1.3
    np.testing.assert_allclose(result.cell_means.sum(axis="columns"), 1e6 * result.weights["weight"], rtol=1e-5)
    counts = data.reference.to_df()
    spread = counts.mul(1e6 * result.cell_weights["sd"] / counts.sum(axis="columns"), axis="index")
    expected = (spread**2).groupby(result.cell_weights["cell_type"]).mean()
    np.testing.assert_allclose(result.cell_variances, expected[result.cell_variances.columns], rtol=1e-4)


@pytest.mark.parametrize("n_donors", [1, 3])
def test_an_aggregated_atlas_gives_weights_that_deconvolve(n_donors, tmp_path):
    data = simulate_data(content=CONTENT, n_samples=4, n_donors=n_donors)
    profiles = aggregate_reference(data)
    result = fit_weights(data, reference=profiles, bulk=data.bulk[:3], known_fractions=data.cell_fractions[:3])
    assert compute_fold_error(result.weights["weight"], data.content) < 1.3
    assert result.weights["identified"].all()
    assert set(result.weights["n_cells"]) == {60}
    assert result.dropped.query("kind == 'cells'").empty
    found = cc.deconvolve(profiles, data.bulk[3:], cell_type="cell_type", weights=result).cell_fractions
    assert (found - data.cell_fractions[3:]).abs().max(axis=None) < 0.04
    cc.write_report(result, tmp_path / "report.html")


def test_intervals_from_one_profile_of_few_cells_allow_for_variation_between_cells():
    data = cc.simulate.simulate_mixtures(content=[1, 2, 4, 0.6], n_samples=4, n_genes=1000, n_cells=5)
    counts = data.reference.to_df().groupby(data.reference.obs["cell_type"].astype("str")).sum().rename_axis(None)
    profiles = anndata.AnnData(counts, pd.DataFrame({"cell_type": counts.index, "n_cells": 5}, counts.index))
    table, from_cells = (fit_weights(data, reference=atlas).weights for atlas in (profiles, data.reference))
    assert (data.content / (data.content @ data.cell_fractions.mean())).between(table["lower"], table["upper"]).all()
    assert (table["calibration_span"] >= from_cells["calibration_span"]).all()


def test_all_weights_share_one_scale(data, result):
    weights = result.weights["weight"]
    assert result.fractions.mean() @ weights == pytest.approx(1)
    np.testing.assert_allclose(result.cell_weights.groupby("cell_type")["weight"].mean()[weights.index], weights)
    assert result.cell_weights["n_fits"].min() > 100
    np.testing.assert_allclose((result.sample_weights * result.fractions).sum(axis=1), result.fractions @ weights)
    assert compute_fold_error(result.sample_weights.median(), data.content) < 1.3


def test_measured_content_is_drawn_on_the_weights_scale(result):
    content = 7 * result.weights["weight"][["Mφ", "T/NK"]] * [2, 0.5]
    ax = cc.pl.weights_against_content(result, {**content, "other": 1}, ax=Figure().subplots())
    drawn = {ax.get_yticklabels()[int(row)].get_text(): x for x, row in ax.lines[0].get_xydata()}
    assert drawn == pytest.approx((content / 7).to_dict())
    with pytest.raises(cc.InputError, match="two or more"):
        cc.pl.weights_against_content(result, {"other": 1})


def test_signature_holds_the_markers(data, result):
    markers = data.profiles.columns[data.profiles.max() / data.profiles.median() > 4]
    assert result.signature.index[:50].isin(markers).mean() > 0.9
    assert result.classification["f1"].min() > 0.8


def test_weights_help_on_held_out_genes(result):
    held_out = result.reconstitution.query("genes == 'held out'")
    assert (held_out["r_weighted"] > held_out["r_unweighted"]).all()
    assert held_out.groupby("n_genes")["r_weighted"].mean().idxmax() == result.signature["used"].sum()


def test_one_sample_with_larger_cells_shows_in_its_own_weights():
    baseline, doubled = (simulate_data(content=[amount, 1, 1], fractions=[[0.3, 0.3, 0.4]] * 2) for amount in (2, 4))
    sample_weights = fit_weights(baseline, bulk=pd.concat([baseline.bulk[:1], doubled.bulk[1:]])).sample_weights
    np.testing.assert_allclose(sample_weights["type1"] / sample_weights["type2"], [2, 4], rtol=0.1)


def test_order_and_storage_do_not_matter_and_inputs_are_kept(data, result):
    reference, bulk, known = data.reference[:, ::-1].copy(), data.bulk.iloc[::-1, ::-1], data.cell_fractions * 100
    reference.X = reference.X.toarray()
    before = reference.X.copy(), bulk.copy(), known.copy()
    other = fit_weights(data, reference=reference, bulk=bulk, known_fractions=known)
    pd.testing.assert_frame_equal(other.weights, result.weights)
    pd.testing.assert_frame_equal(other.cell_weights, result.cell_weights)
    np.testing.assert_array_equal(reference.X, before[0])
    assert bulk.equals(before[1])
    assert known.equals(before[2])


def test_save_and_load(result, tmp_path):
    result.save(tmp_path / "out")
    loaded = cc.load(tmp_path / "out")
    for field in fields(result):
        if isinstance(table := getattr(result, field.name), pd.DataFrame):
            pd.testing.assert_frame_equal(getattr(loaded, field.name), table)
    assert repr(loaded) == repr(result)


def test_identical_types_are_not_identified():
    data = simulate_data(content=[1, 3, 2], n_cells=[120, 60, 60], n_samples=1)
    reference = data.reference.copy()
    reference.obs["cell_type"] = np.repeat(["twin", "type1", "type2", "type3"], 60)
    known = data.cell_fractions.assign(twin=lambda f: f["type1"] / 2, type1=lambda f: f["type1"] / 2)
    result = fit_weights(data, reference=reference, known_fractions=known)
    assert result.weights["identified"].tolist() == [False, False, True, True]
    assert result.weights.loc["twin", "weight"] == pytest.approx(result.weights.loc["type1", "weight"], rel=0.02)
    assert any(line.startswith("Not identified") and "'twin'" in line for line in result.findings())


@pytest.mark.parametrize("estimator", ["profiles", "cells"])
@pytest.mark.parametrize(
    ("options", "identified"),
    [
        ({"n_cells": [40, 40, 1], "fractions": [[0.3, 0.3, 0.4]]}, [True, True, False]),
        ({"n_cells": 30, "fractions": [[0.5, 0.5, 0], [0.3, 0.7, 0], [0.6, 0.4, 0]]}, [True, True, False]),
        ({"n_cells": 30, "fractions": np.eye(3)}, [False, False, False]),
    ],
    ids=["one cell", "absent type", "pure samples"],
)
def test_degenerate_input_is_finite_and_flagged(options, identified, estimator, tmp_path):
    result = fit_weights(simulate_data(content=[1, 2, 3], n_genes=150, **options), estimator=estimator)
    assert result.weights["identified"].tolist() == identified
    assert np.isfinite(result.weights[["weight", "lower", "upper"]]).all(axis=None)
    assert np.isfinite(result.cell_weights.select_dtypes("number")).all(axis=None)
    if estimator == "profiles":
        cc.write_report(result, tmp_path / "report.html")


def test_everything_excluded_is_recorded():
    data = simulate_data(content=[1, 2], n_cells=[510, 30], n_genes=150, fractions=[[0.8, 0.2]])
    names = {"gene1": "ERCC-00002", "gene2": "Rn45s", "gene3": "ERCC1"}
    reference, bulk = data.reference.copy(), data.bulk.rename(columns=names)
    reference.var_names = bulk.columns
    invalid_cells = AnnData(
        reference.X[:2].multiply([[1], [0]]).tocsr(), pd.DataFrame({"cell_type": [None, "type2"]}, ["x", "y"])
    )
    invalid_cells.var_names = reference.var_names
    bulk["gene4"] = bulk.sum(axis=None)
    result = fit_weights(data, reference=concat([reference, invalid_cells]), bulk=bulk, drop_outliers=True)
    assert sorted(result.dropped["name"]) == ["1 cells", "1 cells", "10 of 510", "ERCC-00002", "Rn45s", "gene4"]
    reasons = result.dropped.loc[result.dropped["name"] == "1 cells", "reason"]
    assert set(reasons) == {"no label in 'cell_type'", "were drawn, but have no counts"}
    assert "ERCC1" in result.profiles


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: {"bulk": np.log1p(data.bulk)}, "log values"),
        (lambda data: {"bulk": data.bulk.add_prefix("x")}, "Only 0 genes are shared"),
        (lambda data: {"bulk": data.bulk * (np.arange(400) < 5)}, "at least 10 are needed"),
        (lambda data: {"reference": data.reference[:60]}, "holds only 'T/NK'"),
        (lambda data: {"reference": aggregate_reference(data), "estimator": "cells"}, "aggregated"),
        (lambda data: {"estimator": "best"}, "no estimator 'best'"),
    ],
)
def test_errors(data, change, message):
    with pytest.raises(cc.InputError, match=message):
        fit_weights(data, **change(data))


def test_cardiomyocytes_weigh_most(public_data):
    directory = public_data / "deconv" / "heart_vscrnaseq"
    result = cc.cell_weights(
        directory / "reference.h5ad", directory / "bulk.tsv.gz", directory / "truth.tsv", cell_type="cell_type"
    )
    assert result.weights["weight"].idxmax() == "cardiac muscle cell"
    assert result.reconstitution.query("chosen and genes == 'fitted'")["r_weighted"].min() > 0.8
    assert {"conduction cells", "Rn45s"} <= set(result.dropped["name"])


def test_dropping_outliers_rescales_the_reference_as_well_as_the_bulk():
    data = simulate_data(content=[3, 1], fractions=[[0.5, 0.5]], depth=20_000)
    reference, is_first = data.reference.copy(), (data.reference.obs["cell_type"] == "type1").to_numpy()
    counts = reference.X.toarray()
    counts[is_first, 0] = counts[is_first].sum(axis=1)  # Half of this type's reads are of a gene that the bulk lacks.
    reference.X = counts
    result = fit_weights(data, reference=reference, drop_outliers=True, estimator="cells")
    assert data.bulk.columns[0] in set(result.dropped["name"])
    np.testing.assert_allclose(result.mean_cpm.sum(axis="columns"), 1e6, rtol=1e-4)
    kept_shares = data.profiles[result.mean_cpm.columns].sum(axis="columns")
    assert compute_fold_error(result.weights["weight"], data.content * kept_shares) < 1.3
    assert compute_fold_error(result.get_calibration_factors()["weight"], data.content * [2, 1]) < 1.3


def test_reconstitution_is_drawn_as_a_distribution_over_draws(result):
    draws = result.reconstitution_draws.groupby(["genes", "n_genes"])["r_weighted"]
    assert draws.nunique().min() > 20
    violins = cc.pl.reconstitution(result, ax=Figure().subplots()).collections[draws.ngroups :]
    np.testing.assert_allclose([violin.get_paths()[0].vertices[:, 1].max() for violin in violins], draws.max())


def test_plots_show_the_weights(result):
    weights = result.weights["weight"].sort_values(ascending=False)
    ax = cc.pl.type_weights(result, ax=Figure().subplots())
    np.testing.assert_allclose([line.get_xdata()[0] for line in ax.lines if line.get_marker() == "o"], weights)
    points = cc.pl.cell_weights(result, ax=Figure().subplots()).collections[0].get_offsets()
    np.testing.assert_allclose(points[:, 0], result.cell_weights["weight"])
    line = cc.pl.weight_sensitivity(result, ax=Figure().subplots()).lines[0]
    expected = result.sensitivity.query("n_drawn == 50").set_index("cell_type")["weight"]
    np.testing.assert_allclose(line.get_xdata(), expected[weights.index])


@pytest.mark.parametrize("name", ["blood_newman", "pbmc_finotello_6types"])
def test_blood_weights_cover_measured_content_or_are_not_identified(public_data, name):
    directory = public_data / "deconv"
    files = (directory / name / file for file in ("reference.h5ad", "bulk.tsv.gz", "truth.tsv"))
    result = cc.cell_weights(*files, cell_type="cell_type")
    table = result.weights
    measured = pd.read_csv(directory / "mrna_per_cell" / "mrna_per_cell.tsv", sep="\t", index_col=0)["rna_pg_per_cell"]
    content = measured[table.index.str.replace(r"CD\dT", "T", regex=True)].set_axis(table.index)
    content /= result.fractions.mean() @ content
    assert (content.between(table["lower"], table["upper"]) | ~table["identified"]).all()
    assert result.get_calibration_factors()["identified"].all()


def test_gene_lengths_undo_counts_that_grow_with_length(data):
    lengths = pd.Series(np.random.default_rng(0).lognormal(7, 1, data.bulk.shape[1]), data.bulk.columns)
    result = fit_weights(data, bulk=(data.bulk * lengths / 1000).round(), gene_lengths=lengths)
    assert compute_fold_error(result.weights["weight"], data.content) < 1.2


def test_genes_that_a_file_lacks_are_not_taken_for_zeros(data):
    is_big = (data.reference.obs["cell_type"] == "Mφ").to_numpy()
    result = fit_weights(data, reference=[data.reference[is_big, ::2].copy(), data.reference[~is_big].copy()])
    assert set(result.bulk.columns) == set(data.reference.var_names[::2])
