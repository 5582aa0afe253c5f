"""A view's loadings and their prior.

With A_d = sum_n p_nd E[z_n z_n'], the posterior of w_dk has::

    1 / s_dk = alpha_k lambda_dk + A_dkk          w_dk = s_dk (sum_n p_nd y_nd z_nk - sum_{j != k} A_dkj w_dj)

In a weighted view lambda_dk is a gamma variable, which makes the prior Student's t. A Gaussian prior would fit the few
genes with a large response as noise, and would not separate programs that act equally in the same cell types. With
sparse loadings, w_dk is drawn from the prior with probability theta_k and is 0 otherwise.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Self

import numpy as np
from scipy.special import logit, rel_entr

from cellchoir.factor_model.blocks import View, get_triangle
from cellchoir.factor_model.likelihood import Noise, ProfileNoise, SampleSums, create_noise, pack_loading_moments
from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.logarithms import sum_logarithms

_LOADING_DOF = 4
_MAX_PRECISION_STEP = 10
# Below this mean resolution the bound is nearly flat in alpha, and a long step would remove a weak factor for good.
_MIN_RESOLUTION = 0.05
_ROUND_OFF = 1e-5
_MIN_INCLUSION = 1e-3


@dataclass
class ViewState:
    """A view's noise in each block, and its loadings.

    Attributes
    ----------
    w, s
        (K, D), the loadings' means and variances.
    precision_scales, initial_scales
        (K, D), lambda; and (D,), that of a new factor. All are 1 in an unweighted view.
    alpha, theta
        (K,), their prior precisions, and prior inclusion probabilities if they are sparse.
    """

    view: View
    noises: list[Noise]
    w: np.ndarray
    s: np.ndarray
    precision_scales: np.ndarray
    initial_scales: np.ndarray
    alpha: np.ndarray
    theta: np.ndarray | None = None

    @classmethod
    def from_view(cls, view: View) -> Self:
        """Return the state without factors."""
        empty = np.zeros((0, len(view.varying)), dtype=np.float32)
        noises, scales = list(map(create_noise, view.blocks)), np.ones(len(view.varying), dtype=np.float32)
        if isinstance(noises[0], ProfileNoise):  # The genes that vary most start with the widest prior.
            scales /= np.max([noise.compute_relative_variances() for noise in noises], axis=0).clip(1) ** 2
        return cls(view, noises, empty, empty, empty, scales, np.zeros(0))

    @property
    def is_weighted(self) -> bool:
        """Whether the view has sampling variances."""
        return isinstance(self.noises[0], ProfileNoise)

    def sum_prior_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums over d of lambda_dk w_d w_d', shape (K, K, K), and of lambda_dk s_dk, shape (K,)."""
        size = len(self.w)
        if not self.is_weighted:
            return np.broadcast_to(self.w @ self.w.T, (size,) * 3), self.s.sum(axis=1)
        sums = self.precision_scales @ pack_loading_moments(self.w, self.s).T
        return sums[:, get_triangle(size)[2]], sums[:, -size:].diagonal()


def update_loadings(state: ViewState, sums: list[SampleSums]) -> float:
    """Update the loadings and their prior from each block's `sums`. Return twice minus their divergence from it.

    One pass over the factors is enough, since the rotation keeps them nearly uncorrelated.
    """
    gram, target = reduce(add, (part.gram for part in sums)), reduce(add, (part.target for part in sums))
    log_odds = np.zeros(0) if state.theta is None else logit(state.theta)
    fixed = gram, target, get_triangle(len(state.w))[2], log_odds, state.w
    mean, variance, inclusion = _solve_loadings(*fixed, state.alpha, state.precision_scales)
    if state.theta is not None:
        return _update_sparse_prior(state, inclusion, mean, variance) + _compute_scale_prior(state.precision_scales)
    if state.is_weighted and len(mean):
        state.alpha, state.precision_scales = _update_student_prior(mean, variance, state.alpha, state.precision_scales)
        variance = _solve_loadings(*fixed, state.alpha, state.precision_scales)[1]
    state.s = variance
    return _compute_dense_bound(state.w, variance, state.alpha, state.precision_scales)


@compile_kernel(fastmath=True)
def _solve_loadings(  # noqa: PLR0917
    gram: np.ndarray,
    target: np.ndarray,
    index: np.ndarray,
    log_odds: np.ndarray,
    w: np.ndarray,
    alpha: np.ndarray,
    scales: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Update w (K, D) in place, one factor after another. Return the slab's mean, variance and probability.

    `log_odds` (K,) is the prior's for the slab. If it is empty there is no spike, and the probability is not set.
    """
    size, feature_count = w.shape
    mean, variance, inclusion = target.copy(), np.empty_like(w), np.empty_like(w)
    for k in range(size):
        for j in range(size):
            row = index[k, j]
            for d in range(feature_count if j != k else 0):
                mean[k, d] -= gram[row, d] * w[j, d]
        row, precision = index[k, k], np.float32(alpha[k])
        for d in range(feature_count):
            variance[k, d] = np.float32(1) / (precision * scales[k, d] + gram[row, d])
            w[k, d] = mean[k, d] = mean[k, d] * variance[k, d]
        for d in range(feature_count if len(log_odds) else 0):
            evidence = np.log(precision * scales[k, d] * variance[k, d]) + mean[k, d] * mean[k, d] / variance[k, d]
            inclusion[k, d] = 1 / (1 + np.exp(-log_odds[k] - evidence / 2))
            w[k, d] *= inclusion[k, d]
    return mean, variance, inclusion


@compile_kernel(fastmath=True)
def _update_student_prior(
    w: np.ndarray, s: np.ndarray, alpha: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return alpha and lambda after MacKay's update, which needs half the iterations of coordinate ascent.

    A loading's resolution is the share of its posterior precision that comes from the data.
    """
    (size, feature_count), one, dof = w.shape, np.float32(1), np.float32(_LOADING_DOF)
    alpha, scales = alpha.copy(), scales.copy()
    for k in range(size):
        old, resolution, squares = np.float32(alpha[k]), np.float32(0), np.float32(0)
        for d in range(feature_count):
            resolution += one - old * scales[k, d] * s[k, d]
            squares += scales[k, d] * w[k, d] * w[k, d]
        max_step = min(max(resolution / feature_count / _MIN_RESOLUTION, 1), _MAX_PRECISION_STEP)
        if resolution > _ROUND_OFF * feature_count:
            alpha[k] = min(max(resolution / squares, old / _MAX_PRECISION_STEP), old * max_step)
        new, total = np.float32(alpha[k]), np.float32(0)
        for d in range(feature_count):
            scales[k, d] = (dof + one - old * scales[k, d] * s[k, d]) / (dof + new * w[k, d] * w[k, d])
            total += scales[k, d]
        # Only the product of the two is the loadings' precision, and lambda's prior is highest at a mean of 1.
        mean = np.float32(total / feature_count)
        alpha[k] *= mean
        for d in range(feature_count):
            scales[k, d] /= mean
    return alpha, scales


@compile_kernel(fastmath=True)
def _compute_dense_bound(w: np.ndarray, s: np.ndarray, alpha: np.ndarray, scales: np.ndarray) -> float:
    ratios, bound = np.empty_like(s), 0.0
    for k in range(len(w)):
        precision, squares = np.float32(alpha[k]), np.float32(0)
        for d in range(w.shape[1]):
            ratios[k, d] = precision * scales[k, d] * s[k, d]
            squares += scales[k, d] * (w[k, d] * w[k, d] + s[k, d])
        bound += w.shape[1] - precision * squares
    return bound + sum_logarithms(ratios) + _compute_scale_prior(scales)


@compile_kernel(fastmath=True)
def _compute_scale_prior(scales: np.ndarray) -> float:
    """Return twice the log prior of lambda, relative to its maximum."""
    total = sum_logarithms(scales)
    for k in range(len(scales)):
        for d in range(scales.shape[1]):
            total += 1.0 - scales[k, d]
    return _LOADING_DOF * total


def _update_sparse_prior(state: ViewState, inclusion: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> float:
    """Update theta and alpha from the slab's posterior, all (K, D). Return twice minus the loadings' divergence."""
    second_moment, inclusion = mean * mean + variance, inclusion.clip(1e-6, 1)
    state.s = inclusion * ((1 - inclusion) * mean * mean + variance)
    state.theta = inclusion.mean(axis=1, dtype=float).clip(_MIN_INCLUSION, 1 - _MIN_INCLUSION)
    state.alpha = inclusion.sum(axis=1, dtype=float) / np.vecdot(inclusion * state.precision_scales, second_moment)
    theta, alpha = state.theta[:, None], state.alpha[:, None] * state.precision_scales
    slab = inclusion * (1 + np.log(alpha * variance) - alpha * second_moment)
    return float((slab - 2 * (rel_entr(inclusion, theta) + rel_entr(1 - inclusion, 1 - theta))).sum())
