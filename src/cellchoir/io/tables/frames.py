"""Bulk expression from a DataFrame, Series, AnnData or .h5ad file."""

import os

import anndata
import numpy as np
import pandas as pd

from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.genes import is_gene_axis
from cellchoir.identifiers.text import format_labels
from cellchoir.io.tables.layout import Expression, apply_measure_selection, split_annotation_rows
from cellchoir.io.tables.matrix import check_size
from cellchoir.io.tables.sheet import FilePath


def convert_frame(source: pd.DataFrame | pd.Series, name: str, known_genes: pd.Index) -> Expression:
    """Convert samples x genes, its transpose, or one sample. String columns annotate the rows."""
    if isinstance(source, pd.Series):
        source = source.to_frame("sample" if source.name is None else source.name).T
    if source.index.nlevels > 1:
        source = source.reset_index(list(range(1, source.index.nlevels)), allow_duplicates=True)
    is_text = np.array([dtype.kind == "O" for dtype in source.dtypes], dtype=bool)
    for index in np.flatnonzero(is_text):
        is_text[index] = pd.to_numeric(source.iloc[:100, index].astype(object), errors="coerce").isna().mean() > 0.5
    if is_text.all():
        is_text[:] = False  # The conversion reports the first value that is not a number.
    annotations = source.loc[:, is_text]
    if is_text.any() and isinstance(source.index, pd.RangeIndex):
        source, annotations = source.set_axis(annotations.iloc[:, 0]), annotations.iloc[:, 1:]
    values = _convert_to_floats(source.loc[:, ~is_text] if is_text.any() else source, name)
    annotations = annotations.set_axis(values.index)
    is_transposed = is_gene_axis(values.index, values.columns, known_genes)
    if is_transposed is None and not annotations.empty:
        is_transposed = any(is_gene_axis(column, values.columns, known_genes) for _, column in annotations.items())
    expression = split_annotation_rows(values.T if is_transposed else values)
    expression.dropped += [Exclusion("column", str(key), "", "holds text", "annotation") for key in annotations]
    if is_transposed:
        expression.genes = expression.genes.assign(**{str(key): column.array for key, column in annotations.items()})
    apply_measure_selection(expression, name, "sample")
    return expression


def read_anndata(source: FilePath | anndata.AnnData, name: str) -> Expression:
    """Read `X` as samples x genes, with `obs` and `var`."""
    try:
        data = anndata.read_h5ad(source, backed="r") if isinstance(source, str | os.PathLike) else source
    except Exception as error:  # The exception type depends on which part of the file is damaged.
        raise InputError(f"{name}: cannot be read as .h5ad ({error}). Check the path, or write it again.") from error
    if not isinstance(data, anndata.AnnData):
        raise InputError(f"Cannot read bulk data from a {type(data).__name__}. Give a path, DataFrame or AnnData.")
    check_size(data.shape, name)
    if (matrix := data.X) is None:
        raise InputError(f"{name}: X is empty. Put the expression values there.")
    matrix = matrix[:]
    frame = pd.DataFrame(matrix.toarray() if hasattr(matrix, "toarray") else matrix, data.obs_names, data.var_names)
    if data is not source:
        data.file.close()
    values = _convert_to_floats(frame, name)
    genes, samples = pd.DataFrame(data.var).set_axis(values.columns), pd.DataFrame(data.obs).set_axis(values.index)
    return Expression(values, genes, samples=samples)


def _convert_to_floats(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    check_size(frame.shape, name)
    rows, columns = (pd.Index(list(map(str.strip, format_labels(axis))), dtype="str") for axis in frame.axes)
    try:
        return pd.DataFrame(frame.to_numpy(dtype=float, na_value=np.nan), rows, columns)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: must hold only numbers ({error}). Put names in the index and columns.") from error
