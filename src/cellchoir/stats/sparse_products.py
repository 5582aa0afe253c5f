"""The product of a large sparse matrix and sparse weights, in one pass and without a copy."""

import numpy as np
from scipy import sparse

from cellchoir.stats.compiled import compile_kernel

type CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]


def multiply_sparse(
    x: sparse.csr_array, w: sparse.csr_array, column_weights: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Write x w into the dense `out`; return the rows x `column_weights` and sum(x^2), shape (2, n_rows)."""
    return _multiply_rows(get_csr_arrays(x), get_csr_arrays(w), column_weights, out)


def get_csr_arrays(matrix: sparse.csr_array) -> CsrArrays:
    """Return the data as floats or 32-bit integers, and the indices unsigned, so that loops skip the sign check."""
    data = matrix.data if matrix.data.dtype in (np.float32, np.int32) else matrix.data.astype(np.float64, copy=False)
    return data, matrix.indices.astype(np.int32, copy=False).view(np.uint32), matrix.indptr.astype(np.uint64)


@compile_kernel()
def _multiply_rows(x: CsrArrays, w: CsrArrays, column_weights: np.ndarray, out: np.ndarray) -> np.ndarray:
    (data, indices, indptr), (weights, columns, starts) = x, w
    sums, products = np.empty((2, len(out))), np.empty(out.shape[1])
    for row in range(len(out)):
        total = square_total = 0.0
        products.fill(0)
        for entry in range(indptr[row], indptr[row + 1]):
            index, value = indices[entry], np.float64(data[entry])
            total += value * column_weights[index]
            square_total += value * value
            for member in range(starts[index], starts[index + np.uint32(1)]):
                products[columns[member]] += value * weights[member]
        sums[0, row], sums[1, row] = total, square_total
        for column in range(len(products)):
            out[row, column] = products[column]
    return sums
