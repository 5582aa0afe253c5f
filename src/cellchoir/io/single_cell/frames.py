"""Read a stored `obs` or `var`, as any release of anndata or an R exporter wrote it.

R's exporters encode factors, logicals and missing values in their own ways:

- SeuratDisk and MuDataSeurat write a factor as codes from 0, with its levels in `__categories`. SeuratDisk does not
  link the two. Early releases of anndataR write the codes as doubles.
- A missing integer, or factor code, is -2^31. A missing string is "NA".
- hdf5r writes a logical as an enum of FALSE, TRUE and NA, rhdf5 as integers with `storage.mode`, and SeuratDisk as 0, 1
  and 2 for NA.
"""

import logging
import re
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
import zarr
from anndata.io import read_elem
from zarr.errors import ChunkNotFoundError

logger = logging.getLogger(__name__)

_R_MISSING_INTEGER = -(2**31)
_R_COLUMN = re.compile(r"orig\.ident|nCount_\w+|sizeFactor")
_R_ATTRIBUTES = {"rhdf5-NA.OK", "as.na", "storage.mode"}
_LOGICAL_NAME = re.compile(r"(is|has|was)([_.]|[A-Z]).*")
_LEVELS = "__categories"
_NAME_COLUMNS = ("_index", "features")
_CHUNK_MARGIN = 8


class Frame(NamedTuple):
    """A table, and the names of the columns that were removed from it because their data is lost."""

    table: pd.DataFrame
    damaged_columns: tuple[str, ...] = ()


class _LostChunkError(OSError):
    pass


def read_frame(parent: Any, key: str) -> Frame:
    """Read the table `key` of an HDF5 or Zarr group."""
    element = parent[key]
    if isinstance(element, h5py.Dataset | zarr.Array):
        return Frame(decode_missing_values(_read_records(parent, element)))
    if _read_text_attribute(element, "encoding-version") not in (None, "0.1.0", "0.2.0"):
        return Frame(decode_missing_values(read_elem(element)))
    names = _read_text_attributes(element, "column-order") if "column-order" in element.attrs else list(element)
    index_name = _read_text_attribute(element, "_index") or ("_index" if "_index" in element else names[0])
    index = pd.Index(_read_column(element, index_name), name=None if index_name == "_index" else index_name)
    if isinstance(element, zarr.Group) and len(index) > 1 and (index == "").all():
        raise _LostChunkError(f"the index of {key} is empty")
    columns, damaged = {}, []
    for name in names:
        if name != _LEVELS and (name != index_name or "column-order" in element.attrs):
            try:
                columns[name] = _read_column(element, name)
            except _LostChunkError:
                damaged.append(name)
    table = pd.DataFrame(columns, index)
    is_seurat_disk = _is_seurat_disk(element)
    if is_seurat_disk and key == "obs":
        table = _decode_integer_logicals(table)
    is_from_r = (
        is_seurat_disk or "uns/X_name" in parent or any(_R_ATTRIBUTES & set(element[name].attrs) for name in columns)
    )
    return Frame(decode_missing_values(table, is_from_r=is_from_r and key == "obs"), tuple(damaged))


def decode_missing_values(table: pd.DataFrame, *, is_from_r: bool = False) -> pd.DataFrame:
    """Replace R's missing integer, and in a table that comes from R also its missing string."""
    is_from_r = is_from_r or any(_R_COLUMN.fullmatch(str(name)) for name in table)
    decoded = {}
    for name, column in table.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            missing = [_R_MISSING_INTEGER, str(_R_MISSING_INTEGER), *["NA"] * is_from_r]
            if levels := column.cat.categories[column.cat.categories.isin(missing)].tolist():
                decoded[name] = column.cat.remove_categories(levels).array
        elif column.dtype.kind in "if" and column.dtype.itemsize >= 4:
            if (is_missing := column == _R_MISSING_INTEGER).any():
                decoded[name] = (
                    column.astype("Int64" if column.dtype.kind == "i" else column.dtype).mask(is_missing).array
                )
        elif is_from_r and column.dtype.kind == "O" and (is_missing := column.isin(["NA"])).any():
            decoded[name] = column.mask(is_missing).array
    return table.assign(**decoded) if decoded else table


def restore_gene_names(var: pd.DataFrame) -> pd.DataFrame:
    """Index `var` by the names that a SeuratDisk export has in a column, if its index is only row numbers."""
    name = next((name for name in _NAME_COLUMNS if name in var), None)
    if name is None:
        return var
    if var.index.astype("str").equals(pd.RangeIndex(len(var)).astype("str")):
        var = var.set_axis(pd.Index(var[name].to_numpy(), dtype="str"))
    return var.drop(columns="_index", errors="ignore")  # AnnData reserves this name.


def _read_records(parent: Any, element: Any) -> pd.DataFrame:
    """Read a table from before anndata 0.7: an array of records, with its categories in `uns`."""
    table = pd.DataFrame(read_elem(element)).map(lambda value: value.decode() if isinstance(value, bytes) else value)
    table = table.set_index("_index" if "_index" in table else table.columns[0]).rename_axis(None)
    for name in table.select_dtypes("integer"):
        if (categories := parent.get(f"uns/{name}_categories")) is not None:
            table[name] = pd.Categorical.from_codes(table[name], pd.Series(read_elem(categories)))
    return table


def _read_column(frame: Any, name: str) -> Any:
    element = frame[name]
    if isinstance(element, h5py.Group | zarr.Group):
        if "codes" in element:
            return _read_factor(element["codes"], element["categories"], element)
        if "levels" in element:  # The .h5Seurat layout, which counts from 1.
            return _read_factor(element["values"], element["levels"], element, first_code=1)
        for array in element.values() if isinstance(element, h5py.Group) else element.array_values():
            _check_chunks(array)
        return read_elem(element)
    if f"{_LEVELS}/{name}" in frame:
        return _read_factor(element, frame[_LEVELS][name], frame[_LEVELS][name])
    values = _read_array(element)
    if values.dtype.kind in "iuf" and len(values) > 1 and not values.any() and _has_missing_chunks(element):
        raise _LostChunkError(f"{element.name} has no chunk")
    levels = h5py.check_enum_dtype(element.dtype) if values.dtype.kind in "iu" else None
    is_logical = _read_text_attribute(element, "storage.mode") == "logical"
    if is_logical or name in _read_text_attributes(frame, "logicals") or (levels and "TRUE" in levels):
        return _decode_logical(values)
    if levels:
        labels = sorted(levels, key=levels.__getitem__)
        return pd.Categorical.from_codes(pd.Index(sorted(levels.values())).get_indexer(values), labels)
    return values


def _read_array(element: Any) -> np.ndarray:
    _check_chunks(element)
    if isinstance(element, h5py.Dataset) and h5py.check_string_dtype(element.dtype):
        element = element.asstr("utf-8")
    values: np.ndarray = np.atleast_1d(element[()])
    return values.astype(object) if values.dtype.kind == "T" else values


def _read_factor(codes_element: Any, levels_element: Any, owner: Any, *, first_code: int = 0) -> pd.Categorical:
    codes = _read_array(codes_element)
    levels = _read_array(levels_element) if hasattr(levels_element, "dtype") else read_elem(levels_element)
    levels = pd.Index(levels)
    if codes.dtype.kind != "i" or first_code or codes.min(initial=0) < -1:
        codes = np.where(codes >= first_code, codes - first_code, -1).astype(np.int64)
    if len(levels) > 1 and not codes.any() and _has_missing_chunks(codes_element):
        raise _LostChunkError(f"a chunk of {codes_element.name} is missing")
    is_ordered = np.ravel(owner.attrs.get("ordered", False))[0] == 1
    return pd.Categorical.from_codes(codes, levels, ordered=bool(is_ordered))


def _decode_logical(values: np.ndarray) -> Any:
    is_missing = (values != 0) & (values != 1)
    return pd.arrays.BooleanArray(values == 1, is_missing) if is_missing.any() else values == 1


def _is_seurat_disk(frame: Any) -> bool:
    return _LEVELS in frame and any(name in frame and "categories" not in frame[name].attrs for name in frame[_LEVELS])


def _decode_integer_logicals(table: pd.DataFrame) -> pd.DataFrame:
    """Decode the columns of 0, 1 and 2. SeuratDisk does not mark which of them are logicals with missing values."""
    for name, column in table.select_dtypes("integer").items():
        if column.between(0, 2).all() and _LOGICAL_NAME.fullmatch(str(name)):
            table[name] = _decode_logical(column.to_numpy())
        elif column.between(0, 2).all() and column.nunique() == 3:
            logger.warning(
                "obs[%r] holds 0, 1 and 2, which SeuratDisk also writes for FALSE, TRUE and NA. It is read as three "
                "groups. Export it as a factor or a double to remove the ambiguity.",
                name,
            )
            table[name] = column.astype("str").astype("category")
    return table


def _has_missing_chunks(element: Any) -> bool:
    if not isinstance(element, zarr.Array):
        return False
    try:
        element.with_config({"read_missing_chunks": False})[...]
    except ChunkNotFoundError:
        return True
    return False


def _check_chunks(element: Any) -> None:
    """Reject a Zarr array with a lost chunk.

    Zarr writes no chunk that holds only the fill value. Such a chunk lies within a longer run of that value, whereas a
    lost one leaves a run that ends at the chunk's boundaries. Labels are never all empty.
    """
    if not _has_missing_chunks(element) or element.ndim != 1:
        return
    size, is_fill = (element.shards or element.chunks)[0], element[...] == (element.fill_value or element.dtype.type())
    is_lost = (
        element.dtype.kind in "OTU" and len(is_fill) > 1 and is_fill.all() and not element.name.endswith("/values")
    )
    for start in range(0, len(is_fill), size):
        if is_fill[start : start + size].all():
            margins = is_fill[max(start - _CHUNK_MARGIN, 0) : start], is_fill[start + size :][:_CHUNK_MARGIN]
            is_lost |= size > _CHUNK_MARGIN and not all(margin.all() for margin in margins)
    if is_lost:
        raise _LostChunkError(f"a chunk of {element.name} is missing")


def _read_text_attributes(element: Any, name: str) -> list[str]:
    value = element.attrs.get(name)
    values = [] if value is None or isinstance(value, h5py.Empty) else np.ravel(value).tolist()
    return [item.decode() if isinstance(item, bytes) else str(item) for item in values]


def _read_text_attribute(element: Any, name: str) -> str | None:
    return next(iter(_read_text_attributes(element, name)), None)
