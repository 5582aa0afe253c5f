"""Pearson's correlation, for many pairs of vectors at once."""

import numpy as np


def compute_correlation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return Pearson's r along the last axis, and 0 where either side is constant."""
    a, b = a - a.mean(axis=-1, keepdims=True), b - b.mean(axis=-1, keepdims=True)
    return np.asarray(np.vecdot(a, b) / np.maximum(np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)), 1e-300))
