"""Behaviour on real data. The benchmark `accuracy` measures all public sets."""

import pandas as pd
import pytest

import cellchoir as cc


def deconvolve_set(directory, bulk="bulk.tsv.gz", **options):
    return cc.deconvolve(directory / "reference.h5ad", directory / bulk, cell_type="cell_type", **options)


def score_set(directory, result):
    return cc.score_fractions(result, directory / "truth.tsv", label_map=directory / "mapping.tsv")


@pytest.mark.parametrize("name", ["pbmc_finotello_6types", "rat_tissue_mix_array"])
def test_beats_the_peers_and_covers_the_truth(public_data, name):
    directory = public_data / "deconv" / name
    stored = pd.read_csv(directory.parent / "peer_scores.tsv", sep="\t").query("dataset == @name").set_index("method")
    result = deconvolve_set(directory)
    score = score_set(directory, result)
    assert score.rmse < stored["rmse"].drop("trivial").min()
    assert score.trivial_rmse == pytest.approx(stored.loc["trivial", "rmse"], abs=1e-4)
    assert score.coverage >= 0.7
    assert result.diagnostics["flagged"].mean() < 0.2
    assert (result.diagnostics["microarray"] == name.endswith("array")).all()


def test_content_of_nuclei_is_shrunk_and_uncertain(public_data):
    result = deconvolve_set(public_data / "deconv" / "retina_guo", "pseudobulk.tsv.gz")
    assert "nucleus" in result.content_source
    assert score_set(public_data / "deconv" / "retina_guo", result).coverage > 0.95


def test_read_counts_give_no_cell_fractions(public_data):
    directory = public_data / "deconv" / "heart_vscrnaseq"
    result = deconvolve_set(directory)
    assert result.cell_fractions is None
    assert result.rna_fractions["cardiac muscle cell"].min() > 0.7
    calibrated = deconvolve_set(directory, expected_fractions={"cardiac muscle cell": 0.3})
    assert calibrated.cell_fractions["cardiac muscle cell"].mean() == pytest.approx(0.3, abs=0.02)


def test_unexplained_rna_rises_with_a_missing_tumour_type(public_data):
    directory = public_data / "deconv"
    blood = pd.read_csv(directory / "pbmc_finotello_6types" / "bulk.tsv.gz", sep="\t", index_col=0)["pbmc_1"]
    tumour = pd.read_csv(directory / "cellbench_90cell" / "bulk.tsv.gz", sep="\t", index_col=0).sum(axis="columns")
    tumour = tumour.reindex(blood.index, fill_value=0)
    bulk = pd.DataFrame({f"t{p}": (100 - p) * blood / blood.sum() + p * tumour / tumour.sum() for p in (0, 50, 80, 95)})
    result = cc.deconvolve(directory / "blood_newman" / "reference.h5ad", 1e4 * bulk.T, cell_type="cell_type")
    assert (result.diagnostics["unexplained"].diff().dropna() > 0.1).all()
    assert result.diagnostics["flagged"][["t0", "t80", "t95"]].tolist() == [False, True, True]
