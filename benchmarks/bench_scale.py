"""How `pseudobulk` grows from 200,000 to 2 million cells, and how its pass compares with only reading the matrix."""

import tempfile
from functools import partial
from pathlib import Path

import h5py

from benchmarks.bench_pseudobulk import time_pseudobulk
from benchmarks.large_atlas import write_atlas
from benchmarks.measure import format_verdict, time_call
from cellchoir.aggregation.pseudobulk import group_rows, read_profile_labels
from cellchoir.aggregation.summation import sum_by_group
from cellchoir.io.single_cell.atlas import open_atlas

DEPTH = 200  # About 200 non-zeros a cell, which keeps the largest file near 3 GB.
BLOCK_VALUES = 1 << 18


def read_whole(path):
    with h5py.File(path) as file:
        for array in file["X"].values():
            array[:]


def read_in_blocks(path):
    with h5py.File(path, rdcc_nbytes=0) as file:
        for array in file["X"].values():
            size = BLOCK_VALUES // array.chunks[0] * array.chunks[0] if array.chunks else BLOCK_VALUES
            for start in range(0, array.size, size):
                array[start : start + size]


def compare_with_read(work, path):
    with open_atlas(path) as cells:
        samples, cell_types = read_profile_labels(cells, sample="sample", cell_type="cell_type")
        groups, profiles = group_rows(cells, {"sample": samples, "cell_type": cell_types})
        seconds, _ = time_call(partial(sum_by_group, cells, groups, len(profiles)), repeats=3)
    whole, blocks = (time_call(partial(read, path), repeats=3)[0] for read in (read_whole, read_in_blocks))
    print(
        f"{work}, {cells.matrix.n_values:.1e} non-zeros: summed in {seconds:.3g} s, read into memory in {whole:.3g} s, "
        f"{seconds / whole:.2f}x (target at most 1.5x: {format_verdict(seconds <= 1.5 * whole)}); "
        f"read in blocks and discarded in {blocks:.3g} s, {seconds / blocks:.2f}x",
        flush=True,
    )


def run():
    with tempfile.TemporaryDirectory() as name:
        path, out = Path(name, "atlas.h5ad"), Path(name, "out")
        for layout, by_row in (("rows", True), ("columns", False)):
            measured = []
            for n_cells in (200_000, 2_000_000):
                write_atlas(path, n_cells, depth=DEPTH, by_row=by_row)
                measured.append(time_pseudobulk(path, out))
            (small, _), (large, memory) = measured
            print(
                f"{layout}: 200,000 cells {small:.3g} s, 2 million {large:.3g} s, {large / small:.1f}x "
                f"(target at most 11x: {format_verdict(large <= 11 * small)}), "
                f"{memory:.2f} GB (target under 1.5 GB: {format_verdict(memory < 1.5)})",
                flush=True,
            )
            compare_with_read(layout, path)
            write_atlas(path, 200_000, depth=DEPTH, by_row=by_row, compression="gzip")
            compare_with_read(f"{layout}, gzip", path)
