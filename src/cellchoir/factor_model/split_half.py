"""Refits on disjoint halves of the donors, matched to the factors of a fit of all."""

from collections.abc import Iterator

import numpy as np

from cellchoir.factor_model.blocks import TrainingData
from cellchoir.factor_model.factorisation import fit_factors

# Each half needs the three samples of a fit.
MIN_DONORS = 6
# A factor is stable if its loadings from the two halves correlate above MIN_AGREEMENT in this fraction of the splits.
MIN_AGREEMENT, MIN_SPLIT_FRACTION = 0.2, 0.75


def iterate_half_fits(
    data: TrainingData,
    reference: np.ndarray,
    weights: np.ndarray,
    donors: np.ndarray,
    *,
    rng: np.random.Generator,
    sparse: bool = False,
    max_iter: int = 1000,
) -> Iterator[np.ndarray]:
    """Yield, for one random split after another, both halves' loadings times `weights`, shape (2, K, D).

    They have the order and signs of `reference` (K, D), which is weighted too. An unmatched factor has zeros.
    donors: (N,), codes.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    donor_studies = data.study_codes[np.unique(donors, return_index=True)[1]]
    while True:
        # Donors alternate between the halves in random order within each study.
        ranks = np.argsort(np.lexsort((rng.random(len(donor_studies)), donor_studies)))
        matched = np.zeros((2, *reference.shape))
        for half in range(2):
            rows = np.flatnonzero(ranks[donors] % 2 == half)
            rank = min(len(reference), len(rows) - 1)
            fit = fit_factors(data.select_rows(rows), rank, rng=rng, sparse=sparse, max_iter=max_iter)
            loadings = fit.loadings.T * weights
            r = _standardise_rows(reference) @ _standardise_rows(loadings).T
            factors, matches = linear_sum_assignment(np.abs(r), maximize=True)
            matched[half, factors] = loadings[matches] * np.sign(r[factors, matches])[:, None]
        yield matched


def _standardise_rows(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(axis=1, keepdims=True)
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-300))
