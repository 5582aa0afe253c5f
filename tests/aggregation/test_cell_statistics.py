import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

from cellchoir.aggregation.cell_statistics import compute_detection_statistics, compute_mean_cpm, find_reference_indices
from cellchoir.aggregation.reference import build_reference
from cellchoir.io.single_cell.atlas import open_atlas


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_streamed_statistics_equal_dense_ones(storage, tmp_path):
    rng, genes = np.random.default_rng(0), np.array([7, 2, 3, 11])
    counts = rng.poisson(1.0, (90, 12))
    counts[5, genes] = 0
    obs = pd.DataFrame({"type": ["B", "T/NK", None] * 30, "donor": rng.choice(["001", "b", None], 90)})
    AnnData(storage(counts), obs.rename(index=str)).write_h5ad(tmp_path / "atlas.h5ad")
    with open_atlas(tmp_path / "atlas.h5ad") as cells:
        reference = build_reference(cells, cell_type="type", donor="donor")
        indices = find_reference_indices(cells, reference, cell_type="type", donor="donor")
        cpm, detected = compute_mean_cpm(cells, indices, genes), compute_detection_statistics(cells, indices, 0.1)
    for k, name in enumerate(reference.cell_types):
        own = counts[(obs["type"] == name) & obs["donor"].notna()]
        shared, logs = own[own[:, genes].any(axis=1)][:, genes], np.log2(own + 0.1) * (own > 0)
        np.testing.assert_allclose(cpm[k], 1e6 * (shared / shared.sum(axis=1, keepdims=True)).mean(axis=0))
        expected = len(own), (own > 0).sum(axis=0), logs.sum(axis=0), (logs**2).sum(axis=0)
        for found, value in zip(detected, expected, strict=True):
            np.testing.assert_allclose(found[k], value)
