"""Slides in scverse formats: AnnData in memory, in .h5ad or in Zarr, and SpatialData stores."""

import json
import struct
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import zarr
from anndata import AnnData
from anndata.io import read_elem

from cellchoir.errors import InputError, format_name_list
from cellchoir.io.single_cell.formats import list_elements
from cellchoir.io.single_cell.frames import read_frame
from cellchoir.io.spatial.spots import (
    MAX_IMAGE_SIZE,
    SPATIAL,
    SpotTable,
    TissueImage,
    convert_pixels,
    read_parquet_columns,
    shrink_image,
)

_DEFAULT_TABLES = ("table", "square_008um")
_MAX_READ_SIZE = 6000  # Pixels a side. A larger image without a pyramid is read with a stride.
_WKB_POINT, _WKB_POLYGON, _WKB_MULTIPOLYGON = 1, 3, 6


def wrap_anndata(data: AnnData) -> SpotTable:
    """Wrap an AnnData, with any images that scanpy or squidpy put in `uns["spatial"]`."""
    obs, obsm = pd.DataFrame(data.obs), {key: partial(data.obsm.get, key) for key in data.obsm}
    return SpotTable(data, obs, obsm, partial(_read_library_image, lambda: data.uns.get(SPATIAL), obs))


def read_stored_anndata(path: Path) -> SpotTable:
    """Read the annotations of an .h5ad file or an AnnData Zarr store."""

    def read[T](function: Callable[[Any], T]) -> T:
        if path.is_dir():
            return function(zarr.open_group(path, mode="r"))
        with h5py.File(path) as file:
            return function(file)

    def read_element(slot: str, key: str) -> Any:
        return read(lambda root: None if (item := list_elements(root, slot).get(key)) is None else read_elem(item))

    if not read(lambda root: "obs" in root):
        raise InputError(f"{path} is not an AnnData: it has no obs. Found: {format_name_list(read(list))}.")
    obs = read(lambda root: read_frame(root, "obs").table)
    obsm = {key: partial(read_element, "obsm", key) for key in read(lambda root: list(list_elements(root, "obsm")))}
    return SpotTable(path, obs, obsm, partial(_read_library_image, partial(read_element, "uns", SPATIAL), obs))


def read_zarr(path: Path) -> SpotTable:
    """Read an AnnData store, a SpatialData store, or one of the latter's tables."""
    if (path / "tables").is_dir():
        names = sorted(child.name for child in (path / "tables").iterdir() if child.is_dir())
        if len(defaults := [name for name in _DEFAULT_TABLES if name in names] or names) != 1:
            raise InputError(f"{path} has the tables {format_name_list(names)}. Give one, as {path / 'tables'}/NAME.")
        path = path / "tables" / defaults[0]
    table, attributes = read_stored_anndata(path), zarr.open_group(path, mode="r").attrs
    if not attributes.get("region_key") or path.absolute().parent.name != "tables":
        return table
    store, region_column = path.absolute().parents[1], str(attributes["region_key"])
    regions, instances = (table.obs[key].astype("str") for key in (region_column, attributes["instance_key"]))

    def read_centroids() -> np.ndarray:
        centroids = pd.concat({region: _read_centroids(store, region) for region in regions.unique()})
        return np.asarray(centroids.reindex(pd.MultiIndex.from_arrays([regions, instances])))

    def read_image(rows: np.ndarray) -> TissueImage | None:
        return _read_aligned_image(store, regions.iloc[rows[0]]) if regions.iloc[rows].nunique() == 1 else None

    obsm = {SPATIAL: read_centroids} | dict(table.obsm)
    return SpotTable(path, table.obs, obsm, read_image, region_column if regions.nunique() > 1 else None)


def _read_library_image(read_libraries: Callable[[], Any], obs: pd.DataFrame, rows: np.ndarray) -> TissueImage | None:
    """Read the image of the library that a column of `obs` names for `rows`, or of the only library."""
    if not isinstance(libraries := read_libraries(), Mapping):
        return None
    libraries = {name: item for name, item in libraries.items() if isinstance(item, Mapping)}
    names = [name for name in obs.iloc[rows[0]] if isinstance(name, str) and name in libraries]
    if not names and (len(libraries) != 1 or any(obs[key].nunique() > 1 for key in {"sample", "library_id"} & {*obs})):
        return None
    library = libraries[next(iter(names or libraries))]
    for size in ("hires", "lowres"):
        pixels, scale = (
            library.get("images", {}).get(size),
            library.get("scalefactors", {}).get(f"tissue_{size}_scalef"),
        )
        if pixels is not None and scale:
            return shrink_image(convert_pixels(np.asarray(pixels)), np.diag([1 / scale, 1 / scale, 1]))
    return None


def _read_centroids(store: Path, region: str) -> pd.DataFrame:
    """Return the centre of each shape of a region, by instance id."""
    from arro3.io import read_parquet

    if not (path := store / "shapes" / region / "shapes.parquet").is_file():
        raise InputError(
            f"{store}: the table has no obsm['spatial'], and its region {region!r} has no shapes.parquet. "
            "Store the result of spatialdata.get_centroids in obsm['spatial']."
        )
    shapes = read_parquet_columns(path)
    index = json.loads(read_parquet(path).schema.metadata_str["pandas"])["index_columns"][0]
    ids = shapes[index] if isinstance(index, str) else range(index["start"], index["stop"], index["step"])
    return pd.DataFrame(map(_compute_centre, shapes["geometry"]), pd.Index(ids).astype("str"))


def _compute_centre(geometry: Any) -> np.ndarray:
    """Return a point's x and y, or the mean vertex of a polygon's first exterior ring, from WKB or GeoArrow."""
    if not isinstance(geometry, bytes):
        ring = [geometry]
        while isinstance(ring[0], list):
            ring = ring[0]
        return np.mean([(point["x"], point["y"]) for point in ring[: max(len(ring) - 1, 1)]], axis=0)
    order = "<" if geometry[0] else ">"
    dimension_code, kind = divmod(struct.unpack_from(f"{order}I", geometry, 1)[0], 1000)
    if kind == _WKB_POINT:
        return np.frombuffer(geometry, f"{order}f8", 2, 5).astype(float)
    if kind == _WKB_MULTIPOLYGON:
        return _compute_centre(geometry[9:])
    if kind != _WKB_POLYGON:
        raise InputError(f"A shape has WKB geometry type {kind}; expected points or polygons.")
    count, width = struct.unpack_from(f"{order}I", geometry, 9)[0], 2 + (dimension_code + 1) // 2
    return np.asarray(np.frombuffer(geometry, f"{order}f8", count * width, 13).reshape(-1, width)[:-1, :2].mean(axis=0))


def _read_aligned_image(store: Path, region: str) -> TissueImage | None:
    """Read the smallest adequate level of the 2-D images that share a coordinate system with the region's shapes."""
    if not (store / "shapes" / region).is_dir():
        return None
    shape_transforms = _parse_transforms(zarr.open_group(store / "shapes" / region, mode="r").attrs)
    candidates = []
    for path in sorted(path for path in store.glob("images/*") if path.is_dir()):
        group: Any = zarr.open_group(path, mode="r")
        multiscale = group.attrs.get("ome", group.attrs)["multiscales"][0]
        transforms, levels = _parse_transforms(multiscale), [group[item["path"]] for item in multiscale["datasets"]]
        if (system := next((name for name in transforms if name in shape_transforms), None)) and levels[0].ndim == 3:
            transform = np.linalg.solve(shape_transforms[system], transforms[system])
            candidates += [(level, levels[0].shape, transform) for level in levels]
    if not candidates:
        return None
    level, (_, height, width), transform = min(
        candidates, key=lambda item: (max(item[0].shape) < MAX_IMAGE_SIZE, abs(max(item[0].shape) - MAX_IMAGE_SIZE))
    )
    stride = -(-max(level.shape) // _MAX_READ_SIZE)
    image = convert_pixels(np.moveaxis(level[:3, ::stride, ::stride], 0, -1))
    return shrink_image(image, transform @ np.diag([width / image.width, height / image.height, 1]))


def _parse_transforms(attributes: Any) -> dict[str, np.ndarray]:
    """Return an element's affine map of (x, y, 1) into each of its coordinate systems."""
    return {item["output"]["name"]: _parse_transform(item) for item in attributes.get("coordinateTransformations", [])}


def _parse_transform(item: Mapping[str, Any]) -> np.ndarray:
    if item["type"] == "sequence":
        return reduce(lambda total, step: _parse_transform(step) @ total, item["transformations"], np.eye(3))
    inputs, outputs = ([axis["name"] for axis in item[side]["axes"]] for side in ("input", "output"))
    matrix = np.eye(len(outputs), len(inputs) + 1)
    match item["type"]:
        case "affine":
            matrix = np.array(item["affine"], dtype=float)
        case "scale":
            matrix *= np.array(item["scale"])[:, None]
        case "translation":
            matrix[:, -1] = item["translation"]
        case "mapAxis":
            matrix = np.array([[item["mapAxis"][row] == column for column in (*inputs, "")] for row in outputs], float)
        case _:
            return np.eye(3)
    rows, columns = [outputs.index("x"), outputs.index("y")], [inputs.index("x"), inputs.index("y"), -1]
    return np.vstack([matrix[np.ix_(rows, columns)], [0, 0, 1]])
