"""Sums of logarithms, which log determinants and likelihoods need for every value."""

import numpy as np

from cellchoir.stats.compiled import compile_kernel

# One logarithm serves the product of this many values, which stays within the range of float64.
_ROWS_PER_LOGARITHM = 24


@compile_kernel(fastmath=True)
def sum_logarithms(x: np.ndarray) -> float:
    """Sum the natural logarithms of the positive entries of a float32 matrix, which lie between 1e-12 and 1e12."""
    row_count, column_count = x.shape
    products, total = np.ones(column_count), 0.0
    for n in range(row_count):
        for d in range(column_count):
            products[d] *= x[n, d] if x[n, d] > 0 else np.float32(1)
        if (row_count - 1 - n) % _ROWS_PER_LOGARITHM == 0:
            for d in range(column_count):
                total += np.log(products[d])
                products[d] = 1
    return total
