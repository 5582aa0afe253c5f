import gzip
import shutil

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
import scipy.io
import zarr
from anndata import AnnData
from scipy import sparse

import cellchoir as cc
from cellchoir.aggregation.cell_statistics import read_rows
from cellchoir.aggregation.reference import build_reference
from cellchoir.io.single_cell import cell_ranger
from cellchoir.io.single_cell import matrix as count_matrix
from cellchoir.io.single_cell.atlas import AtlasOptions, open_atlas
from cellchoir.io.single_cell.formats import wrap_read_errors
from cellchoir.io.single_cell.frames import read_frame


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(count_matrix, "_MAX_BLOCK_VALUES", 2000)
    monkeypatch.setattr(cell_ranger, "_CHUNK_ENTRIES", 1000)


@pytest.fixture
def foreign(public_data):
    return public_data / "atlas" / "foreign_files"


def sum_atlas(atlas, **options):
    return cc.pseudobulk(atlas, **{"sample": "sample", "cell_type": "type"} | options)


def convert_storage(atlas, storage=sparse.csr_array):
    return AnnData(storage(atlas.X), atlas.obs.copy(), atlas.var.copy())


def read_dense(source, **options):
    with AtlasOptions(**options).open(source) as cells:
        return read_rows(cells, np.arange(len(cells.obs)), np.arange(len(cells.var))).toarray()


def write_market(atlas, directory, *, prefix="", kinds="Gene Expression"):
    directory.mkdir(parents=True, exist_ok=True)
    with gzip.open(directory / f"{prefix}matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, sparse.coo_array(atlas.X.T.astype(int)))
    features = pd.DataFrame({"id": "ENS" + atlas.var_names, "name": atlas.var_names, "kind": kinds})
    features.to_csv(directory / f"{prefix}features.tsv.gz", sep="\t", header=False, index=False)
    atlas.obs[[]].to_csv(directory / f"{prefix}barcodes.tsv.gz", header=False)
    return directory


@pytest.mark.parametrize("storage", [sparse.csr_array, sparse.csc_array, np.asarray])
def test_zarr(tiny_atlas, assert_sums, tmp_path, storage):
    convert_storage(tiny_atlas, storage).write_zarr(tmp_path / "a.zarr")
    assert_sums(sum_atlas(tmp_path / "a.zarr"), tiny_atlas)


def test_a_backed_atlas_with_layers_alone(tiny_atlas, assert_sums, tmp_path):
    AnnData(obs=tiny_atlas.obs, var=tiny_atlas.var, layers={"counts": tiny_atlas.X}).write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    assert_sums(sum_atlas(backed), tiny_atlas)
    backed.file.close()


@pytest.mark.parametrize("array", ["data", "indices", "indptr"])
def test_a_zarr_store_that_lost_a_chunk_is_refused(tiny_atlas, tmp_path, array):
    convert_storage(tiny_atlas).write_zarr(tmp_path / "a.zarr")
    shutil.rmtree(tmp_path / "a.zarr" / "X" / array / "c")
    with pytest.raises(cc.InputError, match="truncated, damaged" if array == "indptr" else "lacks a chunk"):
        sum_atlas(tmp_path / "a.zarr")


def test_a_zarr_chunk_of_stored_zeros_is_refused_with_advice_that_works(tiny_atlas, assert_sums, tmp_path):
    matrix = sparse.csr_array(tiny_atlas.X)
    matrix.data[:10] = 0
    tiny_atlas.X = matrix.toarray()
    store = zarr.open_group(path := tmp_path / "a.zarr")
    anndata.io.write_elem(store, "/", tiny_atlas)

    def write_matrix():
        with anndata.settings.override(auto_shard_zarr_v3=False):
            anndata.io.write_elem(store, "X", matrix, dataset_kwargs={"chunks": (10,)})

    write_matrix()
    with pytest.raises(cc.InputError, match=r"only zeros.*eliminate_zeros"):
        sum_atlas(path)
    matrix.eliminate_zeros()
    write_matrix()
    assert_sums(sum_atlas(path), tiny_atlas)


def test_cellxgene_counts_come_from_raw_with_its_genes(tiny_atlas, assert_sums, tmp_path):
    tiny_atlas.var["feature_name"] = "symbol of " + tiny_atlas.var_names
    atlas = convert_storage(tiny_atlas, lambda x: sparse.csr_array(np.log1p(x)))
    atlas.raw = convert_storage(tiny_atlas)
    atlas.write_h5ad(tmp_path / "a.h5ad", compression="gzip")
    profiles = sum_atlas(tmp_path / "a.h5ad")
    assert_sums(profiles, tiny_atlas)
    assert profiles.var.loc["G2", "feature_name"] == "symbol of G2"


def test_the_layout_from_before_anndata_07(tiny_atlas, assert_sums, tmp_path):
    obs, counts = tiny_atlas.obs.astype("category"), sparse.csr_array(tiny_atlas.X)
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        columns = [obs.index.to_numpy("S20"), obs["sample"].cat.codes, obs["type"].cat.codes]
        file["obs"] = np.rec.fromarrays(columns, names="index,sample,type")
        file["var"] = file["raw.var"] = np.rec.fromarrays([tiny_atlas.var_names.to_numpy("S5")], names="index")
        for name in obs:
            file[f"uns/{name}_categories"] = obs[name].cat.categories.tolist()
        file["X"] = tiny_atlas.X - 0.5
        for name in ("data", "indices", "indptr"):
            file[f"raw.X/{name}"] = getattr(counts, name)
        file["raw.X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": counts.shape})
    assert_sums(sum_atlas(tmp_path / "old.h5ad"), tiny_atlas)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_the_layout_of_anndata_014_which_numbers_its_keys(tiny_atlas, assert_sums, tmp_path, suffix):
    atlas = convert_storage(tiny_atlas, lambda x: sparse.csr_array(np.log1p(x)))
    atlas.layers.update({"other": 2 * tiny_atlas.X, "raw/counts": tiny_atlas.X})
    atlas.varm["measured"] = pd.DataFrame(True, atlas.var_names, ["B", "Mφ", "T/NK"])
    atlas.varm["measured"].loc["G0", "T/NK"] = False
    getattr(atlas, f"write_{suffix}")(path := tmp_path / f"a.{suffix}", compat="0.14")
    profiles = sum_atlas(path, layer="raw/counts")
    assert_sums(profiles, tiny_atlas)
    assert (~profiles.varm["measured"]).sum().to_dict() == {"B": 0, "Mφ": 0, "T/NK": 1}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("in_file", [False, True])
def test_mudata_gives_its_rna_with_the_shared_labels(tiny_atlas, assert_sums, tmp_path, in_file):
    def build_mudata(name):
        rna = AnnData(tiny_atlas.X, tiny_atlas.obs[["type"]].copy(), tiny_atlas.var)[::-2].copy()
        both = mudata.MuData({"protein": AnnData(np.ones((240, 2)), tiny_atlas.obs[[]]), name: rna})
        both.obs["sample"] = tiny_atlas.obs["sample"]
        both.write(tmp_path / "a.h5mu")
        return tmp_path / "a.h5mu" if in_file else both

    assert_sums(sum_atlas(build_mudata("RNA")), tiny_atlas[::-2])
    with pytest.raises(cc.InputError, match=r"several modalities.*Set layer"):
        sum_atlas(build_mudata("first"))
    assert_sums(sum_atlas(build_mudata("first"), layer="first:X"), tiny_atlas[::-2])


def test_a_matrix_folder_with_a_table_of_labels(tiny_atlas, assert_sums, tmp_path):
    directory = write_market(tiny_atlas, tmp_path / "run", kinds=["Gene Expression"] * 29 + ["Antibody Capture"])
    with pytest.raises(cc.InputError, match=r"no cell labels.*--labels"):
        sum_atlas(directory)
    tiny_atlas.obs["sample"] = tiny_atlas.obs["sample"].replace({"a": "001", "b": "NA", "c": "1.10", "d": "1.1"})
    table = tiny_atlas.obs[:9:-1].rename(index=lambda barcode: barcode.removesuffix("-1")).assign(age=50)
    table.loc["stray"] = ["e", "B", 50]
    table.to_csv(tmp_path / "labels.csv")
    profiles = sum_atlas(directory, labels=tmp_path / "labels.csv")
    assert_sums(profiles, tiny_atlas[10:, :29])
    assert set(profiles.obs["age"]) == {50}
    assert profiles.uns["dropped"]["name"].tolist() == ["G29", "1 rows", "10 cells"]
    with pytest.raises(cc.InputError, match="are not the atlas's"):
        sum_atlas(directory, labels=table.rename(index=str.upper))


def test_lists_and_labels_that_a_spreadsheet_saved_again(tiny_atlas, assert_sums, tmp_path):
    tiny_atlas.obs["type"] = tiny_atlas.obs["type"].replace("B", "B cell")
    directory = write_market(tiny_atlas, tmp_path)
    for name, old, new in (("features", b"\t", b";"), ("barcodes", b"\n", b" \r\n")):
        path = directory / f"{name}.tsv.gz"
        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()).replace(old, new)))
    labels = pd.concat([tiny_atlas.obs[:99].replace("B cell", "B\xa0cell"), tiny_atlas.obs[99:]])
    assert_sums(sum_atlas(directory, labels=labels), tiny_atlas)


def test_a_damaged_matrix_folder_is_refused(tiny_atlas, tmp_path):
    directory = write_market(tiny_atlas, tmp_path)
    lines = gzip.decompress((directory / "matrix.mtx.gz").read_bytes()).splitlines(keepends=True)
    for suffix in (b"", b"3", b"31 1 1\n"):
        (directory / "matrix.mtx.gz").write_bytes(gzip.compress(b"".join(lines[:-1]) + suffix))
        with pytest.raises(cc.InputError, match="truncated, damaged"):
            sum_atlas(directory, labels=tiny_atlas.obs)
    (directory / "barcodes.tsv.gz").unlink()
    with pytest.raises(cc.InputError, match=r"has no barcodes\.tsv"):
        sum_atlas(directory)


@pytest.mark.parametrize("file_key", ["file", "sample", "prefix", None])
@pytest.mark.parametrize("on_geo", [False, True])
def test_runs_with_the_same_barcodes(tiny_atlas, assert_sums, tmp_path, file_key, on_geo):
    runs, paths = {"A": tiny_atlas[:120].copy(), "B": tiny_atlas[120:].copy()}, []
    for name, run in runs.items():
        run.obs = run.obs.assign(sample=name).set_axis(tiny_atlas.obs_names[:120])
        if on_geo:
            paths.append(write_market(run, tmp_path, prefix=f"{name}_") / f"{name}_matrix.mtx.gz")
        else:
            paths.append(write_market(run, tmp_path / name / "outs" / "filtered_feature_bc_matrix"))
    table = pd.concat([run.obs for run in runs.values()])[::-1]
    if file_key is None:
        with pytest.raises(cc.InputError, match=r"barcodes repeat.*column 'file' with these names: 'A', 'B'"):
            sum_atlas(paths, sample="file", labels=table[["type"]])
        return
    if file_key == "prefix":
        table = table[["type"]].set_axis(table["sample"].to_numpy() + "_" + table.index)
    assert_sums(sum_atlas(paths, sample="file", labels=table.rename(columns={"sample": file_key})), *runs.values())


@pytest.mark.parametrize("storage", [sparse.csr_array, sparse.csc_array])
def test_files_with_different_genes_say_what_was_measured(tiny_atlas, assert_sums, tmp_path, storage, caplog):
    first = tiny_atlas[tiny_atlas.obs["sample"] < "d", :25].copy()
    second = tiny_atlas[(tiny_atlas.obs["sample"] >= "d") & (tiny_atlas.obs["type"] != "B"), :1:-1].copy()
    second.obs_names = first.obs_names[: len(second)]
    convert_storage(first).write_h5ad(tmp_path / "one.h5ad")
    logged = AnnData(np.log1p(second.X), second.obs.assign(age=3), second.var, layers={"counts": storage(second.X)})
    logged.write_zarr(tmp_path / "two.zarr")
    paths = [tmp_path / "one.h5ad", tmp_path / "two.zarr"]
    profiles = sum_atlas(paths)
    assert_sums(profiles, first, second)
    assert profiles.varm["measured"].sum().to_dict() == {"B": 25, "Mφ": 23, "T/NK": 23}
    assert profiles.obs.groupby("sample")["file"].first().tolist() == ["one"] * 3 + ["two"] * 3
    assert "layers['counts']" in profiles.uns["settings"]["counts_source"]
    assert not caplog.records

    whole = anndata.concat([convert_storage(first), convert_storage(second)], join="outer", index_unique="_")[
        :, profiles.var_names
    ]
    np.testing.assert_array_equal(read_dense(paths), whole.X.toarray())
    with open_atlas(paths) as many, open_atlas(whole) as one:
        found, expected = (build_reference(cells, cell_type="type").moments.products for cells in (many, one))
    np.testing.assert_allclose(found, expected)


def test_a_sample_in_two_files_is_summed_and_pointed_out(tiny_atlas, assert_sums, caplog):
    profiles = sum_atlas([sum_atlas(tiny_atlas[:100]), tiny_atlas[100:]])
    assert_sums(profiles, tiny_atlas)
    assert profiles.obs["n_cells"].sum() == 240
    assert "measured" not in profiles.varm
    assert "in several files were summed: 'a'" in caplog.text


@pytest.mark.parametrize(
    ("column", "values"), [("condition", ("sick", "well")), ("age", (31, 64)), ("grp", (True, False))]
)
def test_files_that_contradict_each_other_on_a_sample_are_refused(tiny_atlas, column, values):
    first, second = tiny_atlas[:100].copy(), tiny_atlas[100:].copy()
    first.obs[column] = values[0]
    second.obs[column] = np.where(second.obs["sample"] == "c", values[1], values[0])
    with pytest.raises(cc.InputError, match=f"give 'c' different values of '{column}'"):
        sum_atlas([first, second])


def test_the_lanes_of_a_sample_may_differ_in_what_does_not_describe_it(tiny_atlas, assert_sums):
    first, second = tiny_atlas[:100].copy(), tiny_atlas[100:].copy()
    first.obs = first.obs.assign(lane=1, seq_run="x", sex="Male", age=50, score=np.arange(100))
    second.obs = second.obs.assign(lane=2, seq_run="y", sex="male", age=np.nan, score=np.arange(140))
    assert_sums(sum_atlas([first, second]), tiny_atlas)


def test_a_label_map_ignores_case_and_spacing(tiny_atlas):
    profiles = cc.pseudobulk(tiny_atlas, sample="sample", cell_type="type", label_map={"t/nk": "B"})
    assert set(profiles.obs["cell_type"]) == {"B", "Mφ"}


def test_files_may_name_genes_differently(tiny_atlas, assert_sums):
    first, second = tiny_atlas[:100], tiny_atlas[100:].copy()
    second.var_names = "ENS" + second.var_names
    with pytest.raises(cc.InputError, match="Only 0 genes are shared"):
        sum_atlas([first, second])
    assert_sums(
        sum_atlas([first, second], gene_map=dict(zip(second.var_names, first.var_names, strict=True))), tiny_atlas
    )
    second.var["feature_name"] = first.var_names
    assert_sums(sum_atlas([first, second]), tiny_atlas)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seurat.RDS", "R object.*write_h5ad"),
        ("seurat.rds.gz", "R object"),
        ("a.h5ad.gz", "Unpack"),
        ("counts.csv", "is a table"),
        ("a.loom", "Loom"),
        ("a.h5", "of another format"),
    ],
)
def test_other_formats_are_told_what_to_do(tmp_path, name, message):
    (tmp_path / name).write_text("x")
    with pytest.raises(cc.InputError, match=message):
        sum_atlas(tmp_path / name)


def test_what_is_no_atlas_is_refused(tmp_path):
    for source, message in (
        ([], "empty"),
        (3, "not int"),
        (tmp_path / "x.h5ad", "does not exist"),
        (tmp_path, "no matrix.mtx"),
        ([tmp_path / "a", tmp_path / "b" / ".." / "a"], "given twice"),
    ):
        with pytest.raises(cc.InputError, match=message):
            sum_atlas(source)


@pytest.mark.parametrize("shape", [(10**10, 30), (240, 10**10)])
def test_a_huge_shape_is_refused_before_it_is_read(tiny_atlas, tmp_path, shape):
    tiny_atlas.write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        del file["X"]
        file.create_dataset("X", shape, "f4", chunks=(10, 10))
    with pytest.raises(cc.InputError, match="the limits are"):
        sum_atlas(tmp_path / "a.h5ad")


def test_values_past_position_2_to_the_31(tmp_path):
    n_cells, per_cell, path = 2**15 + 2, 2**16, tmp_path / "a.h5ad"
    AnnData(shape=(n_cells, per_cell)).write_h5ad(path)
    with h5py.File(path, "a") as file:
        matrix = file.create_group("X")
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": (n_cells, per_cell)})
        matrix["indptr"] = np.arange(n_cells + 1) * per_cell
        for name in ("data", "indices"):  # Chunks that are never written take no room.
            matrix.create_dataset(name, (n_cells * per_cell,), "i4", chunks=(per_cell,))[-per_cell:] = range(per_cell)
    with open_atlas(path) as cells:
        counts = cells.matrix.parts[0].counts
        assert counts.split_lines(2**31) == [range(2**15), range(2**15, n_cells)]
        *_, block = counts.iterate_blocks(per_cell, range(n_cells - 3, n_cells))
    assert block.start == n_cells - 1
    np.testing.assert_array_equal([block.data, block.indices], [np.arange(per_cell)] * 2)


@pytest.mark.parametrize(("name", "matrix"), [("10x_v3", "matrix.mtx.gz"), ("10x_legacy", "matrix.mtx")])
def test_cell_rangers_own_files(foreign, name, matrix):
    expected = scipy.io.mmread(foreign / f"{name}_mtx" / matrix, spmatrix=False).T.toarray()
    for source in (f"{name}.h5", f"{name}_mtx"):
        np.testing.assert_array_equal(read_dense(foreign / source), expected)
    with open_atlas(foreign / f"{name}.h5") as h5, open_atlas(foreign / f"{name}_mtx") as directory:
        pd.testing.assert_frame_equal(h5.var, directory.var)
        pd.testing.assert_index_equal(h5.obs.index, directory.obs.index)


def test_foreign_files_without_counts_are_refused_for_that(foreign):
    with pytest.raises(cc.InputError, match=r"X has negative values.*raw\.X has values that are not whole"):
        sum_atlas(foreign / "old_format_pbmc68k_reduced.h5ad")
    with pytest.raises(cc.InputError, match="several modalities or genomes: 'mod1', 'mod2'"):
        sum_atlas(foreign / "mudata_v0.2.4.h5mu")
    with pytest.raises(cc.InputError, match="holds no cells"):
        sum_atlas(foreign / "mofa2_model.hdf5")
    with h5py.File(foreign / "old_format_pbmc68k_reduced.h5ad") as file, wrap_read_errors("the file"):
        assert "CD14+ Monocyte" in read_frame(file, "obs").table["bulk_labels"].cat.categories
        assert read_frame(file, "raw.var").table.index[0] == "HES4"
