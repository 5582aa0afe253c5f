import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from cellchoir.stats.tmm import compute_relative_tmm_factors, compute_tmm_factors, select_tmm_reference


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float64])
def test_matches_edger(r_oracle, dtype):
    np.testing.assert_allclose(compute_tmm_factors(r_oracle.counts.astype(dtype)), r_oracle.samples["tmm"], rtol=1e-7)


def test_matches_edger_against_a_given_reference(r_oracle):
    factors = compute_relative_tmm_factors(r_oracle.counts, r_oracle.counts[0])
    expected = r_oracle.samples["tmm_against_first"]
    np.testing.assert_allclose(factors, expected / expected[0], rtol=1e-10)


def test_a_sample_alone_gets_the_factor_it_has_in_its_cohort(r_oracle):
    reference = r_oracle.counts[select_tmm_reference(r_oracle.counts)]
    assert (
        compute_relative_tmm_factors(r_oracle.counts[[2]], reference)
        == compute_relative_tmm_factors(r_oracle.counts, reference)[2]
    )


def test_undoes_a_planted_shift_in_composition():
    rng = np.random.default_rng(0)
    means = np.tile(rng.lognormal(6, 1, 2000), (2, 1))
    means[1, :100] *= 20
    counts = rng.poisson(means)
    sizes = counts.sum(axis=1) * compute_tmm_factors(counts)
    assert sizes[1] / sizes[0] == pytest.approx(1, abs=0.01)


def test_sparse_counts_take_the_fullest_sample_as_reference():
    counts = np.zeros((7, 40), dtype=int)
    counts[np.arange(40) % 7, np.arange(40)] = 1
    counts[4] *= 9
    assert select_tmm_reference(counts) == 4


@given(arrays(np.int64, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.integers(0, 6)))
def test_factors_multiply_to_one_and_ignore_gene_order_and_unseen_genes(counts):
    factors = compute_tmm_factors(counts)
    assert factors.prod() == pytest.approx(1)
    np.testing.assert_allclose(compute_tmm_factors(np.pad(counts[:, ::-1], [(0, 0), (0, 9)])), factors)
