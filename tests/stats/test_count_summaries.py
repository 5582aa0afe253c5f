import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from cellchoir.stats.count_summaries import CountHistogram, WeightedCounts
from cellchoir.stats.negative_binomial import build_one_way_model


@given(spread=st.floats(0, 2), dispersion=st.sampled_from([1e-4, 0.1, 5]))
def test_condensed_rows_have_the_likelihood_and_optimum_of_the_samples(draw_counts, spread, dispersion):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, spread, 400)
    y = draw_counts(rng, sizes[:, None] * np.geomspace(0.05, 1e4, 12), dispersion)
    model = build_one_way_model([WeightedCounts.from_samples(y, sizes)])
    assert len(model.data.weights) < 40
    log_rate, likelihood = model.fit(dispersion, tolerance=1e-10)
    mu = sizes[:, None] * np.exp(log_rate)
    expected = (y * np.log(mu) - (y + 1 / dispersion) * np.log1p(dispersion * mu)).sum(axis=0)
    # A deviance of about 400 is the difference of two such sums.
    np.testing.assert_allclose(likelihood, expected, rtol=0, atol=0.1)
    newton_step = ((y - mu) / (1 + dispersion * mu)).sum(axis=0) / (mu / (1 + dispersion * mu)).sum(axis=0)
    np.testing.assert_allclose(newton_step, 0, atol=1e-4)


@pytest.mark.parametrize("scale", [1, 0.37, 10**6])
def test_tally_sums_equal_sums_over_samples(draw_counts, scale):
    rng = np.random.default_rng(0)
    y = scale * draw_counts(rng, np.tile(rng.lognormal(3, 3, 3000), (100, 1)))
    phi = rng.lognormal(-2, 1, 3000)
    histogram = CountHistogram.from_samples(y)
    np.testing.assert_allclose(histogram.totals, y.sum(axis=0))
    gamma_terms = special.gammaln(y + 4) - special.gammaln(4) + y * np.log(0.25)
    np.testing.assert_allclose(histogram.sum_gamma_terms(0.25), gamma_terms.sum(axis=0), atol=1e-9)
    saturated = special.xlogy(y, y) - (y + 1 / phi) * np.log1p(phi * y)
    np.testing.assert_allclose(histogram.compute_saturated_likelihood(phi), saturated.sum(axis=0), atol=1e-9)


def test_a_prior_count_leaves_a_gene_with_half_of_each_library_at_a_half():
    sizes = np.array([4.0, 10, 16])
    padded = WeightedCounts.from_samples(np.column_stack([sizes / 2, 0 * sizes]), sizes).add_prior(2)
    np.testing.assert_allclose(padded.counts[:, 0] / np.exp(padded.log_sizes), 0.5)
    np.testing.assert_allclose(padded.counts[:, 1], [0.8, 2, 3.2])
