"""Trends with abundance: negative binomial dispersion (Chen, Lun and Smyth 2014), and empirical Bayes variances.

Each gene's Cox-Reid adjusted profile likelihood, l(phi) - log det(X'WX) / 2, is evaluated on a grid of dispersions.
The trend at a gene maximises the local average of these curves over genes of similar abundance.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from cellchoir.stats.count_summaries import CountHistogram
from cellchoir.stats.negative_binomial import CountModel, estimate_average_log_cpm
from cellchoir.stats.smoothing import build_natural_spline_basis, compute_tricube_weights

# The grid is 0.1 * 2^k for k from -10 to 10.
_GRID_CENTRE = 0.1
_GRID_RADIUS = 10
_STEPS_PAST_MAXIMUM = 3
_MIN_TOTAL_COUNT = 5
_SPLINE_RESOLUTION = 32


class DispersionTrend(NamedTuple):
    """The dispersion of each gene and its abundance in log2 counts per million, both (n_genes,).

    `coefficients` are those of a fit at a nearby dispersion, from which the final fit can start.
    """

    dispersion: np.ndarray
    log_cpm: np.ndarray
    coefficients: np.ndarray


def estimate_dispersion_trend(model: CountModel, histogram: CountHistogram) -> DispersionTrend:
    """Estimate the trended dispersion of edgeR's `estimateDisp`. Genes with under 5 counts take the trend's low end."""
    central = model.fit(_GRID_CENTRE)
    used = np.flatnonzero(histogram.totals >= _MIN_TOTAL_COUNT)
    if not len(used):
        constant = np.full(len(histogram.totals), _GRID_CENTRE)
        return DispersionTrend(constant, estimate_average_log_cpm(model.data, _GRID_CENTRE), central.coefficients)
    has_df = model.count_residual_df(central.coefficients)[used] > 0

    def compute_profile_likelihood(k: int, coefficients: np.ndarray, likelihood: np.ndarray) -> np.ndarray:
        phi = _GRID_CENTRE * 2.0**k
        adjusted: np.ndarray = (
            likelihood + histogram.sum_gamma_terms(phi) - model.compute_log_information(coefficients, phi) / 2
        )
        return np.where(has_df, adjusted[used], 0)

    # Only the maxima are needed, so extend the grid until the likelihood decreases in every abundance stratum.
    by_abundance = np.argsort(histogram.totals[used], kind="stable")
    strata = np.unique(np.linspace(0, len(used), 8, endpoint=False).astype(int))
    profiles = {0: compute_profile_likelihood(0, *central)}
    for direction in (1, -1):
        fit, decrease_count = central, 0
        for k in range(direction, direction * (_GRID_RADIUS + 1), direction):
            fit = model.fit(_GRID_CENTRE * 2.0**k, start=fit.coefficients, tolerance=1e-2)
            profiles[k] = compute_profile_likelihood(k, *fit)
            rise = np.add.reduceat((profiles[k] - profiles[k - direction])[by_abundance], strata)
            decrease_count = decrease_count + 1 if (rise <= 0).all() else 0
            if decrease_count == _STEPS_PAST_MAXIMUM:
                break
    curves = np.array([profiles[k] - profiles[0] for k in sorted(profiles)])
    smallest = _GRID_CENTRE * 2.0 ** min(profiles)

    common = smallest * 2 ** _locate_maxima(curves.sum(axis=1, keepdims=True))[0]
    log_cpm = estimate_average_log_cpm(model.data, common)
    positions, averages = _compute_local_averages(log_cpm[used], curves)
    trend = smallest * 2 ** _locate_maxima(averages)
    dispersion = np.full(len(log_cpm), trend[0])
    dispersion[used] = np.interp(log_cpm[used], positions, trend)
    return DispersionTrend(dispersion, log_cpm, central.coefficients)


def _compute_local_averages(x: np.ndarray, curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average `curves`, (n_grid, n_genes), with tricube weights in x; return positions and (n_grid, n_positions).

    As in Loader's local regression, averages are taken where halving the range leaves no interval wider than 0.8
    bandwidths, and are interpolated in between.
    """
    span = min(1.0, 0.25 + 0.75 * np.sqrt(50 / len(x)))
    farthest = max(int(len(x) * span + 1e-9) - 1, 0)
    bandwidths, averages = {}, {}

    def evaluate_vertex(position: float) -> None:
        distance = np.abs(x - position)
        bandwidths[position] = max(np.partition(distance, farthest)[farthest], 1e-6)
        weights = compute_tricube_weights(distance / bandwidths[position])
        if not weights.any():
            weights = (distance <= bandwidths[position]).astype(np.float64)
        averages[position] = curves @ weights / weights.sum()

    intervals = [(x.min(), x.max())]
    for end in intervals[0]:
        evaluate_vertex(end)
    while intervals:
        low, high = intervals.pop()
        if high - low > max(0.8 * min(bandwidths[low], bandwidths[high]), 1e-3):
            evaluate_vertex(middle := (low + high) / 2)
            intervals += [(low, middle), (middle, high)]

    vertices = np.array(sorted(averages))
    # The maximum of an interpolated curve is not linear in x, so it is located at 16 points per interval.
    positions = np.interp(np.arange(16 * len(vertices) - 15) / 16, np.arange(len(vertices)), vertices)
    at_vertices = np.array([averages[vertex] for vertex in vertices]).T
    return positions, np.array([np.interp(positions, vertices, row) for row in at_vertices])


def _locate_maxima(curves: np.ndarray) -> np.ndarray:
    """Locate the maximum of the cubic spline through each column of `curves`, in steps from the first row."""
    dense = curves.T @ _build_spline_interpolator(len(curves))
    best = dense.argmax(axis=1)
    middle = best.clip(1, dense.shape[1] - 2)
    left, centre, right = (dense[np.arange(len(dense)), middle + side] for side in (-1, 0, 1))
    curvature = 2 * centre - left - right
    shift = np.divide(right - left, 2 * curvature, out=np.zeros(len(dense)), where=(best == middle) & (curvature > 0))
    peaks: np.ndarray = (best + shift) / _SPLINE_RESOLUTION
    return peaks


@cache
def _build_spline_interpolator(n: int) -> np.ndarray:
    """Build the matrix that takes values at 0, ..., n - 1 to their not-a-knot cubic spline on a fine grid."""
    t = np.linspace(0, 1, (n - 1) * _SPLINE_RESOLUTION + 1)
    knots = np.linspace(0, 1, n)[2:-2, None]
    basis = np.vstack([t ** np.arange(4)[:, None], np.maximum(t - knots, 0) ** 3])
    return np.linalg.solve(basis[:, ::_SPLINE_RESOLUTION], basis)


class ModeratedVariances(NamedTuple):
    """Posterior variances, (n_genes,), and the degrees of freedom of their prior, which can be infinite."""

    variances: np.ndarray
    prior_df: float


def moderate_variances(variances: np.ndarray, df: np.ndarray, covariate: np.ndarray) -> ModeratedVariances:
    """Compute (d0 s0^2 + d s^2) / (d0 + d), as limma's `squeezeVar` does (Smyth 2004). All shapes are (n_genes,).

    The model is s^2 ~ s0^2 F(d, d0), fitted by the mean and variance of log(s^2), with log(s0^2) a natural spline in
    `covariate`. Genes with d = 0 take the prior.
    """
    known = df > 0
    n = int(known.sum())
    if n < 2:
        return ModeratedVariances(np.where(known, np.maximum(variances, 1e-5), 1.0), 0.0)
    half_df, indices = np.unique(df[known] / 2, return_inverse=True)
    floor = 1e-5 * (np.median(variances[known]) or 1)
    unbiased = np.log(np.maximum(variances[known], floor)) + (np.log(half_df) - special.digamma(half_df))[indices]

    n_knots = 1 + (n >= 3) + (n >= 6) + (n >= 30)
    basis = build_natural_spline_basis(covariate, np.unique(np.quantile(covariate[known], np.linspace(0, 1, n_knots))))
    coefficients, _, rank, _ = np.linalg.lstsq(basis[known], unbiased)
    trend = basis @ coefficients
    excess = np.sum((unbiased - trend[known]) ** 2) / (n - rank) - special.polygamma(1, half_df)[indices].mean()
    if excess <= 0:
        return ModeratedVariances(np.exp(trend), np.inf)
    half_prior_df = _invert_trigamma(excess)
    prior = np.exp(trend + special.digamma(half_prior_df) - np.log(half_prior_df))
    prior_df = 2 * half_prior_df
    return ModeratedVariances((prior_df * prior + df * variances) / (prior_df + df), prior_df)


def _invert_trigamma(value: float) -> float:
    """Solve trigamma(x) = value by Newton's method on 1 / trigamma, which is convex and nearly linear."""
    x = 0.5 + 1 / value
    for _ in range(50):
        trigamma = special.zeta(2, x)
        step = trigamma * (1 - trigamma / value) / (2 * special.zeta(3, x))
        x -= step
        if abs(step) < 1e-10 * x:
            break
    return float(x)
