"""First and second moments of an atlas's counts by cell type, accumulated block by block."""

import logging
import re
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from cellchoir.identifiers.columns import normalize_column_name
from cellchoir.io.single_cell.atlas import Cells
from cellchoir.io.single_cell.matrix import Block
from cellchoir.stats.compiled import compile_kernel

logger = logging.getLogger(__name__)

# The library sizes that scanpy, Seurat, scater, decoupler and CELLxGENE record before genes are selected.
_TOTAL_COLUMN = re.compile(r"(total|n|psbulk)?(counts?|umis?)(rna)?|(raw)?sum|lib(rary)?size")
# The selection flags of scanpy (highly_variable), Seurat (vst.variable, vf_vst_counts_variable) and scran users (hvg).
_SELECTION_COLUMN = re.compile(r"(is)?(hvgs?|highlyvariable(genes?|features?)?)|(vf\w+|vst|mvp|sct|is)variable")
_MAX_SUBSET_GENES = 10_000
_MAX_SUBSET_SHARE = 0.8
_MIN_TOTAL_CORRELATION = 0.3


class Moments(NamedTuple):
    """Types x genes. With x the count of a gene in a row, and t that row's total: the sums of x, x^2 and x t."""

    sums: np.ndarray
    squares: np.ndarray
    products: np.ndarray


class MomentAccumulator:
    """Accumulates `moments`, each row's total, and `value_counts`: how many counts are non-zero, and how many are 1.

    row_types: (n_rows,), each row's type from 0, or -1 to exclude it. gene_indices: (n_columns,), each column's gene.
    totals: (n_rows,), or None to take them from the blocks, which must then be rows.
    `has_full_totals` says whether the totals cover all measured genes, or is None if the atlas does not show it.
    """

    def __init__(
        self, row_types: np.ndarray, type_count: int, gene_indices: np.ndarray, totals: np.ndarray | None
    ) -> None:
        self._row_types, self._gene_indices = row_types.astype(np.int32), gene_indices.astype(np.uint32)
        self._has_totals = totals is not None
        self._values = np.zeros((type_count, gene_indices.max() + 1, len(Moments._fields)))
        self.totals = np.zeros(len(row_types)) if totals is None else totals
        self.value_counts = np.zeros(2, dtype=np.int64)
        self.has_full_totals: bool | None = None

    @classmethod
    def for_atlas(cls, cells: Cells, row_types: np.ndarray, type_count: int, gene_indices: np.ndarray) -> Self:
        """Find the rows' totals first if the matrix is stored by gene, or may hold only a subset of the genes."""
        names = [name for name in cells.obs if _TOTAL_COLUMN.fullmatch(normalize_column_name(name))]
        totals, recorded, is_selection = None, None, _has_only_selected_genes(cells.var)
        if len(cells.var) > _MAX_SUBSET_GENES:
            names, is_selection = [], False
        if names or not cells.matrix.by_row:
            totals = np.zeros(len(row_types))
            for block in cells.iterate_blocks("Counting each cell's RNA"):
                _add_row_totals(totals, block)
            recorded = _find_recorded_totals(cells, names, totals, 0.999 if is_selection else _MAX_SUBSET_SHARE)
        accumulator = cls(row_types, type_count, gene_indices, totals if recorded is None else recorded)
        if is_selection or recorded is not None:
            accumulator.has_full_totals = recorded is not None
            logger.warning(
                "%s holds only a subset of the genes that were measured. A selection of highly variable genes biases "
                "the estimated fractions, so give the counts of all genes if you have them.",
                cells.name,
            )
        return accumulator

    @property
    def moments(self) -> Moments:
        """The moments of the blocks added so far."""
        return Moments(*np.ascontiguousarray(np.moveaxis(self._values, 2, 0)))

    def add_block(self, block: Block) -> None:
        """Add the counts of one block."""
        if not self._has_totals:
            _add_row_totals(self.totals, block)
        _add_moments(self._values, self.totals, self._row_types, self._gene_indices, block)
        detected_count = np.count_nonzero(block.data > 0)
        # Ambient correction leaves a count of 1 at 1 or slightly below.
        self.value_counts += detected_count, detected_count - np.count_nonzero(block.data > 1)

    def add_atlas(self, cells: Cells) -> None:
        """Add every block of an atlas."""
        for block in cells.iterate_blocks("Building the reference"):
            self.add_block(block)


def _has_only_selected_genes(var: pd.DataFrame) -> bool:
    """Whether a column of `var` flags every gene as highly variable."""
    return any(
        column.isin([True, 1, "True", "TRUE"]).all()
        for name, column in var.items()
        if _SELECTION_COLUMN.fullmatch(normalize_column_name(name))
    )


def _find_recorded_totals(cells: Cells, names: list[str], totals: np.ndarray, max_share: float) -> np.ndarray | None:
    """Return the column of `names` with the totals over all genes, if the matrix's `totals` are under `max_share`."""
    for name in names:
        if cells.obs[name].dtype.kind not in "iuf":
            continue
        recorded = cells.obs[name].to_numpy(dtype=float, na_value=np.nan)
        is_subset = (recorded >= 0.999 * totals).all() and totals.sum() < max_share * recorded.sum()
        is_varying = is_subset and min(np.ptp(recorded), np.ptp(totals)) > 0
        if is_varying and np.corrcoef(np.log1p(recorded), np.log1p(totals))[0, 1] > _MIN_TOTAL_CORRELATION:
            return np.array(recorded)
    return None


@compile_kernel(fastmath=True)
def _add_row_totals(totals: np.ndarray, block: Block) -> None:
    data, indices, indptr, start, by_row = block
    if not by_row:
        for entry in range(len(data)):
            totals[indices[entry]] += data[entry]
        return
    for line in range(len(indptr) - 1):
        values, total = data[indptr[line] : indptr[line + 1]], 0.0
        for entry in range(len(values)):
            total += values[entry]
        totals[start + line] = total


@compile_kernel()
def _add_moments(moments: np.ndarray, totals: np.ndarray, types: np.ndarray, genes: np.ndarray, block: Block) -> None:
    data, indices, indptr, start, by_row = block
    for line in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[line]), np.uint64(indptr[line + 1])):
            index, own = np.uint64(indices[entry]), np.uint64(start + line)
            row, column = (own, index) if by_row else (index, own)
            if types[row] >= 0:
                cell_type, gene, count = np.uint64(types[row]), genes[column], np.float64(data[entry])
                moments[cell_type, gene, 0] += count
                moments[cell_type, gene, 1] += count * count
                moments[cell_type, gene, 2] += count * totals[row]
