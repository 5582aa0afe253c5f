"""Known fractions, expected fractions, RNA content and signature tables."""

from functools import partial

import anndata
import numpy as np
import pandas as pd
import pytest

import cellchoir as cc

simulate = partial(cc.simulate.simulate_mixtures, n_genes=600, n_cells=60, n_samples=12, platform_spread=0.4)
deconvolve = partial(cc.deconvolve, cell_type="cell_type")


@pytest.fixture(scope="module")
def data():
    """The reference hides a sixfold difference in content."""
    data = simulate()
    rates = data.reference.to_df().div(data.reference.to_df().sum(axis="columns"), axis="index")
    data.reference.X = np.random.default_rng(0).multinomial(2000, rates)
    return data


@pytest.fixture(scope="module")
def uncalibrated(data):
    return deconvolve(data.reference, data.bulk)


def compute_rmse(fractions, truth):
    return ((fractions - truth).dropna(axis="columns", how="all") ** 2).mean(axis=None) ** 0.5


def test_without_content_the_intervals_and_tests_are_of_rna(data, uncalibrated):
    assert uncalibrated.cell_fractions is None
    assert cc.score_fractions(uncalibrated, data.rna_fractions).coverage == 1
    assert "mean share of RNA" in uncalibrated.findings()[0]
    metadata = pd.DataFrame({"amount": data.rna_fractions["type1"]})
    assert "RNA composition differs" in repr(
        deconvolve(data.reference, data.bulk, metadata=metadata, covariate="amount")
    )


def test_a_depth_cap_that_some_types_do_not_reach_hides_content_too(data):
    reference = data.reference.copy()
    is_shallow = (reference.obs["cell_type"] == "type2").to_numpy()
    reference.X[is_shallow] = np.random.default_rng(0).binomial(reference.X[is_shallow], 0.6)
    assert deconvolve(reference, data.bulk).cell_fractions is None


def test_given_content_links_cells_and_rna(data, uncalibrated, tmp_path):
    equal = deconvolve(data.reference, data.bulk, content="equal")
    np.testing.assert_allclose(equal.cell_fractions, uncalibrated.rna_fractions)
    data.content[::-1].to_frame("pg").assign(source="a paper").to_csv(tmp_path / "content.tsv", sep="\t")
    for content in (tmp_path / "content.tsv", dict(data.content), data.content.to_frame().T):
        result = deconvolve(data.reference, data.bulk, content=content)
        assert compute_rmse(result.cell_fractions, data.cell_fractions) < 0.03
        np.testing.assert_allclose(result.rna_fractions, uncalibrated.rna_fractions)
    coarse = {"content": {"type1": 6, "small": 2}, "label_map": dict.fromkeys(["type2", "type3", "type4"], "small")}
    assert (
        deconvolve(data.reference, data.bulk, **coarse).content["content"].tolist() == [2] + [pytest.approx(2 / 3)] * 3
    )


def test_types_of_another_study_have_wider_intervals():
    data = simulate()
    joined = data.reference.copy()
    joined.obs["study"] = np.where(joined.obs["cell_type"] == "type2", "second", "first")
    results = [deconvolve(reference, data.bulk) for reference in (data.reference, joined)]
    widths = [(each.intervals["upper"] - each.intervals["lower"])[1::4].mean() for each in results]
    assert widths[1] > 1.3 * widths[0]
    assert "'type2' share no 'study'" in repr(results[1])


@pytest.mark.parametrize("known_count", [1, 3])
def test_known_fractions_calibrate_the_other_samples(data, uncalibrated, known_count):
    result = deconvolve(data.reference, data.bulk, known_fractions=100 * data.cell_fractions[:known_count][::-1])
    score = cc.score_fractions(result, data.cell_fractions[known_count:])
    assert score.rmse < 0.035 < 0.09 < compute_rmse(uncalibrated.rna_fractions, data.cell_fractions)
    assert score.coverage > 0.9
    assert compute_rmse(result.rna_fractions, data.rna_fractions) < 0.035
    np.testing.assert_allclose(result.content["content"], data.content / data.content.mean(), rtol=0.35)
    assert "left out" not in repr(result)


def test_known_fractions_may_be_coarser_than_the_reference(data):
    labels = {"type1": "type1", "type2": "type2", "type3": "rest", "type4": "rest"}
    truth = data.cell_fractions.T.groupby(labels).sum().T
    result = deconvolve(data.reference, data.bulk, known_fractions=truth[:3], label_map=labels)
    assert cc.score_fractions(result, truth[3:], label_map=labels).rmse < 0.04
    assert "'type3', 'type4' singly" in repr(result)


@pytest.mark.parametrize("columns", [["type1"], ["type1", "type2"]])
def test_known_fractions_may_cover_some_types_as_shares_of_all_cells(data, columns):
    result = deconvolve(data.reference, data.bulk, known_fractions=data.cell_fractions[columns][:4])
    assert compute_rmse(result.cell_fractions[columns], data.cell_fractions) < 0.05


def test_fractions_of_a_gate_give_only_ratios():
    fractions = np.random.default_rng(0).dirichlet([200, 4, 4, 4], 12)
    data = simulate(fractions=fractions, content=[2, 1, 1, 1], marker_fold=200)
    gated = data.cell_fractions.iloc[:3, 1:].pipe(lambda table: 0.8 * table.div(table.sum(axis=1), axis="index"))
    result = deconvolve(data.reference, data.bulk, known_fractions=gated)
    assert result.cell_fractions["type1"].min() > 0.85
    assert "not shares of all cells" in repr(result)


def test_samples_of_the_atlas_take_its_cell_counts(data):
    rng, parts = np.random.default_rng(0), []
    for name, fractions in data.cell_fractions[:3].iterrows():
        rows = np.concatenate([60 * k + rng.choice(60, round(200 * share)) for k, share in enumerate(fractions)])
        parts.append(
            anndata.AnnData(
                data.reference.X[rows],
                data.reference.obs.iloc[rows].assign(patient=name).reset_index().rename(index=str),
                data.reference.var,
            )
        )
    atlas = anndata.concat(parts, index_unique="-")
    result = deconvolve(atlas, data.bulk, sample="patient")
    assert compute_rmse(result.cell_fractions, data.cell_fractions) < 0.04
    assert result.content_source == "calibrated on 3 samples of known composition"
    assert (
        "5 samples"
        in deconvolve(atlas, data.bulk, sample="patient", known_fractions=data.cell_fractions[2:5]).content_source
    )
    with pytest.raises(cc.InputError, match="No sample of the atlas's column 'donor'"):
        deconvolve(atlas, data.bulk, sample="donor")


def test_expected_fractions_are_the_mean_of_the_reference_level(data):
    is_control = data.cell_fractions["type1"] < data.cell_fractions["type1"].median()
    metadata, expected = (
        pd.DataFrame({"arm": is_control.map({True: "z", False: "a"})}),
        data.cell_fractions[is_control].mean(),
    )
    options = {"metadata": metadata, "covariate": "arm", "reference_level": {"arm": "z"}}
    result = deconvolve(data.reference, data.bulk, expected_fractions=expected, **options)
    np.testing.assert_allclose(result.cell_fractions[is_control].mean(), expected, atol=0.01)
    assert compute_rmse(result.cell_fractions, data.cell_fractions) < 0.03


def test_a_signature_of_marker_genes_keeps_the_scales_of_its_columns(data):
    is_marker = data.profiles.max() > 4 * data.profiles.median()
    signature = 1e6 * data.profiles.loc[:, is_marker].drop(
        columns=data.profiles.loc["type1"].nlargest(15).index, errors="ignore"
    )
    assert signature.sum(axis="columns").max() > 1.5 * signature.sum(axis="columns").min()
    result = cc.deconvolve(signature.T, data.bulk)
    assert result.cell_fractions is None
    assert compute_rmse(result.rna_fractions, data.rna_fractions) < 0.04
    assert "omits" not in result.dropped.to_string()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"content": {"type1": 2, "type2": 1}}, "lacks the reference's 'type3', 'type4'"),
        ({"content": {"type1": 2, "type2": 1, "type3": 0, "type4": 1}}, "'type3' is not a positive number"),
        ({"known_fractions": pd.DataFrame({"type1": [0.5], "type2": [0.5]}, ["other"])}, "share no sample"),
        ({"known_fractions": pd.DataFrame({"type1": [0.5], "x": [0.5]}, ["sample1"])}, "matches only 'type1'"),
        ({"known_fractions": pd.DataFrame({"type1": [-0.5], "type2": [0.5]}, ["sample1"])}, "-0.5"),
        ({"expected_fractions": pd.DataFrame({"type1": [0.5, 0.4]}, ["a", "b"])}, "takes one row"),
    ],
)
def test_invalid_tables_are_refused(data, options, message):
    with pytest.raises(cc.InputError, match=message):
        deconvolve(data.reference, data.bulk, **options)


def test_content_is_as_uncertain_as_for_nuclei_unless_ribosomal_genes_show_whole_cells():
    data = cc.simulate.simulate_mixtures(content=[3, 1], n_samples=2, n_genes=300, n_cells=40)
    symbols = {gene: f"RPL{index}" for index, gene in enumerate(data.reference.var_names[:50])}
    named = data.reference.copy()
    named.var = named.var.rename(index=symbols)
    unknown, cells = (
        cc.deconvolve(atlas, bulk, cell_type="cell_type").intervals.eval("upper - lower")
        for atlas, bulk in ((data.reference, data.bulk), (named, data.bulk.rename(columns=symbols)))
    )
    assert (unknown > 1.5 * cells).all()
