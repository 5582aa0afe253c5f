"""A table of cell labels, matched to the cells of one file or several by barcode."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.columns import normalize_column_name
from cellchoir.identifiers.sources import derive_names_from_paths, split_path
from cellchoir.identifiers.text import format_label
from cellchoir.io.tables.samples import TableSource, infer_column_types, read_text_table

FILE_COLUMN = "file"
_BARCODE_COLUMNS = {"barcode", "barcodes", "cell", "cellid", "cellbarcode"}


def match_cell_labels(
    source: TableSource, barcodes: pd.Index, file_of_cell: np.ndarray, paths: Sequence[Path]
) -> tuple[pd.DataFrame, pd.DataFrame, list[Exclusion]]:
    """Return each cell's row of the table, with numbers parsed and as text, and a record of unused rows.

    Where barcodes repeat, a column must name each row's file, or the barcodes must start with that name.
    """
    table, name, delimiter = read_text_table(source, "the table of labels")
    barcodes = barcodes.astype("str")
    candidates = [table.columns[0], *(column for column in table if normalize_column_name(column) in _BARCODE_COLUMNS)]
    prefixed = pd.Index(np.array(derive_names_from_paths(paths), dtype=object)[file_of_cell]) + "_" + barcodes
    spellings = [barcodes, prefixed, barcodes.str.removesuffix("-1"), prefixed.str.removesuffix("-1")]
    keys = {column: table[column].map(format_label) for column in candidates}
    atlas_keys, column = max(
        ((atlas_keys, column) for atlas_keys in spellings for column in candidates),
        key=lambda pair: keys[pair[1]].isin(pair[0]).sum(),
    )
    table_keys = pd.Index(keys[column])
    if not table_keys.isin(atlas_keys).any():
        raise InputError(
            f"{name}: its barcodes ({format_name_list(table_keys, 3)}) are not the atlas's "
            f"({format_name_list(barcodes, 3)}). Start the table with a column of barcodes, spelled as in the atlas."
        )
    duplicates = table_keys[table_keys.duplicated() | table_keys.isin(atlas_keys[atlas_keys.duplicated()])]
    if len(duplicates) or (FILE_COLUMN in table and len(paths) > 1):
        file_of_row = _find_file_indices(table, paths, name, duplicates)
        atlas_keys = pd.Index(file_of_cell).astype("str") + " " + atlas_keys
        table_keys = pd.Index(file_of_row).astype("str") + " " + table_keys
        table, table_keys = table[file_of_row >= 0], table_keys[file_of_row >= 0]
        if (is_duplicate := table_keys.duplicated() | table_keys.isin(atlas_keys[atlas_keys.duplicated()])).any():
            raise InputError(
                f"{name}: barcodes repeat within a file: {format_name_list(table[column][is_duplicate])}. Keep one."
            )
    rows = table_keys.get_indexer(atlas_keys)
    unmatched_count = len(keys[column]) - (rows >= 0).sum()
    reason = f"in {Path(name).name}, but match no cell"
    dropped = [Exclusion("labels", f"{unmatched_count} rows", "", reason, "unmatched")] if unmatched_count else []
    table = table.drop(columns=[column, ""], errors="ignore").reset_index(drop=True)
    return infer_column_types(table, name, delimiter).reindex(rows), table.reindex(rows), dropped


def _find_file_indices(table: pd.DataFrame, paths: Sequence[Path], name: str, duplicates: pd.Index) -> np.ndarray:
    """Find the column that names files, by their short names, paths, or directories that hold only one of them."""
    names = derive_names_from_paths(paths)
    aliases = [{short, str(path), path.name, *split_path(path)} for short, path in zip(names, paths, strict=True)]
    alias_counts = Counter(alias for own in aliases for alias in own)
    file_indices = {alias: index for index, own in enumerate(aliases) for alias in own if alias_counts[alias] == 1}
    for column in [FILE_COLUMN] if FILE_COLUMN in table else table:
        files = table[column].map(format_label).map(file_indices)
        if files.nunique() == len(paths) or (column == FILE_COLUMN and files.notna().any()):
            return np.asarray(files.fillna(-1), dtype=np.int64)
    cause = f"barcodes repeat ({format_name_list(duplicates.unique(), 3)}), and " if len(duplicates) else ""
    raise InputError(
        f"{name}: {cause}no column says which file each row is from. "
        f"Give each cell one row, and a column {FILE_COLUMN!r} with these names: {format_name_list(names)}."
    )
