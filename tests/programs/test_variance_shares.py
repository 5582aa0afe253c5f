import numpy as np
import pytest

import cellchoir as cc
from cellchoir.aggregation.pseudobulk import load_profiles
from cellchoir.programs.tucker import _build_tensor_slice


def test_tuckers_loadings_are_the_regression_of_the_tensor_on_its_scores(planted_model, planted_profiles):
    result = cc.tucker(planted_model, planted_profiles)
    profiles, (views, genes) = load_profiles(planted_profiles), map(result.loadings.index.unique, (0, 1))
    y = np.hstack([_build_tensor_slice(planted_model, profiles, view, result.scores.index, genes) for view in views])
    rebuilt = result.scores.to_numpy() @ result.loadings.to_numpy().T
    # The fit is a projection, so what it leaves is at right angles to it.
    assert np.vdot(rebuilt, y) == pytest.approx(np.vdot(rebuilt, rebuilt), rel=1e-3)


def test_a_shift_in_all_states_alike_is_as_plain_within_states():
    atlas = cc.simulate.simulate_atlas(states=True, n_samples=16, n_cell_types=2, n_genes=300).atlas
    # States dealt at random explain nothing, so knowing them changes nothing.
    atlas.obs["state"] = np.random.default_rng(0).choice(["a", "b"], atlas.n_obs)
    model = cc.find_programs(atlas, sample="sample", cell_type="cell_type")
    variance = cc.cell_states(model, atlas, state="state", covariates="condition").variance
    assert (variance["eta2_within_states"] / variance["eta2_covariate"]).median() == pytest.approx(1, abs=0.3)
