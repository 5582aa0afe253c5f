"""Confidence intervals of fractions, from the variance components of the model."""

from typing import NamedTuple

import numpy as np

from cellchoir.deconvolution.method import INTERVAL_Z_SCORE


class ErrorModel(NamedTuple):
    """Errors that no fit can see, as multiples of the platform variance. `bench_accuracy.py` chooses them.

    Attributes
    ----------
    type_bias
        The variance of a shift that all markers of a type share, which is an error of the type's log amount.
    discrepancy
        The variance of arcsin(sqrt(fraction)), summed over types: cells in the tissue are not the reference's, so a
        part of each type is assigned to others. Unlike the first, this error does not vanish with the fraction.
    """

    type_bias: float = 0.25
    discrepancy: float = 0.09


class Composition(NamedTuple):
    """Fractions with their errors."""

    fractions: np.ndarray  # (n_samples, n_types)
    covariance: np.ndarray  # (n_samples, n_types, n_types): of the log amounts.
    discrepancy: np.ndarray  # (n_samples, n_types): the further variance of arcsin(sqrt(fraction)).


def compute_intervals(composition: Composition, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the limits of the summed fractions of `groups` (n_groups, n_types; 0 or 1), each (n_samples, n_groups).

    The variance components are added on the scale arcsin(sqrt(fraction)), where an interval can reach 0 and 1.
    """
    fractions, covariance, discrepancy = composition
    sums = np.clip(fractions @ groups.T, 1e-15, 1 - 1e-15)
    jacobians = fractions[:, None] * (groups - sums[:, :, None])
    variances = np.vecdot(jacobians @ covariance, jacobians).clip(0) / (4 * sums * (1 - sums))
    variances += discrepancy @ groups.T / groups.sum(axis=1) * (groups.sum(axis=1) < fractions.shape[1])
    angles, margins = np.arcsin(np.sqrt(sums)), INTERVAL_Z_SCORE * np.sqrt(variances)
    lower, upper = (np.sin(np.clip(limit, 0, np.pi / 2)) ** 2 for limit in (angles - margins, angles + margins))
    exact = np.minimum(fractions @ groups.T, 1)
    return np.minimum(lower, exact), np.maximum(upper, exact)
