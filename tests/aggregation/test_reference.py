import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import cellchoir as cc
from cellchoir.aggregation.reference import build_reference
from cellchoir.io.single_cell.atlas import AtlasOptions, open_atlas


def read_reference(atlas, **options):
    with open_atlas(atlas) as cells:
        return build_reference(cells, **{"cell_type": "cell_type"} | options)


@pytest.fixture
def atlas():
    return cc.simulate.simulate_mixtures(n_genes=200, n_cells=30, depth=200, n_samples=1).reference


@pytest.mark.parametrize("storage", [sparse.csr_matrix, sparse.csc_matrix, lambda x: x.toarray()])
@pytest.mark.parametrize("on_disk", [False, True])
def test_matches_the_dense_calculation(atlas, storage, on_disk, tmp_path):
    counts = atlas.to_df().astype(float)
    atlas.X = storage(atlas.X)
    if on_disk:
        atlas.write_h5ad(tmp_path / "atlas.h5ad")
    reference = read_reference(tmp_path / "atlas.h5ad" if on_disk else atlas, donor="donor")
    groups = [atlas.obs["cell_type"], atlas.obs["donor"]]
    np.testing.assert_array_equal(reference.get_sums(reference.groups.index), counts.groupby(groups).sum())
    np.testing.assert_array_equal(reference.get_squares(reference.groups.index), (counts**2).groupby(groups).sum())
    x = counts[atlas.obs["cell_type"] == "type2"].to_numpy()
    t, p = x.sum(axis=1), x.sum(axis=0) / x.sum()
    variance = len(x) * (x - np.outer(t, p)).var(axis=0, ddof=1) / t.sum() ** 2
    np.testing.assert_allclose(reference.profiles[1], p)
    np.testing.assert_allclose(reference.profile_variances[1], np.maximum(variance, p / t.sum()))
    assert reference.content["type2"] == pytest.approx(t.mean())


def test_an_aggregated_atlas_gives_the_same_profiles_and_content(atlas):
    summed = read_reference(cc.pseudobulk(atlas, sample="donor", cell_type="cell_type"))
    single = read_reference(atlas)
    np.testing.assert_allclose(summed.profiles, single.profiles)
    pd.testing.assert_series_equal(summed.content, single.content)
    assert not summed.has_read_counts


def test_unmeasured_genes_are_marked(atlas):
    atlas.varm["measured"] = pd.DataFrame(True, atlas.var_names, atlas.obs["cell_type"].cat.categories[::-1])
    atlas.varm["measured"].loc["gene3", "type2"] = False
    assert np.argwhere(~read_reference(atlas).measured).tolist() == [[1, 2]]


def test_repeated_genes_are_summed_and_omissions_recorded():
    obs = pd.DataFrame({"cell_type": ["a", None, "b", "empty"]}, index=list("wxyz"))
    atlas = AnnData(np.array([[1, 2, 3], [9, 9, 9], [4, 5, 6], [0, 0, 0]]), obs=obs)
    atlas.var.index = ["g", "h", "g"]
    reference = read_reference(atlas)
    assert reference.type_sums.tolist() == [[4, 2], [10, 5]]
    assert [record[:2] for record in reference.dropped] == [("cells", "1 cells"), ("gene", "g"), ("cell type", "empty")]


def test_amplified_reads_are_told_from_molecules():
    atlas = cc.simulate.simulate_mixtures(n_cells=20, depth=500, n_samples=1).reference
    assert not read_reference(atlas).has_read_counts
    atlas.X.data *= np.random.default_rng(0).geometric(0.05, atlas.X.nnz).astype(np.int32)
    assert read_reference(atlas).has_read_counts


def test_an_atlas_without_labels_is_refused(atlas):
    atlas.obs["cell_type"] = " "
    with pytest.raises(cc.InputError, match="no cell has a label in 'cell_type'"):
        read_reference(atlas)


def test_what_was_left_out_on_opening_is_recorded(atlas):
    labels = pd.DataFrame({"kind": "a"}, [*atlas.obs_names[2:], "stranger"])
    with AtlasOptions(labels=labels).open(atlas) as cells:
        dropped = build_reference(cells, cell_type="kind").dropped
    assert [record[:2] for record in dropped] == [("labels", "1 rows"), ("cells", "2 cells")]
