import numpy as np
import pytest

from cellchoir.views.sampling import ProfileDepths, RatePrior

PRIOR_CPM = 5.0


def simulate_log_cpm(library_sizes, log_fold_changes=0.0, gene_count=4000):
    """Draw genes of 100 CPM with a dispersion of 0.1."""
    rng = np.random.default_rng(0)
    rates = 100 * np.exp(log_fold_changes) * rng.gamma(10, 0.1, (len(library_sizes), gene_count))
    counts = rng.poisson(rates * library_sizes[:, None] / 1e6)
    depths = ProfileDepths(library_sizes, np.full(len(counts), np.nan), np.full(len(counts), PRIOR_CPM))
    return np.log(1e6 * counts / library_sizes[:, None] + PRIOR_CPM), np.log(rates + PRIOR_CPM), depths


def test_the_prior_recovers_the_planted_mean_and_dispersion_and_skips_missing_values():
    values, _, depths = simulate_log_cpm(np.geomspace(1e4, 1e7, 60), gene_count=500)
    values[::2, :250], values[:, 0] = np.nan, np.nan
    prior = RatePrior.estimate(values, depths)
    assert np.isnan(prior.mean_cpm[0])
    for genes in (slice(1, 250), slice(250, None)):
        assert prior.mean_cpm[genes].mean() == pytest.approx(100, rel=0.02)
        assert prior.dispersion[genes].mean() == pytest.approx(0.1, rel=0.1)


def test_working_values_are_unbiased_at_every_depth_and_have_the_stated_variance():
    values, truth, depths = simulate_log_cpm(np.array([3e3, 3e4, 3e5, 3e8]))
    corrections, variances = RatePrior(np.full(4000, 100.0), np.full(4000, 0.1)).linearize(values, depths)
    errors = values + corrections - truth
    assert (values - truth)[0].mean() < -1.5
    np.testing.assert_allclose(np.average(errors, axis=1, weights=1 / (variances + 0.1)), 0, atol=0.07)
    np.testing.assert_allclose((errors**2 / variances).mean(axis=1), 1, atol=0.2)
    assert np.abs(corrections[-1]).max() < 1e-4


def test_a_fold_change_has_the_same_size_in_a_shallow_profile():
    values, truth, depths = simulate_log_cpm(np.array([5e3, 5e3]), np.array([[-0.3], [0.3]]), gene_count=20_000)
    corrections, _ = RatePrior(np.full(20_000, 100.0), np.full(20_000, 0.2)).linearize(values, depths)
    assert np.diff((values + corrections).mean(axis=1)) == pytest.approx(np.diff(truth.mean(axis=1)), rel=0.2)
