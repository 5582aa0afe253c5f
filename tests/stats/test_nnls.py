import numpy as np
import pytest
from scipy.optimize import nnls

from cellchoir.stats.nnls import solve_nnls_subsets


@pytest.mark.parametrize("n_problems", [2, 60], ids=["own Gram", "shared Gram"])
@pytest.mark.parametrize("n_features", [8, 200], ids=["wide", "tall"])
def test_matches_scipy(n_problems, n_features):
    rng = np.random.default_rng(0)
    x = rng.poisson(rng.lognormal(0, 2, n_features), (80, n_features)) * 300.0
    x[1], x[2] = x[0], 0
    y = rng.lognormal(0, 0.5, (3, n_features)) * x.mean(axis=0)
    subsets = np.array([[0, 1, 2, *rng.permutation(np.arange(3, 80))[:27]] for _ in range(n_problems)])
    subsets[0, 20:] = -1
    targets = rng.integers(3, size=n_problems)
    for subset, target, w in zip(subsets, targets, solve_nnls_subsets(x, y, subsets, targets), strict=True):
        own = x[subset[subset >= 0]]
        assert (w >= 0).all()
        assert (w[subset < 0] == 0).all()
        # Repeated rows leave w open, but not what it adds up to.
        np.testing.assert_allclose(w[subset >= 0] @ own, nnls(own.T, y[target])[0] @ own, atol=1e-7 * y.max())


def test_nothing_to_fit_gives_zeros():
    assert not solve_nnls_subsets(np.eye(3), np.zeros((1, 3)), np.array([[0, 1, 2]]), np.array([0])).any()
