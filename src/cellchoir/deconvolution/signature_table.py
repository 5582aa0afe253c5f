"""A signature matrix (genes x cell types, as CIBERSORTx writes) in place of a single-cell reference."""

import os
import re
from typing import TypeGuard

import numpy as np
import pandas as pd
from anndata import AnnData

from cellchoir.errors import InputError, format_name_list
from cellchoir.io.tables.bulk import read_bulk
from cellchoir.io.tables.samples import TableSource

CELL_TYPE_COLUMN = "cell_type"
# A table may hold only marker genes. This feature fills every type up to one total, which keeps the columns' scales.
PADDING_GENE = "(genes that the signature omits)"
_TABLE_SUFFIX = re.compile(r".*\.(tsv|csv|txt|tab|gct|xlsx?)(\.gz)?", re.IGNORECASE)
_TOTAL_COUNT = 1e7  # A table has no counts. At this depth, rounding and counting noise are negligible.


def is_signature_table(source: object) -> TypeGuard[TableSource]:
    """Tell a table from an atlas, by its class or its file name."""
    is_path = isinstance(source, str | os.PathLike)
    return isinstance(source, pd.DataFrame) or (is_path and bool(_TABLE_SUFFIX.fullmatch(str(source))))


def read_signature_table(source: TableSource) -> AnnData:
    """Return one summed profile per cell type. A DataFrame may have either orientation: genes are the longer axis."""
    name = "The signature table" if isinstance(source, pd.DataFrame) else str(source)
    table = read_bulk(source.T if isinstance(source, pd.DataFrame) and len(source) > source.shape[1] else source)
    values = table.values
    if table.scale == "log":
        raise InputError(f"{name} holds log values. Give each type's mean expression on a linear scale, such as CPM.")
    if len(values) > values.shape[1]:
        raise InputError(
            f"{name} has {len(values):,} columns ({format_name_list(values.index, 3)}) and {values.shape[1]:,} rows. "
            "A signature table has a row per gene and a column per cell type; give single cells as an .h5ad file."
        )
    if len(empty := values.index[~values.any(axis="columns")]):
        raise InputError(f"{name}: the columns {format_name_list(empty)} are all zero. Remove them.")
    counts = np.rint(values.to_numpy() * (_TOTAL_COUNT / values.sum(axis="columns").max()))
    padding = counts.sum(axis=1).max() - counts.sum(axis=1)
    obs = pd.DataFrame({CELL_TYPE_COLUMN: values.index.astype("str"), "n_cells": 2}).rename(index=str)
    genes = table.genes.reindex([*values.columns, PADDING_GENE])
    return AnnData(np.column_stack([counts, padding]).astype(np.int64), obs, genes)
