"""Degenerate data gives a finite result, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, concat

import cellchoir as cc

COLUMNS = {"cell_type": "cell_type", "donor": "donor"}
CASES = ["empty sample", "constant gene", "one cell type", "identical types", "one bulk sample"]
METHODS = ["choir", "music", "scdc", "bisque", "dwls"]
REFUSED = {("one bulk sample", "bisque"): "at least 2 bulk samples", ("one cell type", "dwls"): "marker genes"}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    data = cc.simulate.simulate_mixtures(content={"a": 3, "b": 1, "c": 2}, n_genes=300, n_cells=60, n_samples=4)
    cells = AnnData(data.reference.to_df().to_numpy(copy=True), data.reference.obs.copy(), data.reference.var)
    bulk, is_a = data.bulk.copy(), cells.obs["cell_type"] == "a"
    match request.param:
        case "empty sample":
            bulk.iloc[0], cells.X[cells.obs["donor"] == cells.obs["donor"].iloc[0]] = 0, 0
        case "constant gene":
            bulk.iloc[:, :2], cells.X[:, :2] = [0, 7], [0, 7]
        case "one cell type":
            cells = cells[is_a].copy()
        case "identical types":
            twin = cells[is_a].copy()
            twin.obs["cell_type"] = "b"
            cells = concat([cells[cells.obs["cell_type"] != "b"], twin], index_unique="-")
        case "one bulk sample":
            bulk = bulk[:1]
    return request.param, cells, bulk, data.cell_fractions


def assert_fractions(result, bulk):
    for fractions in (result.fractions, result.rna_fractions):
        assert fractions.index.tolist() == bulk.index[bulk.any(axis="columns")].tolist()
        assert (fractions >= 0).all(axis=None)
        np.testing.assert_allclose(fractions.sum(axis="columns"), 1)
    assert np.isfinite(pd.concat([result.intervals["lower"], result.intervals["upper"]])).all()
    assert np.isfinite(result.diagnostics[["correlation", "unexplained"]]).all(axis=None)


def test_pseudobulk_and_inspect(case):
    _, cells, _, _ = case
    assert cc.pseudobulk(cells, sample="donor", cell_type="cell_type").X.sum() == cells.X.sum()
    assert "cell_type" in repr(cc.inspect(cells))


@pytest.mark.parametrize("method", METHODS)
def test_deconvolve(case, method):
    name, cells, bulk, _ = case
    if message := REFUSED.get((name, method)):
        with pytest.raises(cc.InputError, match=message):
            cc.deconvolve(cells, bulk, method=method, **COLUMNS)
    else:
        assert_fractions(cc.deconvolve(cells, bulk, method=method, **COLUMNS), bulk)


@pytest.mark.filterwarnings("ignore::cellchoir.errors.ConvergenceWarning")  # The chains are too short to agree.
def test_deconvolve_by_sampling(case):
    name, cells, bulk, truth = case
    if name == "one cell type":
        with pytest.raises(cc.InputError, match="weights compare cell types"):
            cc.cell_weights(cells, bulk, truth, cell_type="cell_type")
        return
    weights, bulk = cc.cell_weights(cells, bulk, truth, cell_type="cell_type"), bulk[: 1 + (name == "empty sample")]
    assert_fractions(cc.deconvolve(cells, bulk, method="vscrnaseq", weights=weights, draws=100, **COLUMNS), bulk)


@pytest.mark.parametrize("held_out", [False, True])
def test_benchmark(case, held_out):
    name, cells, bulk, truth = case
    against = {"atlas": cells, "sample": "donor"} if held_out else {"bulk": bulk, "truth": truth}
    if name == "one cell type":
        with pytest.raises(cc.InputError, match="fewer than 2 cell types"):
            cc.benchmark(cells, **against, **COLUMNS)
        return
    result = cc.benchmark(cells, **against, **COLUMNS)
    assert result.best is not None
    assert np.isfinite(result.metrics.loc[result.metrics["status"] == "ok", "rmse"]).all()
    assert not result.metrics["reason"].str.contains(r"Error:|Warning:").any()  # Only an InputError has no prefix.
