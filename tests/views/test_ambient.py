import anndata
import numpy as np
import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.views.ambient import estimate_contamination, find_ambient_factors, find_ambient_genes


def draw_sums(contamination):
    """Three cell types with 30 exclusive genes each. Genes 90 to 119 are five times higher in the first."""
    rng = np.random.default_rng(0)
    rates = np.tile(rng.lognormal(0, 1, 1000), (3, 1))
    rates[:, :90] *= 5 * (np.arange(90) // 30 == np.arange(3)[:, None])
    rates[0, 90:120] *= 5
    rates /= rates.sum(axis=1, keepdims=True)
    mixing = contamination + np.diag(1 - contamination.sum(axis=1))
    return pd.DataFrame(rng.poisson(5e6 * mixing @ rates), list("ABC"), dtype=float)


def test_planted_contamination_is_recovered_and_a_gene_that_is_only_higher_elsewhere_stays():
    expected = np.array([[0, 0.02, 0.002], [0.03, 0, 0.01], [0.005, 0.06, 0]])
    sums = draw_sums(expected)
    contamination = estimate_contamination(sums)
    np.testing.assert_allclose(contamination, expected, rtol=0.2)
    sources = find_ambient_genes(sums, contamination.loc["B"])
    assert sources.to_dict() == dict.fromkeys(range(30), "A") | dict.fromkeys(range(60, 90), "C")


def test_types_without_specific_genes_do_not_contaminate_each_other():
    sums = draw_sums(np.zeros((3, 3))).iloc[:, 115:]
    assert not estimate_contamination(sums).any(axis=None)


def test_an_unmeasured_gene_is_no_evidence():
    expected = 0.04 * (1 - np.eye(3))
    sums = draw_sums(expected)
    sums.iloc[1, :15] = np.nan
    assert estimate_contamination(sums).loc["B", "A"] == pytest.approx(0.04, rel=0.2)


def test_an_excluded_cell_type_remains_a_source(planted, planted_profiles):
    views = cc.build_views(planted_profiles, exclude_cell_type="B")
    assert planted.markers.query("cell_type == 'B'")["gene"].isin(views["Mφ"].var_names).mean() < 0.05
    assert "B" in set(views.uns["contamination"]["source"])


@pytest.mark.parametrize("source", ["in the atlas", "absent"])
def test_only_the_factor_that_follows_ambient_rna_is_flagged(source):
    truth = cc.simulate.simulate_atlas(n_cell_types=5, n_genes=1500, n_cells=30, depth=4000, ambient=0.15, seed=2)
    atlas = truth.atlas[truth.atlas.obs["cell_type"] != "B"] if source == "absent" else truth.atlas
    model = cc.fit_programs(cc.build_views(atlas, remove_background=source == "absent"), n_factors=4)
    flags = find_ambient_factors(model.loadings, model.preparation)
    is_planted = model.scores.apply(lambda scores: truth.scores.corrwith(scores).abs().max() > 0.7)
    assert (flags != "").tolist() == (~is_planted).tolist()
    assert set(flags[~is_planted].item().split(", ")) <= set(truth.markers["gene"])


def test_interferon_genes_stay_in_the_views_of_shallow_blood_cells(public_data):
    views = cc.build_views(public_data / "atlas" / "kang2018_ifnb" / "cells_16samples.h5ad")
    assert views.n_mod >= 7
    assert sum("ISG15" in view.var_names for view in views.mod.values()) >= 6
    assert not views["CD4 T"].var_names.isin(["HBB", "CCL2"]).any()
    model = cc.fit_programs(views, n_factors=1)
    assert find_ambient_factors(model.loadings, model.preparation).item() == ""


def test_neuronal_rna_in_glia_is_flagged_without_neurons_in_the_atlas(public_data):
    model = cc.fit_programs(
        cc.build_views(public_data / "atlas" / "velmeshev2019_asd_glia" / "cells.h5ad"), n_factors=4
    )
    neuronal = model.loadings.query("feature in ['SNAP25', 'NRGN']").mean().abs().idxmax()
    assert find_ambient_factors(model.loadings, model.preparation)[neuronal] != ""


def test_ambient_rna_is_flagged_between_cell_types_that_differ_only_mildly():
    rng, samples = np.random.default_rng(0), [f"S{index:02}" for index in range(30)]
    shares, program = rng.uniform(0, 0.4, (30, 1)), rng.normal(size=(30, 1)) * rng.normal(0, 0.2, (4, 1, 1000))
    rates = np.exp(
        rng.normal(0, 1, 1000) + rng.normal(0, 0.5, (4, 1, 1000)) + program + rng.normal(0, 0.1, program.shape)
    )
    rates /= rates.sum(axis=2, keepdims=True)
    counts = rng.poisson(5e5 * ((1 - shares) * rates + shares * rates.mean(axis=0))).reshape(-1, 1000)
    obs = pd.DataFrame({"sample": samples * 4, "cell_type": np.repeat(list("ABCD"), 30), "n_cells": 200})
    model = cc.fit_programs(cc.build_views(anndata.AnnData(counts, obs.rename(index=str))), n_factors=2)
    follows_shares = model.scores.corrwith(pd.Series(shares[:, 0], samples)).abs() > 0.8
    assert follows_shares.sum() == 1
    assert ((find_ambient_factors(model.loadings, model.preparation) != "") == follows_shares).all()
