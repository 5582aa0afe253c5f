"""The files of an atlas, read lazily and joined into one matrix over the union of their genes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.genes import match_genes
from cellchoir.identifiers.maps import NameMaps
from cellchoir.io.single_cell.cell_counts import standardize_cell_counts
from cellchoir.io.single_cell.count_checks import describe_invalid_values, describe_normalization, has_fractions
from cellchoir.io.single_cell.features import classify_other_features
from cellchoir.io.single_cell.formats import build_read_error, open_modalities, wrap_memory_modalities, wrap_read_errors
from cellchoir.io.single_cell.matrix import Block, Matrix, sample_rows
from cellchoir.io.single_cell.modality import RAW_COUNTS_HINT, Modality, find_counts

logger = logging.getLogger(__name__)

_MAX_CHECKED_ROWS = 200


@dataclass(frozen=True)
class Counts:
    """A file's raw counts. The file is open only during a read, so this object is picklable and holds no descriptor.

    `source` names the matrix within the file. `is_fractional` says that a sample of it held fractional counts.
    """

    name: str
    source: str
    shape: tuple[int, int]
    by_row: bool
    n_values: int
    on_disk: bool
    is_fractional: bool
    open: Callable[[], AbstractContextManager[Matrix]]

    def split_lines(self, n_values: int) -> list[range]:
        """Divide the lines into ranges of about `n_values` values that can be read independently."""
        with wrap_read_errors(self.name), self.open() as matrix:
            return matrix.split_lines(n_values)

    def iterate_blocks(self, size: int | None, lines: range | None = None) -> Iterator[Block]:
        """Stream one such range, or everything, and refuse any value that is not a count."""
        try:
            with self.open() as matrix:
                if (matrix.shape, matrix.by_row, matrix.n_values) != (self.shape, self.by_row, self.n_values):
                    raise InputError(f"{self.name} changed while it was being read. Run again.")
                for block in matrix.iterate_blocks(size, lines):
                    if reason := describe_invalid_values(block.data) or self._describe_fractions(block):
                        raise InputError(f"{self.name}: {self.source} has {reason}. {RAW_COUNTS_HINT}")
                    yield block
        except InputError, MemoryError:
            raise
        except Exception as error:
            raise build_read_error(self.name, error) from error

    def _describe_fractions(self, block: Block) -> str | None:
        """Check fractional values that the sample missed, such as those of one normalised batch among raw ones."""
        if self.is_fractional or not has_fractions(block.data):
            return None
        line_count, arrays = len(block.indptr) - 1, (block.data, block.indices, block.indptr)
        if block.by_row:
            rows = sparse.csr_array(arrays, shape=(line_count, self.shape[1]))
        else:
            rows = sparse.csc_array(arrays, shape=(self.shape[0], line_count)).tocsr()
        fractional_rows = np.unique(np.searchsorted(rows.indptr, np.flatnonzero(rows.data % 1), side="right") - 1)
        return describe_normalization(rows[fractional_rows[:_MAX_CHECKED_ROWS]], is_selected=False)


@dataclass(frozen=True)
class CellFile:
    """A file's counts, the labels of their rows and columns, and `varm["measured"]` in the order of `var`."""

    counts: Counts
    obs: pd.DataFrame
    var: pd.DataFrame
    measured: pd.DataFrame | None
    damaged_columns: tuple[str, ...]


def read_cell_file(source: Any, *, name: str, layer: str | None) -> CellFile:
    """Find the raw counts of a `Path`, an AnnData or a MuData, and read their labels."""
    on_disk = isinstance(source, Path)
    with (
        wrap_read_errors(name),
        open_modalities(source) if on_disk else nullcontext(wrap_memory_modalities(source)) as modalities,
    ):
        key, found, is_fractional = find_counts(name, modalities, layer)
        modality, matrix = modalities[key], modalities[key].matrices[found]
        (obs, damaged_columns), var = modality.read_obs(), modality.read_var(found)
        if matrix.shape != (len(obs), len(var)) or 0 in matrix.shape:
            raise InputError(
                f"{name}: {found} has shape {matrix.shape}, with {len(obs)} cells and {len(var)} genes named. "
                "Export the atlas again, with its cells and genes."
            )
        reopen: Any = (
            partial(_reopen_matrix, source.absolute(), key, found) if on_disk else partial(nullcontext, matrix)
        )
        label = f"{key}:{found}" if key else found
        counts = Counts(name, label, matrix.shape, matrix.by_row, matrix.n_values, on_disk, is_fractional, reopen)
        logger.info("%s: using the raw counts in %s", name, label)
        obs = standardize_cell_counts(obs, partial(_sample_row_totals, matrix))
        return CellFile(counts, obs, var, _read_measured_table(name, modality, var), damaged_columns)


def _sample_row_totals(matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    indices, rows = sample_rows(matrix)
    # The sample of a matrix that is stored by column may hold only some of the columns.
    scale = 1 if matrix.by_row else max(1, matrix.n_values / matrix.shape[0] * len(indices) / max(rows.nnz, 1))
    return indices, scale * rows.sum(axis=1, dtype=np.float64)


@contextmanager
def _reopen_matrix(path: Path, modality: str, source: str) -> Iterator[Matrix]:
    with open_modalities(path) as modalities:
        yield modalities[modality].matrices[source]


def _read_measured_table(name: str, modality: Modality, var: pd.DataFrame) -> pd.DataFrame | None:
    table = modality.read_measured()
    if table is None:
        return None
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"{name}: varm['measured'] has no labels. Store it as a DataFrame of genes x cell types.")
    table = table.rename(columns=lambda name: str(name).strip()).fillna(False).astype(bool)
    if table.index.equals(var.index):
        return table
    return table.groupby(level=0).any().reindex(var.index, fill_value=True)  # raw may have more genes.


@dataclass(frozen=True)
class FilePart:
    """A file's rows in the atlas, and the atlas's column index for each of its columns, or -1 to exclude it."""

    counts: Counts
    rows: slice
    columns: np.ndarray
    measured: pd.DataFrame | None

    def iterate_blocks(self, size: int | None, *, by_row: bool, lines: range | None = None) -> Iterator[Block]:
        """Stream `lines` of the file, or all, in the atlas's coordinates, as columns unless `by_row`."""
        is_identity = np.array_equal(self.columns, np.arange(len(self.columns)))
        for block in self.counts.iterate_blocks(size, lines):
            if is_identity and block.by_row and by_row:
                yield block._replace(start=block.start + self.rows.start)
            elif is_identity and not block.by_row:
                yield block._replace(indices=block.indices + self.rows.start) if self.rows.start else block
            else:
                yield self._reindex_block(block, by_row)

    def _reindex_block(self, block: Block, by_row: bool) -> Block:
        if by_row:
            columns = self.columns[block.indices]
            excluded = np.flatnonzero(columns < 0)
            data, columns = (
                np.delete(values, excluded) if len(excluded) else values for values in (block.data, columns)
            )
            indptr = block.indptr - np.searchsorted(excluded, block.indptr)
            return Block(data, columns, indptr, block.start + self.rows.start, by_row=True)
        lines = np.repeat(np.arange(block.start, block.start + len(block.indptr) - 1), np.diff(block.indptr))
        rows, columns = (lines, block.indices) if block.by_row else (block.indices, lines)
        columns = self.columns[columns]
        is_kept = columns >= 0
        entries = block.data[is_kept].astype(np.float64), (rows[is_kept] + self.rows.start, columns[is_kept])
        partial_matrix = sparse.csc_array(entries, shape=(self.rows.stop, self.columns.max() + 1))
        return Block(
            partial_matrix.data, partial_matrix.indices, partial_matrix.indptr.astype(np.int64), 0, by_row=False
        )


@dataclass(frozen=True)
class JoinedMatrix:
    """The counts of an atlas. Its blocks are all rows or all columns."""

    shape: tuple[int, int]
    parts: Sequence[FilePart]

    @cached_property
    def by_row(self) -> bool:
        """Whether the blocks are rows."""
        return all(part.counts.by_row for part in self.parts)

    @property
    def n_values(self) -> int:
        """How many values are stored."""
        return sum(part.counts.n_values for part in self.parts)

    def iterate_blocks(self, size: int | None) -> Iterator[Block]:
        """Yield every file's counts in turn."""
        for part in self.parts:
            yield from part.iterate_blocks(size, by_row=self.by_row)


def join_files(files: Sequence[CellFile], maps: NameMaps) -> tuple[JoinedMatrix, pd.DataFrame, list[Exclusion]]:
    """Return the joined matrix, its `var`, and a record of the features that are not genes."""
    var = pd.DataFrame()
    parts: list[FilePart] = []
    dropped: dict[str, str] = {}
    annotated: set[str] = set()
    records: list[Exclusion] = []
    for file in files:
        feature_kinds = classify_other_features(file.var)
        is_gene = feature_kinds.isna().to_numpy()
        dropped |= feature_kinds[~is_gene].to_dict()
        genes = file.var if is_gene.all() else file.var[is_gene]
        columns = np.full(len(is_gene), -1, dtype=np.int32)
        var = var if parts else genes
        if genes.index.equals(var.index):
            columns[is_gene] = np.arange(len(genes))
        else:
            var, columns[is_gene], warnings = _add_genes(var, genes, maps, (files[0].counts.name, file.counts.name))
            records += [Exclusion("gene match", "symbols", "", text, "paired_by_case") for text in warnings]
        new_columns = [name for name, dtype in genes.dtypes.items() if dtype.kind == "O" and name not in annotated]
        var = _add_annotation(var, genes[new_columns], columns[is_gene]) if parts and new_columns else var
        annotated |= set(genes.columns)
        start = parts[-1].rows.stop if parts else 0
        parts.append(FilePart(file.counts, slice(start, start + len(file.obs)), columns, file.measured))
    records += [
        Exclusion("feature", str(name), "", f"is not a gene but {kind}", "not_a_gene") for name, kind in dropped.items()
    ]
    return JoinedMatrix((parts[-1].rows.stop, len(var)), parts), var, records


def concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate rows. A column of mixed dtypes is converted to one that AnnData can store."""
    table = pd.concat(tables)
    for name in table.columns[table.dtypes == np.object_]:
        column = table[name].convert_dtypes()
        table[name] = column.astype("str") if column.dtype.kind == "O" else column
    return table


def _add_annotation(var: pd.DataFrame, annotation: pd.DataFrame, indices: np.ndarray) -> pd.DataFrame:
    """Add the columns that only a later file has, such as gene symbols. `indices` has its genes' rows in `var`."""
    aligned = annotation.astype("category").set_axis(indices).reindex(range(len(var)))
    return var.assign(**{name: column.array for name, column in aligned.items()})


def _add_genes(
    var: pd.DataFrame, genes: pd.DataFrame, maps: NameMaps, names: tuple[str, str]
) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """Extend `var` by the genes that it lacks. Also return the index of each gene in it, and warnings of the match."""
    reference_genes, query_genes = var.index.astype("str"), genes.index.astype("str")
    min_shared = 1 if 2 * query_genes.isin(reference_genes).sum() >= min(len(var), len(genes)) else None
    match = match_genes(var, genes, maps=maps, names=names, min_shared=min_shared)
    pairs = match.pairs.to_dict()
    query_genes = query_genes.map(lambda gene: pairs.get(gene, gene))
    columns = _number_duplicates(reference_genes).get_indexer(_number_duplicates(query_genes))
    is_new = columns < 0
    if is_new.any():
        columns[is_new] = len(var) + np.arange(is_new.sum())
        var = concatenate_tables([var.set_axis(reference_genes), genes.set_axis(query_genes)[is_new]]).rename_axis(None)
    return var, columns, match.warnings


def _number_duplicates(genes: pd.Index) -> pd.Index:
    """Pair each name with its occurrence number, so that duplicates keep their columns, as in a single file."""
    return pd.MultiIndex.from_arrays([genes, pd.Series(genes).groupby(genes.to_numpy()).cumcount()])
