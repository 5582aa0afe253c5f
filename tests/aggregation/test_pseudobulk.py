import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import cellchoir as cc
from cellchoir.io.single_cell import matrix as count_matrix

STORAGE = {"csr": sparse.csr_matrix, "csc": sparse.csc_array, "dense": np.asarray, "fortran": np.asfortranarray}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(count_matrix, "_MAX_BLOCK_VALUES", 500)


def sum_atlas(atlas, **options):
    return cc.pseudobulk(atlas, **{"sample": "sample", "cell_type": "type"} | options)


def convert_storage(atlas, storage):
    return AnnData(STORAGE[storage](atlas.X), atlas.obs.copy(), atlas.var.copy())


def get_exclusion_reasons(profiles):
    return profiles.uns["dropped"].set_index("name")["reason"].to_dict()


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("location", ["memory", "file", "gzip", "lzf", "backed"])
def test_every_storage_gives_the_same_sums(tiny_atlas, assert_sums, tmp_path, storage, location):
    source = convert_storage(tiny_atlas, storage)
    if location != "memory":
        source.write_h5ad(path := tmp_path / "a.h5ad", compression=location if location in {"gzip", "lzf"} else None)
        source = anndata.read_h5ad(path, backed="r") if location == "backed" else path
    profiles = sum_atlas(source)
    assert_sums(profiles, tiny_atlas)
    assert profiles.X.dtype == np.int64
    assert profiles.obs["n_cells"].tolist() == tiny_atlas.obs.groupby(["sample", "type"]).size().tolist()


@pytest.mark.parametrize("storage", ["csr", "csc", "dense"])
@pytest.mark.parametrize("is_backed", [False, True])
def test_a_view_gives_only_its_cells_and_genes(tiny_atlas, assert_sums, tmp_path, storage, is_backed):
    atlas, rows = convert_storage(tiny_atlas, storage), (tiny_atlas.obs["sample"] != "a").to_numpy()
    if is_backed:
        atlas.write_h5ad(tmp_path / "a.h5ad")
        atlas = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    view = atlas[rows, 3:20]
    assert_sums(sum_atlas(view), tiny_atlas[rows, 3:20])
    assert view.is_view


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", ">f4"])
def test_any_type_of_number_is_summed(tiny_atlas, assert_sums, dtype):
    assert_sums(sum_atlas(AnnData(tiny_atlas.X.astype(dtype), tiny_atlas.obs, tiny_atlas.var)), tiny_atlas)


def test_the_atlas_is_not_changed(tiny_atlas):
    before = tiny_atlas.copy()
    profiles = sum_atlas(tiny_atlas)
    profiles.var["new"] = 1
    pd.testing.assert_frame_equal(tiny_atlas.obs, before.obs)
    pd.testing.assert_frame_equal(tiny_atlas.var, before.var)
    np.testing.assert_array_equal(tiny_atlas.X, before.X)


@given(
    st.lists(
        st.text(min_size=1).filter(lambda name: name == name.strip() and not {"\0", "\xa0"} & set(name)),
        min_size=5,
        max_size=5,
        unique=True,
    )
    | st.just(["001", "1", "NA", "<b>", "$5_$"]),
    st.sampled_from(list(STORAGE)),
    st.integers(0, 100),
)
def test_labels_order_and_storage_do_not_matter(names, storage, seed):
    rng = np.random.default_rng(seed)
    counts, samples, types = rng.poisson(1, (40, 6)), rng.integers(0, 3, 40), rng.integers(3, 5, 40)
    obs = pd.DataFrame({"sample": [names[i] for i in samples], "type": [names[i] for i in types]}).rename(index=str)
    shuffled = AnnData(counts, obs)[rng.permutation(40), rng.permutation(6)].copy()
    profiles = sum_atlas(convert_storage(shuffled, storage))[:, list("012345")]
    assert profiles.X.sum() == counts.sum()
    for row, sample, cell_type in zip(profiles.X, profiles.obs["sample"], profiles.obs["cell_type"], strict=True):
        members = (samples == names.index(sample)) & (types == names.index(cell_type))
        np.testing.assert_array_equal(row, counts[members].sum(axis=0))


def test_sums_are_exact_past_single_precision():
    obs = pd.DataFrame({"sample": "a", "type": "B"}, list("wxyz"))
    assert sum_atlas(AnnData(np.array([[2**24], [1], [2**33], [1]], np.float32), obs)).X.item() == 2**24 + 2**33 + 2


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("location", ["layers['counts']", "layers['umi']", "raw.X"])
def test_counts_are_found_beside_logged_values(tiny_atlas, assert_sums, tmp_path, location, in_file):
    atlas = AnnData(
        np.log1p(tiny_atlas.X), tiny_atlas.obs.copy(), tiny_atlas.var, layers={"spliced": tiny_atlas.X // 2}
    )
    if location == "raw.X":
        atlas.raw = tiny_atlas
        atlas = atlas[:, :5].copy()
    else:
        atlas.layers[location.split("'")[1]] = tiny_atlas.X
    if in_file:
        atlas.write_h5ad(tmp_path / "a.h5ad")
    profiles = sum_atlas(tmp_path / "a.h5ad" if in_file else atlas)
    assert profiles.uns["settings"]["counts_source"] == location
    assert_sums(profiles, tiny_atlas)


def test_a_choice_of_layers_is_left_to_the_user(tiny_atlas, assert_sums):
    atlas = AnnData(tiny_atlas.X / 7, tiny_atlas.obs, tiny_atlas.var, layers={"a": tiny_atlas.X, "b": 2 * tiny_atlas.X})
    with pytest.raises(cc.InputError, match="several layers could be the raw counts"):
        sum_atlas(atlas)
    assert_sums(sum_atlas(atlas, layer="a"), tiny_atlas)
    with pytest.raises(cc.InputError, match=r"no layer 'c'.*layers\['a'\]"):
        sum_atlas(atlas, layer="c")
    with pytest.raises(cc.InputError, match="X has values that are not whole"):
        sum_atlas(atlas, layer="X")


@pytest.mark.parametrize("storage", ["csr", "csc", "dense"])
@pytest.mark.parametrize(("value", "cause"), [(-1, "negative"), (np.nan, "missing"), (np.inf, "inf"), (1e30, "limit")])
def test_one_bad_value_deep_in_a_file_is_refused(tiny_atlas, tmp_path, monkeypatch, storage, value, cause):
    monkeypatch.setattr(count_matrix, "_SAMPLE_SLICE_SIZE", 1)
    tiny_atlas.X[190, 23] = value
    convert_storage(tiny_atlas, storage).write_h5ad(tmp_path / "a.h5ad")
    with pytest.raises(cc.InputError, match=f"^a.h5ad: X has .*{cause}"):
        sum_atlas(tmp_path / "a.h5ad")


def test_the_refusal_says_what_each_matrix_holds(tiny_atlas):
    atlas = AnnData(tiny_atlas.X - 1, tiny_atlas.obs, layers={"log": np.log1p(tiny_atlas.X)})
    with pytest.raises(cc.InputError, match=r"no raw counts: X has negative.*layers\['log'\] has values that are not"):
        sum_atlas(atlas)


@pytest.mark.parametrize("share", [0, 0.1, 0.6, 0.99])
def test_a_truncated_file_is_refused(tiny_atlas, tmp_path, share):
    tiny_atlas.write_h5ad(path := tmp_path / "a.h5ad")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(cc.InputError, match=r"a\.h5ad cannot be read: it is truncated"):
        sum_atlas(path)


@pytest.mark.parametrize(("array", "value"), [("indices", 30), ("indices", -1), ("indptr", 0)])
def test_a_matrix_that_points_astray_is_refused(tiny_atlas, tmp_path, array, value):
    convert_storage(tiny_atlas, "csr").write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        file["X"][array][200] = value
    with pytest.raises(cc.InputError, match="damaged"):
        sum_atlas(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": "Sample"}, "no column 'Sample'. Did you mean 'sample'"),
        ({"sample": "barcode"}, "names single cells, as a barcode does"),
        ({"sample": "type"}, "both 'type'"),
        ({"cell_type": "blank"}, "no cell has a label"),
    ],
)
def test_wrong_columns_are_refused(tiny_atlas, options, message):
    tiny_atlas.obs = tiny_atlas.obs.assign(barcode=tiny_atlas.obs_names, blank=" ")
    with pytest.raises(cc.InputError, match=message):
        sum_atlas(tiny_atlas, **options)


def test_unlabelled_cells_are_counted(tiny_atlas, assert_sums):
    obs = tiny_atlas.obs
    obs.loc[obs.index[:3], "type"] = [None, "", "nan"]
    obs.loc[obs.index[:3], "sample"] = "lost"
    obs.loc[obs.index[3:5], "sample"] = None
    profiles = sum_atlas(tiny_atlas)
    assert_sums(profiles, tiny_atlas[5:])
    assert get_exclusion_reasons(profiles) == {
        "3 cells": "no label in 'type'",
        "2 cells": "no label in 'sample'",
        "lost": "none of its cells has a label in 'type'",
    }


def test_numbers_are_labels_as_they_are_read(tiny_atlas):
    tiny_atlas.obs["type"] = np.resize([1.0, 2.0, np.nan], 240)
    assert set(sum_atlas(tiny_atlas).obs["cell_type"]) == {"1", "2"}


def test_sample_columns_of_every_type_are_kept(tiny_atlas, tmp_path):
    number = np.arange(6)
    table = pd.DataFrame(
        {
            "int": number,
            "float": [0.5, np.nan, 1, 2, 3, 4],
            "bool": number > 2,
            "nullable": pd.array([1, None, 2, 3, 4, 5], dtype="Int64"),
            "maybe": pd.Series([True, None, False, True, True, False], dtype=object).to_numpy(),
            "text": ["x", None, "001", "NA", "y", "y"],
            "ordered": pd.Categorical(["low", "high"] * 3, ["low", "high", "unused"], ordered=True),
            "date": pd.date_range("2020-01-01", periods=6),
        },
        pd.Index(list("abcdef")),
    )
    tiny_atlas.obs = tiny_atlas.obs.join(table, on="sample").assign(depth=np.arange(240))
    tiny_atlas.obs.loc["cell0-1", "text"] = None
    profiles = sum_atlas(tiny_atlas)
    found = profiles.obs.groupby("sample").first().rename(index=str)
    for name in table.columns.drop("date"):
        assert found[name].dropna().to_dict() == table[name].dropna().to_dict()
    assert found["date"].tolist() == table["date"].astype(str).tolist()
    assert list(found["ordered"].cat.categories) == ["low", "high"]
    assert get_exclusion_reasons(profiles) == {"depth": "varies within a sample"}
    profiles.write_h5ad(tmp_path / "a.h5ad")


def test_a_column_that_varies_only_far_down_is_dropped():
    obs = pd.DataFrame({"sample": "a", "type": "B", "batch": [1] * 2999 + [2]}).rename(index=str)
    assert "batch" not in sum_atlas(AnnData(np.ones((3000, 1)), obs)).obs


def test_repeated_genes_are_summed_and_reported(tiny_atlas):
    expected = sum_atlas(tiny_atlas).to_df()
    tiny_atlas.var_names = ["G1", *tiny_atlas.var_names[1:]]
    profiles = sum_atlas(tiny_atlas)
    assert profiles.to_df()["G1"].tolist() == (expected["G0"] + expected["G1"]).tolist()
    assert "repeated" in get_exclusion_reasons(profiles)["G1"]


def test_profiles_are_summed_again_with_their_cells_and_measured_genes(tiny_atlas, assert_sums):
    profiles = sum_atlas(tiny_atlas)
    profiles.varm["measured"] = pd.DataFrame(True, profiles.var_names, ["B", "Mφ", "T/NK"])
    profiles.varm["measured"].loc["G3", "B"] = False
    profiles.obs["type"] = profiles.obs["cell_type"].map({"B": "lymphoid", "T/NK": "lymphoid", "Mφ": "myeloid"})
    coarse = sum_atlas(profiles)
    tiny_atlas.obs["type"] = np.where(tiny_atlas.obs["type"] == "Mφ", "myeloid", "lymphoid")
    assert_sums(coarse, tiny_atlas)
    assert coarse.obs["n_cells"].sum() == 240
    assert (~coarse.varm["measured"]).sum().to_dict() == {"lymphoid": 1, "myeloid": 0}
    assert not coarse.varm["measured"].loc["G3", "lymphoid"]

    profiles.varm["measured"].columns = list("xyz")
    with pytest.raises(cc.InputError, match="no column of obs holds the cell types"):
        sum_atlas(profiles)
    profiles.obs["n_cells"] = 0.5
    with pytest.raises(cc.InputError, match="number of cells"):
        sum_atlas(profiles)


def test_a_label_map_merges_types(tiny_atlas, assert_sums):
    profiles = sum_atlas(tiny_atlas, label_map={"B": "T/NK"})
    tiny_atlas.obs["type"] = tiny_atlas.obs["type"].replace("B", "T/NK")
    assert_sums(profiles, tiny_atlas)


@pytest.mark.parametrize(
    ("n_samples", "n_types", "n_genes", "limit"),
    [(20_001, 1, 1, "20,000 samples"), (1, 1001, 1, "1,000 cell types"), (19_999, 3, 400_000, "20,000,000,000 sums")],
)
def test_limits_are_refused_before_summing(n_samples, n_types, n_genes, limit):
    rows = np.arange(60_000)
    obs = pd.DataFrame({"sample": rows % n_samples, "type": rows % n_types}, rows.astype(str))
    with pytest.raises(cc.InputError, match=limit):
        sum_atlas(AnnData(sparse.eye_array(60_000, n_genes, format="csr"), obs))


def test_real_atlases_keep_their_totals(public_data):
    for name in ("kang2018_ifnb/cells_16samples", "covid_pbmc_two_cohorts/cohort1_pseudobulk"):
        path = public_data / "atlas" / f"{name}.h5ad"
        assert sum_atlas(path, cell_type="cell_type").X.sum() == anndata.read_h5ad(path).X.sum(dtype=np.float64)
