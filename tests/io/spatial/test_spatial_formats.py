import json
import struct

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from arro3.core import Array, DataType, Table
from arro3.io import write_parquet
from matplotlib.figure import Figure
from PIL import Image

import cellchoir as cc

PIXELS = np.dstack([*np.indices((90, 120)), np.zeros((90, 120))]).astype(np.uint8)  # Red is the row, green the column.
SCALE = 0.1


@pytest.fixture(scope="module")
def data():
    return cc.simulate.simulate_slides(n_slides=1, n_spots=64, n_genes=100)


@pytest.fixture
def slide(data):
    original = data.slides[0]
    return anndata.AnnData(
        original.X.copy(), original.obs[[]], original.var, obsm={"spatial": original.obsm["spatial"] + 50}
    )


def map_source(data, source):
    return cc.map_spatial(data.signatures.drop(columns="cell_type"), source)


def assert_equal_to_anndata(data, slide, source, name):
    actual, expected = map_source(data, source), map_source(data, {name: slide})
    pd.testing.assert_frame_equal(actual.scores, expected.scores, atol=1e-5)
    pd.testing.assert_frame_equal(actual.positions, expected.positions, atol=1e-3)
    return actual


def assert_image_lies_under_the_spots(result):
    image = cc.pl.spatial_map(result, "Program1", ax=Figure().subplots()).images[0]
    pixels, (left, right, bottom, top), (x, y) = image.get_array(), image.get_extent(), result.positions.to_numpy().T
    rows, columns = (y - top) / (bottom - top) * pixels.shape[0], (x - left) / (right - left) * pixels.shape[1]
    np.testing.assert_allclose(
        pixels[rows.astype(int), columns.astype(int), :2], SCALE * np.column_stack([y, x]), atol=2
    )


def write_matrix(path, slide, feature_types="Gene Expression"):
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = {"barcodes": slide.obs_names, "features/id": slide.var_names, "features/name": slide.var_names}
    texts["features/feature_type"] = np.broadcast_to(feature_types, slide.n_vars)
    with h5py.File(path, "w") as file:
        file["matrix/shape"] = slide.shape[::-1]
        for key, values in texts.items():
            file[f"matrix/{key}"] = np.array(list(values), "S")
        for key in ("data", "indices", "indptr"):
            file[f"matrix/{key}"] = getattr(slide.X, key)


def write_table(table, path, *, header=True, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".parquet":
        return table.to_csv(path, index=False, header=header)
    types = {str: DataType.string(), bytes: DataType.binary(), int: DataType.int64(), float: DataType.float64()}
    columns = {name: Array(column.tolist(), types[type(column.tolist()[0])]) for name, column in table.items()}
    return write_parquet(Table.from_pydict(columns, metadata=metadata), path)


def write_space_ranger(directory, slide, name="tissue_positions.csv"):
    write_matrix(directory / "filtered_feature_bc_matrix.h5", slide)
    x, y = slide.obsm["spatial"].T
    table = pd.DataFrame({"barcode": slide.obs_names, "in_tissue": 1, "array_row": 0, "array_col": 0})
    table = table.assign(pxl_row_in_fullres=y, pxl_col_in_fullres=x)
    table = pd.concat([table[::-1], table[:1].assign(barcode="outside", in_tissue=0)])
    write_table(table, directory / "spatial" / name, header="list" not in name)
    Image.fromarray(PIXELS).save(directory / "spatial/tissue_lowres_image.png")
    scales = {"tissue_lowres_scalef": SCALE, "tissue_hires_scalef": 0.5}
    (directory / "spatial/scalefactors_json.json").write_text(json.dumps(scales))


@pytest.mark.parametrize(
    ("directory", "name", "given"),
    [
        ("outs", "tissue_positions.csv", ""),
        ("outs", "tissue_positions_list.csv", "outs"),
        ("", "tissue_positions.csv.gz", "filtered_feature_bc_matrix.h5"),
        ("outs/binned_outputs/square_008um", "tissue_positions.parquet", "outs"),
        ("outs/binned_outputs/square_016um", "tissue_positions.parquet", "outs/binned_outputs/square_016um"),
    ],
)
def test_space_ranger_output(data, slide, tmp_path, directory, name, given):
    write_space_ranger(tmp_path / "A1" / directory, slide, name)
    assert_image_lies_under_the_spots(assert_equal_to_anndata(data, slide, tmp_path / "A1" / given, "A1"))


@pytest.mark.parametrize("name", ["cells.parquet", "cells.csv.gz"])
def test_xenium_output_without_its_control_features(data, slide, tmp_path, name):
    controls = ["Negative Control Probe", "Negative Control Codeword", "Unassigned Codeword", "Genomic Control"]
    write_matrix(tmp_path / "region/cell_feature_matrix.h5", slide, ["Gene Expression"] * 96 + controls)
    x, y = slide.obsm["spatial"].T
    cells = pd.DataFrame({"cell_id": slide.obs_names, "x_centroid": x, "y_centroid": y, "cell_area": 9.0})
    write_table(cells, tmp_path / "region" / name)
    assert_equal_to_anndata(data, slide[:, :96].copy(), tmp_path / "region", "region")


@pytest.mark.parametrize("name", ["A1.h5ad", "A1.zarr"])
def test_anndata_with_an_image_which_the_result_stores(data, slide, tmp_path, name):
    stored = slide.copy()
    stored.uns["spatial"] = {"A1": {"images": {"hires": PIXELS}, "scalefactors": {"tissue_hires_scalef": SCALE}}}
    (stored.write_zarr if name.endswith("zarr") else stored.write_h5ad)(tmp_path / name)
    assert_equal_to_anndata(data, slide, tmp_path / name, "A1").save(tmp_path / "out")
    assert_image_lies_under_the_spots(cc.load(tmp_path / "out"))


def describe_transform(axes, **fields):
    axes = [{"name": name} for name in axes]
    return [fields | {"input": {"name": "own", "axes": axes}, "output": {"name": "global", "axes": axes}}]


@pytest.mark.parametrize("geometry", ["point", "polygon"])
def test_spatialdata_store_with_positions_in_its_shapes(data, slide, tmp_path, geometry):
    store, table = tmp_path / "A1.zarr", slide.copy()
    root, centres = zarr.open_group(store, mode="w"), table.obsm.pop("spatial")
    table.obs = table.obs.assign(region="cells", instance_id=np.arange(table.n_obs))
    anndata.io.write_elem(root.create_group("tables"), "table", table)
    root["tables/table"].attrs.update({"region": "cells", "region_key": "region", "instance_key": "instance_id"})
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])
    shapes = [
        struct.pack("<BI2d", 1, 1, *centre)
        if geometry == "point"
        else struct.pack("<B3I10d", 1, 3, 1, 5, *(centre + corners).ravel())
        for centre in centres
    ]
    transforms = describe_transform("xy", type="scale", scale=[SCALE / 2, SCALE / 2])
    root.create_group("shapes/cells", attributes={"coordinateTransformations": transforms})
    frame = pd.DataFrame({"geometry": shapes, "id": np.arange(table.n_obs)})[::-1]
    write_table(frame, store / "shapes/cells/shapes.parquet", metadata={"pandas": '{"index_columns": ["id"]}'})
    transforms = describe_transform("cyx", type="scale", scale=[1, 0.5, 0.5])
    multiscales = [{"datasets": [{"path": "0"}], "coordinateTransformations": transforms}]
    image = root.create_group("images/stain", attributes={"ome": {"multiscales": multiscales}})
    image.create_array("0", data=np.moveaxis(PIXELS, -1, 0))
    assert_image_lies_under_the_spots(assert_equal_to_anndata(data, slide, store, "A1"))
    assert_equal_to_anndata(data, slide, store / "tables/table", "A1")


def test_incomplete_directories_name_their_cause(data, slide, tmp_path):
    with pytest.raises(cc.InputError, match="has no filtered_feature_bc_matrix"):
        map_source(data, tmp_path)
    write_space_ranger(tmp_path, slide)
    positions = tmp_path / "spatial/tissue_positions.csv"
    lines = positions.read_text().splitlines()
    for kept, message in (
        (lines[:20], "lacks 45 of the 64 barcodes"),
        ([*lines[:20], lines[20][:8]], "incomplete row"),
    ):
        positions.write_text("\n".join(kept))
        with pytest.raises(cc.InputError, match=message):
            map_source(data, tmp_path)
    positions.unlink()
    with pytest.raises(cc.InputError, match="has no spatial/tissue_positions"):
        map_source(data, tmp_path)
