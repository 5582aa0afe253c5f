"""Bulk samples on the scale of a reference: library sizes, the value of one read, and microarray intensities."""

from typing import NamedTuple

import numpy as np

# An array's lowest value is at least this part of its median, and its log range at most this part of the reference's.
_MIN_ARRAY_BACKGROUND, _MAX_ARRAY_RANGE = 0.005, 0.9
_RANGE_QUANTILES = (0.01, 0.99)
_MIN_ARRAY_GENES = 200


class NormalizedBulk(NamedTuple):
    """Samples on the genes of `TypeProfiles`."""

    values: np.ndarray  # (n_samples, n_genes): about per million.
    read_sizes: np.ndarray  # (n_samples,): the value of one read, or 0 in a sample that is too deep to have zeros.
    is_microarray: np.ndarray  # (n_samples,)

    def select_samples(self, rows: np.ndarray) -> NormalizedBulk:
        """Keep `rows`, given as indices or as a mask."""
        return NormalizedBulk(*(field[rows] for field in self))

    def get_linear_values(self, genes: np.ndarray, shares: np.ndarray, profiles: np.ndarray) -> np.ndarray:
        """Return the values of `genes`, with each array quantile-normalized to its mixture `shares` @ `profiles`."""
        values = self.values[:, genes]
        for row in np.flatnonzero(self.is_microarray):
            values[row] = match_quantiles(values[row], self.values[row], shares[row] @ profiles)
        return values


def normalize_bulk(values: np.ndarray, profiles: np.ndarray) -> NormalizedBulk:
    """Scale each sample to the total of the mean profile, without the hundredth of its genes that are highest.

    Those few may be most of a sample and belong to no type, as haemoglobin does in blood.
    values: (n_samples, n_genes), not negative. profiles: (n_types, n_genes), per million.
    """
    scaled, mean_profile = np.array(values, dtype=float, order="C"), profiles.mean(axis=0)
    read_sizes, is_microarray = np.zeros(len(scaled)), np.zeros(len(scaled), dtype=bool)
    reference_range = _compute_log_range(mean_profile)
    for row, sample in enumerate(scaled):
        if not len(expressed := sample[sample > 0]):
            continue
        index = len(expressed) - 1 - len(expressed) // 100
        is_usual = sample <= np.partition(expressed, index)[index]
        factor = (mean_profile @ is_usual) / (sample @ is_usual)
        sample *= factor
        if len(expressed) < len(sample):
            read_sizes[row] = expressed.min() * factor
        elif len(sample) >= _MIN_ARRAY_GENES and sample.min() > _MIN_ARRAY_BACKGROUND * np.median(sample):
            is_microarray[row] = _compute_log_range(sample) < _MAX_ARRAY_RANGE * reference_range
    return NormalizedBulk(scaled, read_sizes, is_microarray)


def match_quantiles(values: np.ndarray, sample: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Map `values` of `sample` to the quantiles of `target`, which undoes any background and compression.

    Examples
    --------
    >>> sample = np.array([30.0, 10, 20])
    >>> match_quantiles(sample, sample, np.array([1.0, 100, 10])).tolist()
    [100.0, 1.0, 10.0]
    """
    ordered = np.sort(sample)
    middle_ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right") - 1) // 2
    return np.asarray(np.sort(target)[middle_ranks])


def _compute_log_range(values: np.ndarray) -> float:
    low, high = np.quantile(values, _RANGE_QUANTILES)
    return float(np.log(high / low))
