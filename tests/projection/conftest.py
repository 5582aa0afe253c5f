from types import SimpleNamespace

import pytest

import cellchoir as cc


@pytest.fixture(scope="session")
def classified(cohorts):
    return cc.project(cohorts.model, cohorts.new, classify="condition")


@pytest.fixture(scope="session")
def cohorts():
    """A model of 30 simulated samples, their profiles, and 30 more samples of the same kind."""
    truth = cc.simulate.simulate_atlas(n_samples=60, n_genes=500, n_cells=50, seed=1)
    profiles = cc.pseudobulk(truth.atlas, sample="sample", cell_type="cell_type")
    is_fitted = profiles.obs["sample"].isin(truth.scores.index[:30])
    fitted, new = profiles[is_fitted].copy(), profiles[~is_fitted].copy()
    return SimpleNamespace(
        truth=truth, fitted=fitted, new=new, model=cc.fit_programs(cc.build_views(fitted), n_factors=3)
    )
