"""Spatial neighbours of spots, and partial correlations between values in a spot and around it."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

MIN_SPOTS = 20
_ADJACENT_DISTANCE = 1.3  # In spacings: above a grid's jitter, and below a square's diagonal.
_MAX_POOLING_DISTANCE, _MAX_POOL_SIZE = 4.1, 61  # Four rings of a hexagonal grid.
_TIE_TOLERANCE = 1.05
_PAIRS_PER_BLOCK = 1 << 21
_MAX_VISIUM_ROW = 77


def estimate_spot_spacing(positions: np.ndarray) -> float:
    """Return the median distance to the third nearest of (n, 2) positions: the pitch of a square or hexagonal grid."""
    if len(positions) < 2:
        return 1.0
    queries = positions[:: 1 + len(positions) // 20_000]
    return float(np.median(KDTree(positions).query(queries, [min(4, len(positions))])[0]))


def estimate_aspect(positions: np.ndarray, array_rows: np.ndarray | None = None) -> float:
    """Return the length of a unit of y in units of x: 1, except for the array coordinates of a hexagonal grid.

    Visium numbers its spots so that row and column have equal parity, and a row is sqrt(3) columns apart. The axis of
    the rows is the one that equals `array_rows`, or else the one that stays within Visium's 78 rows and is shorter.
    """
    is_staggered = (positions == positions.round()).all() and np.ptp(positions.sum(axis=1) % 2) == 0
    if not is_staggered or np.ptp(positions[:, 0] % 2) == 0 or len(positions) < MIN_SPOTS:
        return 1.0
    keys = [
        (array_rows is None or np.ptp(axis - array_rows) > 0, np.abs(axis).max() > _MAX_VISIUM_ROW + 1, np.ptp(axis))
        for axis in positions.T
    ]
    return float(np.sqrt(3) ** (1 if keys[1] <= keys[0] else -1))


def average_nearest_spots(values: np.ndarray, positions: np.ndarray, count: int) -> np.ndarray:
    """Average (n, k) `values` over the `count` nearest other spots of each spot."""
    order = np.lexsort(positions.T)  # Ties in distance then do not depend on the order of the rows.
    neighbours = order[KDTree(positions[order]).query(positions, count + 1)[1][:, 1:]]
    return np.asarray(sum(values[column] for column in neighbours.T) / count)


def build_pooling_matrix(
    positions: np.ndarray, depths: np.ndarray, min_depth: float, spacing: float
) -> sparse.csr_array:
    """Return (n, n) weights that sum each spot with its nearest neighbours, up to `min_depth` counts.

    A spot and the inner rings of its disc have weight 1. The outermost ring has the fraction that completes
    `min_depth`, so that smoothing sets in gradually. The radius is at most four spacings.
    """
    rows, columns, weights = [np.arange(len(depths))], [np.arange(len(depths))], [np.ones(len(depths))]
    pending, tree = np.flatnonzero(depths < min_depth), KDTree(positions)
    padded_depths = np.append(depths, 0)  # The tree returns the index n for a missing neighbour.
    for size in (13, _MAX_POOL_SIZE):  # Most discs are small, and a query costs more for each neighbour.
        is_incomplete = np.zeros(len(pending), dtype=bool)
        for first in range(0, len(pending), _PAIRS_PER_BLOCK // size):
            block = slice(first, first + _PAIRS_PER_BLOCK // size)
            spots, limit = pending[block], _MAX_POOLING_DISTANCE * spacing
            distances, indices = tree.query(positions[spots], size, distance_upper_bound=limit)
            counts = np.where(indices == spots[:, None], 0, padded_depths[indices])
            shortfalls = (min_depth - depths[spots])[:, None]
            is_needed = (counts.cumsum(axis=1) - counts < shortfalls) & np.isfinite(distances)
            radii = np.where(is_needed, distances, 0).max(axis=1, keepdims=True)
            is_member, is_inner = distances <= _TIE_TOLERANCE * radii, distances < radii / _TIE_TOLERANCE
            inner, total = ((counts * mask).sum(axis=1, keepdims=True) for mask in (is_inner, is_member))
            fractions = np.where(is_inner, 1, (shortfalls - inner) / np.maximum(total - inner, shortfalls - inner))
            is_incomplete[block] = is_member[:, -1] & (size < _MAX_POOL_SIZE)
            members, ranks = np.nonzero(is_member & (counts > 0) & ~is_incomplete[block, None])
            rows.append(spots[members])
            columns.append(indices[members, ranks])
            weights.append(fractions[members, ranks])
        pending = pending[is_incomplete]
    entries = np.concatenate(weights), (np.concatenate(rows), np.concatenate(columns))
    return sparse.csr_array(entries, (len(depths), len(depths)))


def compute_spatial_dependencies(x: np.ndarray, positions: np.ndarray, radius: float) -> np.ndarray:
    """Correlate each predictor with each target at three ranges, shape (3, k predictors, k targets).

    With a and b the predictor's mean over the neighbours and over the other spots within `radius` spacings, these are
    r(target, predictor), r(target, a | predictor) and r(target, b | predictor, a): each range counts only what the
    nearer ones do not explain. NaN where a column is constant or too few spots have neighbours.
    x: (n, k), finite. positions: (n, 2).
    """
    type_count = x.shape[1]
    result, columns = (
        np.full((3, type_count, type_count), np.nan),
        np.hstack([x, *_average_rings(x, positions, radius)]),
    )
    for level in range(3):
        values = columns[:, : (level + 1) * type_count]
        values = values[np.isfinite(values[:, ::type_count]).all(axis=1)]
        if len(values) < MIN_SPOTS:
            continue
        floors = 1e-12 * np.einsum("nk,nk->k", values, values)
        values -= values.mean(axis=0)
        gram = values.T @ values
        for predictor in range(type_count):
            ranges = predictor + type_count * np.arange(level + 1)
            given, kept = ranges[:-1], np.append(np.arange(type_count), ranges[-1])
            cross = gram[np.ix_(given, kept)]
            partial = gram[np.ix_(kept, kept)] - cross.T @ np.linalg.lstsq(gram[np.ix_(given, given)], cross)[0]
            norms = np.sqrt(np.where(partial.diagonal() > floors[kept], partial.diagonal(), np.nan))
            result[level, predictor] = partial[-1, :-1] / (norms[-1] * norms[:-1])
    return result


def _average_rings(x: np.ndarray, positions: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Average `x` over each spot's adjacent spots, and over the others within `radius`; NaN where there are none."""
    spacing, tree = estimate_spot_spacing(positions), KDTree(positions)
    values = np.column_stack([x, np.ones(len(x))])
    sums = np.empty((2, *values.shape))
    # Blocks of the tree's order are compact in space, and bound the number of pairs in memory.
    for rows in np.array_split(tree.indices, 1 + int(len(x) * 4 * radius**2) // _PAIRS_PER_BLOCK):
        pairs = KDTree(positions[rows]).sparse_distance_matrix(tree, radius * spacing * 1.001, output_type="ndarray")
        is_adjacent = pairs["v"] <= _ADJACENT_DISTANCE * spacing
        entries = pairs["i"] + np.where(is_adjacent, 0, len(rows)), pairs["j"]
        adjacency = sparse.coo_array((np.ones(len(pairs)), entries), (2 * len(rows), len(x)))
        sums[:, rows] = (adjacency @ values).reshape(2, len(rows), -1)
    sums[0] -= values
    adjacent, distant = sums[..., :-1] / np.where(sums[..., -1:] > 0, sums[..., -1:], np.nan)
    return adjacent, distant
