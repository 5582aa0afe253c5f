"""Samples that would take a factor from a program.

The bound always gains more from a factor of one sample's own than from lowering that sample's weight, so the weights
alone cannot prevent such a factor.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from cellchoir.factor_model.blocks import TrainingData
from cellchoir.factor_model.factorisation import Factorisation

_MAX_SHARE = 0.5
# Among few samples the largest share is often above that by chance, so it must pass Grubbs' test at this level too.
_SIGNIFICANCE = 0.01
_MAX_FRACTION = 0.15
_MIN_STUDY_SAMPLES = 5


def fit_without_outliers(
    data: TrainingData, fit_data: Callable[[TrainingData], Factorisation], count_supported: Callable[[], int]
) -> tuple[TrainingData, Factorisation]:
    """Repeat a weighted fit, with one more outlier each time, while factors that one sample dominates displace others.

    They do if fewer remain than `count_supported` returns; a surplus factor may rest on one sample. Returns the data
    with their outliers, and the last fit.
    """
    sample_count, studies = len(data.values[0]), data.study_codes
    is_weighted = any(variance is not None for variance in data.variances)
    by_chance = special.betainccinv(0.5, sample_count / 2 - 1, _SIGNIFICANCE / sample_count) * (1 - 1 / sample_count)
    while True:
        fit = fit_data(data)
        if not is_weighted or len(data.outliers) >= int(_MAX_FRACTION * sample_count):
            return data, fit
        is_regular = np.isin(np.arange(sample_count), data.outliers, invert=True)
        is_candidate = is_regular & (np.bincount(studies, is_regular)[studies] >= _MIN_STUDY_SAMPLES)
        shares = fit.scores**2 / np.maximum(np.sum(fit.scores**2, axis=0), 1e-300) * is_candidate[:, None]
        is_dominated = (shares > max(_MAX_SHARE, by_chance)).any(axis=0)
        if not is_dominated.any() or (~is_dominated).sum() >= count_supported():
            return data, fit
        data = replace(data, outliers=[*data.outliers, int(shares.max(axis=1).argmax())])
