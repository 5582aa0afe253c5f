"""Sum an atlas's rows by group, in bounded memory.

A group has a dense accumulator only between its first and its last row, and is then compressed. An atlas that is
ordered by sample, or has few groups, therefore takes one pass. Groups that find no free accumulator take further ones.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cellchoir.aggregation.compressed_rows import CompressedRows, RowBuilder
from cellchoir.io.single_cell.atlas import Cells
from cellchoir.io.single_cell.files import FilePart
from cellchoir.io.single_cell.matrix import Block
from cellchoir.progress import track_step
from cellchoir.stats.compiled import compile_kernel

type BlockCallback = Callable[[Block], None]

STEP = "Summing cells"
_BLOCK_VALUES = 1 << 19  # Small enough to stay in the L3 cache between the read and the sum.
_MAX_ACCUMULATOR_BYTES = 1 << 30


def sum_by_group(
    cells: Cells, groups: np.ndarray, group_count: int, *, power: int = 1, on_block: BlockCallback | None = None
) -> CompressedRows:
    """Sum the counts, raised to `power`, over the rows of each group, as (group_count, n_columns).

    groups: (n_rows,), each row's group from 0, or -1 to exclude it.
    on_block: called once with every block of the atlas, so that other statistics need no pass of their own.
    """
    summation = GroupSummation(groups, group_count, cells.matrix.shape[1], power)
    return summation.run(cells.matrix.parts, on_block=on_block)


class GroupSummation:
    """The state of one summation: a pool of dense accumulators, and the group that each one holds."""

    def __init__(self, groups: np.ndarray, group_count: int, column_count: int, power: int = 1) -> None:
        capacity = min(group_count, max(1, _MAX_ACCUMULATOR_BYTES // (8 * column_count)))
        self._groups, self._power = groups, power
        self._builder = RowBuilder(group_count, column_count)
        self._accumulators = np.zeros((capacity, column_count))
        self._free_slots = list(range(capacity))[::-1]  # A stack, so that unused accumulators are never paged in.
        # These arrays have a last element for group -1. A CSC column reads slots at random, so they are narrow.
        self._slots = np.full(group_count + 1, -1, dtype=np.min_scalar_type(-capacity - 1))
        self._last_rows = np.full(group_count + 1, -1)
        np.maximum.at(self._last_rows, groups, np.arange(len(groups)))
        self._last_rows[-1] = -1
        self._is_waiting = self._last_rows >= 0
        self._is_deferred = np.zeros(group_count + 1, dtype=bool)
        self._row_slots = np.full(len(groups), -1, dtype=self._slots.dtype)

    def run(
        self, parts: Sequence[FilePart], *, lines: range | None = None, on_block: BlockCallback | None = None
    ) -> CompressedRows:
        """Read `lines` of the `parts`, or all lines, as many times as the groups need."""
        is_first_pass = True
        while is_first_pass or self._is_waiting.any():
            needed = [part for part in parts if is_first_pass or self._is_waiting[self._groups[part.rows]].any()]
            with track_step(STEP, total=sum(part.counts.n_values for part in needed)) as advance:
                for part in needed:
                    blocks = part.iterate_blocks(_BLOCK_VALUES, by_row=part.counts.by_row, lines=lines)
                    self._add_part(part, blocks, on_block if is_first_pass else None, advance)
            self._is_waiting, self._is_deferred, is_first_pass = self._is_deferred, self._is_waiting, False
        return self._builder.build()

    def _add_part(
        self, part: FilePart, blocks: Iterator[Block], on_block: BlockCallback | None, advance: Callable[[float], None]
    ) -> None:
        def add_block(block: Block) -> int:
            if on_block is not None:
                on_block(block)
            if self._power != 1:
                block = block._replace(data=block.data.astype(np.float64) ** self._power)
            rows = slice(block.start, block.start + len(block.indptr) - 1)
            active = self._acquire_slots(rows) if block.by_row else None
            _accumulate_sums(self._accumulators, self._row_slots, block)
            if active is not None:
                self._release_slots(active, rows.stop)
            return block.data.size

        # A column holds values of all rows of its file, so their groups stay active until the file ends.
        active = None if part.counts.by_row else self._acquire_slots(part.rows)
        with ThreadPoolExecutor(1) as executor:  # One block is added while the next is read.
            for size in executor.map(add_block, blocks, buffersize=2):
                advance(size)
        if active is not None:
            self._release_slots(active, part.rows.stop)

    def _acquire_slots(self, rows: slice) -> np.ndarray:
        """Give an accumulator to each group that starts in `rows`, or defer it. Return the groups that have one."""
        groups = np.unique(self._groups[rows])
        starting = groups[self._is_waiting[groups]]
        count = min(len(starting), len(self._free_slots))
        self._slots[starting[:count]] = [self._free_slots.pop() for _ in range(count)]
        self._is_waiting[starting], self._is_deferred[starting[count:]] = False, True
        self._row_slots[rows] = self._slots[self._groups[rows]]
        return np.asarray(groups[self._slots[groups] >= 0])

    def _release_slots(self, groups: np.ndarray, next_row: int) -> None:
        """Compress those of `groups` that end before `next_row`."""
        complete = groups[self._last_rows[groups] < next_row]
        slots = self._slots[complete].astype(np.int64)
        self._builder.set_rows(complete, self._accumulators, slots)
        self._free_slots += slots.tolist()
        self._slots[complete] = -1


@compile_kernel()
def _accumulate_sums(sums: np.ndarray, row_slots: np.ndarray, block: Block) -> None:
    data, indices, indptr, start, by_row = block
    column = np.zeros(0 if by_row else len(sums) + 1)
    for line in range(len(indptr) - 1):
        values, line_indices = data[indptr[line] : indptr[line + 1]], indices[indptr[line] : indptr[line + 1]]
        if not by_row and len(values) > len(sums):
            # A column of `sums` is strided, so a long one is accumulated in a buffer. Index 0 takes slot -1.
            for entry in range(len(values)):
                column[np.uint64(row_slots[np.uint64(line_indices[entry])] + 1)] += values[entry]
            for slot in range(len(sums)):
                if column[slot + 1]:
                    sums[slot, start + line] += column[slot + 1]
            column[:] = 0
        elif not by_row:
            for entry in range(len(values)):
                slot = row_slots[np.uint64(line_indices[entry])]
                if slot >= 0:
                    sums[slot, start + line] += values[entry]
        elif row_slots[start + line] >= 0:
            row = sums[row_slots[start + line]]
            for entry in range(len(values)):
                # Unsigned, so that no test for a negative index is compiled.
                row[np.uint64(line_indices[entry])] += values[entry]
