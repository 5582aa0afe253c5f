import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, special

import cellchoir as cc
from cellchoir.deconvolution.spots.solver import Components, compute_posterior_variance, solve_spots

GRID = np.column_stack(np.divmod(np.arange(400), 20)).astype(float)


def deconvolve(slide, reference, **options):
    sets = pd.DataFrame({"source": "any", "target": slide.to_df().sum().nlargest(20).index})
    return cc.map_spatial(sets, slide, reference=reference, **options)


def compute_error(result, truth):
    return np.sqrt(np.mean((result.proportions[truth.columns].to_numpy() - truth.to_numpy()) ** 2))


@pytest.fixture(scope="module")
def reference():
    return cc.simulate.simulate_slides(n_slides=1, n_spots=4, n_genes=400).reference


def make_slide(reference, proportions, depth, gene_effects=1):
    profiles = reference.to_df().groupby(reference.obs["cell_type"]).mean() * gene_effects
    rates = proportions @ profiles.to_numpy()
    counts = np.random.default_rng(0).poisson(depth * rates / rates.sum(axis=1, keepdims=True))
    slide = anndata.AnnData(sparse.csr_array(counts), var=reference.var, obsm={"spatial": GRID[: len(counts)]})
    return slide, pd.DataFrame(proportions, columns=profiles.index)


def test_the_solver_reaches_the_optimum_of_collinear_types():
    rng = np.random.default_rng(0)
    profiles, weights = rng.lognormal(0, 1, (200, 1)) * rng.lognormal(0, 0.3, (200, 5)), rng.uniform(0.3, 1, 200)
    profiles /= weights @ profiles
    counts, priors = rng.poisson(2000 * rng.dirichlet(np.ones(5), 6) @ profiles.T), np.array([0.1, 0.3, 0.5, 1, 2])
    theta, _ = solve_spots(
        sparse.csr_array(counts), Components(np.arange(200), weights, profiles), priors, np.full(5, 0.2)
    )

    def compute_loss(logits, y):
        return -(weights * y) @ np.log(profiles @ special.softmax(logits)) - priors @ special.log_softmax(logits)

    expected = [special.softmax(optimize.minimize(compute_loss, np.zeros(5), (y,)).x) for y in counts]
    np.testing.assert_allclose(theta, expected, atol=0.005)


def test_types_that_share_no_genes_get_the_dirichlet_posterior():
    counts, priors = sparse.csr_array([[30, 10, 0]]), np.array([1.0, 2, 3])
    components, posterior = Components(np.arange(3), np.ones(3), np.eye(3) + 1e-9), np.array([31, 12, 3]) / 46
    theta, _ = solve_spots(counts, components, priors, np.full(3, 1 / 3))
    np.testing.assert_allclose(theta[0], posterior, atol=1e-5)
    variance = compute_posterior_variance(counts, components, priors, theta)
    assert variance == pytest.approx((1 - posterior @ posterior) / 47, rel=0.03)


def test_gene_effects_and_absent_types_do_not_bias_the_proportions(reference):
    rng = np.random.default_rng(1)
    proportions = np.column_stack([rng.dirichlet([2, 1, 0.5, 0.5], 400), np.zeros((400, 2))])
    slide, truth = make_slide(reference, proportions, 2000, rng.lognormal(0, 0.7, reference.n_vars))
    result = deconvolve(slide, reference)
    assert compute_error(result, truth) < 0.04
    np.testing.assert_allclose(result.proportions.sum(axis="columns"), 1, atol=1e-5)
    assert result.proportions[truth.columns[4:]].mean(axis=None) < 0.02


def test_smoothing_helps_in_smooth_tissue_and_leaves_independent_spots_and_views_alone(reference):
    smooth = special.softmax(1.5 * np.sin(GRID @ np.random.default_rng(0).normal(0, 0.25, (2, 6))), axis=1)
    slide, truth = make_slide(reference, smooth, 40)
    smoothed, plain = (deconvolve(slide, reference, smoothing=smoothing) for smoothing in (True, False))
    assert compute_error(smoothed, truth) < 0.8 * compute_error(plain, truth)
    pd.testing.assert_frame_equal(smoothed.views["neighbours"], plain.views["neighbours"])
    slide.obsm["spatial"] = np.random.default_rng(0).permutation(GRID)
    np.testing.assert_allclose(deconvolve(slide, reference).proportions, plain.proportions, atol=0.02)


def test_row_order_empty_spots_and_a_single_spot(reference):
    slide, truth = make_slide(reference, np.random.default_rng(0).dirichlet(np.ones(6), 60), 500)
    slide.X = slide.X.toarray() * (np.arange(60) > 0)[:, None]
    expected = deconvolve(slide, reference).proportions
    assert expected.isna().any(axis="columns").tolist() == [True] + [False] * 59
    np.testing.assert_allclose(deconvolve(slide[::-1, ::-1].copy(), reference).proportions[::-1], expected, atol=2e-3)
    assert compute_error(deconvolve(slide[1:2].copy(), reference), truth[1:2]) < 0.07


def test_spots_of_real_cells_of_other_donors(public_data):
    cells = anndata.read_h5ad(public_data / "atlas/velmeshev2019_asd_glia/cells.h5ad")
    is_held_out = cells.obs["donor"].isin(cells.obs["donor"].unique()[::2]).to_numpy()
    rng, held_out = np.random.default_rng(0), cells[is_held_out]
    mixing = sparse.csr_array(
        (np.ones(1200), (np.arange(1200) // 3, rng.choice(held_out.n_obs, 1200))), (400, held_out.n_obs)
    )
    counts = sparse.csr_array(mixing @ held_out.X)
    counts.data = rng.binomial(counts.data.astype(int), 0.1)
    types = pd.get_dummies(held_out.obs["cell_type"], dtype=float)
    truth = pd.DataFrame(mixing @ types.to_numpy() / 3, columns=list(types))
    result = deconvolve(anndata.AnnData(counts, var=cells.var, obsm={"spatial": GRID}), cells[~is_held_out].copy())
    assert compute_error(result, truth) < 0.55 * np.sqrt(truth.var().mean())
