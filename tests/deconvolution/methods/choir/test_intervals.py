import numpy as np

from cellchoir.deconvolution.methods.choir.intervals import Composition, compute_intervals


def test_intervals_of_types_and_sums_match_draws_of_the_log_amounts():
    fractions, groups = np.array([[0.1, 0.3, 0.6]]), np.vstack([np.eye(3), [1, 1, 0]])
    covariance = np.array([[0.04, -0.02, 0], [-0.02, 0.03, 0], [0, 0, 0.01]])
    draws = fractions * np.exp(np.random.default_rng(0).multivariate_normal(np.zeros(3), covariance, 50_000))
    expected = np.quantile(draws @ groups.T / draws.sum(axis=1, keepdims=True), [0.05, 0.95], axis=0)
    limits = compute_intervals(Composition(fractions, covariance[None], np.zeros((1, 3))), groups)
    np.testing.assert_allclose(np.vstack(limits), expected, atol=0.005)


def test_the_discrepancy_lets_the_interval_of_a_rare_type_reach_zero():
    composition = Composition(np.array([[0.002, 0.998]]), np.zeros((1, 2, 2)), np.full((1, 2), 0.05**2))
    lower, upper = compute_intervals(composition, np.eye(2))
    assert (lower[0, 0], upper[0, 1]) == (0, 1)
    assert 0.01 < upper[0, 0] < 0.03
