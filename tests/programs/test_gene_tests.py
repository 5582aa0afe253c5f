import numpy as np
import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.stats.gene_regression import GeneData, _solve_regression


def test_the_random_intercept_matches_dense_generalised_least_squares():
    rng, donors = np.random.default_rng(0), np.array([0, 0, 0, 1, 1, 2, 3, 3, 4, 4])
    x, y, rows = rng.normal(size=(10, 2)), rng.normal(size=(10, 3)), rng.uniform(0.5, 2, 10)
    sampling, variance = rng.uniform(0, 1, (10, 3)), np.array([0.2, 1, 3])
    data = GeneData(y.astype("f"), sampling.astype("f"), rows, donors)
    fit, log_determinant = _solve_regression(data, x, variance, 0.4 * variance)
    shared = 0.6 * np.diag(rows) + 0.4 * np.sqrt(np.outer(rows, rows)) * (donors[:, None] == donors)
    for gene in range(3):
        precision = np.linalg.inv(np.diag(sampling[:, gene]) + variance[gene] * shared)
        gram = x.T @ precision @ x
        coefficients = np.linalg.solve(gram, x.T @ precision @ y[:, gene])
        residuals = y[:, gene] - x @ coefficients
        expected = [*coefficients, *np.linalg.inv(gram).diagonal(), residuals @ precision @ residuals]
        found = [*fit.coefficients[gene], *fit.unscaled_variance[gene], fit.squares[gene]]
        np.testing.assert_allclose(found, expected, rtol=1e-3)
        log_determinant -= np.log(np.linalg.det(gram) / np.linalg.det(precision))
    assert log_determinant == pytest.approx(0, abs=1e-3)


def test_factors_fitted_to_noise_give_uniform_p_values():
    # With so few genes, each pulls a factor towards itself, and a test on the fitted scores rejects twice as often.
    views = cc.simulate.simulate_views(n_samples=200, n_views=2, n_genes=150, n_factors=0).views
    tests = cc.run_gene_tests(cc.fit_programs(views, n_factors=3))
    assert 0.02 < (tests["p_value"] < 0.05).mean() < 0.07


def test_repeated_measures_do_not_inflate_the_tests():
    rng, donors = np.random.default_rng(0), np.arange(48) // 4
    loadings = np.where(np.arange(800) < 100, 2, 0)
    values = (rng.normal(size=(12, 1)) * loadings + rng.normal(size=(12, 800)))[donors] + rng.normal(size=(48, 800))
    metadata = pd.DataFrame({"donor": [f"D{donor}" for donor in donors]}).rename(index=str)
    model = cc.fit_programs({"B": pd.DataFrame(values)}, n_factors=1, metadata=metadata)
    paired, independent = (cc.run_gene_tests(model, donor=donor)["p_value"] < 0.05 for donor in (None, "none"))
    assert paired[:100].mean() > 0.9
    assert paired[100:].mean() < 0.08 < 0.15 < independent[100:].mean()


def test_the_false_discovery_rate_holds_on_all_expressed_genes(planted, planted_model):
    tests = planted_model.analyses["gene_tests"].set_index(["view", "feature"])
    assert len(tests) > 1.3 * planted_model.loadings.size
    r = pd.concat([planted_model.scores, planted.scores], axis="columns").corr().abs()
    programs = r.loc[planted_model.scores.columns, planted.scores.columns].idxmax(axis="columns")
    columns = planted.loadings.columns.get_indexer(programs[tests["factor"]])
    truth = planted.loadings.loc[tests.index].to_numpy()[np.arange(len(tests)), columns]
    is_called = tests["p_adjusted"].to_numpy() < 0.05
    assert np.mean(truth[is_called] == 0) < 0.07
    assert is_called[truth != 0].mean() > 0.8
    assert len(cc.signatures(planted_model, max_fdr=0.05)) == is_called.sum()
    with pytest.raises(cc.InputError, match="false discovery rate is 5"):
        cc.signatures(planted_model, max_fdr=5)


@pytest.mark.parametrize(("sample_count", "visit_count"), [(12, 1), (16, 2)])
def test_few_donors_and_unequal_variances_keep_the_tail_of_the_null(sample_count, visit_count):
    rng, donors = np.random.default_rng(0), np.arange(sample_count) // visit_count
    noise = rng.normal(size=(sample_count, 12_000)) + rng.normal(size=(sample_count, 12_000))[donors]
    values = noise * rng.lognormal(0, 0.5, 12_000)
    values[:, :1000] += rng.normal(size=(sample_count, 1))[donors] * rng.choice([-5, 5], 1000)
    metadata = pd.DataFrame({"donor": [f"D{donor}" for donor in donors]}).rename(index=str)
    tests = cc.run_gene_tests(cc.fit_programs({"B": pd.DataFrame(values)}, n_factors=1, metadata=metadata))
    assert (tests["p_value"][1000:] < 0.001).mean() < 0.002
    assert (tests["p_adjusted"][:1000] < 0.05).mean() > 0.6
