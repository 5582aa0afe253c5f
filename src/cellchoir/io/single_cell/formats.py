"""Open an atlas of any accepted format as its modalities, reading nothing yet."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import pandas as pd
import zarr
from anndata import AnnData, OldFormatWarning
from anndata.experimental import read_dispatched
from anndata.io import read_elem
from zarr.errors import ChunkNotFoundError

from cellchoir.errors import InputError, format_name_list
from cellchoir.io.single_cell.cell_ranger import MATRIX_FILE, open_h5_modalities, open_matrix_market
from cellchoir.io.single_cell.frames import Frame, decode_missing_values, read_frame, restore_gene_names
from cellchoir.io.single_cell.matrix import CountMatrix, Matrix
from cellchoir.io.single_cell.modality import RAW, Modality

logger = logging.getLogger(__name__)

_FORMATS_HINT = "Give an .h5ad or .h5mu file, a Zarr store, or Cell Ranger's .h5 file or matrix directory."
_R_OBJECT_HINT = (
    "is an R object, which only R can read. Export its raw counts and cell labels there: "
    'anndataR::write_h5ad(object, "atlas.h5ad") for Seurat, or '
    'zellkonverter::writeH5AD(object, "atlas.h5ad", X_name = "counts") for a SingleCellExperiment.'
)
_HINT_BY_SUFFIX = {
    **dict.fromkeys((".rds", ".rda", ".rdata", ".robj", ".qs", ".qs2", ".h5seurat"), _R_OBJECT_HINT),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".xlsx"), f"is a table, not an atlas of cells. {_FORMATS_HINT}"),
    **dict.fromkeys((".gz", ".zip", ".tar", ".tgz"), "is an archive. Unpack it first."),
    ".loom": "is a Loom file. Load it as an AnnData, and save that with write_h5ad.",
}


@contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    """Convert the exceptions that the HDF5, Zarr and text readers raise on a damaged file to an `InputError`."""
    try:
        with warnings.catch_warnings(action="ignore", category=OldFormatWarning):
            yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise build_read_error(name, error) from error


def build_read_error(name: str, error: Exception) -> InputError:
    """Describe a failure to read an atlas."""
    if isinstance(error, ChunkNotFoundError):
        return InputError(
            f"{name} lacks a chunk of a matrix. Either it was lost, or it held only zeros, which Zarr does not "
            "write. Copy the store again, or export the matrix in sparse form after eliminate_zeros()."
        )
    return InputError(
        f"{name} cannot be read: it is truncated, damaged or of another format ({error}). Copy or export it again."
    )


@contextmanager
def open_modalities(path: Path) -> Iterator[dict[str, Modality]]:
    """Open a file or directory. A format without modalities has one, named ""."""
    if not path.exists():
        raise InputError(f"{path} does not exist. {_FORMATS_HINT}")
    if path.is_dir() and any((path / marker).exists() for marker in ("zarr.json", ".zgroup")):
        yield _open_stored_modalities(zarr.open_group(path, mode="r"), path)
        return
    if path.is_dir():
        path = _find_matrix_file(path)
    if MATRIX_FILE.fullmatch(path.name):
        yield {"": open_matrix_market(path)}
        return
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    if suffix in _HINT_BY_SUFFIX:
        raise InputError(
            f"{path.name} {_HINT_BY_SUFFIX[inner if suffix == '.gz' and inner in _HINT_BY_SUFFIX else suffix]}"
        )
    # Blocks are read once and in order, so a cache of chunks would only add a copy.
    with h5py.File(path, rdcc_nbytes=0) as file:
        yield ("obs" not in file and open_h5_modalities(file)) or _open_stored_modalities(file, path)


def wrap_memory_modalities(source: Any) -> dict[str, Modality]:
    """Wrap the modalities of an AnnData or a MuData."""
    if isinstance(source, AnnData):
        return {"": _wrap_memory_modality(source)}
    from mudata import MuData

    if not isinstance(source, MuData):
        raise InputError(f"An atlas is an AnnData, a MuData, a path or a list of those, not {type(source).__name__}.")
    modalities = {key: _wrap_memory_modality(modality) for key, modality in source.mod.items()}
    return {key: _add_shared_obs(modality, lambda: Frame(source.obs), key) for key, modality in modalities.items()}


def list_elements(group: Any, slot: str) -> dict[str, Any]:
    """Return the elements of a stored `layers`, `obsm` or `varm` by name, unread. A file may hold them by number."""
    mapping = group.get(slot)
    if not isinstance(mapping, h5py.Group | zarr.Group):
        return {}
    with warnings.catch_warnings(action="ignore", category=OldFormatWarning):
        found: Any = read_dispatched(mapping, lambda read, _, item, iospec: read(item) if item is mapping else item)
    return dict(found)


def _find_matrix_file(directory: Path) -> Path:
    """Find the matrix in a directory written by Cell Ranger or by `pseudobulk`."""
    names = sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))
    found = [name for name in names if MATRIX_FILE.fullmatch(name) or name == "pseudobulk.h5ad"]
    if len({name.removesuffix(".gz") for name in found}) > 1:
        raise InputError(f"{directory} holds several matrices: {format_name_list(found)}. Give the path of each.")
    if not found:
        raise InputError(
            f"{directory} is a directory with no matrix.mtx; it holds {format_name_list(names)}. {_FORMATS_HINT}"
        )
    return directory / found[0]


def _wrap_memory_modality(atlas: Any) -> Modality:
    # A backed AnnData whose file has no X raises when asked for it, also among its layers.
    x = None if atlas.isbacked and "X" not in atlas.file else atlas.X
    elements = [x, *(atlas.layers[key] for key in atlas.layers if key is not None)]
    if not isinstance(atlas.obs, pd.DataFrame) or any(hasattr(element, "dask") for element in elements):
        raise InputError("The atlas is a lazy AnnData. Give the path of its file, which is streamed.")
    matrices = _collect_matrices(x, atlas.layers, None if atlas.raw is None else atlas.raw.X)
    return Modality(
        matrices,
        lambda: Frame(decode_missing_values(atlas.obs)),
        partial(_read_var, lambda: atlas.var, lambda: atlas.raw.var),
        lambda: atlas.varm.get("measured"),
    )


def _open_stored_modalities(root: Any, path: Path) -> dict[str, Modality]:
    if "obs" not in root:
        raise InputError(f"{path.name} holds no cells (it has {format_name_list(root)}). {_FORMATS_HINT}")
    if "mod" not in root:
        return {"": _open_stored_modality(root)}
    read_shared = partial(read_frame, root, "obs")
    return {key: _add_shared_obs(_open_stored_modality(root["mod"][key]), read_shared, key) for key in root["mod"]}


def _open_stored_modality(group: Any) -> Modality:
    raw = "raw." if "raw.X" in group else "raw/"  # The first is from before anndata 0.7.
    has_raw = raw == "raw." or isinstance(group.get("raw"), h5py.Group | zarr.Group)
    measured = list_elements(group, "varm").get("measured")
    return Modality(
        _collect_matrices(group.get("X"), list_elements(group, "layers"), group.get(f"{raw}X") if has_raw else None),
        partial(read_frame, group, "obs"),
        partial(_read_var, lambda: read_frame(group, "var").table, lambda: read_frame(group, f"{raw}var").table),
        lambda: None if measured is None else read_elem(measured),
    )


def _collect_matrices(x: Any, layers: Mapping[Any, Any], raw: Any) -> dict[str, Matrix]:
    # AnnData lists X among its layers, under the key None.
    named = {"X": x, RAW: raw} | {f"layers[{key!r}]": layers[key] for key in layers if key is not None}
    return {name: CountMatrix.from_element(matrix) for name, matrix in named.items() if _is_matrix(matrix)}


def _is_matrix(element: Any) -> bool:
    """Whether an element is a 2-D array of numbers. A layer may also have three dimensions, or hold text."""
    if isinstance(element, h5py.Group | zarr.Group):
        return "indptr" in element
    return len(getattr(element, "shape", None) or ()) == 2 and element.dtype.kind in "biuf"


def _read_var(
    read_var: Callable[[], pd.DataFrame], read_raw_var: Callable[[], pd.DataFrame], source: str
) -> pd.DataFrame:
    """Read the genes of the matrix `source`. Those of `raw` gain the text columns of `var`, such as symbols."""
    var = restore_gene_names(read_var())
    if source != RAW:
        return var
    raw_var = restore_gene_names(read_raw_var())
    text_columns = [name for name, dtype in var.dtypes.items() if dtype.kind == "O" and name not in raw_var]
    return _add_columns(raw_var, var[text_columns].astype("category"))


def _add_columns(table: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    if not other.index.equals(table.index):
        # A repeated name cannot be matched, so its rows get missing values.
        other = other[~other.index.duplicated(keep=False)].reindex(table.index)
    return table.assign(**{name: column.array for name, column in other.items()})


def _add_shared_obs(modality: Modality, read_shared: Callable[[], Frame], key: str) -> Modality:
    """Add the columns that a MuData keeps for all its modalities.

    Where the two differ, a name means the shared column and `key:name` that of the modality, as in MuData itself.
    """

    def read_obs() -> Frame:
        (obs, damaged), (shared, shared_damaged) = modality.read_obs(), read_shared()
        shared = _add_columns(obs[[]], shared)
        for name in obs.columns.intersection(shared.columns):
            own_values, shared_values = (table[name].astype("str").to_numpy() for table in (obs, shared))
            is_known = shared[name].notna().to_numpy()
            if (own_values[is_known] != shared_values[is_known]).any():
                logger.warning(
                    "obs[%r] is the shared column. That of the modality differs, and is '%s:%s'.", name, key, name
                )
                obs = obs.rename(columns={name: f"{key}:{name}"})
        names = [name for name in shared if name not in obs and name.removeprefix(f"{key}:") not in obs]
        return Frame(_add_columns(obs, shared[names]), damaged + shared_damaged)

    return replace(modality, read_obs=read_obs)
