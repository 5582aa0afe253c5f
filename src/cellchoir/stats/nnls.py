"""Non-negative least squares from Gram matrices, for many small problems that share their columns."""

import numpy as np

from cellchoir.stats.compiled import compile_kernel

# Relative to a column's squared length: less than this outside the others' span, and it adds nothing.
_DEPENDENT = 1e-11
_TOLERANCE = 1e-10


def solve_nnls_subsets(x: np.ndarray, y: np.ndarray, subsets: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Solve min over w >= 0 of |y[targets[i]] - w @ x[subsets[i]]|^2 for every i, exactly (Lawson and Hanson).

    x: (n_items, n_features). y: (n_targets, n_features). targets: (n_problems,).
    subsets: (n_problems, size), rows of x, padded at the end with -1. Returns w, of that shape, with 0 as padding.

    Examples
    --------
    >>> solve_nnls_subsets(np.eye(3), np.array([[2.0, -1.0, 5.0]]), np.array([[0, 1], [2, -1]]), np.array([0, 0]))
    array([[2., 0.],
           [5., 0.]])
    """
    x, y, subsets = np.asarray(x, dtype=float), np.asarray(y, dtype=float), np.asarray(subsets, dtype=np.int64)
    weights = np.zeros(subsets.shape)
    sizes = np.count_nonzero(subsets >= 0, axis=1)
    if len(x) ** 2 <= (sizes**2).sum():
        gram, cross = x @ x.T, y @ x.T
        for subset, size, target, row in zip(subsets, sizes, targets, weights, strict=True):
            _solve_active_set(gram, cross[target], subset[:size], row)
    else:  # So few problems that most pairs of items never meet.
        for subset, size, target, row in zip(subsets, sizes, targets, weights, strict=True):
            own = x[subset[:size]]
            _solve_active_set(own @ own.T, own @ y[target], np.arange(size), row)
    return weights


def solve_nnls_gram(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """Solve min over w >= 0 of |y - w @ x|^2, given gram = x @ x.T and cross = x @ y."""
    weights = np.zeros(len(cross))
    _solve_active_set(gram, cross, np.arange(len(cross)), weights)
    return weights


@compile_kernel(fastmath=True)
def _solve_active_set(gram: np.ndarray, cross: np.ndarray, items: np.ndarray, w: np.ndarray) -> None:
    """Fill `w`, which starts at zero.

    With the free items' Gram matrix as R'R, `rows` holds R^-T times their Gram rows with all items, and its last
    column holds R^-T times their products with y. So freeing an item updates every gradient in one sweep.
    """
    m = len(items)
    rows, free, trial = np.empty((m, m + 1)), np.empty(m, np.int64), np.empty(m)
    gradient, length, rest, is_free = np.empty(m), np.empty(m), np.empty(m), np.zeros(m, np.bool_)
    floor = 0.0
    for j in range(m):
        gradient[j], length[j] = cross[items[j]], gram[items[j], items[j]]
        rest[j] = length[j]
        if length[j] > 0:
            floor = max(floor, _TOLERANCE**2 * gradient[j] ** 2 / length[j])
    n = 0
    for _ in range(10 * m):
        # Free the item that lowers the error most, which takes fewer steps than the steepest one.
        best, gain = -1, floor
        for j in range(m):
            if gradient[j] * abs(gradient[j]) > gain * rest[j] and not is_free[j] and rest[j] > _DEPENDENT * length[j]:
                best, gain = j, gradient[j] ** 2 / rest[j]
        if best < 0:
            return
        row, source = rows[n], gram[items[best]]
        for j in range(m):
            row[j] = source[items[j]]
        for i in range(n):
            earlier, factor = rows[i], rows[i, best]
            for j in range(m):
                row[j] -= factor * earlier[j]
        scale = 1 / np.sqrt(rest[best])
        along = row[m] = gradient[best] * scale
        for j in range(m):
            row[j] *= scale
            gradient[j] -= along * row[j]
            rest[j] -= row[j] ** 2
        free[n], is_free[best] = best, True
        n += 1

        while True:
            step, blocking = 2.0, -1
            for i in range(n - 1, -1, -1):
                row = rows[i]
                value = row[m]
                for later in range(i + 1, n):
                    value -= row[np.uint64(free[later])] * trial[later]
                trial[i] = value / row[free[i]]
                if trial[i] < 0 and w[free[i]] < step * (w[free[i]] - trial[i]):
                    step, blocking = w[free[i]] / (w[free[i]] - trial[i]), i
            for i in range(n):
                w[free[i]] = max(w[free[i]] + min(step, 1.0) * (trial[i] - w[free[i]]), 0.0)
            if blocking < 0:
                break
            w[free[blocking]], is_free[free[blocking]] = 0.0, False
            n -= 1
            for i in range(blocking, n):  # Givens rotations make R triangular again without that item.
                free[i] = free[i + 1]
                upper, lower = rows[i], rows[i + 1]
                radius = np.sqrt(upper[free[i]] ** 2 + lower[free[i]] ** 2)
                cos, sin = upper[free[i]] / radius, lower[free[i]] / radius
                for j in range(m + 1):
                    upper[j], lower[j] = cos * upper[j] + sin * lower[j], cos * lower[j] - sin * upper[j]
            row = rows[n]
            along = row[m]
            for j in range(m):
                gradient[j] += along * row[j]
                rest[j] += row[j] ** 2
