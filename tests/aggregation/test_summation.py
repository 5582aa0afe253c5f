from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import cellchoir as cc
from cellchoir.aggregation import compressed_rows, export, summation
from cellchoir.aggregation.compressed_rows import CompressedRows, RowBuilder
from cellchoir.aggregation.pseudobulk import read_profiles
from cellchoir.io.single_cell.atlas import open_atlas
from cellchoir.progress import attach_listener


def compress(values):
    builder, order = RowBuilder(*values.shape), np.arange(len(values))[::-1].copy()
    builder.set_rows(order, values[order].astype(float))
    return builder.build()


def sum_in_passes(sources, groups, **options):
    steps = []

    def record_step(name, total):
        steps.append(name)
        return nullcontext(lambda _: None)

    with open_atlas(sources) as cells, attach_listener(record_step):
        return summation.sum_by_group(cells, groups, groups.max() + 1, **options).to_dense(), len(steps)


@pytest.mark.parametrize("storages", [[sparse.csr_array], [sparse.csc_array], [sparse.csc_array, np.asarray]])
@pytest.mark.parametrize("accumulator_count", [1, 3, 8])
def test_sums_do_not_depend_on_the_number_of_accumulators(storages, accumulator_count, monkeypatch):
    monkeypatch.setattr(summation, "_BLOCK_VALUES", 50)
    monkeypatch.setattr(summation, "_MAX_ACCUMULATOR_BYTES", 8 * 30 * accumulator_count)
    counts, groups = np.random.default_rng(0).poisson(np.tile([0.05, 3], 15), (60, 30)), np.arange(60) % 9 - 1
    sources = [AnnData(storage(part)) for storage, part in zip(storages, np.split(counts, len(storages)), strict=True)]
    totals = []
    sums, pass_count = sum_in_passes(sources, groups, power=2, on_block=lambda block: totals.append(block.data.sum()))
    np.testing.assert_array_equal(sums, np.equal.outer(np.arange(8), groups) @ counts**2)
    assert pass_count == -(-8 // accumulator_count)
    assert sum(totals) == counts.sum()


def test_an_atlas_ordered_by_sample_takes_one_pass_with_few_accumulators(monkeypatch):
    monkeypatch.setattr(summation, "_BLOCK_VALUES", 50)
    monkeypatch.setattr(summation, "_MAX_ACCUMULATOR_BYTES", 8 * 30 * 6)
    counts, groups = np.random.default_rng(0).poisson(1, (300, 30)), np.arange(300) // 10 * 3 + np.arange(300) % 3
    sums, pass_count = sum_in_passes(AnnData(sparse.csr_array(counts)), groups)
    np.testing.assert_array_equal(sums, np.equal.outer(np.arange(90), groups) @ counts)
    assert pass_count == 1


@given(st.integers(0, 1000), st.sampled_from([1, 63, 64, 65, 200]), st.sampled_from([3, 200, 2**20, 2**45]))
def test_compressed_rows_equal_the_dense_matrix(seed, column_count, maximum):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, maximum, (7, column_count)) * (rng.random((7, column_count)) < rng.random((7, 1)))
    rows, groups = compress(values), np.array([2, 0, -1, 2, 1, 1, 0])
    columns = rng.integers(0, column_count, 5)
    np.testing.assert_array_equal(rows.to_dense(dtype=rows.integer_dtype), values)
    np.testing.assert_array_equal(rows.select_rows(groups == 1).to_dense(columns), values[groups == 1][:, columns])
    sums = np.equal.outer(np.arange(3), groups) @ values
    np.testing.assert_array_equal(rows.merge_rows(groups, 3).to_dense(), sums)
    np.testing.assert_array_equal(CompressedRows.concatenate([rows, rows]).to_dense(), np.vstack([values, values]))
    targets = np.append(2, rng.integers(-1, 3, column_count - 1))
    mapped, expected = rows.map_columns(targets), values @ np.equal.outer(targets, np.arange(3))
    np.testing.assert_array_equal(mapped.to_dense(), expected)
    np.testing.assert_array_equal(mapped.totals, expected.sum(axis=1))
    np.testing.assert_array_equal(mapped.find_nonzero_by_group(np.arange(7), 7), expected > 0)


def test_fractional_values_are_kept_to_six_decimals_and_rounded_on_request():
    values = np.random.default_rng(0).gamma(0.5, 10, (4, 100))
    np.testing.assert_allclose(compress(values).to_dense(), values, atol=1e-6)
    np.testing.assert_array_equal(compress(values).to_dense(dtype=np.int32), np.rint(values))


def test_small_counts_take_one_byte_each():
    values = np.random.default_rng(0).poisson(0.5, (20, 640))
    rows = compress(values)
    assert rows.stream.nbytes + rows.masks.nbytes == np.count_nonzero(values) + values.size // 8


def test_a_large_result_is_sparse_in_memory_and_on_disk(tiny_atlas, monkeypatch, tmp_path):
    expected = cc.pseudobulk(tiny_atlas, sample="sample", cell_type="type").to_df()
    monkeypatch.setattr(export, "_MAX_DENSE_SUMS", 10)
    monkeypatch.setattr(compressed_rows, "_BATCH_VALUES", 150)
    profiles = read_profiles(tiny_atlas, sample="sample", cell_type="type")
    export.convert_to_anndata(profiles, load_counts=False).write_h5ad(tmp_path / "a.h5ad")
    export.write_counts(profiles.counts, tmp_path / "a.h5ad")
    for result in (export.convert_to_anndata(profiles), read_h5ad(tmp_path / "a.h5ad")):
        assert result.X.format == "csr"
        pd.testing.assert_frame_equal(result.to_df(), expected, check_dtype=False, check_index_type=False)
