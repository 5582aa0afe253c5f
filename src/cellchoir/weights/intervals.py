"""The scale on which weights are reported, their intervals, and when they count as identified."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

CONFIDENCE_LEVEL = 0.9
PRIOR_SD = 1.5  # Of a log weight: nine types in ten are within twelvefold of the typical one.
MAX_SPAN = 5.0
MIN_CELLS = 5

type IdentifiabilityCode = Literal[
    "", "absent", "unmixed", "too_few_cells", "collinear", "wide_interval", "no_ratio", "platform"
]

REASONS: dict[IdentifiabilityCode, str] = {
    "absent": "in no calibration sample",
    "unmixed": "never mixed with another type",
    "too_few_cells": f"fewer than {MIN_CELLS} reference cells",
    "collinear": "too alike to another type",
    "wide_interval": f"interval wider than {MAX_SPAN:g}-fold",
    "no_ratio": "no identified type to compare with",
    "platform": f"platform effects allow over {MAX_SPAN:g}-fold as RNA content; valid for calibration",
    "": "",
}


class Uncertainty(NamedTuple):
    """The components of the variance of each type's log weight."""

    within: np.ndarray  # From genes and cells.
    between: np.ndarray  # From differences between the bulk samples.
    # From effects that all markers of a type share. They bias a weight as RNA content, but not as a calibration factor.
    systematic: np.ndarray | float = 0.0


def normalize_weights(weights: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Scale weights (types last) so that the mean cell of a composition weighs 1."""
    return np.asarray(weights / np.maximum(np.vecdot(weights, fractions), 1e-300)[..., None])


def compute_intervals(
    weights: np.ndarray, uncertainty: Uncertainty, fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return Student-t intervals on the log scale. The few bulks behind `between` set the degrees of freedom."""
    variance = uncertainty.within + uncertainty.between + uncertainty.systematic
    n_bulks = np.maximum(np.count_nonzero(fractions, axis=0), 2)
    freedom = (n_bulks - 1) * (variance / np.maximum(uncertainty.between, 1e-3 * variance + 1e-300)) ** 2
    margin = stdtrit(np.maximum(freedom, 1), (1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(variance)
    factor = np.exp(np.minimum(margin, 4 * PRIOR_SD))
    return weights / factor, weights * factor


def check_identifiability(
    spans: tuple[np.ndarray, np.ndarray], fractions: np.ndarray, n_cells: np.ndarray, is_collinear: np.ndarray
) -> pd.Series:
    """Return each type's `IdentifiabilityCode`, empty if it is identified.

    spans: upper / lower of the interval, without and with the systematic error.
    """
    is_present = fractions > 0
    is_mixed = is_present[is_present.sum(axis=1) > 1].any(axis=0)
    conditions = [~is_present.any(axis=0), ~is_mixed, n_cells < MIN_CELLS, is_collinear, spans[0] > MAX_SPAN]
    codes = pd.Series(np.select(conditions, list(REASONS)[: len(conditions)], ""))
    # Weights are ratios, so a single identified type is uninformative, however narrow its interval.
    if (codes == "").sum() == 1:
        return codes.replace("", "no_ratio")
    return codes.mask((codes == "") & (spans[1] > MAX_SPAN), "platform")
