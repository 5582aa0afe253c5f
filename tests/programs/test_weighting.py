import anndata
import numpy as np
import pandas as pd
import pytest

import cellchoir as cc


@pytest.fixture(scope="module")
def uneven():
    """An atlas whose profiles have 3 to 300 cells, its profiles, and its default model."""
    truth = cc.simulate.simulate_atlas(n_samples=30, n_genes=600, n_cells=(3, 300), depth=400, missing=0)
    profiles = cc.pseudobulk(truth.atlas, sample="sample", cell_type="cell_type")
    return truth, profiles, cc.fit_programs(cc.build_views(profiles))


def test_weights_halve_the_error_of_the_best_cell_threshold(uneven, recovery):
    truth, profiles, model = uneven
    errors = []
    for min_cells in (3, 10, 25):
        views = cc.build_views(profiles, min_cells=min_cells, weighting="none")
        scores = cc.fit_programs(views, n_factors=3, weighting="none").scores
        errors.append(1 - recovery(scores.reindex(truth.scores.index, fill_value=0), truth.scores).mean())
    assert model.scores.shape == (30, 3)
    assert 1 - recovery(model.scores, truth.scores).mean() < min(errors) / 2


def test_the_selected_number_of_factors_gives_the_same_model(uneven):
    _, profiles, model = uneven
    fixed = cc.fit_programs(cc.build_views(profiles), n_factors=3)
    pd.testing.assert_frame_equal(fixed.scores, model.scores, check_exact=True)


def test_projection_and_variance_use_the_likelihood_of_the_fit(uneven):
    _, profiles, model = uneven
    for data in (profiles, cc.build_views(profiles)):
        np.testing.assert_allclose(cc.project(model, data).scores.loc[model.scores.index], model.scores, atol=0.03)
    assert model.compute_variance_explained("B", ["Factor1"]) == pytest.approx(
        model.variance.loc["B", "Factor1"], abs=2e-3
    )


def test_no_weighting_is_the_fit_of_plain_tables(uneven):
    views = cc.build_views(uneven[1])
    plain = cc.fit_programs({name: view.to_df() for name, view in views.mod.items()}, n_factors=3)
    pd.testing.assert_frame_equal(
        cc.fit_programs(views, n_factors=3, weighting="none").scores, plain.scores, check_like=True, atol=1e-3
    )
    with pytest.raises(cc.InputError, match="weighting is 'cells'"):
        cc.fit_programs(views, weighting="cells")


@pytest.mark.parametrize("path", ["kang2018_ifnb/cells_16samples.h5ad", "kuppe2022_mi_toy/pseudobulk.h5ad"])
def test_a_default_factor_separates_the_conditions(public_data, path):
    model = cc.fit_programs(cc.build_views(public_data / "atlas" / path))
    ranges = model.scores["Factor1"].groupby(model.samples["condition"]).agg(["min", "max"])
    assert ranges["min"].max() > ranges["max"].min()


def test_halves_of_the_nuclei_give_the_same_factors(public_data):
    atlas = anndata.read_h5ad(public_data / "atlas" / "velmeshev2019_asd_glia" / "cells.h5ad")
    scores = cc.fit_programs(cc.build_views(atlas)).scores
    assert 0 < (scores**2 / (scores**2).sum()).max(axis=None) < 0.5
    is_first = np.random.default_rng(0).random(atlas.n_obs) < 0.5
    models = [cc.fit_programs(cc.build_views(atlas[rows]), n_factors=4) for rows in (is_first, ~is_first)]
    depth = np.log(sum(model.preparation["profiles"]["library_size"] for model in models).unstack("view"))
    design = (depth - depth.mean()).fillna(0).assign(intercept=1.0)
    bases = []
    for model in models:
        z = model.scores.loc[design.index].to_numpy()
        bases.append(np.linalg.qr(z - design.to_numpy() @ np.linalg.lstsq(design, z)[0]).Q)
    assert np.mean(np.linalg.svdvals(bases[0].T @ bases[1]) ** 2) > 0.8
