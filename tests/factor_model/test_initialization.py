import numpy as np

from cellchoir.factor_model import initialization as start
from cellchoir.factor_model.blocks import TrainingData, prepare_data
from cellchoir.factor_model.inference import Posterior


def test_subspace_iteration_finds_the_exact_components(monkeypatch):
    rng = np.random.default_rng(0)
    # The small view has the plainer factor, and the large one has more features on its side.
    views = [
        rng.normal(size=(60, 1)) * rng.normal(0, sd, n) + rng.normal(size=(60, n)) for n, sd in ((80, 3), (2000, 0.4))
    ]
    data = Posterior.from_data(prepare_data(TrainingData(views)))
    exact = start.compute_principal_scores(data, 2, rng)
    monkeypatch.setattr(start, "_MAX_EXACT", 0)
    np.testing.assert_allclose(
        np.abs(exact.T @ start.compute_principal_scores(data, 2, rng)) / 60, np.eye(2), atol=0.02
    )
