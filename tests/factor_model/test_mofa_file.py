import h5py
import mofax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app


@pytest.fixture(scope="module", params=[None, "site"])
def model(request):
    planted = cc.simulate.simulate_views(n_samples=30, n_factors=2).views
    views = dict(zip(["T/NK", "Mφ", "50%"], planted.values(), strict=False))
    views["Mφ"] = views["Mφ"][4:]
    metadata = pd.DataFrame(
        {"site": ["x/y", "é"] * 15, "age": np.arange(30.0), "group": ["sick", "well", None] * 10}, views["T/NK"].index
    )
    return cc.fit_programs(views, n_factors=2, study=request.param, metadata=metadata)


def test_mofax_opens_an_export(model, tmp_path):
    cc.export_mofa(model, tmp_path / "m.hdf5")
    theirs = mofax.mofa_model(tmp_path / "m.hdf5")
    assert theirs.views == ["T%2FNK", "M%CF%86", "50%25"]
    np.testing.assert_array_equal(theirs.get_factors(df=True).loc[model.scores.index], model.scores)
    np.testing.assert_array_equal(theirs.get_weights(views="M%CF%86", df=True), model.loadings.loc["Mφ"])
    assert theirs.samples_metadata["age"].to_dict() == model.samples["age"].to_dict()
    r2 = theirs.get_variance_explained()["R2"]
    np.testing.assert_allclose(np.sort(r2), np.sort(100 * model.study_variance[model.scores.columns], axis=None))
    theirs.close()


def test_an_export_comes_back(model, tmp_path):
    cc.export_mofa(model, tmp_path / "m.hdf5")
    back, samples = cc.import_mofa(tmp_path / "m.hdf5"), model.scores.index
    pd.testing.assert_frame_equal(back.scores.loc[samples], model.scores)
    pd.testing.assert_frame_equal(back.loadings, model.loadings)
    pd.testing.assert_frame_equal(back.views["Mφ"].loc[model.views["Mφ"].index], model.views["Mφ"])
    pd.testing.assert_frame_equal(back.study_variance, model.study_variance, atol=1e-6)
    assert back.studies.to_dict() == model.studies.to_dict()
    assert back.samples["group_original"].isna().sum() == 10
    # Worked out from means alone, these are near the fit's own.
    for ours, theirs in ((back.score_sd.loc[samples], model.score_sd), (back.loading_sd, model.loading_sd)):
        assert np.median(ours / theirs) == pytest.approx(1, abs=0.2)


def test_what_mofapy2_writes_without_centring_or_escaping(tmp_path):
    y, z, w = np.random.default_rng(0).normal(5, 1, (4, 3)), np.arange(4.0)[None], np.ones((1, 3))
    with h5py.File(tmp_path / "m.hdf5", "w") as file:
        file.update({"views/views": ["T/NK"], "groups/groups": ["g"], "samples/g": list("abcd")})
        file.update({"features/T/NK": list("xyz"), "data/T/NK/g": y, "intercepts/T/NK/g": y.mean(axis=0)})
        file.update({"expectations/Z/g": z, "expectations/W/T/NK": w})
        file.update({"samples_metadata/g/mg/dl": z[0], "samples_metadata/g/group": list("sswW")})
    model = cc.import_mofa(tmp_path / "m.hdf5")
    np.testing.assert_array_equal(model.views["T/NK"], y)
    assert model.total_variance.item() == pytest.approx(1 - ((y - z.T @ w) ** 2).sum() / (y**2).sum())
    assert model.samples.to_dict("list") == {"group_original": list("sswW"), "mg/dl": [0, 1, 2, 3]}


def test_export_replaces_only_its_own_file(model, tmp_path):
    cc.export_mofa(model, tmp_path / "ours")
    cc.export_mofa(model, tmp_path / "ours", force=True)
    (tmp_path / "theirs").write_text("notes")
    for name, force in (("ours", False), ("theirs", True)):
        with pytest.raises(cc.InputError, match="exists"):
            cc.export_mofa(model, tmp_path / name, force=force)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ours", "theirs"]


def test_what_is_no_mofa_model_is_refused(tmp_path):
    h5py.File(tmp_path / "empty", "w").close()
    (tmp_path / "text").write_text("notes")
    for name, message in (("empty", "not a MOFA model"), ("text", "another format"), ("absent", "not a file")):
        with pytest.raises(cc.InputError, match=message):
            cc.import_mofa(tmp_path / name)


def test_the_commands_go_both_ways(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    for command in ("export-mofa model --out mofa", "import-mofa mofa/model.hdf5 --out back"):
        done = CliRunner().invoke(app, command, catch_exceptions=False)
        assert done.exit_code == 0, done.output
    pd.testing.assert_frame_equal(cc.load("back").loadings, model.loadings)


@pytest.mark.parametrize("name", ["mofa2_model.hdf5", "mofacellular_testmodel.hdf5"])
def test_mofa2s_own_files_agree_with_mofax(public_data, name):
    path = public_data / "atlas" / "foreign_files" / name
    ours, theirs = cc.import_mofa(path), mofax.mofa_model(path)
    np.testing.assert_array_equal(ours.scores, theirs.get_factors())
    np.testing.assert_array_equal(ours.loadings, theirs.get_weights())
    r2 = theirs.get_variance_explained().pivot_table("R2", "View", "Factor").loc[ours.variance.index]
    np.testing.assert_allclose(100 * ours.variance, r2[ours.scores.columns], atol=0.01)
    theirs.close()


def test_an_imported_model_maps_to_bulk(public_data):
    model = cc.import_mofa(public_data / "atlas" / "foreign_files" / "mofacellular_testmodel.hdf5")
    assert ("Fib", "COL3A1") in model.loadings.index
    scores = cc.map_bulk(model, public_data / "atlas" / "heart_bulk_magnet" / "bulk.h5ad").scores
    assert np.isfinite(scores["Factor1"]).all()
