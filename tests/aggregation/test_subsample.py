import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse

from cellchoir.aggregation.cell_statistics import read_rows, sample_cells_by_type
from cellchoir.io.single_cell import matrix as count_matrix
from cellchoir.io.single_cell.atlas import open_atlas


def test_each_type_is_capped_and_rare_ones_stay_whole():
    types = np.repeat([0, -1, 1], [100, 5, 3])
    rows = sample_cells_by_type(types, 10, np.random.default_rng(0))
    assert np.bincount(types[rows]).tolist() == [10, 3]
    assert (np.diff(rows) > 0).all()


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_rows_are_read_from_any_storage(storage, tmp_path, monkeypatch):
    monkeypatch.setattr(count_matrix, "_BLOCK_VALUES", 16)
    counts = np.random.default_rng(0).poisson(0.7, (40, 4))
    AnnData(storage(counts)).write_h5ad(tmp_path / "atlas.h5ad")
    rows = np.array([1, 7, 8, 39])
    with open_atlas(tmp_path / "atlas.h5ad") as cells:
        found = read_rows(cells, rows, np.array([1, -1, 0, 1]))
    np.testing.assert_array_equal(found.toarray(), np.column_stack([counts[:, 2], counts[:, 0] + counts[:, 3]])[rows])
