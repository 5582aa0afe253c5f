import numpy as np
import pytest
from scipy import stats

from cellchoir.stats.hurdle import DetectionStatistics, compute_hurdle_p_values


def summarise(*groups):
    parts = [([len(v)], (v != 0).sum(axis=0), v.sum(axis=0), (v**2).sum(axis=0)) for v in groups]
    return DetectionStatistics(*map(np.array, zip(*parts, strict=True)))


def logs(counts):
    return np.log2(counts + 0.1) * (counts > 0)


@pytest.mark.parametrize("mean", [0.5, 3, 100])
def test_null_rate_is_nominal(mean):
    rng = np.random.default_rng(0)
    groups = [logs(rng.negative_binomial(2, 2 / (2 + mean), (n, 4000))) for n in (100, 200, 300)]
    assert np.mean(compute_hurdle_p_values(summarise(*groups)) < 0.05) == pytest.approx(0.05, abs=0.012)


def test_agrees_with_a_g_test_plus_a_t_test():
    rng = np.random.default_rng(1)
    a, b = (rng.normal(level, 1, (400, 30)) * (rng.random((400, 30)) < p) for level, p in ((5, 0.5), (5.2, 0.55)))
    for gene, p_value in enumerate(compute_hurdle_p_values(summarise(a, b))[0]):
        x, y = a[a[:, gene] != 0, gene], b[b[:, gene] != 0, gene]
        table, n = [[len(x), 400 - len(x)], [len(y), 400 - len(y)]], len(x) + len(y)
        detection = stats.chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic
        level = n * np.log1p(stats.ttest_ind(x, y).statistic ** 2 / (n - 2))
        assert stats.chi2.isf(p_value, 2) == pytest.approx(detection + level, rel=0.01)


def test_genes_without_variance_are_finite():
    a, b = np.tile([0.0, 1, 1], (20, 1)), np.tile([0.0, 1, 0], (20, 1))
    p_values = compute_hurdle_p_values(summarise(a, b))
    np.testing.assert_allclose(p_values[:, :2], 1)
    assert (p_values[:, 2] < 1e-10).all()


def test_a_lone_gene_in_few_cells_is_a_t_test_with_four_more_degrees_of_freedom():
    a, b = np.random.default_rng(0).normal([[[5]], [[7]]], 1, (2, 4, 1))
    t = stats.ttest_ind(a, b)
    expected = stats.chi2.sf((t.df + 4) * np.log1p(t.statistic**2 / (t.df + 4)), 1)
    np.testing.assert_allclose(compute_hurdle_p_values(summarise(a, b))[0], expected, rtol=1e-4)
