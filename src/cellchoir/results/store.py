"""Lossless serialization of a result's fields to HDF5, without pickles.

A store is two arrays of bytes: `layout`, which is JSON and holds the structure and all labels, and `numbers`, which it
points into. An HDF5 object for each column would take a second to write, and its key could not be a name like `T/NK`.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata.io import read_elem, write_elem

from cellchoir.io.tables.writer import factorize_column

type _Layout = dict[str, Any]

FORMAT_VERSION = 2
_GROUP = "cellchoir"


def write_store(file: h5py.File, value: Any) -> None:
    """Store a frame, series, array, JSON value or mapping of those in the file's `uns`."""
    numbers = bytearray()
    layout = bytearray(encode_json(_pack_value(value, numbers)).encode())
    arrays = {"layout": np.frombuffer(layout, np.uint8), "numbers": np.frombuffer(numbers or b"\0", np.uint8)}
    write_elem(file.require_group("uns"), _GROUP, arrays, dataset_kwargs={"fletcher32": True})
    write_elem(file["uns"][_GROUP], "format_version", FORMAT_VERSION)


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a stored file for reading without locking it, which some network file systems cannot do."""
    # With `locking=False`, HDF5 would refuse a file that this process has open elsewhere.
    with path.open("rb") as stream, h5py.File(stream) as file:
        yield file


def read_store(file: h5py.File) -> Any:
    """Read what `write_store` wrote."""
    arrays: Any = read_elem(file["uns"][_GROUP])
    return _unpack_value(json.loads(arrays["layout"].tobytes()), arrays["numbers"])


def read_format_version(file: h5py.File) -> int:
    """Return the format of the file's store. Format 1 did not record it."""
    group = file["uns"][_GROUP]
    return int(group["format_version"][()]) if "format_version" in group else 1


def encode_json(value: Any, *, indent: int | None = None) -> str:
    """Encode JSON, converting NumPy values to built-in types and paths to strings."""
    return json.dumps(value, indent=indent, ensure_ascii=False, default=_convert_to_builtin)


def _convert_to_builtin(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()


def _is_json(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return not isinstance(value, pd.DataFrame | pd.Series | np.ndarray)


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _pack_value(value: Any, numbers: bytearray) -> _Layout:
    match value:
        case pd.DataFrame():
            axes = [_pack_index(axis, numbers) for axis in value.axes]
            if len(dtypes := value.dtypes.unique()) == 1 and _is_numeric(dtypes[0]):
                return {"type": "matrix", "axes": axes, "values": _pack_value(value.to_numpy(), numbers)}
            return {"type": "frame", "axes": axes, "columns": [_pack_column(c, numbers) for _, c in value.items()]}
        case pd.Series():
            return {"type": "series", "name": value.name, "frame": _pack_value(value.to_frame(0), numbers)}
        case np.ndarray() if _is_numeric(value.dtype):
            start = len(numbers)
            numbers += value.tobytes()
            return {"type": "array", "dtype": value.dtype.str, "shape": value.shape, "bytes": [start, len(numbers)]}
        case np.ndarray():
            return {"type": "text", "dtype": value.dtype.str, "values": value.tolist()}
        case Mapping() if not _is_json(value):
            return {"type": "mapping", "items": [[key, _pack_value(item, numbers)] for key, item in value.items()]}
        case _:
            return {"type": "json", "value": value}


def _unpack_value(layout: _Layout, numbers: np.ndarray) -> Any:
    match layout["type"]:
        case "matrix":
            return pd.DataFrame(
                _unpack_value(layout["values"], numbers), *(_unpack_index(a, numbers) for a in layout["axes"])
            )
        case "frame":
            index, columns = (_unpack_index(axis, numbers) for axis in layout["axes"])
            arrays = {position: _unpack_column(column, numbers) for position, column in enumerate(layout["columns"])}
            return pd.DataFrame(arrays, index).set_axis(columns, axis="columns")
        case "series":
            return _unpack_value(layout["frame"], numbers)[0].rename(layout["name"])
        case "array":
            return numbers[slice(*layout["bytes"])].copy().view(layout["dtype"]).reshape(layout["shape"])
        case "text":
            return np.array(layout["values"], layout["dtype"])
        case "mapping":
            return {key: _unpack_value(item, numbers) for key, item in layout["items"]}
        case _:
            return layout["value"]


def _pack_column(column: pd.Series | pd.Index, numbers: bytearray) -> _Layout:
    if _is_numeric(column.dtype):
        return _pack_value(column.to_numpy(), numbers)
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, levels = column.array.codes, _pack_column(column.dtype.categories, numbers)
        return {
            "type": "category",
            "codes": _pack_value(codes, numbers),
            "levels": levels,
            "ordered": column.dtype.ordered,
        }
    values = pd.Series(column.array)
    if column.dtype == object and values.convert_dtypes().dtype.kind != "O":
        values = values.convert_dtypes()
    # Dates and nullable numbers round-trip through text exactly. Anything else, such as an interval, stays text.
    is_restorable = values.dtype.kind in "iufbMm" or isinstance(values.dtype, pd.StringDtype)
    codes, distinct = factorize_column(values)
    names = distinct.tolist() if values.dtype.kind in "iufb" else distinct.astype("str").tolist()
    dtype = str(values.dtype) if is_restorable else "str"
    codes = codes.astype(np.min_scalar_type(-1 - len(distinct)))
    return {"type": "coded", "codes": _pack_value(codes, numbers), "values": names, "dtype": dtype}


def _unpack_column(layout: _Layout, numbers: np.ndarray) -> Any:
    if layout["type"] == "category":
        levels = _unpack_column(layout["levels"], numbers)
        return pd.Categorical.from_codes(_unpack_value(layout["codes"], numbers), levels, ordered=layout["ordered"])
    if layout["type"] == "coded":
        return pd.array(layout["values"], layout["dtype"]).take(
            _unpack_value(layout["codes"], numbers), allow_fill=True
        )
    return _unpack_value(layout, numbers)


def _pack_index(index: pd.Index, numbers: bytearray) -> _Layout:
    if isinstance(index, pd.RangeIndex) and index.name is None:
        return {"range": [index.start, index.stop, index.step]}
    levels = [_pack_column(index.get_level_values(level), numbers) for level in range(index.nlevels)]
    return {"names": list(index.names), "levels": levels}


def _unpack_index(layout: _Layout, numbers: np.ndarray) -> pd.Index:
    if "range" in layout:
        return pd.RangeIndex(*layout["range"])
    levels, names = [_unpack_column(level, numbers) for level in layout["levels"]], layout["names"]
    return pd.MultiIndex.from_arrays(levels, names=names) if len(names) > 1 else pd.Index(levels[0], name=names[0])


def escape_hdf5_key(name: str) -> str:
    """Percent-encode what an HDF5 key of anndata cannot be or contain."""
    return {"": "%", ".": "%2E", "_index": "%5Findex"}.get(name) or name.replace("%", "%25").replace("/", "%2F")
