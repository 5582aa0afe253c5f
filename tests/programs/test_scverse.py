import mudata
import numpy as np
import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.results.conversion import ignore_duplicate_feature_warnings


def test_cells_score_as_their_samples_do(planted, planted_model):
    atlas = planted.atlas[:, ::-1].copy()
    atlas.obs["cell_type"] = atlas.obs["cell_type"].cat.rename_categories({"B": "unknown"})
    scores = cc.score_cells(planted_model, atlas)
    assert scores.isna().all(axis="columns").equals(atlas.obs["cell_type"] == "unknown")
    cells = atlas[atlas.obs["cell_type"] == "Mφ"]
    counts, loadings = (
        pd.DataFrame(cells.X.toarray(), cells.obs_names, cells.var_names),
        planted_model.loadings.loc["Mφ"],
    )
    sums = np.log1p(1e4 * counts.div(counts.sum(axis="columns"), axis="index"))[loadings.index] @ loadings
    pd.testing.assert_frame_equal(scores.loc[cells.obs_names], (sums - sums.mean()) / sums.std())
    assert (
        scores["Factor1"].groupby(atlas.obs["sample"].astype("str")).mean().corr(planted_model.scores["Factor1"]) > 0.9
    )
    atlas.X = atlas.X.tocsc()
    labels, atlas.obs = atlas.obs[::-1], atlas.obs[[]]
    pd.testing.assert_frame_equal(cc.score_cells(planted_model, atlas, labels=labels), scores)


def test_a_model_converts_and_shows_itself(planted_model, tmp_path):
    scores = planted_model.to_anndata()
    assert scores.to_df().equals(planted_model.scores)
    assert scores.obs["condition"].equals(planted_model.samples["condition"])
    scores.write_h5ad(tmp_path / "scores.h5ad")
    scores.X[:] = 0
    assert planted_model.scores.any(axis=None)
    assert planted_model.to_mudata()["Mφ"].to_df().equals(planted_model.views["Mφ"])
    assert "<li>3 factors explain" in planted_model._repr_html_()


def test_only_the_views_in_which_a_factor_acts_coordinate():
    views = cc.simulate.simulate_views(n_samples=60, n_views=3, n_factors=1, active_views=1, signal=0.5).views
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(2, 60, 2000)) + 0.3 * rng.normal(size=(60, 1)) * rng.normal(size=(2, 1, 2000))
    views |= {name: pd.DataFrame(values, views["view1"].index) for name, values in zip("ab", noise, strict=True)}
    model = cc.fit_programs(views, n_factors=2)
    r = cc.coordination(model, model.variance.loc["view1"].idxmax())
    assert r.iloc[:3, :3].min(axis=None) > 0.9
    assert max(r.iloc[:3, 3:].abs().max(axis=None), abs(r.loc["a", "b"])) < 0.4
    with pytest.raises(cc.InputError, match="no column 'Factor3'"):
        cc.coordination(model, "Factor3")


def test_the_stored_model_has_the_standard_slots_of_muon(tmp_path):
    data = cc.simulate.simulate_views(n_samples=12, n_views=2, n_genes=60, n_studies=2)
    columns = {
        "mg/dl": np.arange(12.0),
        "_index": list("ab") * 6,
        "view1:x": [True, None] * 6,
        "visit": pd.array([1, None] * 6, "Int64"),
        "date": pd.date_range("2020-01-01", periods=12),
        "age": pd.cut(np.arange(12), 2),
        "empty": pd.array([None] * 12, "str"),
    }
    model = cc.fit_programs(data.views, n_factors=2, study="study", metadata=data.studies.to_frame().assign(**columns))
    model.save(tmp_path / "model")
    with ignore_duplicate_feature_warnings():
        stored = mudata.read_h5mu(tmp_path / "model" / "model.h5mu")
    assert stored.obs["study"].tolist() == data.studies.tolist()
    assert stored.obs["mg%2Fdl"].tolist() == list(range(12))
    assert stored.obs.shape == model.samples.shape
    expected = 100 * model.study_variance.loc[("study2", "view1"), ["Factor1", "Factor2"]]
    np.testing.assert_allclose(stored.uns["mofa"]["variance"]["view1"]["study2"], expected)
    converted = model.to_anndata()
    index = pd.MultiIndex.from_frame(converted.uns["features"])
    assert pd.DataFrame(converted.varm["loadings"].T, index, converted.var_names).equals(model.loadings)
