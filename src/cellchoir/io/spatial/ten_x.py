"""The output directories of 10x Genomics' Space Ranger (Visium, Visium HD) and Xenium."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.io.single_cell.atlas import AtlasOptions
from cellchoir.io.spatial.spots import SPATIAL, SpotTable, TissueImage, read_parquet_columns, shrink_image

# Searched in this order. 8 µm is the bin size that 10x Genomics analyses by default.
OUTPUT_SUBDIRECTORIES = ("outs", "binned_outputs", "square_008um")
# Downloads put the sample's name before these.
_MATRIX_PATTERNS = (
    *(f"*{kind}_matrix{suffix}" for kind in ("filtered_feature_bc", "cell_feature") for suffix in (".h5", "")),
    "*raw_feature_bc_matrix.h5",
    "*raw_feature_bc_matrix",
)
_POSITION_FILES = ("tissue_positions.parquet", "tissue_positions.csv*", "tissue_positions_list.csv*")
_CELL_FILES = ("cells.parquet", "cells.csv*")
# Space Ranger before 2.0 writes these columns without a header.
_VISIUM_COLUMNS = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
_XENIUM_COLUMNS = ["cell_id", "y_centroid", "x_centroid"]


def is_matrix_path(path: Path) -> bool:
    """Whether `path` is named like a count matrix of Space Ranger or Xenium."""
    return any(path.match(pattern) for pattern in _MATRIX_PATTERNS)


def read_ten_x(path: Path) -> SpotTable:
    """Read an output directory, or the directory of the count matrix at `path`."""
    matrix = path if is_matrix_path(path) else _find_matrix(path)
    # Several samples can share a directory, each with its prefix.
    prefix = matrix.name.partition("cell_feature")[0].partition("filtered_feature")[0].partition("raw_feature")[0]
    directories = [matrix.parent / f"{prefix}spatial", matrix.parent / "spatial", matrix.parent]

    def find_file(names: Iterable[str]) -> Path | None:
        patterns = [(directory, start + name) for name in names for start in (prefix, "") for directory in directories]
        return next((file for directory, pattern in patterns for file in sorted(directory.glob(pattern))), None)

    is_xenium = "cell_feature" in matrix.name
    if (position_file := find_file(_CELL_FILES if is_xenium else _POSITION_FILES)) is None:
        expected = "cells.parquet" if is_xenium else "spatial/tissue_positions.csv or .parquet"
        raise InputError(f"{matrix} has no {expected} beside it, so the positions are unknown.")
    table = _read_positions(position_file, _XENIUM_COLUMNS if is_xenium else _VISIUM_COLUMNS)
    with AtlasOptions().open(matrix) as cells:
        barcodes = cells.obs.index
    if len(missing := barcodes.difference(table.index)):
        raise InputError(
            f"{position_file} lacks {len(missing):,} of the {len(barcodes):,} barcodes of {matrix.name} "
            f"({format_name_list(missing, 3)}). It is truncated, or belongs to another sample or bin size."
        )
    table = table.loc[barcodes].rename_axis(None)

    def read_image(_: np.ndarray) -> TissueImage | None:
        from PIL import Image

        if scale_file := find_file(["scalefactors_json.json"]):
            scales = json.loads(scale_file.read_bytes())
            for size in ("hires", "lowres"):
                image_file, scale = find_file([f"tissue_{size}_image.png"]), scales.get(f"tissue_{size}_scalef")
                if image_file and image_file.exists() and scale:  # Visium HD links to its images.
                    with Image.open(image_file) as image:
                        return shrink_image(image, np.diag([1 / scale, 1 / scale, 1]))
        return None

    return SpotTable(matrix, table.iloc[:, :-2], {SPATIAL: lambda: table.iloc[:, [-1, -2]]}, read_image)


def _find_matrix(directory: Path) -> Path:
    for name in OUTPUT_SUBDIRECTORIES:
        directory = directory / name if (directory / name).is_dir() else directory
    for pattern in _MATRIX_PATTERNS:
        if len(matrices := sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))) > 1:
            raise InputError(
                f"{directory} holds several matrices: {format_name_list(p.name for p in matrices)}. Give each."
            )
        if matrices:
            return matrices[0]
    raise InputError(
        f"{directory} has no filtered_feature_bc_matrix of Space Ranger or cell_feature_matrix of Xenium, and is not a "
        f"Zarr store. It holds {format_name_list(sorted(path.name for path in directory.iterdir()), 12)}."
    )


def _read_positions(path: Path, columns: list[str]) -> pd.DataFrame:
    """Read numeric `columns`, indexed by the first. The last two are y and x."""
    if path.suffix == ".parquet":
        table = read_parquet_columns(path, columns)
    else:
        table = pd.read_csv(path, header=None, dtype="str", encoding="utf-8-sig")
        has_header = table.iloc[0].isin(columns).any() or table.shape[1] != len(columns)
        table = table[1:].set_axis(table.iloc[0], axis="columns") if has_header else table.set_axis(columns, axis=1)
    if absent := [name for name in columns if name not in table]:
        raise InputError(f"{path} has no column {format_name_list(absent)}. Found: {format_name_list(table, 12)}.")
    barcodes = pd.Index([name.decode() if isinstance(name, bytes) else str(name) for name in table[columns[0]]])
    if not barcodes.is_unique:
        raise InputError(f"{path} lists {format_name_list(barcodes[barcodes.duplicated()], 3)} more than once.")
    numbers = table[columns[1:]].apply(pd.to_numeric).set_axis(barcodes).rename_axis(columns=None)
    if len(incomplete := barcodes[numbers.isna().any(axis="columns")]):
        raise InputError(f"{path} has an incomplete row for {format_name_list(incomplete, 3)}. It may be truncated.")
    return numbers
