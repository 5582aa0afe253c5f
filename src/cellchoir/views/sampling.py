"""Sampling noise of log counts: values without a bias from library size, and their variance.

In a shallow profile g(r) = ln(r + p), of the observed rate r = count / library size, is biased and attenuated, both by
an amount that depends on the gene's expression. So the Poisson likelihood of each count is replaced by a Gaussian in
g, expanded about h, the posterior mean of the rate under a gamma prior with the gene's mean m and dispersion phi::

    h = (count + 1 / phi) / (library size + 1 / (phi m))
    working value = g(h) + g'(h) (r - h)          variance = g'(h)^2 h / library size

In a deep profile h = r, so the working value is the log value itself. In a shallow one it is linear in the count.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import pandas as pd

from cellchoir.stats.compiled import compile_kernel

# Variance of log expression between cells of one type in one sample, beyond Poisson noise.
_CELL_VARIANCE = 0.5
_DISPERSION_RANGE = (0.01, 4.0)
# The weight of the median dispersion in each gene's estimate, in samples.
_PRIOR_SAMPLES = 4
_ITERATION_COUNT = 2
_ENOUGH_SAMPLES = 150
_BLOCK_VALUES = 2**17


@dataclass(frozen=True)
class ProfileDepths:
    """The effective `library_sizes`, `cell_counts` (NaN if unknown) and `prior_cpm` of N profiles, each (N,)."""

    library_sizes: np.ndarray
    cell_counts: np.ndarray
    prior_cpm: np.ndarray

    def select_rows(self, rows: np.ndarray) -> Self:
        """Keep some profiles."""
        return type(self)(self.library_sizes[rows], self.cell_counts[rows], self.prior_cpm[rows])

    def get_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """Return library sizes in millions and priors, as (N, 1) arrays of float32."""
        return (self.library_sizes / 1e6).astype(np.float32)[:, None], self.prior_cpm.astype(np.float32)[:, None]


@dataclass(frozen=True)
class RatePrior:
    """Each gene's `mean_cpm` and negative binomial `dispersion` across samples, each (D,)."""

    mean_cpm: np.ndarray
    dispersion: np.ndarray

    @classmethod
    def estimate(cls, values: np.ndarray, depths: ProfileDepths) -> Self:
        """Estimate both by weighted moments from the ln(CPM + prior) of one study, (N, D). NaN is missing."""
        if len(values) > 2 * _ENOUGH_SAMPLES:
            rows = np.argsort(depths.library_sizes)[:: len(values) // _ENOUGH_SAMPLES]
            values, depths = values[rows], depths.select_rows(rows)
        sizes, prior = depths.get_columns()
        is_observed, tiny = ~np.isnan(values), np.float32(1e-6)
        rates, counts = np.fmax(np.exp(values, dtype=np.float32) - prior, 0), is_observed.sum(axis=0, dtype="f")
        mean, dispersion = sizes[:, 0] @ rates / sizes.sum() + tiny, np.float32(0.2)
        for _ in range(_ITERATION_COUNT):
            weights = is_observed / (1 / sizes + dispersion * mean)
            mean = np.einsum("nd,nd->d", weights, rates) / np.maximum(weights.sum(axis=0), 1e-20) + tiny
            weights *= weights
            squares = np.einsum("nd,nd->d", weights, (rates - mean) ** 2) * counts / np.maximum(counts - 1, 1)
            moment = (squares - mean * (1 / sizes[:, 0] @ weights)) / np.maximum(weights.sum(axis=0) * mean**2, 1e-20)
            typical = np.median(moment[counts > 0]).clip(0) if counts.any() else 0
            pooled = (counts * moment.clip(0) + _PRIOR_SAMPLES * typical) / (counts + _PRIOR_SAMPLES)
            dispersion = pooled.clip(*_DISPERSION_RANGE)
        return cls(np.where(counts > 0, mean, np.nan), np.where(counts > 0, dispersion, np.nan))

    def linearize(self, values: np.ndarray, depths: ProfileDepths) -> tuple[np.ndarray, np.ndarray]:
        """Return what turns `values` (N, D) into working values when added, and the variance of those."""
        sizes, prior = depths.get_columns()
        cell_variance = np.nan_to_num(_CELL_VARIANCE / np.maximum(depths.cell_counts, 1)).astype(np.float32)
        shape = (1 / self.dispersion).astype(np.float32)
        ratios = np.exp(values, dtype=np.float32, order="C")
        variances = _expand_logarithms(
            ratios, sizes[:, 0], prior[:, 0], cell_variance, shape, shape / self.mean_cpm.astype(np.float32)
        )
        corrections = np.log(ratios)
        ratios -= 1
        return np.subtract(ratios, corrections, out=corrections), variances


@compile_kernel(fastmath=True)
def _expand_logarithms(  # noqa: PLR0917
    shifted_rates: np.ndarray,
    sizes: np.ndarray,
    prior: np.ndarray,
    cell_variance: np.ndarray,
    shape: np.ndarray,
    inverse_scale: np.ndarray,
) -> np.ndarray:
    """Divide `shifted_rates`, r + p, by h + p in place. Return the variances of the working values."""
    variances = np.empty_like(shifted_rates)
    for n in range(len(sizes)):
        size, shift, inverse_size, added = sizes[n], prior[n], np.float32(1) / sizes[n], cell_variance[n]
        for d in range(len(shape)):
            rate = np.float32(0) if shifted_rates[n, d] < shift else shifted_rates[n, d] - shift
            expected = (rate * size + shape[d]) / (size + inverse_scale[d])
            slope = np.float32(1) / (expected + shift)
            shifted_rates[n, d] = (rate + shift) * slope
            variances[n, d] = slope * slope * expected * inverse_size + added
    return variances


@dataclass(frozen=True)
class WorkingValues:
    """The `corrections` and `variances` of `RatePrior.linearize` for a view, and its priors as genes x studies."""

    corrections: pd.DataFrame
    variances: pd.DataFrame
    mean_cpm: pd.DataFrame
    dispersion: pd.DataFrame

    @classmethod
    def compute(cls, values: pd.DataFrame, depths: ProfileDepths, studies: pd.Series) -> Self:
        """Linearize each study about its own rates. `studies` is categorical, and has at least the view's samples."""
        array, codes = values.to_numpy(dtype=np.float32), studies.cat.codes[values.index].to_numpy()
        corrections, variances = np.empty((2, *array.shape), dtype=np.float32)
        mean_cpm, dispersion = np.full((2, len(studies.cat.categories), array.shape[1]), np.nan)
        for study in np.unique(codes):
            rows = np.flatnonzero(codes == study)
            prior = RatePrior.estimate(array[rows], depths.select_rows(rows))
            for block in np.array_split(rows, len(rows) * array.shape[1] // _BLOCK_VALUES + 1):  # Stays in the cache.
                corrections[block], variances[block] = prior.linearize(array[block], depths.select_rows(block))
            mean_cpm[study], dispersion[study] = prior.mean_cpm, prior.dispersion
        return cls(
            corrections=pd.DataFrame(corrections, values.index, values.columns, copy=False),
            variances=pd.DataFrame(variances, values.index, values.columns, copy=False),
            mean_cpm=pd.DataFrame(mean_cpm.T, values.columns, studies.cat.categories),
            dispersion=pd.DataFrame(dispersion.T, values.columns, studies.cat.categories),
        )


def get_profile_depths(preparation: Mapping[str, pd.DataFrame], view: str, studies: pd.Series) -> ProfileDepths | None:
    """Look up a view's profiles of the samples that index `studies`. None if the view was not built from counts."""
    if "normalisation" not in preparation:
        return None
    normalisation, profiles = (_select_view(preparation[name], view) for name in ("normalisation", "profiles"))
    if normalisation.empty:
        return None
    priors, rows = normalisation["prior_cpm"], profiles.index.get_indexer(studies.index)
    # Views that were built as one study can be fitted as several.
    prior_cpm = priors.to_numpy()[priors.index.get_indexer(studies.astype("str")).clip(0)]
    sizes, cell_counts = (profiles[name].to_numpy(float)[rows] for name in ("library_size", "n_cells"))
    return ProfileDepths(sizes, cell_counts, prior_cpm)


def _select_view(table: pd.DataFrame, view: str) -> pd.DataFrame:
    """Keep the rows of one view, by its code, since `loc` would first sort the whole index."""
    index = cast(pd.MultiIndex, table.index)
    rows = np.flatnonzero(index.codes[0] == index.levels[0].get_indexer([view])[0])
    return table.iloc[rows].droplevel("view")
