"""A matrix of non-negative sums in about one byte per non-zero value, decompressed some rows at a time.

A row is a bit mask of its non-zero columns, and those values as variable-length integers (LEB128). A row of fractional
values is multiplied by a power of two first. Whole numbers below 2^53 are stored exactly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numba.cpython.unsafe import numbers
from numpy.typing import DTypeLike

from cellchoir.stats.compiled import compile_kernel

_BATCH_VALUES = 1 << 22
_FRACTION_SCALE = 2.0**20
_MAX_ENCODED_VALUE = 2.0**62
_MAX_VALUE_BYTES = 9
_SPARE_COLUMNS = 16
_count_trailing_zeros: Any = numbers.trailing_zeros


@dataclass(frozen=True)
class CompressedRows:
    """Row i starts at `stream[offsets[i]]`, has the mask `masks[records[i]]`, and was multiplied by `scales[i]`.

    `totals` has the sum of each row. `targets` has the column that each stored column adds to, or -1, so selecting or
    merging columns copies no values, and neither does selecting rows.
    """

    stream: np.ndarray
    masks: np.ndarray
    records: np.ndarray
    offsets: np.ndarray
    scales: np.ndarray
    totals: np.ndarray
    targets: np.ndarray
    column_count: int

    @classmethod
    def concatenate(cls, matrices: Sequence[Self]) -> Self:
        """Stack matrices with the same columns."""
        stream_starts = np.cumsum([0, *(len(matrix.stream) for matrix in matrices)])
        mask_starts = np.cumsum([0, *(len(matrix.masks) for matrix in matrices)])
        return cls(
            stream=np.concatenate([matrix.stream for matrix in matrices]),
            masks=np.concatenate([matrix.masks for matrix in matrices]),
            records=np.concatenate([matrix.records + mask_starts[index] for index, matrix in enumerate(matrices)]),
            offsets=np.concatenate([matrix.offsets + stream_starts[index] for index, matrix in enumerate(matrices)]),
            scales=np.concatenate([matrix.scales for matrix in matrices]),
            totals=np.concatenate([matrix.totals for matrix in matrices]),
            targets=matrices[0].targets,
            column_count=matrices[0].column_count,
        )

    def __len__(self) -> int:
        return len(self.records)

    @property
    def is_integer(self) -> bool:
        """Whether all values are whole numbers."""
        return bool((self.scales <= 1).all())

    @property
    def integer_dtype(self) -> type[np.signedinteger[Any]]:
        """The narrower of int32 and int64 that holds each row's total."""
        return np.int32 if self.totals.max(initial=0) < 2**31 - self.column_count else np.int64

    @property
    def max_nonzero_count(self) -> int:
        """An upper bound on the number of non-zero values."""
        return int(np.bitwise_count(self.masks).sum(axis=1, dtype=np.int64)[self.records].sum())

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """Keep `rows`, without copying their values."""
        fields = {name: getattr(self, name)[rows] for name in ("records", "offsets", "scales", "totals")}
        return replace(self, **fields)

    def map_columns(self, targets: np.ndarray) -> Self:
        """Add each column to its column in `targets`, or exclude it if that is -1."""
        result = replace(
            self, targets=np.append(targets, -1)[self.targets], column_count=int(targets.max(initial=-1)) + 1
        )
        if (targets >= 0).all():
            return result
        return replace(result, totals=result._decode_rows(np.minimum(result.targets, 0), 1, np.float64)[:, 0])

    def to_dense(self, columns: np.ndarray | None = None, dtype: DTypeLike = np.float64) -> np.ndarray:
        """Decompress `columns`, given as indices or as a mask. An integer `dtype` rounds fractional values."""
        if columns is None:
            return self._decode_rows(self.targets, self.column_count, dtype)
        indices = np.arange(self.column_count)[columns]
        if len(distinct := np.unique(indices)) < len(indices):
            return self.to_dense(distinct, dtype)[:, np.searchsorted(distinct, indices)]
        targets = np.full(self.column_count + 1, -1)
        targets[indices] = np.arange(len(indices))
        return self._decode_rows(targets[self.targets], len(indices), dtype)

    def iterate_batches(self) -> Iterator[Self]:
        """Yield consecutive rows, few enough at a time to be decompressed."""
        size = _get_batch_size(self.column_count)
        return (self.select_rows(slice(start, start + size)) for start in range(0, len(self), size))

    def sum_rows(self, groups: np.ndarray, group_count: int) -> np.ndarray:
        """Sum the rows of each group, as a dense (group_count, column_count). Rows of group -1 are excluded."""
        sums, rows = np.zeros((group_count, self.column_count + _SPARE_COLUMNS)), groups >= 0
        _add_rows(
            self.select_rows(rows)._get_arrays(self.targets, self.column_count), groups[rows].astype(np.int64), sums
        )
        return np.ascontiguousarray(sums[:, : self.column_count])

    def find_nonzero_by_group(self, groups: np.ndarray, group_count: int) -> np.ndarray:
        """Mark the columns that are non-zero in any row of each group, without decompressing the values."""
        masks = np.zeros((group_count, self.masks.shape[1]), dtype="<u8")
        for group, record in zip(groups.tolist(), self.records.tolist(), strict=True):
            masks[group] |= self.masks[record]
        stored = np.unpackbits(masks.view(np.uint8), axis=1, count=len(self.targets), bitorder="little").view(bool)
        if np.array_equal(self.targets, np.arange(self.column_count)):
            return stored
        is_nonzero = np.zeros((group_count, self.column_count + 1), dtype=bool)
        for result, row in zip(is_nonzero, stored, strict=True):
            result[self.targets[row]] = True
        return is_nonzero[:, :-1]

    def merge_rows(self, groups: np.ndarray, group_count: int) -> CompressedRows:
        """Sum the rows of each group."""
        builder, size = RowBuilder(group_count, self.column_count), _get_batch_size(self.column_count)
        for start in range(0, group_count, size):
            rows = np.arange(start, min(start + size, group_count))
            builder.set_rows(rows, self.sum_rows(np.where(groups <= rows[-1], groups - start, -1), len(rows)))
        return builder.build()

    def _decode_rows(self, targets: np.ndarray, column_count: int, dtype: DTypeLike) -> np.ndarray:
        result = np.empty((len(self), column_count), dtype=dtype)
        _decode_rows(self._get_arrays(targets, column_count), result.dtype.kind == "i" and not self.is_integer, result)
        return result

    def _get_arrays(self, targets: np.ndarray, column_count: int) -> tuple[np.ndarray, ...]:
        # Excluded columns are added to spare ones, which is faster than a branch.
        targets = np.where(targets >= 0, targets, column_count + np.arange(len(targets)) % _SPARE_COLUMNS)
        rows = map(np.ascontiguousarray, (self.records, self.offsets, self.scales))
        return self.stream, self.masks, targets.astype(np.uint32), *rows


class RowBuilder:
    """Collects the rows of a `CompressedRows` in any order. A row that is never set is zero."""

    def __init__(self, row_count: int, column_count: int) -> None:
        self._column_count = column_count
        self._stream = bytearray()
        self._masks = np.zeros((row_count, -(-column_count // 64)), dtype=np.uint64)
        self._offsets = np.zeros(row_count, dtype=np.int64)
        self._scales, self._totals = np.ones(row_count), np.zeros(row_count)
        self._buffer = np.empty(_MAX_VALUE_BYTES * column_count * _get_batch_size(column_count), dtype=np.uint8)

    def set_rows(self, rows: np.ndarray, values: np.ndarray, sources: np.ndarray | None = None) -> None:
        """Store `values[sources]`, or all of `values`, as `rows`, and overwrite them with zeros. They are float64."""
        sources = np.arange(len(rows)) if sources is None else sources
        size, outputs = _get_batch_size(self._column_count), (self._masks, self._offsets, self._scales, self._totals)
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            byte_count = _encode_rows(values, sources[start : start + size], batch, self._buffer, outputs)
            self._offsets[batch] += len(self._stream)
            self._stream += self._buffer[:byte_count].data

    def build(self) -> CompressedRows:
        """Return the matrix. No row can be set afterwards."""
        stream, records = np.frombuffer(self._stream, dtype=np.uint8), np.arange(len(self._masks))
        targets = np.arange(self._column_count)
        return CompressedRows(
            stream, self._masks, records, self._offsets, self._scales, self._totals, targets, len(targets)
        )


def _get_batch_size(column_count: int) -> int:
    return max(1, _BATCH_VALUES // max(column_count, 1))


@compile_kernel(fastmath=True)
def _summarize_row(values: np.ndarray) -> tuple[float, float]:
    """Return the total of `values`, and the power of two by which they are multiplied before rounding."""
    total = remainder = 0.0
    for column in range(len(values)):
        total += values[column]
        remainder += values[column] - np.floor(values[column])
    scale = _FRACTION_SCALE if remainder > 0 else 1.0
    while total * scale > _MAX_ENCODED_VALUE:
        scale /= 2
    return total, scale


@compile_kernel()
def _encode_rows(
    values: np.ndarray, sources: np.ndarray, rows: np.ndarray, buffer: np.ndarray, outputs: tuple[np.ndarray, ...]
) -> int:
    masks, offsets, scales, totals = outputs
    one, offset = np.uint64(1), np.uint64(0)
    for index in range(len(rows)):
        row, source = rows[index], values[sources[index]]
        total, scale = _summarize_row(source)
        offsets[row], scales[row], totals[row] = offset, scale, total
        for word_index in range(masks.shape[1]):
            segment, word = source[64 * word_index : 64 * word_index + 64], np.uint64(0)
            for bit in range(len(segment)):
                word |= np.uint64(segment[bit] != 0) << np.uint64(bit)
            masks[row, word_index] = word
            while word:
                value = np.int64(np.rint(segment[_count_trailing_zeros(word)] * scale))
                while value >= 128:
                    buffer[offset] = (value & 127) | 128
                    offset += one
                    value >>= 7
                buffer[offset] = value
                offset += one
                word &= word - one
        source[:] = 0
    return int(offset)


@compile_kernel()
def _add_row(arrays: tuple[np.ndarray, ...], row: int, sums: np.ndarray) -> None:
    stream, masks, targets, records, offsets, scales = arrays
    one, offset, unit, mask = np.uint64(1), np.uint64(offsets[row]), 1 / scales[row], masks[records[row]]
    for word_index in range(len(mask)):
        word, start = mask[word_index], np.uint64(64 * word_index)
        while word:
            value = byte = np.int64(stream[offset])
            offset += one
            shift = 7
            while byte >= 128:
                byte = np.int64(stream[offset])
                value += (byte - 1) << shift  # Subtracting 1 clears the continuation bit of the previous byte.
                offset += one
                shift += 7
            sums[targets[start + _count_trailing_zeros(word)]] += value * unit
            word &= word - one


@compile_kernel()
def _add_rows(arrays: tuple[np.ndarray, ...], groups: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(groups)):
        _add_row(arrays, row, sums[groups[row]])


@compile_kernel()
def _decode_rows(arrays: tuple[np.ndarray, ...], should_round: bool, result: np.ndarray) -> None:
    values = np.empty(result.shape[1] + _SPARE_COLUMNS)
    for row in range(len(result)):
        values[:] = 0
        _add_row(arrays, row, values)
        if should_round:
            np.rint(values, values)
        for column in range(result.shape[1]):
            result[row, column] = values[column]
