"""Scores given fixed loadings, on plain arrays.

With w and s the posterior means and variances of the loadings, and tau the noise precisions, a sample's scores solve

    (diag(beta) + sum_d tau_d (w_d w_d' + c diag(s_d))) z = sum_d tau_d y_d w_d

over the features that it has. With c = 1 that is the fit's own update: a fitted sample finds its own noise in w, which
inflates the right side, and s makes up for it. A new sample has E[y] = w z, so there s would only shrink the scores,
and c = 0. We measure c as the sample's squared correlation with the nearest fitted one, in the residuals.

In a view with precision weights, tau depends on the weight of the profile, which is estimated together with z.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from cellchoir.factor_model.likelihood import update_profile_variances
from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.threads import map_in_threads

_SCORING_STEPS, _CENTRING_STEPS = 4, 3


@dataclass(frozen=True)
class ObservedView:
    """N samples in one view of D features.

    Attributes
    ----------
    y, tau
        (N, D): the centred values and their noise precisions, both 0 where a value is missing.
    w, s
        (D, K): the loadings' means and variances.
    overlap
        (N,): c, from 0 to 1.
    has_free_level
        (N,): whether a sample's values are known only up to a constant, as the log-ratios of some cell types are.
    residual_variance
        (N, D): the part of 1 / tau that a profile's weight divides, or None if the view has no precision weights.
    """

    y: np.ndarray
    tau: np.ndarray
    w: np.ndarray
    s: np.ndarray
    overlap: np.ndarray
    has_free_level: np.ndarray
    residual_variance: np.ndarray | None = None

    @classmethod
    def from_values(
        cls,
        y: np.ndarray,
        tau: np.ndarray,
        w: np.ndarray,
        sd: np.ndarray,
        *,
        residual_variance: np.ndarray | None = None,
        is_relative: bool = False,
    ) -> Self:
        """Take values in which NaN is missing. If they are relative, a sample that lacks one gets a free level."""
        is_observed = ~np.isnan(y) & (tau > 0)
        has_free_level = is_relative & is_observed.any(axis=1) & ((tau > 0) & ~is_observed).any(axis=1)
        y, tau = np.where(is_observed, y, 0), np.where(is_observed, tau, 0)
        variance = None if residual_variance is None else np.where(is_observed, residual_variance, 0)
        return cls(y, tau, w, sd**2, np.zeros(len(y)), has_free_level, variance)

    def select_rows(self, rows: np.ndarray) -> Self:
        """Keep the samples of a mask."""
        if rows.all():
            return self
        variance = None if self.residual_variance is None else self.residual_variance[rows]
        y, tau, overlap, has_free_level = self.y[rows], self.tau[rows], self.overlap[rows], self.has_free_level[rows]
        return type(self)(y, tau, self.w, self.s, overlap, has_free_level, variance)

    def weight_profiles(self, z: np.ndarray) -> Self:
        """Return the view with the precisions that each profile's estimated weight gives, at scores z (N, K)."""
        if (variance := self.residual_variance) is None:
            return self
        dtype = self.y.dtype
        squares = (self.y - z.astype(dtype) @ self.w.T.astype(dtype)) ** 2
        squares += (self.overlap[:, None] * z**2).astype(dtype) @ self.s.T.astype(dtype)
        t, shares = np.ones(len(z)), self.tau * variance
        squares *= self.tau
        for _ in range(_SCORING_STEPS):
            t = update_profile_variances(t, *_sum_variance_scores(shares, squares, t))
        return replace(self, tau=self.tau / (1 + shares * (t - 1).astype(dtype)[:, None]), residual_variance=None)

    def add_cohort_means(self, z: np.ndarray, members: np.ndarray) -> Self:
        """Add back what the scores z (N, K) explain of the weighted means that centred each cohort.

        members: (cohorts, N), an indicator. An unweighted view stays on its observed means, as in the fit.
        """
        if self.residual_variance is None:
            return self
        means = members @ (self.tau * (z @ self.w.T)) / np.maximum(members @ self.tau, 1e-30)
        return replace(self, y=self.y + (members.T @ means) * (self.tau > 0))

    def compute_similarity(self, fitted_residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Square the positive correlations (N, N') with the fitted samples' residuals (N', D), NaN if missing."""
        own, fitted = (np.nan_to_num(x.astype(self.y.dtype)) for x in (self.compute_residuals(z), fitted_residuals))
        # Fitted samples share a few patterns of missing values, so each pattern's sum of squares is computed once.
        is_fitted = np.isfinite(fitted_residuals)
        codes = {row.tobytes(): index for index, row in enumerate(is_fitted)}
        rows, pattern = np.unique([codes[row.tobytes()] for row in is_fitted], return_inverse=True)
        squares = (own**2 @ is_fitted[rows].T.astype(own.dtype))[:, pattern] * (self.tau @ fitted.T**2)
        return np.asarray(((own * np.sqrt(self.tau)) @ fitted.T).clip(0) ** 2 / np.maximum(squares, 1e-30))

    @cached_property
    def n_features(self) -> np.ndarray:
        """How many features each sample has, shape (N,)."""
        return np.asarray(np.count_nonzero(self.tau, axis=1))

    @cached_property
    def target(self) -> np.ndarray:
        """The view's share of the right side, shape (N, K)."""
        return np.asarray((self.tau * self._remove_level(self.y)) @ self.w)

    @cached_property
    def gram(self) -> np.ndarray:
        """The view's share of the matrix on the left, shape (N, K, K)."""
        feature_count, k = self.w.shape
        outer = (self.w[:, :, None] * self.w[:, None]).reshape(feature_count, k * k)
        gram = (self.tau @ outer).reshape(-1, k, k)
        gram += (self.overlap[:, None] * (self.tau @ self.s))[:, :, None] * np.eye(k)
        tau = self.tau[self.has_free_level]
        along_level = tau @ self.w / np.sqrt(tau.sum(axis=1, keepdims=True))
        gram[self.has_free_level] -= along_level[:, :, None] * along_level[:, None]
        return np.asarray(gram)

    def compute_residuals(self, z: np.ndarray) -> np.ndarray:
        """Compute what scores (N, K) leave unexplained, in units of the noise: (N, D), and 0 where missing."""
        return np.asarray(np.sqrt(self.tau) * self._remove_level(self.y - z @ self.w.T))

    def compute_misfit(self, z: np.ndarray) -> np.ndarray:
        """Compute each sample's mean squared residual, shape (N,); 0 if it lacks the view."""
        return np.asarray((self.compute_residuals(z) ** 2).sum(axis=1) / np.maximum(self.n_features, 1))

    def _remove_level(self, values: np.ndarray) -> np.ndarray:
        if not self.has_free_level.any():
            return values
        level = np.vecdot(self.tau, values) / np.maximum(self.tau.sum(axis=1), 1e-30)
        return np.asarray(values - (self.has_free_level * level)[:, None])


def compute_posterior(gram: np.ndarray, target: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores' means (N, K) and covariances (N, K, K), under prior precisions `beta` (N, K)."""
    covariance = np.linalg.inv(gram + beta[:, :, None] * np.eye(beta.shape[1]))
    return np.matvec(covariance, target), covariance


def compute_joint_posterior(views: Sequence[ObservedView], beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `compute_posterior` given all the views."""
    return compute_posterior(*_sum_views(views), beta)


def weight_views(views: Sequence[ObservedView], beta: np.ndarray) -> list[ObservedView]:
    """Estimate the profiles' weights, alternating with the scores."""
    weighted = list(views)
    for _ in range(2):
        z, _ = compute_joint_posterior(weighted, beta)
        weighted = map_in_threads(partial(ObservedView.weight_profiles, z=z), views)
    return weighted


def centre_cohorts(views: Sequence[ObservedView], beta: np.ndarray, members: np.ndarray) -> list[ObservedView]:
    """Move views that are centred on each cohort's weighted means to where the cohort's mean score is 0."""
    centred = list(views)
    for _ in range(_CENTRING_STEPS):
        z, _ = compute_joint_posterior(centred, beta)
        z -= members.T @ (members @ z / members.sum(axis=1, keepdims=True))
        centred = [view.add_cohort_means(z, members) for view in views]
    return centred


def estimate_training_overlap(
    views: Sequence[ObservedView], fitted_residuals: Iterable[np.ndarray], beta: np.ndarray
) -> tuple[list[ObservedView], np.ndarray]:
    """Measure c in each view, at the scores that the samples would have if they had been fitted.

    Also return the similarity (N, N') to each fitted sample, averaged over each new sample's features.
    """
    as_fitted = weight_views([replace(view, overlap=np.ones(len(beta))) for view in views], beta)
    z, _ = compute_joint_posterior(as_fitted, beta)
    measured, total = [], np.zeros(())
    for view, residuals in zip(views, fitted_residuals, strict=True):
        similarity = view.compute_similarity(residuals, z)
        measured.append(replace(view, overlap=similarity.max(axis=1)))
        total = total + view.n_features[:, None] * similarity
    return measured, total / np.sum([view.n_features for view in views], axis=0)[:, None]


def compute_pseudo_inverse_scores(views: Sequence[ObservedView]) -> np.ndarray:
    """Multiply each sample by the pseudo-inverse of the loadings of the features that it has, shape (N, K)."""
    gram, target = _sum_views([replace(view, tau=np.sign(view.tau), overlap=0 * view.overlap) for view in views])
    return np.asarray(np.matvec(np.linalg.pinv(gram, rtol=1e-10, hermitian=True), target))


@compile_kernel(fastmath=True)
def _sum_variance_scores(shares: np.ndarray, squares: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Return the gradient and information (2, N) of `update_profile_variances`.

    shares, squares: (N, D), the residual variance and the squared residuals, each times the precision at t = 1.
    """
    sums = np.empty((2, len(t)))
    for n in range(len(t)):
        gradient = information = 0.0
        for d in range(shares.shape[1]):
            factor = 1 / (1 + shares[n, d] * (t[n] - 1))
            gradient += shares[n, d] * factor * (squares[n, d] * factor - 1)
            information += (shares[n, d] * factor) ** 2
        sums[0, n], sums[1, n] = gradient, information
    return sums


def _sum_views(views: Sequence[ObservedView]) -> tuple[np.ndarray, np.ndarray]:
    return np.sum([view.gram for view in views], axis=0), np.sum([view.target for view in views], axis=0)
