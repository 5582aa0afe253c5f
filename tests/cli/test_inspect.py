import shlex

import pytest
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app


def test_the_printed_command_runs(tmp_path, monkeypatch):
    atlas = cc.simulate.simulate_atlas(n_samples=12, n_genes=300, n_cells=15, samples_per_donor=2).atlas
    atlas.obs = atlas.obs.rename(columns={"sample": "orig.ident", "cell_type": "Cell Type", "donor": "patient_id"})
    atlas.layers["counts"], atlas.X = atlas.X, atlas.X.log1p()
    monkeypatch.chdir(tmp_path)
    atlas.write_h5ad("my atlas.h5ad")
    output = CliRunner().invoke(app, ["inspect", "my atlas.h5ad"], catch_exceptions=False).stdout
    assert "layers['counts']" in output
    assert output.splitlines()[-1] == (
        "cellchoir programs 'my atlas.h5ad' --sample orig.ident --cell-type 'Cell Type' --covariate condition "
        "--donor patient_id --out model"
    )
    assert CliRunner().invoke(app, shlex.split(output.splitlines()[-1])[1:]).exit_code == 0


def test_an_atlas_of_one_sample_is_offered_as_a_reference(planted):
    found = cc.inspect(planted.atlas[planted.atlas.obs["sample"] == "S001"])
    assert found.command(["a.h5ad"]).startswith("cellchoir deconvolve a.h5ad BULK --cell-type cell_type")


def test_a_few_samples_are_offered_as_a_reference_unless_they_form_groups():
    atlas = cc.simulate.simulate_atlas(n_samples=6, n_genes=300, n_cells=15).atlas
    assert cc.inspect(atlas).command(["a.h5ad"]).startswith("cellchoir programs")
    atlas.obs = atlas.obs[["sample", "cell_type"]]
    assert cc.inspect(atlas).command(["a.h5ad"]).startswith("cellchoir deconvolve")


@pytest.mark.parametrize("name", ["kang2018_ifnb/cells_16samples", "kuppe2022_mi_toy/pseudobulk"])
def test_the_columns_of_real_atlases_are_found(public_data, name):
    found = cc.inspect(public_data / "atlas" / f"{name}.h5ad")
    assert (found.sample, found.cell_type, found.donor, found.covariates) == (
        "sample",
        "cell_type",
        "donor",
        ["condition"],
    )
    assert found.min_cells == 10
