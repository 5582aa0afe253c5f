"""Where a reference lies on a factor model's scale, and how the factors move RNA content."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_STATE_ERROR = 0.15  # Types' states that differ by less than this, in units of score, are taken as much the same.


class View(NamedTuple):
    """One cell type's part of the model, on the genes that the reference has."""

    genes: np.ndarray  # (n_genes,): positions among all genes.
    loadings: np.ndarray  # (n_factors, n_genes)
    loading_sd: np.ndarray  # (n_factors, n_genes)
    precisions: np.ndarray  # (n_genes,): of the model's noise.
    prior: float  # What the model added before taking logs, on the reference's scale.
    log_ratios: np.ndarray  # (n_genes,): the reference's logs less the model's centres.
    pooling: np.ndarray  # (n_genes,): J = ln(mean(exp(scores . loadings))) over the model's samples.


def estimate_reference_states(views: Sequence[View]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the scores of each type's reference cells, and the part of each view's log ratios due to its state.

    Model: log_ratios = a + z . loadings + h J, with z ~ N(0, I). A pooled reference is a mean of counts and not
    of logs, which raises each gene by J; h is 1 then, and 0 for cells that are all in one state.
    """
    states, shares = map(np.array, zip(*map(_fit_state, views), strict=True))
    # Types come from the same samples, and a false difference between their states would pass for composition.
    information = np.array([view.loadings**2 @ view.precisions for view in views]) + 1e-12
    departures = states - np.average(states, axis=0, weights=information)
    states -= departures / (1 + (departures / _STATE_ERROR) ** 2)
    return states, [z @ view.loadings + h * view.pooling for z, h, view in zip(states, shares, views, strict=True)]


def _fit_state(view: View) -> tuple[np.ndarray, float]:
    """Fit z and h with Student-t errors."""
    x = np.vstack([view.loadings, np.ones(len(view.log_ratios)), view.pooling])
    prior = np.diag([1.0] * len(view.loadings) + [0.0, 1.0])
    weights = view.precisions / np.median(view.precisions)
    robust, variance = weights, np.var(view.log_ratios) + 1e-6
    for _ in range(10):
        curvature, gradient = (x * robust) @ x.T + variance * prior, x @ (robust * view.log_ratios)
        h = float(np.clip(np.linalg.solve(curvature, gradient)[-1], 0, 1))
        others = np.linalg.solve(curvature[:-1, :-1], gradient[:-1] - h * curvature[:-1, -1])
        squares = weights * (view.log_ratios - np.append(others, h) @ x) ** 2
        variance = 2.2 * np.median(squares) + 1e-6  # The median of a chi-square is 1 / 2.2.
        robust = weights * 5 / (4 + squares / variance)
    return others[:-1], h


def estimate_content_slopes(log_sizes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return how each factor moves each type's log count of unmoved genes per cell, as (n_types, n_factors).

    Depth differs between samples, so only differences between types show. Slopes are shrunk by their error.
    log_sizes: (n_samples, n_types), the log of TMM library size per cell, NaN where a sample lacks the type.
    """
    slopes = np.zeros((log_sizes.shape[1], scores.shape[1]))
    is_known = np.isfinite(log_sizes)
    is_known &= is_known.sum(axis=1, keepdims=True) > 1
    sizes = np.ma.masked_array(log_sizes, ~is_known)
    for _ in range(10):  # With types missing, the two centrings disturb each other.
        sizes = sizes - sizes.mean(axis=0)
        sizes = sizes - sizes.mean(axis=1, keepdims=True)
    for k, rows in enumerate(is_known.T):
        if (n_free := rows.sum() - scores.shape[1] - 1) > 1:
            x, y = scores[rows] - scores[rows].mean(axis=0), sizes.data[rows, k]
            inverse = np.linalg.inv(x.T @ x + 0.1 * np.eye(x.shape[1]))
            fitted = inverse @ x.T @ y
            errors = np.diag(inverse) * ((y - x @ fitted) ** 2).sum() / n_free
            slopes[k] = fitted * np.maximum(1 - errors / (fitted**2 + 1e-12), 0)
    return slopes
