import numpy as np
import pytest
from scipy import optimize, stats

from cellchoir.stats.marker_selection import rank_markers, select_markers
from cellchoir.stats.mixture import (
    DEGREES_OF_FREEDOM,
    PSEUDOCOUNT,
    MixtureModel,
    estimate_gene_effects,
    fit_mixtures,
)


def simulate_mixtures(sample_count, gene_count=400):
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(4, 1, gene_count) * rng.lognormal(0, 1.2, (4, gene_count))
    model = MixtureModel(profiles, 0 * profiles, np.empty((0, gene_count)), np.empty(0))
    return rng, model, rng.dirichlet(np.full(4, 2), sample_count)


def test_noiseless_mixtures_are_recovered():
    _, model, shares = simulate_mixtures(10)
    shares[0] = [1, 0, 0, 0]
    fit = fit_mixtures(7 * shares @ model.profiles, model)
    np.testing.assert_allclose(fit.shares, shares, atol=1e-3)
    assert fit.converged.all()


def test_mode_agrees_with_a_general_optimizer():
    rng, model, shares = simulate_mixtures(1)
    covariate = rng.normal(size=400)
    values = shares @ model.profiles * rng.lognormal(0.3 * covariate, 0.4)
    fit = fit_mixtures(values, model._replace(covariates=covariate[None], slope_sds=np.array([0.5])))

    def compute_loss(parameters):
        log_amounts, slope, scale = parameters[:4], parameters[4], np.exp(parameters[5])
        expected = np.exp(log_amounts) @ model.profiles * np.exp(slope * covariate)
        logs = np.log(values[0] + PSEUDOCOUNT), np.log(expected + PSEUDOCOUNT)
        prior = (slope / 0.5) ** 2 / 2 + 4 * log_amounts.var() / model.amount_sd**2 / 2
        return prior - stats.t.logpdf(logs[0], DEGREES_OF_FREEDOM, logs[1], scale).sum()

    mode = optimize.minimize(compute_loss, np.zeros(6)).x
    np.testing.assert_allclose(fit.amounts[0], np.exp(mode[:4]), atol=2e-3)
    assert fit.scale[0] == pytest.approx(np.exp(mode[5]), rel=0.02)


@pytest.mark.parametrize("read_count", [300, 1e6])
def test_objective_never_falls(read_count):
    rng, model, shares = simulate_mixtures(20)
    rates = shares @ model.profiles * rng.lognormal(0, 1.5, (20, 400))
    read_sizes = rates.sum(axis=1) / read_count
    values = rng.poisson(rates / read_sizes[:, None]) * read_sizes[:, None]
    fit = fit_mixtures(values, model._replace(log_variances=rng.uniform(0, 2, (4, 400))), read_sizes=read_sizes)
    assert fit.converged.all()
    assert (np.diff(fit.objective) >= 0).all()
    assert (fit.objective[:, -1] > fit.objective[:, 0]).any()


def test_outlying_genes_have_no_influence():
    _, model, shares = simulate_mixtures(5)
    values = shares @ model.profiles
    values[:, ::40] *= 1000
    np.testing.assert_allclose(fit_mixtures(values, model).shares, shares, atol=0.005)


def test_covariance_matches_repeated_sampling():
    rng, model, shares = simulate_mixtures(1)
    fit = fit_mixtures(
        shares @ model.profiles * np.exp(0.1 * rng.standard_t(DEGREES_OF_FREEDOM, (300, 400)).clip(-9, 9)), model
    )
    logs = np.log(fit.amounts) - np.log(fit.amounts).mean(axis=1, keepdims=True)
    np.testing.assert_allclose(logs.std(axis=0), np.sqrt(np.diag(fit.covariance.mean(axis=0))), rtol=0.3)


def test_offsets_remove_absent_types():
    _, model, shares = simulate_mixtures(1)
    shares[0, 0] = 0
    fit = fit_mixtures(shares @ model.profiles, model, offsets=np.array([[-np.inf, 0, 1, 2]]))
    assert fit.amounts[0, 0] == 0
    np.testing.assert_allclose(fit.amounts, shares, atol=1e-3)


def test_gene_effects_are_recovered_whatever_the_library_sizes():
    rng, model, shares = simulate_mixtures(8)
    effects, mixtures = rng.lognormal(0, 0.5, 400), shares @ model.profiles
    ratios = estimate_gene_effects(mixtures * effects * rng.uniform(0.5, 2, (8, 1)), mixtures) / effects
    assert np.log(ratios).std() < 0.01


def test_markers_separate_similar_types_whatever_the_gene_order():
    rng = np.random.default_rng(0)
    profiles = np.tile(rng.uniform(100, 200, 300), (3, 1))
    profiles[0, :100] *= rng.uniform(20, 50, 100)
    profiles[[0, 1], 100:105] *= 2  # The only genes that separate type 1 from type 2.
    markers, order = select_markers(profiles, 0 * profiles, 10), rng.permutation(300)
    assert set(range(100, 105)) <= set(markers)
    assert markers.max() < 105
    assert set(order[select_markers(profiles[:, order], 0 * profiles, 10)]) == set(markers)


def test_one_ranking_serves_every_marker_count():
    _, model, _ = simulate_mixtures(1)
    ranks = rank_markers(model.profiles, model.log_variances, 50)
    np.testing.assert_array_equal(np.flatnonzero(ranks < 7), select_markers(model.profiles, model.log_variances, 7))
