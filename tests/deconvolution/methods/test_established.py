from functools import partial

import numpy as np
import pandas as pd
import pytest
from anndata import concat
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app
from cellchoir.deconvolution.methods import scdc
from cellchoir.deconvolution.methods.bisque import fit_on_simplex
from cellchoir.deconvolution.methods.dwls import choose_signature, select_dampening_constant

ALL = ("music", "scdc", "bisque", "dwls")
WITH_SIZES = ("music", "scdc", "dwls")
CONTENT = {"T/NK": 6, "Mφ": 1, "$5_$": 2, "001": 3}
simulate = partial(cc.simulate.simulate_mixtures, content=CONTENT, n_genes=600, n_cells=90)
deconvolve = partial(cc.deconvolve, cell_type="cell_type", donor="donor")


@pytest.fixture(scope="module")
def data():
    return simulate(n_samples=8)


@pytest.fixture(scope="module")
def uneven_atlas(data):
    """The reference, with donors that differ in composition."""
    rng, obs = np.random.default_rng(0), data.reference.obs
    groups = obs.groupby(["donor", "cell_type"]).ngroup().to_numpy()
    return data.reference[rng.random(len(obs)) < rng.uniform(0.3, 1, groups.max() + 1)[groups]].copy()


@pytest.fixture
def without_gene_scaling(monkeypatch):
    """SCDC damps the reference and not the bulk, which biases it even on ideal data. `test_matches_r` covers that."""
    monkeypatch.setattr(scdc, "compute_max_deviations", lambda *_: 1)


@pytest.mark.parametrize("name", ["blood_newman", "cellbench_90cell", "heart_vscrnaseq", "pbmc_finotello_6types"])
@pytest.mark.parametrize("peer", ["MuSiC", "SCDC", "Bisque"])
def test_matches_r(public_data, name, peer):
    directory = public_data / "deconv" / name
    content = "reference" if name == "heart_vscrnaseq" else None  # R takes its read counts per cell as cell sizes.
    result = deconvolve(
        directory / "reference.h5ad", directory / "bulk.tsv.gz", method=peer.lower(), content=content
    ).cell_fractions
    expected = pd.read_csv(directory / "peers" / f"{peer}.tsv", sep="\t", index_col=0)
    np.testing.assert_allclose(result, expected.loc[result.index, result.columns], atol=1e-5)  # R's have six decimals.


@pytest.mark.parametrize("method", [*WITH_SIZES, "choir"])
def test_equal_depths_give_no_cell_fractions_unless_content_is_set(method):
    data = simulate(n_samples=4, equal_depth=True)
    default, explicit = (deconvolve(data.reference, data.bulk, method=method, content=c) for c in (None, "reference"))
    assert default.cell_fractions is None
    assert any("RNA fractions, not cell fractions" in line for line in default.findings())
    pd.testing.assert_frame_equal(default.rna_fractions, explicit.rna_fractions)
    np.testing.assert_allclose(explicit.cell_fractions, explicit.rna_fractions, atol=0.03)


def test_dwls_is_as_accurate_as_r(public_data):
    directory = public_data / "deconv" / "blood_newman"
    result = cc.deconvolve(
        directory / "reference.h5ad", directory / "bulk.tsv.gz", cell_type="cell_type", method="dwls"
    )
    errors = [
        cc.score_fractions(source, directory / "truth.tsv").rmse
        for source in (result, directory / "peers" / "DWLS.tsv")
    ]
    assert errors[0] == pytest.approx(errors[1], abs=0.01)


@pytest.mark.parametrize("method", WITH_SIZES)
@pytest.mark.usefixtures("without_gene_scaling")
def test_recovers_planted_cell_and_rna_fractions(data, method):
    result = deconvolve(data.reference, data.bulk, method=method)
    assert cc.score_fractions(result, data.cell_fractions).rmse < 0.025
    assert cc.score_fractions(result.rna_fractions, data.rna_fractions).rmse < 0.025


def test_bisque_follows_differences_between_samples(data, uneven_atlas):
    score = cc.score_fractions(deconvolve(uneven_atlas, data.bulk, method="bisque"), data.rna_fractions)
    assert score.by_type["correlation"].min() > 0.7
    assert "nearly one composition" in repr(deconvolve(data.reference, data.bulk, method="bisque"))


@pytest.mark.parametrize("equal_depth", [True, False])
@pytest.mark.usefixtures("without_gene_scaling")
def test_weights_correct_content_exactly_once(equal_depth):
    known, data = simulate(equal_depth=equal_depth, n_samples=6), simulate(equal_depth=equal_depth, n_samples=14)
    weights = cc.cell_weights(known.reference, known.bulk, known.cell_fractions, cell_type="cell_type")
    for method in ALL:
        plain, weighted = (deconvolve(data.reference, data.bulk[6:], method=method, weights=w) for w in (None, weights))
        if method == "bisque":
            pd.testing.assert_frame_equal(plain.cell_fractions, weighted.cell_fractions)
            continue
        pd.testing.assert_frame_equal(plain.rna_fractions, weighted.rna_fractions)
        assert cc.score_fractions(weighted, data.cell_fractions).rmse < 0.025
        assert (cc.score_fractions(plain, data.cell_fractions).rmse > 0.08) == equal_depth
        assert weighted.content_source == "taken from the weights"


@pytest.mark.parametrize("method", ALL)
def test_order_storage_and_units_do_not_matter(data, uneven_atlas, method):
    expected = deconvolve(uneven_atlas, data.bulk, method=method).cell_fractions
    reference = uneven_atlas[::-1].copy()
    reference.X = reference.X.tocsc()
    found = deconvolve(reference, data.bulk.iloc[::-1, ::-1] * 0.37, method=method).cell_fractions
    np.testing.assert_allclose(found.loc[expected.index], expected, atol=1e-3 if method == "dwls" else 1e-8)


@pytest.mark.parametrize("method", ALL)
def test_degenerate_references_give_fractions(data, uneven_atlas, method):
    obs = uneven_atlas.obs
    one_donor = uneven_atlas[(obs["cell_type"] != "Mφ") | (obs["donor"] == obs["donor"].iloc[0])].copy()
    twin, single_cell, empty = (
        uneven_atlas[obs["cell_type"] == "001"].copy(),
        uneven_atlas[:1].copy(),
        uneven_atlas[:2].copy(),
    )
    twin.obs["cell_type"], single_cell.obs["donor"], empty.obs["donor"], empty.X = "twin", "lone", "empty", empty.X * 0
    result = deconvolve(concat([one_donor, twin, single_cell, empty], index_unique="-"), data.bulk, method=method)
    assert (result.cell_fractions >= 0).all(axis=None)
    np.testing.assert_allclose(result.cell_fractions.sum(axis="columns"), 1)
    assert ("one donor only" in repr(result)) == (method in ("music", "scdc"))


@pytest.mark.parametrize("method", ["music", "scdc", "bisque"])
def test_needs_donors_before_the_bulk_is_read(data, method):
    with pytest.raises(cc.InputError, match=r"needs several donors. Set donor \(--donor\)"):
        deconvolve(data.reference, "absent.tsv", method=method, donor=None)
    source = data.reference[data.reference.obs["donor"] == data.reference.obs["donor"].iloc[0]].copy()
    with pytest.raises(cc.InputError, match="at least 2 donors in the reference, which has 1"):
        deconvolve(source, "absent.tsv", method=method)


def test_summed_profiles_serve_music_and_bisque_only(data, uneven_atlas):
    profiles = cc.pseudobulk(uneven_atlas, sample="donor", cell_type="cell_type")
    for method, tolerance in (("music", 1e-9), ("bisque", 0.01)):
        summed, cells = (
            deconvolve(source, data.bulk, method=method).cell_fractions for source in (profiles, uneven_atlas)
        )
        np.testing.assert_allclose(summed, cells, atol=tolerance)
    for method in ("scdc", "dwls"):
        with pytest.raises(cc.InputError, match="needs single cells"):
            deconvolve(profiles, data.bulk, method=method)


def test_data_that_a_method_cannot_use(data):
    with pytest.raises(cc.InputError, match="at least 2 bulk samples that differ"):
        deconvolve(data.reference, data.bulk[:1], method="bisque")
    with pytest.raises(cc.InputError, match="No cell type is in 2 or more donors"):
        deconvolve(data.reference, data.bulk, method="music", donor="cell_type")
    shuffled = data.reference.copy()
    shuffled.obs["cell_type"] = np.random.default_rng(0).permutation(shuffled.obs["cell_type"])
    with pytest.raises(cc.InputError, match="too few for 4 cell types"):
        deconvolve(shuffled, data.bulk, method="dwls")


@given(st.integers(0, 1000), st.integers(1, 8))
def test_simplex_fit_is_optimal(seed, n_types):
    rng = np.random.default_rng(seed)
    profiles, y = rng.exponential(1e3, (n_types, 12)), rng.normal(1e3, 1e3, 12)
    p = fit_on_simplex(y, profiles)
    gradient = profiles @ (p @ profiles - y)
    assert p.min() >= 0
    assert p.sum() == pytest.approx(1)
    np.testing.assert_allclose(gradient[p > 0], gradient.min(), atol=1e-2)


@given(st.integers(0, 1000))
def test_cap_and_signature_equal_plain_searches(seed):
    rng = np.random.default_rng(seed)
    signature, halves = rng.lognormal(0, 2, (3, 60)), rng.random((8, 60)).argsort(axis=1) % 2
    y, weights = signature.sum(axis=0) * rng.lognormal(0, 0.4, 60), signature.sum(axis=0) ** -2
    weights /= weights.min()

    def compute_variance(cap):
        root = np.sqrt(np.minimum(weights, cap))
        x = np.array([np.linalg.lstsq((signature * root * half).T, y * root * half)[0] for half in halves])
        return (x / x.sum(axis=1, keepdims=True)).var(axis=0).sum()

    assert select_dampening_constant(y, signature, weights, halves) == min(
        2 ** np.arange(np.log2(weights.max())), key=compute_variance
    )
    means, markers = rng.lognormal(0, 1, (2, 400)), [rng.permutation(400)[:n] for n in (210, 70)]
    conditions = [np.linalg.cond(means[:, np.union1d(*(own[:n] for own in markers))]) for n in range(50, 201)]
    assert np.linalg.cond(means[:, choose_signature(means, markers)[1]]) == pytest.approx(min(conditions))


def test_command_writes_the_methods_answer(data, tmp_path):
    data.reference.copy().write_h5ad(tmp_path / "cells.h5ad")
    data.bulk.T.to_csv(tmp_path / "bulk.tsv", sep="\t")
    words = ["deconvolve", tmp_path / "cells.h5ad", tmp_path / "bulk.tsv", "--cell-type", "cell_type"]
    words += ["--method", "music", "--out", tmp_path / "out"]
    assert CliRunner().invoke(app, list(map(str, words))).exit_code == 2
    assert CliRunner().invoke(app, [*map(str, words), "--donor", "donor"]).exit_code == 0
    expected = deconvolve(data.reference, data.bulk, method="music").cell_fractions
    pd.testing.assert_frame_equal(cc.load(tmp_path / "out").cell_fractions, expected)
