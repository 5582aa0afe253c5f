import numpy as np
import pytest

from cellchoir.stats.gene_filter import select_expressed_genes


@pytest.mark.parametrize("min_count", [2, 100])
def test_is_identical_to_edger(r_oracle, min_count):
    keep = select_expressed_genes(r_oracle.counts, min_count=min_count)
    np.testing.assert_array_equal(keep, r_oracle.genes[f"keep_{min_count}"])


def test_is_identical_to_edger_with_groups(r_oracle):
    keep = select_expressed_genes(r_oracle.counts, min_count=10, min_prop=0.7, group_size=len(r_oracle.counts) / 3)
    np.testing.assert_array_equal(keep, r_oracle.genes["keep_by_type"])


def test_a_gene_of_one_small_group_is_kept_only_with_its_size():
    counts = np.full((12, 2), 1000)
    counts[3:, 0] = 0
    assert select_expressed_genes(counts, min_count=10).tolist() == [False, True]
    assert select_expressed_genes(counts, min_count=10, group_size=3).tolist() == [True, True]


def test_empty_samples_express_nothing():
    counts = np.array([[0, 0], [0, 0], [0, 0], [500, 0], [500, 20]])
    assert select_expressed_genes(counts, min_count=10, group_size=2).tolist() == [True, False]
    assert not select_expressed_genes(counts[:3], min_count=10).any()


def test_counts_on_the_threshold_fall_as_in_edger(r_oracle):
    n_passed = sum(select_expressed_genes(r_oracle.counts[:3], min_count=k) for k in range(1, 41))
    np.testing.assert_array_equal(n_passed, r_oracle.genes["n_filters_passed"])
