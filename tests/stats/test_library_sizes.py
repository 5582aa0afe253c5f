import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from cellchoir.stats.library_sizes import GeneRates, compute_squared_cv, estimate_library_sizes, fit_gene_rates
from cellchoir.stats.tmm import compute_tmm_factors


def draw_rates(rng, gene_count=3000):
    rates = rng.lognormal(0, 1.5, gene_count)
    return rates / rates.sum()


def test_sizes_are_unbiased_over_three_orders_of_depth_where_tmm_is_not(draw_counts):
    rng, sizes = np.random.default_rng(0), np.geomspace(2e3, 2e6, 30)
    counts = draw_counts(rng, np.outer(sizes, draw_rates(rng)), 0.05)
    assert np.abs(np.log(estimate_library_sizes(counts, fit_gene_rates(counts)) / sizes)).max() < 0.06
    assert np.ptp(np.log(counts.sum(axis=1) * compute_tmm_factors(counts) / sizes)) > 0.3


def test_a_one_sided_change_moves_the_sizes_less_than_it_moves_tmm(draw_counts):
    rng = np.random.default_rng(0)
    means = np.tile(1e6 * draw_rates(rng), (20, 1))
    means[:10, :600] *= 4
    counts = draw_counts(rng, means, 0.03)
    sizes, tmm = (
        estimate_library_sizes(counts, fit_gene_rates(counts)),
        counts.sum(axis=1) * compute_tmm_factors(counts),
    )
    bias, tmm_bias = (np.log(values[:10].mean() / values[10:].mean()) for values in (sizes, tmm))
    assert abs(bias) < min(0.07, abs(tmm_bias))


@given(st.integers(0, 1000))
def test_sizes_solve_the_estimating_equation_on_the_measured_genes(seed):
    rng = np.random.default_rng(seed)
    genes = GeneRates(draw_rates(rng, 200), rng.uniform(0.05, 0.3, 200))
    counts = np.where(rng.random(200) < 0.3, np.nan, rng.poisson(rng.uniform(2e3, 1e5) * genes.rates))

    def compute_score(size):
        return np.nansum((counts - size * genes.rates) / (1 + genes.dispersions * size * genes.rates))

    expected = optimize.brentq(compute_score, 1, 1e7)
    assert estimate_library_sizes(counts[None], genes)[0] == pytest.approx(expected, rel=1e-3)


def test_one_extreme_gene_does_not_set_the_size_and_an_empty_row_has_none():
    genes = GeneRates(np.full(500, 1 / 500), np.full(500, 0.05))
    counts = np.array([np.full(500, 20.0), np.zeros(500)])
    counts[0, 0] = 10_000
    sizes = estimate_library_sizes(counts, genes)
    assert sizes[0] == pytest.approx(10_000, rel=0.02)
    assert np.isnan(sizes[1])


def test_the_excess_over_poisson_noise_is_the_planted_dispersion(draw_counts):
    rng, sizes = np.random.default_rng(0), np.geomspace(2e3, 2e6, 60)
    rates = draw_rates(rng)
    counts = draw_counts(rng, np.outer(sizes, rates), 0.2)
    total, poisson = compute_squared_cv(counts, sizes, GeneRates(rates, np.full(len(rates), 0.1)))
    assert np.mean(total - poisson) == pytest.approx(0.2, rel=0.05)
