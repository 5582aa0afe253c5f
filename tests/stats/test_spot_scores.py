import numpy as np
import pytest
from scipy import sparse, stats
from scipy.spatial.distance import cdist

from cellchoir.stats.neighbours import build_pooling_matrix
from cellchoir.stats.spot_scores import NullMoments, compute_gene_sums, compute_z_scores, sum_selected_spots


@pytest.mark.parametrize("depth", [10, 2000])
def test_gene_moments_are_those_of_the_rates_at_any_depth(depth):
    rng, alpha = np.random.default_rng(0), np.array([1.0, 2, 5])
    counts = rng.multinomial(rng.poisson(depth, 20_000), rng.dirichlet(alpha, 20_000))
    sums = compute_gene_sums([sparse.csr_array(part) for part in np.split(counts, 2)])
    means = sums[:, 1] / sums[:, 0]
    np.testing.assert_allclose(means, stats.dirichlet.mean(alpha), rtol=0.03)
    np.testing.assert_allclose(sums[:, 3] / sums[:, 2] - means**2, stats.dirichlet.var(alpha), rtol=0.08)


def test_the_tail_of_a_poisson_count_is_near_or_below_the_nominal_rate():
    counts, null = np.arange(400.0)[:, None], NullMoments(*np.array([[1.0], [1], [0], [1], [1]]))
    tails = []
    for mean in np.geomspace(0.005, 200, 60):
        z = compute_z_scores(counts, np.full_like(counts, mean), np.full(len(counts), mean), null)
        tails.append(stats.poisson.pmf(counts, mean)[z > 2].sum())
    assert max(tails) < 0.045
    assert np.mean(tails) == pytest.approx(stats.norm.sf(2), abs=0.008)


@pytest.mark.parametrize("min_depth", [0, 150, 900, 10**6])
def test_each_pool_is_the_smallest_disc_with_enough_counts(min_depth):
    positions = np.column_stack(np.divmod(np.arange(144), 12)).astype(float)
    depths, distances = np.random.default_rng(0).integers(1, 200, 144), cdist(positions, positions)
    for pool, row in zip(build_pooling_matrix(positions, depths, min_depth, 1).toarray(), distances, strict=True):
        radius = next((r for r in np.unique(row[row < 4.1]) if depths[row <= r].sum() >= min_depth), 4.1)
        np.testing.assert_array_equal(pool > 0, row <= min(1.05 * radius, 4.1))
        assert (pool[row < 0.85 * radius] == 1).all()
        assert pool @ depths == pytest.approx(np.clip(min_depth, depths[row == 0][0], depths[row < 4.1].sum()))


def test_selected_spots_are_summed_over_blocks_and_any_number_of_masks():
    rng = np.random.default_rng(0)
    counts, masks = rng.poisson(0.5, (30, 20)).astype(np.int32), rng.random((30, 11)) < 0.4
    blocks = [sparse.csr_array(counts[:7]), sparse.csr_array(counts[7:])]
    np.testing.assert_array_equal(sum_selected_spots(blocks, masks), counts.T @ masks)
