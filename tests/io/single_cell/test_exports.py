"""Files as other software writes them give the same profiles as clean ones."""

import shutil

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
import zarr
from anndata import AnnData
from scipy import sparse

import cellchoir as cc
from cellchoir.aggregation.reference import build_reference
from cellchoir.io.single_cell.atlas import open_atlas

R_MISSING = -(2**31)


def sum_atlas(atlas, **options):
    return cc.pseudobulk(atlas, **{"sample": "sample", "cell_type": "type"} | options)


def read_reference(atlas):
    with open_atlas(atlas) as cells:
        return build_reference(cells, cell_type="cell_type")


def get_sample_values(profiles, column):
    values = profiles.obs.drop_duplicates("sample")[column]
    return [None if pd.isna(value) else value for value in values]


@pytest.fixture(scope="module")
def cells():
    """Sparse UMI counts of three types that differ fourfold in RNA content."""
    content = {"a": 1, "b": 2, "c": 4}
    return cc.simulate.simulate_mixtures(content=content, n_genes=800, n_cells=80, depth=600, n_samples=1).reference


def write_r_export(atlas, path, *, link_levels=False, **columns):
    """Write the layout of SeuratDisk, or with `link_levels` of MuDataSeurat. `columns` has a value for each sample."""
    atlas.write_h5ad(path)
    sample_codes, type_codes = (atlas.obs[name].cat.codes.to_numpy("int32") for name in ("sample", "type"))
    with h5py.File(path, "a") as file:
        del file["obs"]
        obs = file.create_group("obs")
        obs["_index"] = atlas.obs_names.tolist()
        for name, codes in (("sample", sample_codes), ("type", np.append(np.int32(R_MISSING), type_codes[1:]))):
            obs[name], obs[f"__categories/{name}"] = codes, atlas.obs[name].cat.categories.tolist()
            if link_levels:
                obs[name].attrs["categories"] = obs[f"__categories/{name}"].ref
        for name, values in columns.items():
            obs.create_dataset(name, data=values[sample_codes], dtype=values.dtype)
        obs.attrs.update({"_index": "_index", "column-order": ["sample", "type", *columns]})
        obs.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
    return path


def test_seuratdisk_factors_logicals_and_missing_values(tiny_atlas, assert_sums, tmp_path, caplog):
    columns = {
        "age": np.array([30, R_MISSING, 50, 60, 70, 80], "int32"),
        "sex": np.array(["F", "M", "NA", "F", "M", "F"], h5py.string_dtype()),
        "is_treated": np.array([0, 1, 2, 0, 1, 1], "int32"),
        "smoker": np.array([0, 1, 2, 0, 1, 1], "int32"),
    }
    profiles = sum_atlas(write_r_export(tiny_atlas, tmp_path / "a.h5ad", **columns))
    assert_sums(profiles, tiny_atlas[1:])
    assert get_sample_values(profiles, "age") == [30, None, 50, 60, 70, 80]
    assert get_sample_values(profiles, "sex") == ["F", "M", None, "F", "M", "F"]
    assert get_sample_values(profiles, "is_treated") == [False, True, None, False, True, True]
    assert get_sample_values(profiles, "smoker") == list("012011")
    assert "obs['smoker'] holds 0, 1 and 2" in caplog.text


def test_hdf5r_enums_and_rhdf5_logicals(tiny_atlas, assert_sums, tmp_path):
    columns = {
        "sick": np.array([0, 1, 2, 0, 1, 1], h5py.enum_dtype({"FALSE": 0, "TRUE": 1, "NA": 2}, "u1")),
        "stage": np.array([1, 2, 3, 3, 2, 1], h5py.enum_dtype({"low": 1, "mid": 2, "high": 3}, "u1")),
        "dead": np.array([0, 1, -128, 0, 1, 1], "int8"),
    }
    path = write_r_export(tiny_atlas, tmp_path / "a.h5ad", link_levels=True, **columns)
    with h5py.File(path, "a") as file:
        file["obs/dead"].attrs["storage.mode"] = "logical"
    profiles = sum_atlas(path)
    assert_sums(profiles, tiny_atlas[1:])
    assert get_sample_values(profiles, "stage") == ["low", "mid", "high", "high", "mid", "low"]
    for name in ("sick", "dead"):
        assert get_sample_values(profiles, name) == [False, True, None, False, True, True]


def test_factor_codes_stored_as_doubles(tiny_atlas, assert_sums, tmp_path):
    tiny_atlas.write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        codes = file["obs/type"].pop("codes")[:].astype(float)
        file["obs/type/codes"] = np.append(np.nan, codes[1:])
    assert_sums(sum_atlas(path), tiny_atlas[1:])


def test_the_label_na_is_missing_only_in_a_table_from_r(tiny_atlas):
    tiny_atlas.obs["type"] = tiny_atlas.obs["type"].replace("B", "NA")
    assert "NA" in set(sum_atlas(tiny_atlas).obs["cell_type"])
    tiny_atlas.obs["orig.ident"] = "project"
    assert "NA" not in set(sum_atlas(tiny_atlas).obs["cell_type"])
    assert "NA" in set(tiny_atlas.obs["type"])


def test_raw_genes_that_seuratdisk_names_in_a_column(tiny_atlas, assert_sums):
    atlas = AnnData(np.log1p(tiny_atlas.X[:, :5]), tiny_atlas.obs, tiny_atlas.var[:5].assign(symbol=list("vwxyz")))
    atlas.raw = AnnData(tiny_atlas.X, var=pd.DataFrame({"_index": tiny_atlas.var_names}).rename(index=str))
    profiles = sum_atlas(atlas)
    assert_sums(profiles, tiny_atlas)
    assert profiles.var.columns.tolist() == ["symbol"]
    assert profiles.var.loc["G2", "symbol"] == "x"


def test_symbols_of_a_later_file_are_kept(tiny_atlas):
    second = tiny_atlas[100:, ::-1].copy()
    second.var["feature_name"] = second.var_names.str.lower()
    assert (
        sum_atlas([tiny_atlas[:100], second]).var["feature_name"].tolist() == tiny_atlas.var_names.str.lower().tolist()
    )


@pytest.mark.parametrize("source", ["raw", "total_counts", "nCount_RNA"])
def test_content_comes_from_all_genes_after_a_gene_selection(cells, source, caplog):
    is_kept = np.asarray(cells.X[(cells.obs["cell_type"] == "a").to_numpy()].mean(axis=0)).ravel() > 1
    subset = cells[:, is_kept].copy()
    subset.layers["counts"], subset.X = subset.X, subset.X.log1p()
    expected = read_reference(cells).content
    assert not np.allclose(read_reference(subset).content, expected, rtol=0.1)
    if source == "raw":
        subset.raw = cells
    else:
        subset.obs[source] = np.asarray(cells.X.sum(axis=1)).ravel()
    pd.testing.assert_series_equal(read_reference(subset).content, expected)
    assert ("only a subset of the genes" in caplog.text) == (source != "raw")


@pytest.mark.parametrize("flag", ["highly_variable", "vst.variable", "is_hvg"])
def test_highly_variable_genes_without_full_totals_give_no_cell_fractions(cells, flag):
    subset = cells[:, ::2].copy()
    subset.var[flag] = True
    subset.obs["total_counts"] = np.asarray(subset.X.sum(axis=1)).ravel()
    bulk = subset.to_df().groupby(np.arange(len(subset)) % 4).sum().rename(index="S{}".format)
    result = cc.deconvolve(subset, bulk, cell_type="cell_type")
    assert result.cell_fractions is None
    assert "only highly variable genes" in str(result.findings)
    assert cc.deconvolve(subset, bulk, cell_type="cell_type", content="equal").cell_fractions is not None
    subset.obs["total_counts"] *= 1.1
    assert read_reference(subset).has_full_totals
    subset.var[flag] = np.arange(subset.n_vars) % 2 == 0
    del subset.obs["total_counts"]
    assert read_reference(subset).has_full_totals is None


def test_an_unflagged_gene_subset_is_detected_from_the_bulk(cells):
    bulk = cells.to_df().groupby(np.arange(len(cells)) % 4).sum().rename(index="S{}".format)
    subset = cells[:, ::4].copy()
    assert cc.deconvolve(subset, bulk, cell_type="cell_type").cell_fractions is None
    subset.obs["total_counts"] = np.asarray(cells.X.sum(axis=1)).ravel()
    assert cc.deconvolve(subset, bulk, cell_type="cell_type").cell_fractions is not None


@pytest.mark.parametrize("decimals", [1, 2])
def test_rounded_log2_counts_are_refused(cells, decimals):
    with pytest.raises(cc.InputError, match="log2-transformed"):
        read_reference(AnnData(np.log2(1 + cells.X.toarray()).round(decimals), cells.obs))


def test_content_comes_from_the_totals_before_sctransform(cells):
    totals = np.asarray(cells.X.sum(axis=1)).ravel()
    corrected = np.rint(normalize(cells.X.toarray(), 900))
    atlas = AnnData(corrected, cells.obs.assign(nCount_RNA=totals, nCount_SCT=corrected.sum(axis=1)))
    pd.testing.assert_series_equal(read_reference(atlas).content, read_reference(cells).content)


@pytest.fixture(scope="module")
def profiles(cells):
    rng = np.random.default_rng(0)
    sampled = cells.copy()
    sampled.obs["sample"] = rng.choice(list("stuvwx"), len(cells), p=[0.03, 0.06, 0.11, 0.15, 0.25, 0.4])
    summed = cc.pseudobulk(sampled, sample="sample", cell_type="cell_type")
    return AnnData(summed.X, summed.obs[["sample", "cell_type", "n_cells"]], summed.var)


@pytest.mark.parametrize(
    "name", ["psbulk_n_cells", "psbulk_cells", "n_obs_aggregated", "ncells", "Cell count", "N", "count", "num_sum"]
)
@pytest.mark.parametrize("storage", [sparse.csr_array, sparse.csc_array])
def test_the_cell_counts_of_profiles_are_found_under_any_name(cells, profiles, name, storage):
    obs = profiles.obs.astype({"n_cells": float}).rename(columns={"n_cells": name}).assign(age=np.arange(len(profiles)))
    reference = read_reference(AnnData(storage(profiles.X), obs, profiles.var))
    pd.testing.assert_series_equal(reference.content, read_reference(cells).content)
    assert reference.has_cell_counts


@pytest.mark.parametrize("group_sizes", [{"a": 80, "b": 80, "c": 80}, {"a": 900, "b": 300, "c": 170}])
def test_a_column_of_cluster_sizes_does_not_make_cells_profiles(cells, group_sizes):
    annotated = cells.copy()
    annotated.obs["n_cells"] = annotated.obs["cell_type"].map(group_sizes).astype(int)
    assert read_reference(annotated).n_cells.tolist() == [80] * 3


def test_profiles_without_cell_counts_are_recognised(cells, profiles, caplog):
    unknown = AnnData(profiles.X, profiles.obs.drop(columns="n_cells"), profiles.var)
    assert not read_reference(unknown).has_cell_counts
    assert read_reference(cells).has_cell_counts
    assert len(cc.build_views(unknown, min_cells=10).obs) == 6
    assert "no column of obs gives their numbers of cells" in caplog.text


@pytest.mark.parametrize(
    "annotation",
    [
        {"Type": ["Gene Expression"] * 27 + ["Antibody Capture", "Custom", "Peaks"]},
        {"feature_types": ["GEX"] * 27 + ["ADT", "ADT", "ATAC"]},
        {"modality": ["RNA"] * 27 + ["protein"] * 3},
        {"feature_types": ["RNA"] * 27 + ["Custom"] * 3, "gene_type": ["RNA", "lncRNA", "protein_coding"] * 10},
        {"is_adt": [False] * 27 + [True] * 3},
        {"name": ["CD3_TotalSeqB", "chr1:100-600", "Hashtag1"]},
        {"name": ["ADT-CD4", "chrX-1000-1500", "CD8_ADT"]},
    ],
)
def test_features_that_are_not_genes_are_excluded(tiny_atlas, assert_sums, annotation):
    tiny_atlas.var_names = ["ADTRP", "CITED2", "ABCA1", "PROS1", "AB015752.1", *tiny_atlas.var_names[5:]]
    tiny_atlas.var["biotype"] = ["protein", "lncRNA"] * 15
    if "name" in annotation:
        tiny_atlas.var_names = [*tiny_atlas.var_names[:27], *annotation["name"]]
    else:
        tiny_atlas.var = tiny_atlas.var.assign(**annotation)
    result = sum_atlas(tiny_atlas)
    assert_sums(result, tiny_atlas[:, :27])
    assert result.uns["dropped"].query("code == 'not_a_gene'")["name"].tolist() == tiny_atlas.var_names[27:].tolist()


def normalize(counts, target=1e4):
    return counts / counts.sum(axis=1, keepdims=True) * target


def subtract_ambient(counts, rng):
    return np.maximum(counts - 0.1 * np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum()), 0)


CORRECTIONS = {
    "uniform": lambda counts, rng: 0.93 * counts,
    "per cell": lambda counts, rng: counts * rng.uniform(0.7, 1, (len(counts), 1)),
    "subtracted": subtract_ambient,
    "per count": lambda counts, rng: counts * rng.beta(8, 1, counts.shape),
}
TRANSFORMS = {
    "CP10K": lambda counts, rng: normalize(counts),
    "median": lambda counts, rng: normalize(counts, np.median(counts.sum(axis=1))),
    "size factors": lambda counts, rng: normalize(counts, 900 * rng.lognormal(0, 0.2, (len(counts), 1))),
    "log CP10K": lambda counts, rng: np.log1p(normalize(counts)),
    "log median": lambda counts, rng: np.log1p(normalize(counts, np.median(counts.sum(axis=1)))),
    "log": lambda counts, rng: np.log1p(counts),
    "log2": lambda counts, rng: np.log2(1 + counts),
    "square root": lambda counts, rng: np.sqrt(counts),
    "FPKM": lambda counts, rng: normalize(counts, 1e6) / rng.lognormal(0.7, 0.8, counts.shape[1]),
    "corrected, normalised": lambda counts, rng: normalize(subtract_ambient(counts, rng), 900),
    "corrected, logged": lambda counts, rng: np.log1p(normalize(subtract_ambient(counts, rng))),
}


@pytest.mark.parametrize("name", [*CORRECTIONS, *TRANSFORMS])
@pytest.mark.parametrize(("storage", "gene_step"), [(sparse.csr_array, 1), (sparse.csc_array, 3)])
def test_corrected_counts_are_accepted_and_normalised_values_are_not(cells, name, storage, gene_step):
    values = (CORRECTIONS | TRANSFORMS)[name](cells.X.toarray(), np.random.default_rng(0))[:, ::gene_step]
    atlas = AnnData(storage(values.astype(np.float32)), cells.obs)
    if name in TRANSFORMS:
        with pytest.raises(cc.InputError, match="not whole numbers"):
            read_reference(atlas)
        return
    reference, expected = read_reference(atlas), pd.DataFrame(values).groupby(cells.obs["cell_type"].to_numpy()).sum()
    np.testing.assert_allclose(reference.type_sums, expected, rtol=1e-5)
    assert not reference.has_read_counts


def test_one_normalised_batch_among_raw_ones_is_refused(cells, monkeypatch):
    monkeypatch.setattr("cellchoir.io.single_cell.matrix._SAMPLE_SLICE_SIZE", 1)
    values = cells.X.toarray().astype(float)
    values[5:25] = normalize(values[5:25])
    with pytest.raises(cc.InputError, match="the same total in every row"):
        read_reference(AnnData(values, cells.obs))


@pytest.mark.parametrize("lost", ["obs/type/codes", "obs/type/categories", "obs/sample", "var/_index", "X"])
def test_a_zarr_store_that_lost_a_whole_array_is_refused(tiny_atlas, tmp_path, lost):
    tiny_atlas.obs["sample"] = np.arange(240) % 6
    tiny_atlas.write_zarr(tmp_path / "a.zarr")
    for directory in list((tmp_path / "a.zarr" / lost).rglob("c")):
        shutil.rmtree(directory)
    with pytest.raises(cc.InputError, match=r"chunk|damaged"):
        sum_atlas(tmp_path / "a.zarr")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_lost_chunk_of_codes_is_told_from_one_that_holds_the_first_label(tiny_atlas, assert_sums, tmp_path, is_lost):
    atlas = tiny_atlas if is_lost else tiny_atlas[tiny_atlas.obs["type"].argsort()].copy()
    atlas.obs["batch"] = pd.Categorical(["A"] * len(atlas), ["A", "unused"])
    atlas.write_zarr(path := tmp_path / "a.zarr")
    with anndata.settings.override(auto_shard_zarr_v3=False):
        group = zarr.open_group(path, use_consolidated=False)["obs"]
        anndata.io.write_elem(group, "type", atlas.obs["type"].array, dataset_kwargs={"chunks": (30,)})
    zarr.consolidate_metadata(path)
    if is_lost:
        (path / "obs/type/codes/c/1").unlink()
        with pytest.raises(cc.InputError, match=r"obs\['type'\] is damaged"):
            sum_atlas(path)
    else:
        assert not (path / "obs/type/codes/c/1").exists()
        assert_sums(sum_atlas(path), atlas)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_shared_mudata_column_is_not_overridden(tiny_atlas, assert_sums, caplog):
    rna = AnnData(tiny_atlas.X, tiny_atlas.obs.assign(type="preliminary"), tiny_atlas.var)
    container = mudata.MuData({"rna": rna})
    container.obs["type"] = tiny_atlas.obs["type"]
    assert_sums(sum_atlas(container), tiny_atlas)
    assert "'rna:type'" in caplog.text
    assert set(sum_atlas(container, cell_type="rna:type").obs["cell_type"]) == {"preliminary"}


def test_an_unrelated_layer_with_three_dimensions_is_ignored(tiny_atlas, assert_sums, tmp_path):
    tiny_atlas.write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        anndata.io.write_elem(file["layers"], "posterior", np.ones((240, 30, 2)))
    assert_sums(sum_atlas(path), tiny_atlas)


def test_mouse_and_human_symbols_of_two_files_are_recorded_as_paired(tiny_atlas):
    tiny_atlas.var_names = [f"GENE{index}" for index in range(30)]
    mouse = tiny_atlas[100:].copy()
    mouse.var_names = mouse.var_names.str.capitalize()
    assert "paired_by_case" in set(sum_atlas([tiny_atlas[:100], mouse]).uns["dropped"]["code"])
