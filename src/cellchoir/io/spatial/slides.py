"""Spatial slides: each one's spots, positions and proportions in memory, and its counts streamed."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import ExclusionCode, concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.columns import require_column, require_unique_labels
from cellchoir.identifiers.samples import make_sample_names_unique
from cellchoir.identifiers.sources import ensure_list, name_sources
from cellchoir.io.single_cell.atlas import Cells
from cellchoir.io.single_cell.formats import wrap_read_errors
from cellchoir.io.spatial.scverse import read_stored_anndata, read_zarr, wrap_anndata
from cellchoir.io.spatial.spots import SPATIAL, SlideSource, SpotTable, TissueImage
from cellchoir.io.spatial.ten_x import OUTPUT_SUBDIRECTORIES, is_matrix_path, read_ten_x

type SlideSources = SlideSource | Sequence[SlideSource] | Mapping[str, SlideSource]

_FORMATS_HINT = (
    "Give an .h5ad file, a Space Ranger or Xenium output directory, or an AnnData or SpatialData Zarr store."
)
_GENERIC_NAME = re.compile(r"square_\d+um|(filtered_feature_bc|raw_feature_bc|cell_feature)_matrix(\.h5)?")
_SAMPLE_COLUMNS = ("sample", "library_id")
_CELL2LOCATION_PREFIX = r"^(means|q\d\d)_?cell_abundance_w_sf_"
_MAX_ROUNDED_SUM = 1.05
_MAX_DUPLICATE_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Slide:
    """One tissue section. `rows` are its spots' rows in their source, in ascending order."""

    name: str
    sample: str
    rows: np.ndarray
    obs: pd.DataFrame
    positions: np.ndarray
    proportions: pd.DataFrame | None
    read_image: Callable[[], TissueImage | None]


@dataclass(frozen=True, eq=False)
class SlideFile:
    """The slides of one source. `source` is what holds their counts."""

    source: SlideSource
    slides: list[Slide]
    dropped: pd.DataFrame


@dataclass(frozen=True, kw_only=True)
class SlideOptions:
    """The keys in `obsm` and the column of `obs` that describe the spots."""

    proportions: str | None
    sample: str | None
    coordinates: str


def read_slides(sources: SlideSources, options: SlideOptions) -> list[SlideFile]:
    """Read all but the counts. A slide is named after its sample, or after its source if that is ambiguous."""
    files = {name: _read_file(name, source, options) for name, source in _name_sources(sources).items()}
    unique_names = make_sample_names_unique({name: [s.sample for s in file.slides] for name, file in files.items()})
    for name, file in files.items():
        file.slides[:] = [replace(slide, name=unique_names[name][slide.sample]) for slide in file.slides]
        if len(file.slides) == 1 and (file.slides[0].name != file.slides[0].sample or isinstance(sources, Mapping)):
            file.slides[0] = replace(file.slides[0], name=name)
    require_unique_labels((slide.name for file in files.values() for slide in file.slides), "slide", "The input")
    return list(files.values())


def iterate_slide_counts(cells: Cells, slides: Sequence[Slide]) -> Iterator[tuple[Slide, list[sparse.csr_array]]]:
    """Yield an open source's slides as soon as each is read, with its counts as sparse blocks of consecutive spots.

    The blocks may share memory with an AnnData, so they must not be changed.
    """
    parts: dict[Slide, list[Any]] = {slide: [] for slide in slides}
    for block in cells.iterate_blocks("Reading the slides"):
        shape = len(block.indptr) - 1, cells.matrix.shape[int(block.by_row)]
        indptr = block.indptr.astype(np.result_type(block.indices.dtype, np.int32))
        matrix = sparse.csr_array((block.data, block.indices, indptr), shape)
        if matrix.nnz == shape[0] * shape[1]:
            matrix = matrix.copy()
            matrix.eliminate_zeros()
        for slide in list(parts):
            if not block.by_row:
                entries = matrix[:, slide.rows].tocoo()
                parts[slide].append((entries.data, entries.col, entries.row + block.start))
                continue
            rows = slide.rows[(slide.rows >= block.start) & (slide.rows < block.start + shape[0])] - block.start
            if len(rows):
                parts[slide].append(matrix if len(rows) == shape[0] else matrix[rows])
            if slide.rows[-1] < block.start + shape[0]:
                yield slide, parts.pop(slide)
    for slide in list(parts):  # A matrix that is stored by gene completes no slide before its end.
        data, spots, genes = map(np.concatenate, zip(*parts.pop(slide), strict=True))
        yield slide, [sparse.csr_array((data, (spots, genes)), (len(slide.rows), cells.matrix.shape[1]))]


def _read_file(name: str, source: SlideSource, options: SlideOptions) -> SlideFile:
    with wrap_read_errors(name):
        table = _read_spot_table(source)
        keys = {option: key for option, key in vars(options).items() if option != "sample" and key is not None}
        obs, obsm = table.obs, {option: _read_element(table, key, option, name) for option, key in keys.items()}
    positions = _parse_positions(obsm["coordinates"], f"{name}: obsm[{options.coordinates!r}]")
    proportions = None
    if options.proportions is not None:
        proportions = _parse_proportions(obsm["proportions"], obs.index, f"{name}: obsm[{options.proportions!r}]")
    column = options.sample or next((column for column in _SAMPLE_COLUMNS if column in obs), table.region_column)
    if column is not None:
        require_column(obs.columns, column, option="sample", where=f"{name}: obs")
    labels = pd.Series(name, obs.index) if column is None else obs[column].astype("str").str.strip().fillna("")

    is_kept, dropped = np.ones(len(obs), dtype=bool), []
    is_outside = np.array(obs["in_tissue"].isin([0, "0"])) if "in_tissue" in obs else ~is_kept
    rules: tuple[tuple[np.ndarray, str, ExclusionCode], ...] = (
        (labels.to_numpy() == "", f"has no value in {column!r}", "unlabelled"),
        (~np.isfinite(positions).all(axis=1), "has no position", "missing_values"),
        (is_outside, "is outside the tissue", "outside_tissue"),
    )
    for is_excluded, reason, code in rules:
        dropped.append(tabulate_exclusions("spot", obs.index[is_kept & is_excluded], reason, code, view=name))
        is_kept &= ~is_excluded
    if not is_kept.any():
        raise InputError(f"{name} has no spot in the tissue with a position and a sample. Check the file.")
    slides = []
    kept = np.flatnonzero(is_kept)
    for label, spots in pd.Series(kept).groupby(labels.to_numpy()[kept], sort=False):
        rows = spots.to_numpy()
        if pd.DataFrame(positions[rows]).duplicated().mean() > _MAX_DUPLICATE_FRACTION:
            raise InputError(
                f"{name}: many spots of {label!r} share a position, so they are of several slides. "
                f"Set sample (--sample) to the column of slides. Found: {format_name_list(obs.columns, 30)}."
            )
        slide_proportions = None if proportions is None else proportions.iloc[rows]
        read_image = partial(_read_image, table, rows, name) if options.coordinates == SPATIAL else lambda: None
        slides.append(
            Slide(str(label), str(label), rows, obs.iloc[rows], positions[rows], slide_proportions, read_image)
        )
    return SlideFile(table.counts, slides, concat_exclusions(*dropped))


def _name_sources(sources: SlideSources) -> dict[str, SlideSource]:
    """Name a 10x Genomics directory after its run, and a SpatialData table after its store, where that is unique."""
    named: dict[str, SlideSource] = name_sources(sources, "slide")
    if isinstance(sources, Mapping) or not all(isinstance(source, str | os.PathLike) for source in named.values()):
        return named
    roots = [_strip_generic_names(Path(source).absolute()) for source in ensure_list(sources)]
    return (
        dict(zip(name_sources(roots, "slide"), named.values(), strict=True)) if len({*roots}) == len(roots) else named
    )


def _strip_generic_names(path: Path) -> Path:
    if path.parent.name == "tables" and path.is_dir():
        return path.parents[1]
    is_generic = path.name in OUTPUT_SUBDIRECTORIES or _GENERIC_NAME.fullmatch(path.name)
    return _strip_generic_names(path.parent) if is_generic else path


def _read_spot_table(source: SlideSource) -> SpotTable:
    if isinstance(source, AnnData):
        return wrap_anndata(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A slide must be an AnnData or a path, not {type(source).__name__}. {_FORMATS_HINT}")
    if not (path := Path(source)).exists():
        raise InputError(f"{path} does not exist. {_FORMATS_HINT}")
    if any((path / marker).exists() for marker in ("zarr.json", ".zgroup")):
        return read_zarr(path)
    if path.is_dir() or is_matrix_path(path):
        return read_ten_x(path)
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is not an HDF5 file. {_FORMATS_HINT}")
    return read_stored_anndata(path)


def _read_element(table: SpotTable, key: str, option: str, name: str) -> Any:
    if key not in table.obsm:
        hint = " Or estimate them with reference (--reference)." * (option == "proportions")
        raise InputError(f"{name} has no obsm[{key!r}]. Found: {format_name_list(table.obsm, 30)}. Set {option}.{hint}")
    return table.obsm[key]()


def _read_image(table: SpotTable, rows: np.ndarray, name: str) -> TissueImage | None:
    with wrap_read_errors(f"The tissue image of {name}"):
        return table.read_image(rows)


def _parse_positions(values: Any, where: str) -> np.ndarray:
    try:
        positions = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} must hold numbers ({error}). Store each spot's x and y there.") from error
    if positions.ndim != 2 or positions.shape[1] < 2:
        raise InputError(f"{where} has shape {positions.shape}. Store each spot's x and y there.")
    return positions[:, :2]


def _parse_proportions(table: Any, spots: pd.Index, where: str) -> pd.DataFrame:
    """Validate proportions. Abundances and percentages are divided by each spot's total."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"{where} has no column names. Store it as a DataFrame with a column per cell type.")
    if not table.index.astype("str").equals(spots.astype("str")):
        raise InputError(f"{where} has other rows than obs. Index it by obs_names.")
    if text := [column for column, dtype in table.dtypes.items() if dtype.kind not in "biuf"]:
        raise InputError(f"{where} has non-numeric columns: {format_name_list(text)}. Keep only the cell types.")
    labels = table.columns.astype("str").str.replace(_CELL2LOCATION_PREFIX, "", regex=True)
    require_unique_labels(labels, "cell type", where)
    proportions = table.astype(float).set_axis(labels, axis="columns")
    if (proportions < -1e-3).any(axis=None) or np.isinf(proportions).any(axis=None):
        raise InputError(f"{where} has negative or infinite values. Give proportions or abundances.")
    proportions = proportions.clip(lower=0)
    totals = proportions.sum(axis="columns").to_numpy()
    return proportions / np.where((totals > 0) & (totals.max() > _MAX_ROUNDED_SUM), totals, 1)[:, None]
