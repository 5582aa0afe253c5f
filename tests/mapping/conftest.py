import numpy as np
import pytest

import cellchoir as cc


@pytest.fixture(scope="package")
def planted():
    return cc.simulate.simulate_atlas(n_samples=40, n_genes=600, n_cells=40, missing=0)


@pytest.fixture(scope="package")
def model(planted):
    """Fitted on the first 20 samples only."""
    cells = planted.atlas[planted.atlas.obs["sample"].isin(planted.scores.index[:20])].copy()
    return cc.fit_programs(cc.build_views(cc.pseudobulk(cells, sample="sample", cell_type="cell_type"), min_cells=10))


@pytest.fixture(scope="session")
def compute_permutation_score():
    """The slow definition: a weighted sum against those of shuffled genes."""

    def score(values, weights):
        shuffles = np.random.default_rng(0).permuted(np.tile(weights, (8000, 1)), axis=1)
        null = values @ shuffles.T
        return (values @ weights - null.mean(axis=1)) / null.std(axis=1)

    return score
