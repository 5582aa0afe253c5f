import numpy as np
import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.programs.coordination import _draw_permutations


def simulate_views(scores, rng):
    """Give each view its column of `scores`."""
    values = scores.T[:, :, None] * rng.normal(0, 0.7, (scores.shape[1], 1, 80))
    return {f"view{m}": pd.DataFrame(view + rng.normal(size=view.shape)) for m, view in enumerate(values)}


def test_a_factor_of_two_views_is_multicellular_and_one_of_a_single_view_is_not():
    rng = np.random.default_rng(0)
    shared, private = rng.normal(size=(2, 40))
    views = simulate_views(np.column_stack([shared, shared, private, np.zeros((40, 3))]), rng)
    table = cc.run_multicellular_tests(cc.fit_programs(views, n_factors=2))
    assert table[["views", "multicellular"]].to_numpy().tolist() == [["view0, view1", True], ["view2", False]]
    assert table.loc[0, "agreement"] > 0.9


def test_independent_views_that_one_factor_mixes_are_not_multicellular():
    rng = np.random.default_rng(0)
    models = [cc.fit_programs(simulate_views(rng.normal(size=(10, 5)), rng), n_factors=1) for _ in range(40)]
    tests = pd.concat(map(cc.run_multicellular_tests, models))
    assert (tests["n_views"] > 1).mean() > 0.5
    assert tests["multicellular"].sum() <= 4


def test_factors_fitted_to_independent_donor_effects_are_not_multicellular():
    rng, donors = np.random.default_rng(0), np.arange(24) // 3
    metadata = pd.DataFrame({"donor": [f"D{donor}" for donor in donors]}).rename(index=str)
    tests = []
    for _ in range(6):
        values = 2 * rng.normal(size=(4, 8, 500))[:, donors] + rng.normal(size=(4, 24, 500))
        views = {f"view{m}": pd.DataFrame(view) for m, view in enumerate(values)}
        tests.append(cc.run_multicellular_tests(cc.fit_programs(views, n_factors=3, metadata=metadata)))
    assert pd.concat(tests)["multicellular"].sum() <= 2


@pytest.mark.parametrize("seed", range(3))
def test_permutations_keep_donors_together_and_within_their_study(seed):
    rng = np.random.default_rng(seed)
    donors = rng.integers(12, size=30)
    studies = pd.Series(donors % 2)
    for permutation in _draw_permutations(studies, pd.Series(donors), (3, 1), rng)[:, 0]:
        assert sorted(permutation) == list(range(30))
        assert (studies[permutation].to_numpy() == studies).all()
        assert pd.Series(donors[permutation]).groupby(donors).nunique().eq(1).all()
