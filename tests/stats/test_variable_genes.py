import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellchoir.stats.variable_genes import compute_normalised_variance, estimate_biological_variance

methods = pytest.mark.parametrize(
    ("score", "threshold"), [(estimate_biological_variance, 0), (compute_normalised_variance, 1.5)]
)


def log_cpm(oracle):
    return np.log1p(1e6 * oracle.counts / oracle.library_sizes[:, None])


@pytest.mark.parametrize("column", ["bio", "bio_top"])
def test_biological_variance_matches_scran(r_oracle, jaccard, column):
    expected = r_oracle.genes[column].dropna()
    values = log_cpm(r_oracle)[:, expected.index]
    ours = estimate_biological_variance(values)
    assert jaccard(ours > 0, expected > 1e-12) >= 0.98
    # R bins the density that weights the genes a little differently.
    total = values.var(axis=0, ddof=1)
    np.testing.assert_allclose(total - ours, total - expected, rtol=0.01, atol=1e-4)


def test_normalised_variance_matches_mgcv(r_oracle, jaccard):
    ours, expected = compute_normalised_variance(log_cpm(r_oracle)), r_oracle.genes["normalised_variance"]
    assert jaccard(ours > 1.5, expected > 1.5) >= 0.98
    np.testing.assert_allclose(ours, expected, rtol=0.01, atol=1e-3)


@methods
def test_planted_genes_are_found_at_every_abundance(draw_counts, score, threshold):
    rng = np.random.default_rng(0)
    means = np.tile(rng.lognormal(5, 1.2, 1000), (30, 1))
    means[:, :50] *= rng.lognormal(0, 1, (30, 50))
    scores = score(np.log1p(draw_counts(rng, means)))
    assert (scores[:50] > threshold).all()
    assert (np.argsort(-scores)[:50] < 50).mean() > 0.9


def test_without_signal_half_the_genes_lie_above_the_trend_and_few_far_above(draw_counts):
    rng = np.random.default_rng(0)
    values = np.log1p(draw_counts(rng, np.tile(rng.lognormal(5, 1.2, 3000), (40, 1))))
    assert 0.45 < (estimate_biological_variance(values) > 0).mean() < 0.55
    assert (compute_normalised_variance(values) > 1.5).mean() < 0.02


@methods
@given(seed=st.integers(0, 999), n_samples=st.integers(1, 5), n_genes=st.integers(0, 60), depth=st.floats(-2, 6))
def test_small_inputs_give_finite_scores_and_constant_genes_are_not_variable(
    score, threshold, seed, n_samples, n_genes, depth
):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.lognormal(depth, 1, n_genes), (n_samples, n_genes))
    values = np.log1p(np.column_stack([np.zeros(n_samples), np.full(n_samples, 7), counts]))
    scores = score(values)
    assert np.isfinite(scores).all()
    assert (scores[:2] <= threshold).all()


@methods
def test_order_of_genes_and_samples_does_not_matter(r_oracle, score, threshold):
    values = log_cpm(r_oracle)
    np.testing.assert_allclose(score(values[::-1, ::-1])[::-1], score(values), atol=1e-6)


@methods
def test_identical_genes_are_not_variable(score, threshold):
    assert (score(np.tile([[1.0], [2.0], [4.0]], 50)) <= threshold).all()
