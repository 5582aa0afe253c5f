from dataclasses import fields

import mudata
import numpy as np
import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.results.conversion import ignore_duplicate_feature_warnings
from cellchoir.simulate import simulate_atlas, simulate_views


@pytest.mark.parametrize("seed", range(4))
def test_planted_scores_come_back_from_cells(seed, recovery):
    truth = simulate_atlas(seed=seed)
    model = cc.fit_programs(cc.build_views(cc.pseudobulk(truth.atlas, sample="sample", cell_type="cell_type")))
    assert model.scores.shape == (24, 3)
    for program, loadings in truth.loadings.items():
        # A sample that lacks every cell type in which a program acts holds no trace of it.
        samples = pd.concat([model.views[view] for view in loadings[loadings != 0].index.unique("view")]).index.unique()
        assert recovery(model.scores.loc[samples], truth.scores[[program]]) > 0.9


def test_uneven_shallow_profiles_need_the_prior_that_follows_depth(recovery):
    truth = simulate_atlas(n_samples=20, n_genes=4000, depth=1000, n_cells=30, seed=3)
    rng = np.random.default_rng(0)
    kept = rng.random(truth.atlas.n_obs) < rng.lognormal(-0.6, 0.6, 20)[truth.atlas.obs["sample"].cat.codes]
    default, paper = (
        cc.fit_programs(cc.build_views(truth.atlas[kept], min_cells=5, min_count=n), n_factors=3) for n in (None, 5)
    )
    assert recovery(default.scores, truth.scores).mean() > max(0.9, recovery(paper.scores, truth.scores).mean())


@pytest.mark.parametrize("n_programs", [0, 2, 5, 9])
def test_auto_counts_the_programs_of_an_atlas(n_programs):
    atlas = simulate_atlas(n_samples=50, n_programs=n_programs, n_cells=40, n_genes=800, seed=n_programs).atlas
    model = cc.fit_programs(cc.build_views(atlas))
    assert model.scores.shape[1] == model.factor_evidence["kept"].sum() == n_programs
    assert ("No factor stands out" in repr(model)) == (n_programs == 0)


@pytest.mark.parametrize("n_factors", [3, "auto"])
def test_variance_is_one_less_the_share_of_squares_left(n_factors):
    data = simulate_views(missing_views=0.2, missing_values=0.05, n_studies=2, sample_noise_spread=0.3)
    model = cc.fit_programs(data.views, n_factors=n_factors, study="study", metadata=data.studies.to_frame("study"))
    for name, view in data.views.items():
        centred = view - view.groupby(data.studies).transform("mean")
        for factors, found in ((["Factor2"], model.variance["Factor2"]), (model.scores.columns, model.total_variance)):
            left = centred - model.scores[factors] @ model.loadings.loc[name][factors].T
            assert found[name] == pytest.approx(max(1 - np.nansum(left**2) / np.nansum(centred**2), 0), abs=1e-4)


def test_views_are_joined_by_name_and_left_unchanged():
    views = simulate_views(missing_views=0.2).views
    shuffled = {name: view.dropna().sample(frac=1, random_state=n) for n, (name, view) in enumerate(views.items())}
    before = {name: view.copy() for name, view in shuffled.items()}
    model = cc.fit_programs(shuffled, n_factors=3)
    pd.testing.assert_frame_equal(model.scores, cc.fit_programs(views, n_factors=3).scores, check_like=True, atol=1e-2)
    model.views["view1"].iloc[:] = 0
    assert all(view.equals(before[name]) for name, view in shuffled.items())


def test_a_small_table_is_not_drowned(planted_profiles):
    rng = np.random.default_rng(0)
    samples = planted_profiles.obs["sample"].unique().tolist()
    hidden = pd.Series(rng.normal(size=24), samples)
    table = pd.DataFrame(
        (np.outer(hidden, rng.choice([-1, 1], 7)) + rng.normal(0, 0.3, (24, 7))) * 10.0 ** np.arange(7), samples
    )
    model = cc.fit_programs(cc.build_views(planted_profiles, view={"clinic": table}))
    assert model.scores.shape[1] == 4
    assert model.scores.corrwith(hidden).abs().max() > 0.9
    assert model.total_variance["clinic"] > 0.7


def test_a_batch_is_removed_and_stored(recovery):
    truth = simulate_atlas(batch_effect=0.4, seed=2)
    views = cc.build_views(truth.atlas)
    is_b = views.obs["batch"] == "B"
    assert recovery(cc.fit_programs(views).scores, is_b.astype(float)) > 0.95
    model = cc.fit_programs(views, batch="batch")
    assert model.scores.shape[1] == 3
    assert recovery(model.scores, is_b.astype(float)) < 0.02
    assert recovery(model.scores, truth.scores - truth.scores.groupby(is_b).transform("mean")).min() > 0.9
    raw = views["B"].to_df()
    shifts = model.batch_effects.loc["B"].T.loc[views.obs.loc[raw.index, "batch"]]
    np.testing.assert_allclose(raw - shifts.to_numpy(), model.views["B"])


def test_many_small_batches_make_no_factor_and_lone_samples_are_recorded():
    views = simulate_views(n_samples=31, n_factors=0).views
    batches = pd.DataFrame({"run": np.arange(31) // 3}, views["view1"].index)
    model = cc.fit_programs(views, batch="run", metadata=batches)
    assert model.scores.shape == (30, 0)
    assert model.dropped.query("kind == 'sample'")["name"].tolist() == ["sample31"]


def test_a_saved_model_opens_whole(planted_model, tmp_path):
    planted_model.save(tmp_path / "model")
    loaded = cc.load(tmp_path / "model")
    for field in fields(planted_model):
        ours, theirs = getattr(planted_model, field.name), getattr(loaded, field.name)
        for a, b in [(ours[key], theirs[key]) for key in ours] if isinstance(ours, dict) else [(ours, theirs)]:
            if isinstance(a, pd.DataFrame):
                pd.testing.assert_frame_equal(a, b, obj=field.name)
            else:
                np.testing.assert_array_equal(a, b)
    with ignore_duplicate_feature_warnings():
        container = mudata.read_h5mu(tmp_path / "model" / "model.h5mu")
    assert list(container.mod) == ["B", "Fibroblast", "Mφ", "T%2FNK"]
    np.testing.assert_array_equal(container.obsm["X_mofa"], planted_model.scores.loc[container.obs_names])
    loadings = container.varm["LFs"][container.varm["Mφ"].ravel()]
    np.testing.assert_array_equal(loadings, planted_model.loadings.loc["Mφ"].loc[container["Mφ"].var_names])


def test_an_unsettled_fit_warns():
    with pytest.warns(cc.ConvergenceWarning, match="did not converge in 1 iter"):
        assert not cc.fit_programs(simulate_views().views, n_factors=3, max_iter=1).converged


GOOD = pd.DataFrame(np.random.default_rng(0).normal(size=(6, 5)))


@pytest.mark.parametrize(
    ("views", "options", "message"),
    [
        ({}, {}, "no views"),
        (GOOD, {}, "Give what build_views returns"),
        ({"a": GOOD[:2]}, {}, "only 2 samples"),
        ({"a": GOOD}, {"n_factors": 6}, "allow 1 to 5"),
        ({"a": GOOD}, {"n_factors": 2.5}, "allow 1 to 5"),
        ({"a": GOOD.assign(x="text")}, {}, "not numbers"),
        ({"a": GOOD.assign(x=np.inf)}, {}, "infinite"),
        ({"a": GOOD * np.nan}, {}, "no values"),
        ({"a": GOOD.rename(index={0: 1})}, {}, "repeats samples: '1'"),
        ({"a": GOOD}, {"batch": "run"}, "no column 'run'"),
    ],
)
def test_mistakes_are_named(views, options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.fit_programs(views, **options)


def test_auto_adds_the_factors_that_noisy_samples_take_from_an_unweighted_fit(recovery):
    rng = np.random.default_rng(0)
    scores, noise = rng.normal(size=(30, 2)), rng.normal(size=(3, 30, 400))
    noise[:, :2] *= 4
    values = scores @ (0.6 * rng.normal(size=(3, 2, 400)) * (rng.random((3, 2, 400)) < 0.3)) + noise
    views, truth = {name: pd.DataFrame(view) for name, view in zip("ABC", values, strict=True)}, pd.DataFrame(scores)
    model = cc.fit_programs(views)
    assert (model.settings["weighting"], model.profile_weights) == ("none", None)
    assert recovery(model.scores, truth.rename(index=str)).min() > 0.9
