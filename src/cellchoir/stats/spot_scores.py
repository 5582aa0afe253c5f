"""Signature scores of spots, from sparse counts, with a null distribution that follows each spot's depth.

Counts are CSR blocks of consecutive spots, with no repeated entry. Gene g has the mean rate p_g per count, and its
rate varies between spots with variance tau_g^2 beyond counting noise. A signature with weights w has the statistic

    T = sum_g a_g y_g        a_g = w_g / s_g        s_g^2 = 1 + n p_g + n^2 tau_g^2 at the typical depth n

A spot's effective depth is N = sum_g (y_g / s_g) / sum_g (p_g / s_g), which a few dominant genes cannot distort.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.sparse_products import CsrArrays, get_csr_arrays, multiply_sparse
from cellchoir.stats.threads import map_in_threads
from cellchoir.stats.weighted_mean import compute_weighted_mean_scores

type CountBlocks = Sequence[sparse.csr_array]

_COUNTS_PER_SPOT = 1e4
FULL_WEIGHT_DEPTH = 1000.0  # Deeper spots have equal weight in a gene's moments, and shallower ones less.
_VARIANCE_FLOOR = 0.15  # In counts. Without it, a single count would be significant wherever few are expected.
_MAX_SKEWNESS = 2.0
_MIN_RATE_RATIO = 0.05
_LANE_COUNT = 8  # A loop of this constant length compiles to one vector instruction.


class NullMoments(NamedTuple):
    """By signature: T has mean `rate` N and variance `counting` N + `biological` N^2 if its genes are independent."""

    rate: np.ndarray
    counting: np.ndarray
    biological: np.ndarray
    count_weight: np.ndarray  # The typical a_g of one count.
    skew_ratio: np.ndarray  # k1 k3 / k2^2, from the cumulants of T under counting noise.

    def select_signatures(self, indices: np.ndarray) -> NullMoments:
        """Return the moments of some signatures."""
        return NullMoments(*(values[indices] for values in self))


def merge_columns(counts: sparse.csr_array, codes: np.ndarray, column_count: int) -> sparse.csr_array:
    """Sum column j of `counts` into column `codes[j]`, or omit it if that is -1. No entry of the result repeats."""
    if np.array_equal(codes, np.arange(column_count)) and counts.has_canonical_format:
        return counts
    kept = np.flatnonzero(codes >= 0).astype(np.int32)
    entries = np.ones(len(kept), np.float32), (kept, codes[kept].astype(np.int32))
    return counts @ sparse.csr_array(entries, (len(codes), column_count))


def compute_gene_sums(counts: CountBlocks) -> np.ndarray:
    """Return weighted sums over spots for each gene's first and second factorial moment, shape (n_genes, 4).

    The columns are sum u, sum u y / n, sum v and sum v y (y - 1) / (n (n - 1)), with weights u and v that rise with the
    depth n. The ratios estimate p and p^2 + tau^2 without bias at any depth.
    """
    return np.asarray(sum(map_in_threads(lambda block: _sum_moments(get_csr_arrays(block), block.shape[1]), counts)))


def compute_statistics(
    counts: CountBlocks, w: np.ndarray, gene_sums: np.ndarray, typical_depth: float
) -> tuple[np.ndarray, np.ndarray, NullMoments]:
    """Return T (n_spots, n_sets), the effective depths N (n_spots,), and null moments. w: (n_genes, n_sets) >= 0."""
    rates = gene_sums[:, 1] / np.maximum(gene_sums[:, 0], 1)
    # Estimates below zero are kept in the sum over genes, which truncation would bias.
    variances = gene_sums[:, 3] / np.maximum(gene_sums[:, 2], 1) - rates**2
    scales = (1 + typical_depth * rates + typical_depth**2 * np.maximum(variances, 0)) ** -0.5
    a = w * scales[:, None]
    first, second, third = rates @ a, rates @ a**2, rates @ (a * a * a)
    depth_weights = scales / (rates @ scales)
    squares = (a - np.outer(depth_weights, first)) ** 2
    null = NullMoments(
        first, rates @ squares, np.maximum(variances @ squares, 0), second / first, first * third / second**2
    )

    sizes, sets = np.cumsum([0, *(block.shape[0] for block in counts)]), sparse.csr_array(a)
    statistics, depths = np.zeros((sizes[-1], w.shape[1]), np.float32), np.empty(sizes[-1])

    def multiply_block(index: int) -> None:
        rows = slice(sizes[index], sizes[index + 1])
        depths[rows] = multiply_sparse(counts[index], sets, depth_weights, statistics[rows])[0]

    map_in_threads(multiply_block, range(len(counts)))
    return statistics, depths, null


def sum_selected_spots(counts: CountBlocks, masks: np.ndarray) -> np.ndarray:
    """Sum the counts of the spots in each column of `masks` (n_spots, n_masks), as (n_genes, n_masks)."""
    starts, mask_count = np.cumsum([0, *(block.shape[0] for block in counts)]), masks.shape[1]
    totals = np.zeros((counts[0].shape[1], mask_count))
    for block, start in zip(counts, starts, strict=False):
        arrays = get_csr_arrays(block)
        for first in range(0, mask_count, _LANE_COUNT):
            selected = masks[start : start + block.shape[0], first : first + _LANE_COUNT]
            padded = np.pad(selected.astype(np.float32), ((0, 0), (0, _LANE_COUNT - selected.shape[1])))
            sums = _sum_lanes(arrays, np.ascontiguousarray(padded), block.shape[1])
            totals[:, first : first + _LANE_COUNT] += sums[:, : selected.shape[1]]
    return totals


def compute_z_scores(statistics: np.ndarray, expected: np.ndarray, depths: np.ndarray, null: NullMoments) -> np.ndarray:
    """Convert T to a standard normal deviate, by Wilson and Hilferty's cube root for its variance and skewness.

    statistics, expected: (n_spots, n_sets); the variance scales with `expected`. depths: (n_spots,), positive.
    """
    scaled_depths = np.maximum(expected / null.rate, _MIN_RATE_RATIO * depths[:, None])
    variance = (null.counting + null.biological * scaled_depths) * scaled_depths
    floored = variance + _VARIANCE_FLOOR * null.count_weight**2
    skewness = np.clip(null.skew_ratio * variance**2 / (null.rate * scaled_depths) / floored**1.5, 1e-3, _MAX_SKEWNESS)
    deviates = (statistics - expected) / np.sqrt(floored)
    return np.asarray(6 / skewness * (np.cbrt(1 + skewness * deviates / 2) - 1) + skewness / 6)


def compute_log_scores(counts: CountBlocks, w: np.ndarray, is_detected: np.ndarray) -> np.ndarray:
    """Return the normalised weighted means of ln(1 + counts per 10,000) over the detected genes, as the paper does."""

    def score_block(block: sparse.csr_array) -> np.ndarray:
        logs = block[:, is_detected].astype(float)
        logs.data = np.log1p(
            logs.data * np.repeat(_COUNTS_PER_SPOT / logs.sum(axis=1).clip(1e-9), np.diff(logs.indptr))
        )
        return compute_weighted_mean_scores(logs, w[is_detected]).astype(np.float32)

    return np.vstack(map_in_threads(score_block, counts))


@compile_kernel(fastmath=True)
def _sum_lanes(counts: CsrArrays, weights: np.ndarray, gene_count: int) -> np.ndarray:
    (data, indices, indptr), sums = counts, np.zeros((gene_count, _LANE_COUNT), np.float32)
    lanes = np.empty(_LANE_COUNT, np.float32)
    for row in range(len(weights)):
        for lane in range(_LANE_COUNT):
            lanes[lane] = weights[row, lane]
        for entry in range(indptr[row], indptr[row + 1]):
            gene, value = indices[entry], np.float32(data[entry])
            for lane in range(_LANE_COUNT):
                sums[gene, lane] += value * lanes[lane]
    return sums


@compile_kernel()
def _sum_moments(counts: CsrArrays, gene_count: int) -> np.ndarray:
    (data, indices, indptr), sums = counts, np.zeros((gene_count, 4))
    first_total = second_total = 0.0
    for row in range(len(indptr) - 1):
        depth = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            depth += data[entry]
        u, v = min(depth, FULL_WEIGHT_DEPTH), min(max(depth - 1, 0), FULL_WEIGHT_DEPTH)
        first_total, second_total = first_total + u, second_total + v
        first_scale, second_scale = u / max(depth, 1e-9), v / max(depth * (depth - 1), 1e-9)
        for entry in range(indptr[row], indptr[row + 1]):
            sums[indices[entry], 1] += first_scale * data[entry]
            sums[indices[entry], 3] += second_scale * data[entry] * (data[entry] - 1)
    for gene in range(gene_count):
        sums[gene, 0], sums[gene, 2] = first_total, second_total
    return sums
