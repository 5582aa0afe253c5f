"""Coordinate ascent on the evidence lower bound (ELBO).

For view m, feature d, and sample n of study g, with the precisions p of `likelihood.py`::

    y_nd ~ N(z_n' w_d, 1 / p_nd)      w_dk ~ N(0, 1 / alpha_mk)      z_nk ~ N(0, 1 / beta_gk)

`loadings.py` has the variants of the loadings' prior. The posterior is independent over every z_nk and w_dk, with means
z, w and variances v, s. The precisions alpha and beta maximise the bound, which is what vague gamma priors give.
Arrays with a feature axis are float32; the others are float64.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cellchoir.factor_model.blocks import Data, View, get_triangle, map_views
from cellchoir.factor_model.likelihood import FeatureSums, ProfileNoise
from cellchoir.factor_model.loadings import ViewState, update_loadings
from cellchoir.factor_model.rotation import Moments, optimize_rotation

# A factor whose means hold less than this share of its second moment has collapsed onto the prior.
_COLLAPSED = 1e-3
_MAX_PRECISION = 1e10
_ROTATION_STEPS = 5


@dataclass
class Posterior:
    """The state of a fit.

    Attributes
    ----------
    z, v, beta
        The scores' means and variances, both (N, K), and their prior precisions (G, K).
    views
        The views in which some feature varies.
    private
        (K,), marks the factors that only small views may use.
    membership, influence
        As in `Data`.
    """

    z: np.ndarray
    v: np.ndarray
    beta: np.ndarray
    views: list[ViewState]
    private: np.ndarray
    membership: np.ndarray
    influence: np.ndarray

    @classmethod
    def from_data(cls, data: Data) -> Self:
        """Return the state without factors."""
        varying = [view for view in data.views if view.blocks]
        views = map_views(ViewState.from_view, varying, sum(view.weighted_count for view in varying))
        study_count, sample_count = data.membership.shape
        z = np.zeros((sample_count, 0))
        return cls(z, z, np.zeros((study_count, 0)), views, np.zeros(0, dtype=bool), data.membership, data.influence)

    def add_factors(self, scores: np.ndarray, *, private_count: int = 0) -> Self:
        """Return a copy with further factors that start at `scores` (N, any). The last `private_count` are private."""
        count = scores.shape[1]
        private = np.append(self.private, np.arange(count) >= count - private_count)
        views = []
        for state in self.views:
            w = np.vstack([state.w, np.zeros((count, state.w.shape[1]), dtype=np.float32)])
            alpha = _limit_precisions(np.append(state.alpha, np.ones(count)), state.view, private)
            scales = np.vstack([state.precision_scales, np.tile(state.initial_scales, (count, 1))])
            noises = list(map(copy, state.noises))
            views.append(replace(state, noises=noises, w=w, precision_scales=scales, alpha=alpha))
        z, v = np.hstack([self.z, scores]), np.hstack([self.v, np.full(scores.shape, 1e-6)])
        beta = np.hstack([self.beta, np.ones((len(self.beta), count))])
        return replace(self, z=z, v=v, beta=beta, views=views, private=private)


def map_states[R](function: Callable[[ViewState], R], states: list[ViewState]) -> list[R]:
    """Apply `function` to each view's state, as `map_views` does."""
    return map_views(function, states, sum(state.view.weighted_count for state in states))


def maximize_elbo(state: Posterior, *, max_iter: int, tol: float) -> tuple[np.ndarray, bool]:
    """Update `state` until an iteration gains under tol^2 per observed value and changes no score by `tol`.

    The change is a root mean square over the samples. Factors that only fit noise are exempt: they drift for hundreds
    of iterations without changing the others. Factors that collapse are removed.

    Returns the ELBO after each iteration, and whether the fit converged.
    """
    value_count = sum(float(block.counts.sum()) for view in state.views for block in view.view.blocks)
    bound, sums = _update_views(state)
    elbo, converged = [bound], not state.z.size
    while not converged and len(elbo) < max_iter:
        before = state.z
        _rotate_factors(state, _update_scores(state, sums), tol)
        change = np.sqrt(np.mean((state.z - before) ** 2, axis=0))
        is_active = np.mean(state.z**2, axis=0) > _COLLAPSED
        if not is_active.all():
            _keep_factors(state, is_active)
        bound, sums = _update_views(state)
        elbo.append(bound)
        if elbo[-1] - elbo[-2] < tol**2 * value_count or not is_active.any():
            converged = not (_find_resolved_factors(state) & (change[is_active] >= tol)).any()
    return np.array(elbo), converged


def centre_scores(state: Posterior) -> None:
    """Move each study's mean score into the estimated feature means, and update the scores about those."""
    means = state.membership @ state.z / state.membership.sum(axis=1, keepdims=True)
    weighted = [(view, noise) for view in state.views for noise in view.noises if isinstance(noise, ProfileNoise)]
    for view, noise in weighted:
        noise.shift_offset(means[noise.block.study] @ view.w)
    if weighted and state.z.size:
        _update_scores(state, map_states(_sum_over_features, state.views))


def _find_resolved_factors(state: Posterior) -> np.ndarray:
    """Mark the factors that have, in some view, loadings larger than their uncertainty."""
    return np.asarray(np.any([(view.w**2 / view.s).mean(axis=1) > 1 for view in state.views], axis=0))


def _limit_precisions(alpha: np.ndarray, view: View, private: np.ndarray) -> np.ndarray:
    """Keep the loadings' prior precisions finite, and switch private factors off in a large view."""
    return np.where(private & (not view.is_small), _MAX_PRECISION, np.minimum(alpha, _MAX_PRECISION))


def _update_views(state: Posterior) -> tuple[float, list[list[FeatureSums]]]:
    """Update all loadings and noise. Return the ELBO, and each block's sums for the update of the scores."""
    beta = state.membership.T @ state.beta
    score_bound = float((1 + np.log(beta * state.v) - beta * (state.z**2 + state.v)).sum())
    z, v = state.z.astype(np.float32), state.v.astype(np.float32)
    rows, columns, index = get_triangle(z.shape[1])
    products = z[:, rows] * z[:, columns]
    products[:, index.diagonal()] += v
    fitted_z, products = z * state.influence[:, None], products * state.influence[:, None]

    def update_and_sum(view: ViewState) -> tuple[float, list[FeatureSums]]:
        sums = [noise.sum_over_samples(fitted_z[noise.block.rows], products[noise.block.rows]) for noise in view.noises]
        bound = update_loadings(view, sums)
        for noise, part in zip(view.noises, sums, strict=True):
            bound += noise.update_parameters(z[noise.block.rows], v[noise.block.rows], view.w, view.s, part)
        return bound, _sum_over_features(view)

    results = map_states(update_and_sum, state.views)
    return (score_bound + sum(bound for bound, _ in results)) / 2, [sums for _, sums in results]


def _update_scores(state: Posterior, sums: list[list[FeatureSums]]) -> Moments:
    """Solve (diag(beta) + sum_d p_nd E[w_d w_d']) z_n = sum_d p_nd y_nd w_d.

    v_nk is the inverse of that matrix's k-th diagonal entry. Returns the sums that the rotation needs.
    """
    (n, k), membership = state.z.shape, state.membership
    target, gram, index = np.zeros((n, k)), np.zeros((n, k * (k + 1) // 2)), get_triangle(k)[2]
    uncertainty = np.zeros((len(state.views), n, k))
    for m, (view, parts) in enumerate(zip(state.views, sums, strict=True)):
        for noise, part in zip(view.noises, parts, strict=True):
            gram[noise.block.rows] += part.gram
            uncertainty[m, noise.block.rows] = part.uncertainty
            target[noise.block.rows] += part.target

    precision = gram[:, index]
    diagonal = np.einsum("nkk->nk", precision)
    diagonal += uncertainty.sum(axis=0) + membership.T @ state.beta
    state.z, state.v = np.linalg.solve(precision, target[:, :, None])[:, :, 0], 1 / diagonal

    z, v = state.z * state.influence[:, None], state.v * state.influence[:, None]
    outer = (z[:, :, None] * z[:, None]).reshape(n, k * k)
    ww, s = zip(*(view.sum_prior_moments() for view in state.views), strict=True)
    return Moments(
        zz_by_s=(uncertainty.mT @ outer).reshape(-1, k, k, k),
        v_by_s=(uncertainty * v).sum(axis=1),
        ww_by_v=(v.T @ gram)[:, index],
        ww=np.array(ww, dtype=float),
        s=np.array(s, dtype=float),
        n_features=np.array([[view.w.shape[1]] for view in state.views], dtype=float),
        zz=(membership @ outer).reshape(-1, k, k),
        v=membership @ v,
        n_samples=membership @ state.influence[:, None],
    )


def _sum_over_features(view: ViewState) -> list[FeatureSums]:
    return [noise.sum_over_features(view.w, view.s) for noise in view.noises]


def _rotate_factors(state: Posterior, moments: Moments, tol: float) -> None:
    """Apply the best rotation, update both prior precisions, and scale each factor to mean E[z^2] = 1.

    The rotation's bound is that of Gaussian loadings, so sparse factors are only scaled.
    """
    if state.views[0].theta is None:
        is_free = state.private == state.private[:, None]
        rotation = optimize_rotation(moments, is_free, max_steps=_ROTATION_STEPS, tol=tol / 5)
        forward, inverse = rotation.forward, rotation.inverse
        alphas, beta = rotation.loading_precision, rotation.score_precision
    else:
        forward = inverse = np.eye(len(state.private))
        alphas = np.array([view.alpha for view in state.views])
        beta = moments.n_samples / (np.einsum("gkk->gk", moments.zz) + moments.v)
    z = state.z @ forward
    power = np.mean(z**2 + state.v, axis=0)
    scale = np.sqrt(power)
    state.z, state.v, state.beta = z / scale, state.v / power, beta * power
    inverse = (scale[:, None] * inverse).astype(np.float32)
    for view, alpha in zip(state.views, alphas / power, strict=True):
        view.w, view.alpha = inverse @ view.w, _limit_precisions(alpha, view.view, state.private)


def _keep_factors(state: Posterior, keep: np.ndarray) -> None:
    state.z, state.v, state.beta = state.z[:, keep], state.v[:, keep], state.beta[:, keep]
    state.private = state.private[keep]
    for view in state.views:
        view.w, view.precision_scales, view.alpha = view.w[keep], view.precision_scales[keep], view.alpha[keep]
        view.theta = None if view.theta is None else view.theta[keep]
