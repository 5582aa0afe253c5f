import numpy as np
import pytest
import statsmodels.api as sm

from cellchoir.stats.block_design import BlockDesign
from cellchoir.stats.count_summaries import WeightedCounts
from cellchoir.stats.negative_binomial import CountModel

DONORS = np.eye(6)[np.arange(24) // 4]
CONDITION = np.arange(24) % 2
AGE = np.random.default_rng(0).normal(50, 10, 24)


@pytest.mark.parametrize(
    ("columns", "n_blocks"),
    [
        ([np.ones(24), CONDITION], 2),
        ([np.ones(24), CONDITION, DONORS[:, 1:], AGE], 6),
        ([DONORS[:, 1:], AGE / 50], 5),
        ([AGE / 50], 0),
    ],
)
def test_fit_and_information_match_a_dense_solver(draw_counts, columns, n_blocks):
    rng = np.random.default_rng(0)
    design, sizes = np.column_stack(columns), rng.lognormal(0, 0.5, 24)
    counts = draw_counts(rng, sizes[:, None] * [8, 40, 300])
    model = CountModel(WeightedCounts.from_samples(counts, sizes), BlockDesign.from_matrix(design))
    assert model.design.n_blocks == n_blocks
    coefficients = model.fit(0.1, tolerance=1e-12).coefficients
    means, x = np.exp(model.compute_log_means(coefficients)), model.design.matrix
    for y, mu, log_information in zip(counts.T, means.T, model.compute_log_information(coefficients, 0.1), strict=True):
        slow = sm.GLM(y, design, family=sm.families.NegativeBinomial(alpha=0.1), exposure=sizes)
        np.testing.assert_allclose(mu, slow.fit(tol=1e-12, maxiter=1000).mu, rtol=1e-4)
        assert log_information == pytest.approx(np.linalg.slogdet(x.T * (mu / (1 + 0.1 * mu)) @ x)[1], abs=1e-3)


def test_exactly_fitted_zeros_carry_no_degrees_of_freedom():
    counts = np.full((24, 4), 20)
    counts[0, 1] = counts[:4, 2] = counts[CONDITION == 1, 3] = 0
    design = BlockDesign.from_matrix(np.column_stack([DONORS, CONDITION]))
    model = CountModel(WeightedCounts.from_samples(counts, np.ones(24)), design)
    assert model.count_residual_df(model.fit(0.1).coefficients).tolist() == [24 - 7, 24 - 7, 20 - 6, 12 - 6]
