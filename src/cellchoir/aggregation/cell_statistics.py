"""Statistics and subsamples of single cells, streamed on demand because pseudobulk profiles do not hold them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.aggregation.reference import Reference
from cellchoir.io.single_cell.atlas import Cells
from cellchoir.io.single_cell.matrix import Block
from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.hurdle import DetectionStatistics


class ReferenceIndices(NamedTuple):
    """The indices in a reference of the rows and columns of an atlas's matrix."""

    groups: np.ndarray  # (n_rows,): -1 for a row that the reference leaves out.
    types: np.ndarray  # (n_rows,): likewise.
    genes: np.ndarray  # (n_columns,)


def find_reference_indices(
    cells: Cells, reference: Reference, *, cell_type: str, donor: str | None
) -> ReferenceIndices:
    """Find each row's group and each column's gene in a reference that was built from all or some of these cells."""
    types = cells.get_labels(cell_type, option="cell_type")
    donors = np.full(len(types), "") if donor is None else cells.get_labels(donor, option="donor")
    known = pd.MultiIndex.from_frame(reference.groups[["cell_type", "donor"]])
    groups = known.get_indexer(pd.MultiIndex.from_arrays([types, donors]))
    genes = reference.genes.index.get_indexer(cells.var.index.astype("str"))
    return ReferenceIndices(groups, np.append(reference.group_types, -1)[groups], genes)


def compute_mean_cpm(cells: Cells, reference_indices: ReferenceIndices, genes: np.ndarray) -> np.ndarray:
    """Scale each cell to a million over `genes`, and average by type, as (n_types, len(genes)).

    genes: indices in the reference. Cells with none of them are skipped, and a profile counts as all of its cells.
    """
    n_rows, types = len(reference_indices.types), reference_indices.types
    columns = pd.Index(genes).get_indexer(reference_indices.genes)
    totals = np.zeros((n_rows, 1))
    rows, one_column = np.arange(n_rows), np.minimum(columns, 0)
    for block in cells.iterate_blocks("Counting each cell's shared RNA"):
        _accumulate_scaled_counts(totals, rows, one_column, np.ones(n_rows), block)
    n_cells = cells.count_cells_per_row() * (totals[:, 0] > 0)
    sums, scales = np.zeros((types.max() + 1, len(genes))), 1e6 * n_cells / np.maximum(totals[:, 0], 1)
    for block in cells.iterate_blocks("Averaging counts per million"):
        _accumulate_scaled_counts(sums, types, columns, scales, block)
    return np.asarray(sums / np.maximum(np.bincount(types + 1, n_cells)[1:, None], 1))


def compute_detection_statistics(
    cells: Cells, reference_indices: ReferenceIndices, pseudocount: float
) -> DetectionStatistics:
    """Count by type and gene the cells with a count, and sum their log2(count + pseudocount) and its square."""
    types, columns = reference_indices.types, np.arange(len(reference_indices.genes))
    sums, ones = np.zeros((3, types.max() + 1, len(columns))), np.ones(len(types))
    for block in cells.iterate_blocks("Testing genes for markers"):
        logs, powers = np.log2(block.data + np.float64(pseudocount)), (block.data > 0).astype(float)
        for total in sums:
            _accumulate_scaled_counts(total, types, columns, ones, block._replace(data=powers))
            powers *= logs
    # The logs of a repeated gene's columns cannot be merged, so the one detected most often stands for the gene.
    columns = pd.Series(sums[0].sum(axis=0)).groupby(reference_indices.genes).idxmax().to_numpy()
    return DetectionStatistics(np.bincount(types + 1)[1:, None], *sums[..., columns])


@compile_kernel()
def _accumulate_scaled_counts(
    sums: np.ndarray, groups: np.ndarray, genes: np.ndarray, scales: np.ndarray, block: Block
) -> None:
    data, indices, indptr, start, by_row = block
    for line in range(len(indptr) - 1):
        for entry in range(indptr[line], indptr[line + 1]):
            index = np.int64(indices[entry])
            row, column = (start + line, index) if by_row else (index, start + line)
            if groups[row] >= 0 and genes[column] >= 0:
                sums[groups[row], genes[column]] += data[entry] * scales[row]


_COUNTS_PER_CELL = 10_000


def iterate_log_blocks(cells: Cells, description: str) -> Iterator[tuple[slice, slice, sparse.sparray]]:
    """Yield each block's rows, its columns, and its values as ln(1 + counts per 10,000). This reads the atlas twice."""
    totals = np.zeros(cells.matrix.shape[0])
    for rows, _, block in _iterate_sparse_blocks(cells, "Counting each cell's RNA"):
        totals[rows] += block.sum(axis=1)
    for rows, genes, block in _iterate_sparse_blocks(cells, description):
        yield rows, genes, (sparse.diags_array(_COUNTS_PER_CELL / np.maximum(totals[rows], 1)) @ block).log1p()


def compute_log_moments(cells: Cells, groups: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum ln(1 + counts per 10,000), and its square, over each group's cells; both are (n_groups, n_distinct_genes).

    groups: (n_cells,), from 0, or -1 to leave a cell out. columns: (n_genes,), where each gene goes in the result.
    """
    kept = np.flatnonzero(groups >= 0)
    members = sparse.csc_array((np.ones(len(kept)), (groups[kept], kept)), shape=(groups.max() + 1, len(groups)))
    moments = np.zeros((2, members.shape[0], len(columns)))
    for rows, genes, logs in iterate_log_blocks(cells, "Summing cells by state"):
        for power, moment in enumerate(moments, start=1):
            moment[:, genes] += (members[:, rows] @ logs.power(power)).toarray()
    merged = np.zeros((2, members.shape[0], columns.max() + 1))
    np.add.at(merged.T, columns, moments.T)
    return merged[0], merged[1]


def _iterate_sparse_blocks(cells: Cells, description: str) -> Iterator[tuple[slice, slice, sparse.sparray]]:
    n_cells, n_genes = cells.matrix.shape
    for block in cells.iterate_blocks(description):
        lines, n_lines = slice(block.start, block.start + len(block.indptr) - 1), len(block.indptr) - 1
        arrays = block.data.astype(float), block.indices, block.indptr
        if block.by_row:
            yield lines, slice(None), sparse.csr_array(arrays, shape=(n_lines, n_genes))
        else:
            yield slice(None), lines, sparse.csc_array(arrays, shape=(n_cells, n_lines))


def sample_cells_by_type(types: np.ndarray, max_per_type: int, rng: np.random.Generator) -> np.ndarray:
    """Return the ascending indices of at most `max_per_type` random cells of each type. Type -1 is left out."""
    order = rng.permutation(np.flatnonzero(types >= 0))
    return np.sort(np.concatenate([order[types[order] == k][:max_per_type] for k in np.unique(types[order])]))


def read_rows(cells: Cells, rows: np.ndarray, genes: np.ndarray) -> sparse.csr_array:
    """Read the counts of some cells in one pass, as (len(rows), n_genes).

    rows: distinct indices of cells. genes: (n_columns,), the gene that each column adds to, or -1 to leave it out.
    """
    new_rows = np.full(cells.matrix.shape[0], -1, dtype=np.int32)
    new_rows[rows] = np.arange(len(rows))
    genes = genes.astype(np.int32)
    parts = []
    for block in cells.iterate_blocks("Drawing single cells"):
        line_map, index_map = (new_rows, genes) if block.by_row else (genes, new_rows)
        lengths = np.diff(block.indptr)
        lines = line_map[block.start : block.start + len(lengths)]
        entries = np.flatnonzero(np.repeat(lines >= 0, lengths))
        entries = entries[(block.data[entries] != 0) & (index_map[block.indices[entries]] >= 0)]
        pair = lines[np.searchsorted(block.indptr, entries, side="right") - 1], index_map[block.indices[entries]]
        parts.append((block.data[entries].astype(np.float32), *(pair if block.by_row else pair[::-1])))
    values, row, column = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((values, (row, column)), shape=(len(rows), genes.max() + 1))
