"""Degenerate atlases give a finite result or a clear error, with every optional analysis on."""

import numpy as np
import pandas as pd
import pytest
from anndata import concat
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app


def empty_sample(atlas):
    atlas.X[atlas.obs["sample"] == "S001"] = 0
    return atlas


def constant_genes(atlas):
    atlas.X[:, :2] = [0, 5]
    return atlas


def one_cell_type(atlas):
    return atlas[atlas.obs["cell_type"] == "B"].copy()


def identical_types(atlas):
    first, second = one_cell_type(atlas), one_cell_type(atlas)
    second.obs["cell_type"] = "twin"
    return concat([first, second], index_unique="-")


def identical_samples(atlas):
    first = atlas[atlas.obs["sample"] == "S001"]
    copies = concat({f"S{n:03}": first for n in range(1, 13)}, label="sample", index_unique="-")
    copies.obs["condition"] = np.where(copies.obs["sample"].cat.codes % 2, "disease", "healthy")
    return copies


def one_level(atlas):
    atlas.obs["condition"] = "healthy"
    return atlas


@pytest.mark.parametrize(
    ("change", "factors", "message"),
    [
        (empty_sample, "auto", None),
        (constant_genes, "auto", None),
        (one_cell_type, "auto", None),
        (identical_types, "auto", None),
        (identical_samples, "auto", "No cell type is left"),
        (constant_genes, 11, None),
        (constant_genes, 12, "12 samples allow 1 to 11 factors"),
        (one_level, "auto", "too few values to compare"),
    ],
)
def test_the_result_is_finite_or_the_error_is_clear(change, factors, message, tmp_path):
    atlas = cc.simulate.simulate_atlas(n_samples=12, n_genes=300, states=True, n_cells=80).atlas
    atlas.X = atlas.X.toarray()
    change(atlas).write_h5ad(tmp_path / "atlas.h5ad")
    (tmp_path / "sets.gmt").write_text("first\tna\t" + "\t".join(atlas.var_names[:100]) + "\n")
    words = (
        *("programs", tmp_path / "atlas.h5ad", "--sample", "sample", "--cell-type", "cell_type"),
        *("--covariate", "condition", "--factors", factors, "--composition", "--gene-sets", tmp_path / "sets.gmt"),
        *("--state", "state", "--stability", 2, "--differential", "--tucker", "--out", out := tmp_path / "model"),
    )
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == (2 if message else 0), result.output
    if message:
        assert message in " ".join(result.output.split())
        assert not out.exists()
    else:
        assert len(cc.load(out).scores.columns)
        tables = {path.stem: pd.read_csv(path, sep="\t").select_dtypes("number") for path in out.glob("*.tsv")}
        tables["multicellular_tests"] = tables.get("multicellular_tests", pd.DataFrame()).dropna()  # Of one view.
        unfinite = {name: list(t.columns[t.notna().any() & ~np.isfinite(t).all()]) for name, t in tables.items()}
        assert not {name: columns for name, columns in unfinite.items() if columns}
