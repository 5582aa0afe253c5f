"""Calibration of fractions on samples of known composition, and on the expected mean composition of a cohort.

With f the estimate and m its mean in the known samples, the calibrated fractions F are

    F_k ~ m_k exp(d_k) (f_k / m_k)^exp(b)        sqrt(known) = sqrt(F) + g(f) + noise

The shifts d have the covariance of the shared error, b is normal, and g is a Gaussian process over compositions, which
takes the part of the discrepancy that similar samples share. Known values are shares of classes of types.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

from cellchoir.deconvolution.methods.choir.intervals import Composition

_LOG_SLOPE_SD = 0.2
_KERNEL_WIDTH = 0.5  # A distance between the square roots of two compositions.
_SMOOTH_SHARE = 0.7  # Of the discrepancy. The rest is each sample's own.
_MEASUREMENT_VARIANCE = 0.01**2  # Of the square root of a given fraction.


class Observations(NamedTuple):
    """Known shares of classes, and the uncalibrated fractions of the samples that they describe."""

    estimates: np.ndarray  # (n_samples, n_types)
    shares: np.ndarray  # (n_samples, n_classes), or one row for their mean. Rows sum to 1.
    membership: np.ndarray  # (n_classes, n_types): 0 or 1. A type may be in no class.


def calibrate_fractions(
    composition: Composition,
    shared_covariance: np.ndarray,
    known: Observations | None,
    expected: Observations | None,
) -> tuple[Composition, np.ndarray]:
    """Return the calibrated composition and the shifts d. Its covariance gains the posterior of `shared_covariance`."""
    from scipy.optimize import least_squares

    fractions, type_count = composition.fractions, len(shared_covariance)
    values, vectors = np.linalg.eigh(shared_covariance)
    root = vectors * np.sqrt(values.clip(0))
    centre = np.zeros(type_count) if known is None else np.log(known.estimates.mean(axis=0))
    discrepancy = float(composition.discrepancy.mean())
    smooth, noise = _SMOOTH_SHARE * discrepancy, (1 - _SMOOTH_SHARE) * discrepancy + _MEASUREMENT_VARIANCE
    kernel = np.zeros((0, 0)) if known is None else smooth * _compute_kernel(known.estimates, known.estimates)
    cholesky = np.linalg.cholesky(kernel + noise * np.eye(len(kernel)))

    def apply_calibration(estimates: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        slope = 1 if known is None else np.exp(_LOG_SLOPE_SD * parameters[-1])
        return normalize_rows(np.exp(centre + root @ parameters[:-1] + slope * (np.log(estimates) - centre)))

    def compute_errors(observed: Observations, parameters: np.ndarray) -> np.ndarray:
        predicted = normalize_rows(apply_calibration(observed.estimates, parameters) @ observed.membership.T)
        predicted = predicted.mean(axis=0) if observed is expected else predicted
        return np.asarray(np.sqrt(observed.shares) - np.sqrt(predicted))

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        parts = [parameters]
        if known is not None:
            parts.append(solve_triangular(cholesky, compute_errors(known, parameters), lower=True).ravel())
        if expected is not None:
            parts.append(compute_errors(expected, parameters).ravel() / np.sqrt(_MEASUREMENT_VARIANCE))
        return np.concatenate(parts)

    solution = least_squares(compute_residuals, np.zeros(type_count + 1))
    posterior = np.linalg.inv(solution.jac.T @ solution.jac)
    calibrated, remaining = apply_calibration(fractions, solution.x), composition.discrepancy
    covariance = composition.covariance + root @ posterior[:-1, :-1] @ root.T
    if known is not None:
        deviations = _LOG_SLOPE_SD * (np.log(fractions) - centre)
        covariance = covariance + posterior[-1, -1] * deviations[:, :, None] * deviations[:, None]
        cross = smooth * _compute_kernel(fractions, known.estimates)
        corrections = cross @ cho_solve((cholesky, True), compute_errors(known, solution.x))
        calibrated = _correct_classes(calibrated, corrections, known.membership)
        explained = (solve_triangular(cholesky, cross.T, lower=True) ** 2).sum(axis=0)
        is_own_class = known.membership.sum(axis=1) @ known.membership == 1
        remaining = remaining + _MEASUREMENT_VARIANCE - explained[:, None] * is_own_class
    return Composition(calibrated, covariance, remaining.clip(0)), root @ solution.x[:-1]


def normalize_rows(amounts: np.ndarray) -> np.ndarray:
    """Scale each row to sum to 1."""
    return np.asarray(amounts / amounts.sum(axis=-1, keepdims=True))


def _compute_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the squared exponential kernel on the square roots of compositions, which are unit vectors."""
    return np.asarray(np.exp((np.sqrt(first) @ np.sqrt(second).T - 1) / _KERNEL_WIDTH**2))


def _correct_classes(fractions: np.ndarray, corrections: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Add `corrections` to the square roots of the classes' shares. Their total, and ratios within a class, stay."""
    shares = normalize_rows(fractions @ membership.T)
    corrected = normalize_rows(np.maximum(np.sqrt(shares) + corrections, np.sqrt(shares) / 100) ** 2)
    return np.asarray(fractions * (1 + (corrected / shares - 1) @ membership))
