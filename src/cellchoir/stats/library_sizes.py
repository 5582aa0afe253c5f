"""Effective library sizes that are unbiased at any depth, by negative binomial quasi-likelihood.

A count has mean mu = library size x rate and variance mu + phi mu^2, with one rate and one dispersion phi per gene.
TMM omits zero counts, so it overestimates the size of a shallow profile. These estimators are linear in the counts.
"""

from typing import NamedTuple

import numpy as np

from cellchoir.stats.compiled import compile_kernel

_INITIAL_DISPERSION, _MIN_DISPERSION = 0.1, 0.01
_ITERATION_COUNT = 4
_ZERO, _ONE, _MAX_RESIDUAL = np.float32(0), np.float32(1), np.float32(4)
_MAX_FITTED_ROWS = 128


class GeneRates(NamedTuple):
    """Each gene's mean share of the counts, and its dispersion; both (n_genes,)."""

    rates: np.ndarray
    dispersions: np.ndarray


def fit_gene_rates(counts: np.ndarray) -> GeneRates:
    """Estimate rates and dispersions in alternation with the library sizes. counts: (n_samples, n_genes), no empty row.

    A gene that differs between samples gets a large dispersion, and so little weight in the sizes. No dispersion is
    below the median, since the estimates of single genes are noisy. At most 128 rows are used, spread over the depths.
    """
    totals = counts.sum(axis=1, dtype=np.float64)
    mean_rates = counts.sum(axis=0, dtype=np.float64) / totals.sum()
    rows = np.argsort(-totals, kind="stable")[:: -(-len(totals) // _MAX_FITTED_ROWS)]
    counts, sizes = counts[rows].astype(np.float32), totals[rows]
    genes = GeneRates(mean_rates, np.full(len(mean_rates), _INITIAL_DISPERSION))
    for _ in range(_ITERATION_COUNT):
        weighted_counts, weighted_sizes = _sum_weighted_counts(counts, *_to_float32(sizes, *genes))
        rates = np.where(weighted_counts > 0, weighted_counts / weighted_sizes, mean_rates)
        total_variation, poisson_variation = compute_squared_cv(counts, sizes, GeneRates(rates, genes.dispersions))
        dispersions = total_variation - poisson_variation
        genes = GeneRates(rates / rates.sum(), np.maximum(dispersions, max(np.median(dispersions), _MIN_DISPERSION)))
        sizes = estimate_library_sizes(counts, genes)
    return genes


def estimate_library_sizes(counts: np.ndarray, genes: GeneRates) -> np.ndarray:
    """Solve sum_g (y_g - mu_g) / (1 + phi_g mu_g) = 0 for each row's size, shape (n_samples,).

    Counts over four standard deviations above their mean are capped there. Rows do not affect each other. NaN in
    `counts` is not measured, and a row with no counts gets NaN.

    Examples
    --------
    >>> genes = GeneRates(np.array([0.5, 0.25, 0.25]), np.full(3, 0.1))
    >>> estimate_library_sizes(np.array([[20, 10, 10], [np.nan, 5, 5]]), genes).round()
    array([40., 20.])
    """
    return _solve_sizes(*_to_float32(counts, *genes))


def compute_squared_cv(counts: np.ndarray, sizes: np.ndarray, genes: GeneRates) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's squared coefficient of variation, and the part expected from Poisson noise; both (n_genes,).

    Samples are weighted by the inverse variance of their squared residuals, so shallow ones add little noise.
    """
    squares, poisson_squares, scales = _sum_squares(*_to_float32(counts, sizes, *genes))
    scales = np.maximum(scales, 1e-30)
    return squares / scales * len(counts) / max(len(counts) - 1, 1), poisson_squares / scales


def _to_float32(*arrays: np.ndarray) -> list[np.ndarray]:
    """Convert to one array type, so that each kernel is compiled once."""
    return [np.require(array, np.float32, ["C", "W"]) for array in arrays]


@compile_kernel(fastmath=True)
def _sum_weighted_counts(counts: np.ndarray, sizes: np.ndarray, rates: np.ndarray, phi: np.ndarray) -> np.ndarray:
    sums = np.zeros((2, len(rates)), dtype=np.float32)
    for row, size in enumerate(sizes):
        for gene in range(len(rates)):
            weight = _ONE / (_ONE + phi[gene] * size * rates[gene])
            sums[0, gene] += weight * counts[row, gene]
            sums[1, gene] += weight * size
    return sums.astype(np.float64)


@compile_kernel(fastmath=True)
def _sum_squares(counts: np.ndarray, sizes: np.ndarray, rates: np.ndarray, phi: np.ndarray) -> np.ndarray:
    sums = np.zeros((3, len(rates)), dtype=np.float32)
    for row, size in enumerate(sizes):
        for gene in range(len(rates)):
            mean = size * rates[gene]
            root_weight = _ONE / (_ONE + phi[gene] * mean)
            residual, weighted_mean = (counts[row, gene] - mean) * root_weight, mean * root_weight
            sums[0, gene] += residual * residual
            sums[1, gene] += weighted_mean * root_weight
            sums[2, gene] += weighted_mean * weighted_mean
    return sums.astype(np.float64)


@compile_kernel()
def _solve_sizes(counts: np.ndarray, rates: np.ndarray, phi: np.ndarray) -> np.ndarray:
    sizes, values, measured_rates = np.full(len(counts), np.nan), np.empty_like(rates), np.empty_like(rates)
    for row in range(len(counts)):
        for gene in range(len(rates)):
            is_measured = not np.isnan(counts[row, gene])
            values[gene] = counts[row, gene] if is_measured else _ZERO
            measured_rates[gene] = rates[gene] if is_measured else _ZERO
        size = _ZERO  # The first update is then the ratio of the totals.
        for _ in range(3):
            size = _update_size(size, values, measured_rates, phi)
        if size > 0:
            sizes[row] = size
    return sizes


@compile_kernel(fastmath=True)
def _update_size(size: np.float32, counts: np.ndarray, rates: np.ndarray, phi: np.ndarray) -> np.float32:
    # The added constant keeps the skewed counts of rare genes below the cap.
    numerator, denominator, slack = _ZERO, np.float32(1e-30), _MAX_RESIDUAL if size > 0 else np.float32(1e30)
    for gene in range(len(rates)):
        mean = size * rates[gene]
        inflation = _ONE + phi[gene] * mean
        weight = _ONE / inflation
        numerator += weight * min(counts[gene], mean + _MAX_RESIDUAL * np.sqrt(mean * inflation) + slack)
        denominator += weight * rates[gene]
    return numerator / denominator
