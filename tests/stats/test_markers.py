import numpy as np
import pytest
from scipy import stats

from cellchoir.stats.markers import run_marker_tests


def select_markers(log2_fold_change, p_value):
    return (stats.false_discovery_control(p_value, axis=1) < 0.01) & (log2_fold_change > 1)


def test_matches_edger(r_oracle, jaccard):
    ours = run_marker_tests(r_oracle.counts, r_oracle.samples["cell_type"].to_numpy())
    theirs = [r_oracle.genes[[f"type{k}.{name}" for k in range(3)]].to_numpy().T for name in ("logFC", "PValue")]
    np.testing.assert_allclose(ours[0], theirs[0], atol=0.005)
    np.testing.assert_allclose(np.log(ours[1]), np.log(theirs[1]), rtol=0.02, atol=0.02)
    assert jaccard(select_markers(*ours), select_markers(*theirs)) >= 0.98


def test_planted_markers_are_found_among_many_uneven_profiles(draw_counts, jaccard):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(4), [200, 100, 30, 5])
    planted = np.arange(600) // 20 == np.arange(4)[:, None]
    means = rng.lognormal(3, 1, 600) * np.where(planted, 8, 1)[groups] * rng.lognormal(0, 1.2, (len(groups), 1))
    assert jaccard(select_markers(*run_marker_tests(draw_counts(rng, means), groups)), planted) > 0.97


def test_null_p_values_are_calibrated(draw_counts):
    rng = np.random.default_rng(0)
    counts = draw_counts(rng, rng.lognormal(4, 1, 4000) * rng.lognormal(0, 0.5, (45, 1)))
    _, p_value = run_marker_tests(counts, np.arange(45) % 3)
    low, high = stats.binom.interval(0.999, 4000, 0.05)
    assert all(low <= n <= high for n in (p_value < 0.05).sum(axis=1))


def test_order_empty_profiles_and_unused_codes_do_not_matter(r_oracle):
    groups = r_oracle.samples["cell_type"].to_numpy()
    change, p_value = run_marker_tests(r_oracle.counts, groups)
    padded = np.pad(r_oracle.counts[::-1], [(0, 1), (0, 0)]).astype(np.float32)
    other_change, other_p_value = run_marker_tests(padded, np.append(groups[::-1] + 1, 2))
    np.testing.assert_allclose(other_change, [0 * change[0], *change], atol=1e-6)
    np.testing.assert_allclose(other_p_value, [np.ones(change.shape[1]), *p_value], atol=1e-5)


@pytest.mark.parametrize(("groups", "n_genes"), [([0, 0, 0], 5), ([0, 1], 5), ([0, 0, 1, 1], 0)])
def test_nothing_to_compare_gives_no_markers(groups, n_genes):
    change, p_value = run_marker_tests(np.full((len(groups), n_genes), 3), np.array(groups))
    assert change.shape == (max(groups) + 1, n_genes)
    assert (change == 0).all()
    assert (p_value == 1).all()
