"""A cells x genes matrix, on disk or in memory, read in blocks of bounded size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, Self

import h5py
import numpy as np
import zarr
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

_BLOCK_VALUES, _MAX_BLOCK_VALUES = 1 << 21, 1 << 25
_SAMPLE_SLICES, _SAMPLE_SLICE_SIZE = 8, 20_000
_SAMPLE_ROWS, _SAMPLE_BLOCK_VALUES = 200, 100_000
_MIN_NONZERO_CHUNK = 1_000


class Block(NamedTuple):
    """Consecutive lines, which are rows (cells) or columns (genes), in compressed form; `start` is the first one.

    A row comes whole, in one block. A column may come in pieces.
    """

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    start: int
    by_row: bool


class Matrix(Protocol):
    """A cells x genes matrix in any storage format. Its lines are rows if `by_row`, and columns otherwise."""

    shape: tuple[int, int]
    by_row: bool
    n_values: int

    def sample_values(self) -> np.ndarray:
        """Read a few of the stored values."""

    def split_lines(self, n_values: int) -> list[range]:
        """Divide the lines into ranges of about `n_values` values that can be read independently."""

    def iterate_blocks(self, size: int | None, lines: range | None = None) -> Iterator[Block]:
        """Yield one such range, or the whole matrix, in blocks of about `size` values if the storage allows."""


@dataclass
class CountMatrix:
    """A `Matrix` backed by sliceable arrays, in memory or on disk. A dense one has no `indices`."""

    shape: tuple[int, int]
    data: Any
    indices: Any = None
    indptr: Any = None
    by_row: bool = True
    n_values: int = field(init=False)

    def __post_init__(self) -> None:
        self.n_values = math.prod(self.data.shape)

    @classmethod
    def from_element(cls, matrix: Any) -> Self:
        """Wrap an element of an HDF5 file, a Zarr store or an AnnData, without reading it."""
        if isinstance(matrix, CSRDataset | CSCDataset):
            matrix = matrix.group
        if sparse.issparse(matrix):
            return cls(matrix.shape, matrix.data, matrix.indices, matrix.indptr, matrix.format == "csr")
        if not isinstance(matrix, h5py.Group | zarr.Group):
            n_cells, n_genes = matrix.shape
            if isinstance(matrix, zarr.Array) and math.prod(matrix.shards or matrix.chunks) >= _MIN_NONZERO_CHUNK:
                matrix = matrix.with_config({"read_missing_chunks": False})
            return cls((n_cells, n_genes), matrix)
        attrs: dict[str, Any] = dict(matrix.attrs)
        n_cells, n_genes = map(int, attrs["shape"] if "shape" in attrs else attrs["h5sparse_shape"])
        by_row = "csr" in str(attrs.get("encoding-type", attrs.get("h5sparse_format")))
        arrays: list[Any] = [matrix[name] for name in ("data", "indices", "indptr")]
        if isinstance(matrix, zarr.Group) and arrays[0].size > max(n_cells, n_genes):
            # Zarr reads a missing chunk as zeros, and a sparse matrix almost never has an all-zero chunk.
            arrays[:2] = (array.with_config({"read_missing_chunks": False}) for array in arrays[:2])
        return cls((n_cells, n_genes), arrays[0], arrays[1], arrays[2], by_row)

    def sample_values(self) -> np.ndarray:
        """Read a few evenly spaced slices of the stored values."""
        length = self.data.shape[0]
        size = _SAMPLE_SLICE_SIZE if self.indices is not None else 1 + _SAMPLE_SLICE_SIZE // max(self.shape[1], 1)
        starts = np.unique(np.linspace(0, max(length - size, 0), _SAMPLE_SLICES).astype(int)).tolist()
        return np.concatenate([_convert_to_native_dtype(self.data[start : start + size]).ravel() for start in starts])

    def split_lines(self, n_values: int) -> list[range]:
        """Divide the lines into ranges of about `n_values` values."""
        indptr = self._read_indptr()
        return _split_lines(indptr, range(len(indptr) - 1), n_values)

    def iterate_blocks(self, size: int | None, lines: range | None = None) -> Iterator[Block]:
        """Yield some lines, or all, in the order in which they are stored."""
        indptr = self._read_indptr()
        line_ranges = _split_lines(
            indptr, range(len(indptr) - 1) if lines is None else lines, self._choose_block_size(size or _BLOCK_VALUES)
        )
        if self.indices is None:  # Dense rows are yielded as CSR rows of all genes, so one kernel handles both.
            dense_indices = np.tile(np.arange(self.shape[1], dtype=np.int32), max(map(len, line_ranges)))
        for line_range in line_ranges:
            pointers = indptr[line_range.start : line_range.stop + 1]
            if self.indices is None:
                data = _convert_to_native_dtype(self.data[line_range.start : line_range.stop]).ravel()
                indices = dense_indices[: data.size]
            else:
                values = slice(int(pointers[0]), int(pointers[-1]))
                data, indices = _convert_to_native_dtype(self.data[values]), self._read_indices(values)
            yield Block(data, indices, pointers - pointers[0], line_range.start, self.by_row)

    def _choose_block_size(self, size: int) -> int:
        chunk = (getattr(self.data, "chunks", None) or [1])[0]
        if self.indices is None:  # Whole chunks, so that none is decompressed twice.
            chunk *= self.shape[1]
            return int(min(-(-size // chunk) * chunk, _MAX_BLOCK_VALUES))
        if isinstance(self.data, zarr.Array) or getattr(self.data, "compression", None):
            size = max(size, 32 * chunk)  # The chunk at a block's edge is decompressed twice, so a block spans many.
        return int(min(size, _MAX_BLOCK_VALUES))

    def _read_indptr(self) -> np.ndarray:
        n_lines = self.shape[0 if self.by_row else 1]
        if self.indices is None:
            return np.arange(n_lines + 1) * self.shape[1]
        indptr = np.asarray(self.indptr[: n_lines + 2], dtype=np.int64)
        if len(indptr) != n_lines + 1 or indptr[0] != 0 or (np.diff(indptr) < 0).any():
            raise OSError("indptr of the sparse matrix is not increasing from 0")
        if not indptr[-1] == self.data.shape[0] == self.indices.shape[0]:
            raise OSError("the lengths of data and indices of the sparse matrix do not match indptr")
        return indptr

    def _read_indices(self, values: slice) -> np.ndarray:
        indices = _convert_to_native_dtype(self.indices[values])
        if indices.dtype not in (np.int32, np.int64):
            indices = indices.astype(np.int64)
        # Compiled kernels do not check bounds. Viewed as unsigned, a negative index exceeds the bound too.
        if indices.view(f"u{indices.itemsize}").max(initial=0) >= self.shape[1 if self.by_row else 0]:
            raise OSError("an index of the sparse matrix is out of bounds")
        return indices


def _split_lines(indptr: np.ndarray, lines: range, n_values: int) -> list[range]:
    targets = np.arange(indptr[lines.start] + n_values, indptr[lines.stop], n_values)
    edges = sorted({lines.start, *np.searchsorted(indptr, targets).tolist(), lines.stop})
    return [range(start, stop) for start, stop in pairwise(edges)]


def _convert_to_native_dtype(values: Any) -> np.ndarray:
    """Convert `values` to a dtype that compiled kernels accept."""
    array = np.asarray(values)
    if array.dtype.kind not in "iuf" or (array.dtype.kind == "f" and array.itemsize not in (4, 8)):
        return array.astype(np.float64)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def sample_rows(matrix: Matrix) -> tuple[np.ndarray, sparse.csr_array]:
    """Read a few hundred rows from evenly spaced blocks, and return their indices and values.

    Of a large matrix that is stored by column, the rows hold only the columns of those blocks.
    """
    size = _SAMPLE_BLOCK_VALUES * (1 if matrix.by_row else _SAMPLE_SLICES)
    line_ranges = matrix.split_lines(size)
    selected = np.unique(np.linspace(0, len(line_ranges) - 1, _SAMPLE_SLICES).astype(int))
    blocks = [next(matrix.iterate_blocks(size, line_ranges[index])) for index in selected]
    entries = []
    for data, indices, indptr, start, by_row in blocks:
        lines = np.repeat(np.arange(start, start + len(indptr) - 1), np.diff(indptr))
        entries.append((data, lines, indices) if by_row else (data, indices, lines))
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    present = np.flatnonzero(np.bincount(rows))
    kept = present[:: max(1, len(present) // _SAMPLE_ROWS)]
    is_kept = np.isin(rows, kept)
    coordinates = np.searchsorted(kept, rows[is_kept]), columns[is_kept]
    return kept, sparse.csr_array((values[is_kept], coordinates), shape=(len(kept), matrix.shape[1]))
