"""The two noise models of a block: the sums that they give the scores and loadings, and their own updates.

With p_nd the precision of a value, the loadings need sums over the samples, and the scores sums over the features.
A symmetric (K, K) matrix for each feature or sample is packed as its T = K (K + 1) / 2 upper entries.
"""

from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from numba.extending import register_jitable

from cellchoir.factor_model.blocks import NOISE_FLOOR, Block, get_triangle
from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.logarithms import sum_logarithms

_LOG_2_PI = np.log(2 * np.pi)
# The degrees of freedom of the gamma priors on each profile's weight and on each feature's residual precision.
_PROFILE_PRIOR, _FEATURE_PRIOR = 10, 1
# A step of Fisher scoring lowers a variance by at most this fraction, which keeps it positive.
_MAX_DECREASE = 0.75
_INITIAL_UPDATES = 4
_OUTLIER_WEIGHT = 0.25


@dataclass(frozen=True)
class SampleSums:
    """Sums over a block's samples: `gram` (T, D) of p_nd E[z_n z_n'], and `target` (K, D) of p_nd y_nd z_n."""

    gram: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class FeatureSums:
    """Sums over a block's features: `gram` of p_nd w_d w_d', `uncertainty` of p_nd s_d, `target` of p_nd y_nd w_d.

    Their shapes are (n, T), (n, K) and (n, K). The first two have one row if it holds for all samples.
    """

    gram: np.ndarray
    uncertainty: np.ndarray
    target: np.ndarray


class FeatureNoise:
    """MOFA's noise: var(y_nd) = 1 / tau_d, about the observed mean."""

    def __init__(self, block: Block) -> None:
        self.block, self._squares = block, np.einsum("nd,nd->d", block.values, block.values)
        self._min_residual = np.maximum(NOISE_FLOOR * self._squares, 1e-30)
        self.tau = 2 * block.counts / (self._squares + self._min_residual)

    def sum_over_samples(self, z: np.ndarray, products: np.ndarray) -> SampleSums:
        """Sum the scores (n, K) and their expected products (n, T)."""
        block = self.block
        gram = products.sum(axis=0)[:, None] if block.mask is None else products.T @ block.mask
        return SampleSums(gram * self.tau, z.T @ block.values * self.tau)

    def sum_over_features(self, w: np.ndarray, s: np.ndarray) -> FeatureSums:
        """Sum the loadings' means and variances, both (K, D)."""
        block, weighted = self.block, w * self.tau
        if block.mask is not None:
            return _sum_weighted_loadings(block.mask * self.tau, w, s, block.values @ weighted.T)
        rows, columns, _ = get_triangle(len(w))
        return FeatureSums((weighted @ w.T)[None, rows, columns], (s @ self.tau)[None], block.values @ weighted.T)

    def update_parameters(self, z: np.ndarray, v: np.ndarray, w: np.ndarray, s: np.ndarray, sums: SampleSums) -> float:
        """Maximise the bound over tau. Return twice this block's term of it."""
        counts, change = self.block.counts, _compute_residual_change(sums.gram, sums.target, w, s)
        residual = np.maximum(self._squares + change / np.maximum(self.tau, 1e-30), 0) + self._min_residual
        self.tau = counts / residual
        return float(counts @ (np.log(np.maximum(counts, 1) / residual, dtype=float) - _LOG_2_PI - 1))

    def whiten_residuals(self, z: np.ndarray, w: np.ndarray) -> np.ndarray:
        """Return the residuals (n, D) of scores (n, K) and loadings (K, D) in standard deviations; 0 if missing."""
        residuals = (self.block.values - z.astype(np.float32) @ w) * np.sqrt(self.tau)
        return np.asarray(residuals if self.block.mask is None else residuals * self.block.mask)

    def compute_mean_precision(self) -> np.ndarray:
        """Return the mean precision of each feature's values, shape (D,)."""
        return np.asarray(self.tau)

    def compute_row_scales(self) -> np.ndarray:
        """Return how much `whiten_residuals` scales each sample, relative to the others: shape (n,)."""
        return np.ones(len(self.block.rows))

    def compute_relative_variances(self) -> np.ndarray:
        """Return each feature's noise variance over that of a typical feature, shape (D,)."""
        return np.asarray(np.median(self.tau[self.tau > 0]) / np.where(self.tau > 0, self.tau, np.inf))


class ProfileNoise:
    """Noise that follows the counts: var(y_nd) = sampling variance_nd + variance_d / profile weight_n.

    The mean of each feature is a parameter too, with a flat prior. The weights have a gamma prior of mean 1, and each
    1 / variance_d a gamma prior whose mean is estimated.

    Attributes
    ----------
    offset, variance
        (D,): each feature's mean at scores of 0, relative to its observed mean; and its residual variance.
    profile_weights
        (n,), of mean 1. A profile that the factors fit badly has a low weight.
    precision
        (n, D), the inverse of each value's variance; 0 where missing.
    """

    def __init__(self, block: Block, sampling_variance: np.ndarray) -> None:
        self.block, self._sampling_variance, self._is_varying = block, sampling_variance, block.counts > 0
        row_count, feature_count = block.values.shape
        total = np.einsum("nd,nd->d", block.values, block.values) / np.maximum(block.counts, 1)
        self.offset, self.variance = np.zeros_like(total), np.where(self._is_varying, total / 2, np.float32(1))
        self._min_variance = np.maximum(NOISE_FLOOR * total, np.float32(1e-10))
        self._normalisation = _LOG_2_PI * float(block.counts.sum(dtype=float))
        self.profile_weights = np.ones(row_count, np.float32)
        self.precision, self._weighted_values = np.empty_like(block.values), np.empty_like(block.values)
        self._set_precision(block.values)
        no_scores, no_loadings = np.zeros((row_count, 0), np.float32), np.zeros((0, feature_count), np.float32)
        for _ in range(_INITIAL_UPDATES):
            self.update_parameters(no_scores, no_scores, no_loadings, no_loadings)

    def __copy__(self) -> Self:
        """Copy the arrays that the updates overwrite, and share the rest."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), precision=self.precision.copy(), _weighted_values=self._weighted_values.copy())
        return other

    def sum_over_samples(self, z: np.ndarray, products: np.ndarray) -> SampleSums:
        """Sum the scores (n, K) and their expected products (n, T)."""
        return SampleSums(products.T @ self.precision, z.T @ self._weighted_values)

    def sum_over_features(self, w: np.ndarray, s: np.ndarray) -> FeatureSums:
        """Sum the loadings' means and variances, both (K, D)."""
        return _sum_weighted_loadings(self.precision, w, s, self._weighted_values @ w.T)

    def update_parameters(
        self, z: np.ndarray, v: np.ndarray, w: np.ndarray, s: np.ndarray, sums: SampleSums | None = None
    ) -> float:
        """Update the means, and take one scoring step on the variances. Return twice this block's term of the bound."""
        block, squares = self.block, z @ w
        uncertainty = np.concatenate([z * z + v, v], axis=1) @ np.concatenate([s, w * w])
        self.offset, offset_bound = _compute_squared_residuals(
            block.values, self.precision, block.influence, uncertainty, squares
        )
        self.variance, self.profile_weights, prior_bound = _score_variances(
            squares, self.precision, block.influence, self.variance, self.profile_weights, self._min_variance
        )
        return float(self._set_precision(squares) + offset_bound + prior_bound - self._normalisation)

    def whiten_residuals(self, z: np.ndarray, w: np.ndarray) -> np.ndarray:
        """Return the residuals (n, D) of scores (n, K) and loadings (K, D) in standard deviations; 0 if missing."""
        return np.asarray((self.block.values - self.offset - z.astype(np.float32) @ w) * np.sqrt(self.precision))

    def compute_mean_precision(self) -> np.ndarray:
        """Return the mean precision of each feature's values, shape (D,)."""
        return np.asarray(self.precision.sum(axis=0) / np.maximum(self.block.counts, 1))

    def compute_row_scales(self) -> np.ndarray:
        """Return how much `whiten_residuals` scales each sample, relative to the others: shape (n,)."""
        relative = self.precision @ (self._is_varying / np.maximum(self.precision.mean(axis=0), 1e-20))
        return np.asarray(np.sqrt(relative / relative.mean()), dtype=float)

    def compute_relative_variances(self) -> np.ndarray:
        """Return each feature's noise variance over that of a typical feature with its counts, shape (D,)."""
        total = 1 / np.maximum(self.compute_mean_precision(), 1e-20) * self._is_varying
        typical = np.median(self.variance[self._is_varying])
        return np.asarray(total / (np.maximum(total - self.variance, 0) + typical))

    def equalize_profile_weights(self) -> Self:
        """Return a copy in which every profile but an outlier has a weight of 1."""
        other = copy(self)
        other.profile_weights = np.minimum(self.profile_weights / _OUTLIER_WEIGHT, 1)
        other._set_precision(self.block.values)
        return other

    def shift_offset(self, shift: np.ndarray) -> None:
        """Add `shift` (D,) to the features' means."""
        self.offset = self.offset + shift.astype(np.float32)
        self._set_precision(self.block.values)

    def _set_precision(self, squares: np.ndarray) -> float:
        """Recompute the precisions p. Return the sum of ln p - p `squares` over the observed values."""
        inputs = self.block.values, self.offset, self._sampling_variance, self.variance, self.profile_weights, squares
        weighted_squares = _fill_precision(*inputs, self.precision, self._weighted_values)
        return sum_logarithms(self.precision) - weighted_squares


type Noise = FeatureNoise | ProfileNoise


def create_noise(block: Block) -> Noise:
    """Return the noise model that a block calls for, fitted without factors."""
    return FeatureNoise(block) if block.sampling_variance is None else ProfileNoise(block, block.sampling_variance)


@register_jitable
def update_profile_variances[T: (np.ndarray, np.float32)](t: T, gradient: T, information: T) -> T:
    """Take a step of Fisher scoring on t (n,), the inverse of the profile weights.

    With p the precisions and e the squared residuals, `gradient` is sum_d variance_d (e p^2 - p) and `information`
    is sum_d variance_d^2 p^2. Below 1 the prior's curvature exceeds its expectation, with which t would oscillate.
    """
    step = (t * gradient + _PROFILE_PRIOR * (1 / t - 1)) / (t * t * information + _PROFILE_PRIOR * np.maximum(1 / t, 1))
    updated: T = t * (1 + np.maximum(step, -_MAX_DECREASE))
    return updated


def _sum_weighted_loadings(precision: np.ndarray, w: np.ndarray, s: np.ndarray, target: np.ndarray) -> FeatureSums:
    sums = (pack_loading_moments(w, s) @ precision.T).T
    return FeatureSums(sums[:, : -len(w)], sums[:, -len(w) :], target)


@compile_kernel(fastmath=True)
def pack_loading_moments(w: np.ndarray, s: np.ndarray) -> np.ndarray:
    """Return the packed w_d w_d' and then s, shape (T + K, D)."""
    size, feature_count = w.shape
    packed, row = np.empty((size * (size + 3) // 2, feature_count), np.float32), 0
    for j in range(size):
        for k in range(j, size):
            for d in range(feature_count):
                packed[row, d] = w[j, d] * w[k, d]
            row += 1
    for k in range(size):
        for d in range(feature_count):
            packed[row + k, d] = s[k, d]
    return packed


@compile_kernel(fastmath=True)
def _compute_residual_change(gram: np.ndarray, target: np.ndarray, w: np.ndarray, s: np.ndarray) -> np.ndarray:
    """Return E[w_d' gram_d w_d] - 2 w_d' target_d, shape (D,)."""
    size, feature_count = w.shape
    change, row, two = np.zeros(feature_count, np.float32), 0, np.float32(2)
    for j in range(size):
        for d in range(feature_count):
            change[d] += gram[row, d] * (w[j, d] * w[j, d] + s[j, d]) - two * w[j, d] * target[j, d]
        for k in range(1, size - j):
            for d in range(feature_count):
                change[d] += two * gram[row + k, d] * w[j, d] * w[j + k, d]
        row += size - j
    return change


@compile_kernel(fastmath=True)
def _compute_squared_residuals(
    y: np.ndarray, precision: np.ndarray, influence: np.ndarray, uncertainty: np.ndarray, fitted: np.ndarray
) -> tuple[np.ndarray, float]:
    """Replace `fitted` (n, D), whose posterior variance is `uncertainty`, by the expected squared residuals.

    Returns the offsets that they are taken about, and twice the entropy of those.
    """
    row_count, feature_count = y.shape
    offset, offset_variance, entropy = np.zeros(feature_count, np.float32), np.zeros(feature_count, np.float32), 0.0
    for n in range(row_count):
        for d in range(feature_count if influence[n] else 0):
            offset[d] += precision[n, d] * (y[n, d] - fitted[n, d])
            offset_variance[d] += precision[n, d]
    for d in range(feature_count):
        if offset_variance[d] > 0:
            offset_variance[d] = 1 / offset_variance[d]
            offset[d] *= offset_variance[d]
            entropy += _LOG_2_PI + 1 + np.log(offset_variance[d])
    for n in range(row_count):
        for d in range(feature_count):
            residual = y[n, d] - fitted[n, d] - offset[d]
            fitted[n, d] = residual * residual + uncertainty[n, d] + offset_variance[d]
    return offset, entropy


@compile_kernel(fastmath=True)
def _score_variances(  # noqa: PLR0917
    squares: np.ndarray,
    precision: np.ndarray,
    influence: np.ndarray,
    variance: np.ndarray,
    weights: np.ndarray,
    min_variance: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Take a step of Fisher scoring on the features' `variance` (D,) and the profiles' `weights` (n,).

    Returns both, and twice their log prior. Features without a value are left alone.
    """
    (row_count, feature_count), one = squares.shape, np.float32(1)
    slope, curvature = np.zeros(feature_count, np.float32), np.zeros(feature_count, np.float32)
    weights, variance, mean_weight = weights.copy(), variance.copy(), 0.0
    for n in range(row_count):
        gradient, information, excess = np.float32(0), np.float32(0), np.float32(0)
        for d in range(feature_count):
            share = precision[n, d] * variance[d]
            term = (squares[n, d] * precision[n, d] - one) * share
            gradient += term
            information += share * share
            excess += term * share
        # The observed information exceeds the expected by twice `excess`, and a full step then overshoots. Far from
        # the optimum that correction would be slow, so it at most halves the step.
        information += min(max(excess + excess, np.float32(0)), information)
        old = one / weights[n]
        new = np.float32(update_profile_variances(old, gradient, information))
        for d in range(feature_count if influence[n] else 0):
            share = precision[n, d] * variance[d]
            # The gradient after the profile's step, to first order, so that the two steps do not correct one error.
            slope[d] += new * share * (squares[n, d] * precision[n, d] - one - (new - old) * share)
            curvature[d] += new * new * share * share
        weights[n] = one / new
        mean_weight += weights[n] / row_count

    # Only variance / weight enters the likelihood, and the weights' prior is highest at a mean of 1.
    log_prior, observed_count, old_sum, new_sum = 0.0, 0, 0.0, 0.0
    for n in range(row_count):
        weights[n] /= mean_weight
        log_prior += _PROFILE_PRIOR * np.log(weights[n])
    for d in range(feature_count):
        if curvature[d] > 0:
            observed_count, old_sum = observed_count + 1, old_sum + 1 / variance[d]
    for d in range(feature_count):
        if curvature[d] > 0:
            relative = observed_count / (variance[d] * old_sum)
            step = (slope[d] + _FEATURE_PRIOR * (relative - 1)) / (curvature[d] + _FEATURE_PRIOR * max(relative, 1))
            variance[d] = max(variance[d] * (1 + max(step, -_MAX_DECREASE)) / mean_weight, min_variance[d])
            log_prior, new_sum = log_prior - _FEATURE_PRIOR * np.log(variance[d]), new_sum + 1 / variance[d]
    return variance, weights, log_prior - _FEATURE_PRIOR * observed_count * np.log(new_sum / observed_count)


@compile_kernel(fastmath=True)
def _fill_precision(  # noqa: PLR0917
    y: np.ndarray,
    offset: np.ndarray,
    sampling_variance: np.ndarray,
    variance: np.ndarray,
    weights: np.ndarray,
    squares: np.ndarray,
    precision: np.ndarray,
    weighted_values: np.ndarray,
) -> float:
    """Write p and p (y - offset) to the last two arrays. Return the sum of p `squares`."""
    (row_count, feature_count), one, total = y.shape, np.float32(1), 0.0
    for n in range(row_count):
        inverse_weight, weighted_squares = one / weights[n], np.float32(0)
        for d in range(feature_count):
            p = one / (sampling_variance[n, d] + inverse_weight * variance[d])
            precision[n, d], weighted_values[n, d] = p, p * (y[n, d] - offset[d])
            weighted_squares += p * squares[n, d]
        total += float(weighted_squares)
    return total
