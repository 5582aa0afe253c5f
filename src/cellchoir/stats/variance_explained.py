"""Variance explained by a low-rank model: 1 - RSS/TSS over the observed entries."""

import numpy as np


def compute_sums_of_squares(
    values: np.ndarray,
    scores: np.ndarray,
    loadings: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    recentre: bool = False,
) -> np.ndarray:
    """Return TSS - RSS of each factor alone, then of all factors together, and then TSS: shape (K + 2,).

    The sums of several groups of samples can be added before `to_variance_fractions`.

    Parameters
    ----------
    values, scores, loadings
        (N, D), centred, NaN where missing; (N, K); and (D, K).
    weights
        (N, D), of the squares. They are scaled to mean 1 in each feature, so features count by their variance.
    recentre
        Take each feature's values and residuals about their weighted means.
    """
    if (is_missing := np.isnan(values)).any() or (recentre and weights is None):
        weights = (~is_missing).astype(values.dtype) if weights is None else np.where(is_missing, 0, weights)
        values = np.where(is_missing, 0, values)
    scores, loadings = scores.astype(values.dtype), loadings.astype(values.dtype)
    if weights is None:
        gram = (scores.T @ scores) * (loadings.T @ loadings)
        weighted, separate, joint = values, gram.diagonal(), gram.sum()
    else:
        counts = np.maximum(np.count_nonzero(weights, axis=0), 1).astype(values.dtype)
        weights = weights * (counts / np.maximum(weights.sum(axis=0), 1e-30))
        separate = (scores**2 * (weights @ loadings**2)).sum(axis=0)
        joint = np.vecdot(weights, (scores @ loadings.T) ** 2).sum()
        if recentre:
            values = values - np.einsum("nd,nd->d", weights, values) / counts
            fitted_sums = (weights.T @ scores) * loadings
            separate -= (1 / counts) @ fitted_sums**2
            joint -= (1 / counts) @ fitted_sums.sum(axis=1) ** 2
        weighted = weights * values
    products = 2 * np.vecdot(scores.T, (weighted @ loadings).T)
    total = np.vecdot(weighted, values).sum(dtype=float)
    return np.array([*(products - separate), products.sum() - joint, total])


def to_variance_fractions(sums: np.ndarray) -> np.ndarray:
    """Convert sums (..., K + 2) to the fraction, in 0..1, that each factor and then all explain: (..., K + 1)."""
    return np.asarray((sums[..., :-1] / np.maximum(sums[..., -1:], 1e-300)).clip(0, 1))
