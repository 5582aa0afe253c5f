"""Profiles as an AnnData, in memory or on disk: dense if they are few, and CSR otherwise."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from anndata.io import sparse_dataset, write_elem
from numpy.typing import DTypeLike
from scipy import sparse

from cellchoir.aggregation.compressed_rows import CompressedRows
from cellchoir.aggregation.profiles import Profiles
from cellchoir.results.pseudobulk import Pseudobulk
from cellchoir.stats.compiled import compile_kernel

_MAX_DENSE_SUMS = 125_000_000  # 1 GB.


def convert_to_anndata(profiles: Profiles, *, load_counts: bool = True) -> Pseudobulk:
    """Return the result of `pseudobulk`. Without `load_counts` it has no `X`, which `write_counts` can add on disk."""
    obs = profiles.obs.astype(
        {"sample": pd.CategoricalDtype(profiles.samples.index.rename(None)), "cell_type": "category"}
    )
    # The labels are stored under the standard names and under the user's, so that either opens the profiles again.
    obs = obs.assign(
        **{profiles.settings[name]: obs[name] for name in ("sample", "cell_type") if profiles.settings[name] not in obs}
    )
    metadata = profiles.samples.drop(columns=obs.columns, errors="ignore")
    obs = obs.join(metadata.loc[profiles.obs["sample"]].reset_index(drop=True))
    names = profiles.obs["sample"] + "|" + profiles.obs["cell_type"]
    obs.index = pd.Index(names if names.is_unique else names + "|" + obs.index.astype("str"))
    result = Pseudobulk(
        _load_counts(profiles.counts) if load_counts else None,
        obs,
        profiles.genes,
        uns={"settings": profiles.settings, "dropped": profiles.dropped},
    )
    if not profiles.measured_genes.is_complete:
        measured = {name: profiles.get_measured_genes(name) for name in obs["cell_type"].cat.categories}
        result.varm["measured"] = pd.DataFrame(measured, profiles.genes.index)
    return result


def write_counts(counts: CompressedRows, path: Path) -> None:
    """Add `X` to an .h5ad file. A large matrix is written a few rows at a time."""
    with h5py.File(path, "r+") as file:
        file.pop("X", None)
        if _is_small(counts):
            write_elem(file, "X", _load_counts(counts))
            return
        empty = sparse.csr_array((0, counts.column_count), dtype=_get_sparse_dtype(counts))
        write_elem(file, "X", empty, dataset_kwargs={"indptr_dtype": np.int64, "chunks": (1 << 16,)})
        matrix = sparse_dataset(file["X"], should_cache_indptr=False)
        for batch in _iterate_sparse_batches(counts):
            matrix.append(batch)


def _is_small(counts: CompressedRows) -> bool:
    return len(counts) * counts.column_count <= _MAX_DENSE_SUMS


def _get_sparse_dtype(counts: CompressedRows) -> DTypeLike:
    return counts.integer_dtype if counts.is_integer else np.float32


def _iterate_sparse_batches(counts: CompressedRows) -> Iterator[sparse.csr_array]:
    dtype = _get_sparse_dtype(counts)
    for batch in counts.iterate_batches():
        yield sparse.csr_array(_extract_nonzero(batch.to_dense(dtype=dtype)), shape=(len(batch), batch.column_count))


@compile_kernel()
def _extract_nonzero(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the CSR arrays of `values`. SciPy's conversion goes through COO and is much slower."""
    data, indices = np.empty(values.size, values.dtype), np.empty(values.size, np.int32)
    indptr, count = np.zeros(len(values) + 1, np.int32), np.uint64(0)
    for row in range(len(values)):
        for column in range(values.shape[1]):
            data[count], indices[count] = values[row, column], column
            count += np.uint64(values[row, column] != 0)
        indptr[row + 1] = count
    return data[:count], indices[:count], indptr


def _load_counts(counts: CompressedRows) -> np.ndarray | sparse.csr_array:
    if _is_small(counts):
        return counts.to_dense(dtype=np.int64 if counts.is_integer else np.float64)
    # Stacking the batches would hold every value twice.
    size, pointers = counts.max_nonzero_count, [np.zeros(1, dtype=np.int64)]
    index_dtype = sparse.get_index_dtype(maxval=size)
    data, indices = np.empty(size, _get_sparse_dtype(counts)), np.empty(size, index_dtype)
    for batch in _iterate_sparse_batches(counts):
        values = slice(pointers[-1][-1], pointers[-1][-1] + batch.nnz)
        data[values], indices[values] = batch.data, batch.indices
        pointers.append(values.start + batch.indptr[1:].astype(np.int64))
    indptr = np.concatenate(pointers).astype(index_dtype)
    return sparse.csr_array((data[: indptr[-1]], indices[: indptr[-1]], indptr), (len(counts), counts.column_count))
