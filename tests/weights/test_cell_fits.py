import numpy as np
from scipy import stats

from cellchoir.weights import cell_fits
from cellchoir.weights.preprocessing import find_platform_outliers

TYPES = np.repeat([0, 1, 2], [130, 7, 40])
COMPOSITIONS = np.array([[0.7, 0.299, 0.001], [0.5, 0.5, 0.0]])


def test_draws_follow_the_ratios_and_use_every_cell():
    rounds = cell_fits.count_required_rounds(TYPES, COMPOSITIONS)
    draws = cell_fits.draw_cells(TYPES, COMPOSITIONS, rounds, np.random.default_rng(0))
    assert np.bincount(draws.cells[draws.cells >= 0]).min() > 100
    for cells, shares, target in zip(*draws, strict=True):
        drawn = cells[cells >= 0]
        assert len(set(drawn)) == len(drawn)
        assert np.bincount(TYPES[drawn], minlength=3).tolist() == [[70, 7, 1], [50, 7, 0]][target]
        assert np.allclose(np.bincount(TYPES[drawn], shares[cells >= 0], 3), COMPOSITIONS[target])


def test_cells_without_noise_give_the_exact_weights():
    rng, truth = np.random.default_rng(0), np.array([1.0, 6.0, 3.0])
    profiles = rng.dirichlet(np.ones(50), 3) * 1e6
    rna = COMPOSITIONS * truth / (COMPOSITIONS @ truth)[:, None]
    draws = cell_fits.draw_cells(TYPES, COMPOSITIONS, 3, rng)
    parts = cell_fits.fit_draws(profiles[TYPES], rna @ profiles, draws)
    weights = cell_fits.pool_weights(cell_fits.compute_rna_shares(parts, draws, TYPES), COMPOSITIONS)
    np.testing.assert_allclose(weights / weights[0], truth, rtol=1e-5)


def test_a_cell_weighs_its_part_of_the_bulk_over_its_share_of_the_cells():
    draws = cell_fits.Draws(np.array([[0, 1], [0, 1]]), np.array([[0.8, 0.2]] * 2), np.array([0, 0]))
    summary = cell_fits.summarise_cells(7 * draws.shares * [[1, 6], [1.5, 4]], draws, np.array([2.0]), 2)
    np.testing.assert_allclose([summary.weight, summary.sd], [[1.25, 5], [0.25, 1]])


def test_the_variance_between_bulks_is_that_of_the_mean_of_their_log_weights():
    rng, fractions = np.random.default_rng(0), np.full((6, 2), 0.5)
    profiles, weights = rng.dirichlet(np.ones(50), 2) * 1e6, 1 + np.outer(rng.normal(0, 0.1, 6), [1, -1])
    uncertainty, _ = cell_fits.resample_fits(profiles, np.arange(2), fractions * weights @ profiles, fractions, rng)
    np.testing.assert_allclose(uncertainty.between, stats.sem(np.log(weights)) ** 2, rtol=0.1)


def test_platform_outliers_are_found_and_markers_of_large_cells_are_not():
    profiles = np.random.default_rng(0).lognormal(0, 1, (2, 500))
    profiles[0, :20] *= 30
    bulk = np.array([0.95, 0.05]) @ profiles
    bulk[[100, 200]] = 3 * bulk.max()
    assert np.flatnonzero(find_platform_outliers(profiles, bulk)).tolist() == [100, 200]


def test_a_gene_that_the_bulk_lacks_is_an_outlier_too():
    profiles = np.random.default_rng(0).uniform(1, 2, (1, 500))
    bulk, profiles[0, 100] = profiles[0].copy(), 10
    assert np.flatnonzero(find_platform_outliers(profiles, bulk)).tolist() == [100]
