"""Mean silhouette widths by group, with their jackknife replicates."""

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

_CHUNK_SIZE = 500


def compute_jackknife_silhouettes(x: np.ndarray, groups: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return each group's mean silhouette width with each block of samples left out, as (n_blocks, n_groups).

    x: (n, n_dimensions). groups, blocks: (n,), codes with no gaps. A sample that is alone in its group has width 0.
    The mean is NaN where the group, or every other group, has no sample left.
    """
    group_count, block_count = groups.max() + 1, blocks.max() + 1
    cells = (np.ones(len(x)), (blocks * group_count + groups, np.arange(len(x))))
    membership = sparse.csr_array(cells, (block_count * group_count, len(x)))
    removed = membership.sum(axis=1).reshape(block_count, group_count)
    sizes, totals = removed.sum(axis=0) - removed, np.zeros(removed.shape)
    with np.errstate(divide="ignore", invalid="ignore"):
        for rows in np.array_split(np.arange(len(x)), -(-len(x) // _CHUNK_SIZE)):
            sums = (membership @ cdist(x, x[rows])).reshape(block_count, group_count, len(rows))
            sums, is_own = sums.sum(axis=0) - sums, np.arange(group_count)[:, None] == groups[rows]
            own_sizes = sizes[:, groups[rows]]
            within = (sums * is_own).sum(axis=1) / (own_sizes - 1)
            between = np.where(is_own | (sizes == 0)[..., None], np.inf, sums / sizes[..., None]).min(axis=1)
            widths = np.nan_to_num((between - within) / np.maximum(within, between))
            totals += (
                np.where((own_sizes > 1) & (np.arange(block_count)[:, None] != blocks[rows]), widths, 0) @ is_own.T
            )
        return np.where((np.count_nonzero(sizes, axis=1) > 1)[:, None], totals / sizes, np.nan)
