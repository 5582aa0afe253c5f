"""The data as the factor model reads them: one centred float32 block per view and study."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import pandas as pd

from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.threads import map_in_threads

# The share of a feature's variance that always counts as noise. It keeps tau finite on noise-free data, and the
# residual well above float32 round-off.
NOISE_FLOOR = 1e-4
# A view with fewer features, such as cell-type composition, has too small a share of the likelihood to keep a factor.
MIN_LARGE_VIEW = 50
# A feature whose spread is below this share of its mean varies only by round-off.
_CONSTANT = 1e-12
_MIN_THREADED_SIZE = 200_000


@dataclass(frozen=True)
class TrainingData:
    """M views of N samples.

    Attributes
    ----------
    values
        One uncentred (N, D_m) array per view. NaN is missing, in any pattern.
    variances
        For each view, the sampling variance of each value, or None for MOFA's unweighted likelihood. Empty if no view
        has any.
    studies
        (N,), codes 0..G-1. Each study has its own centres, noise and prior precision of each factor.
    outliers
        The rows that get scores but have no influence on the model's other parameters.
    """

    values: Sequence[np.ndarray]
    variances: Sequence[np.ndarray | None] = ()
    studies: np.ndarray | None = None
    outliers: Sequence[int] = ()

    @property
    def study_codes(self) -> np.ndarray:
        """Each sample's study, shape (N,); all 0 without `studies`."""
        return np.zeros(len(self.values[0]), dtype=int) if self.studies is None else np.asarray(self.studies)

    def iterate_views(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield each view's values and variances."""
        return zip(self.values, self.variances or [None] * len(self.values), strict=True)

    def select_rows(self, rows: np.ndarray) -> Self:
        """Keep some samples. The studies that remain are renumbered in their order."""
        studies = None if self.studies is None else np.unique(self.studies[rows], return_inverse=True)[1]
        variances = [None if variance is None else variance[rows] for variance in self.variances]
        outliers = np.flatnonzero(np.isin(np.arange(len(self.values[0]))[rows], self.outliers)).tolist()
        return type(self)([values[rows] for values in self.values], variances, studies, outliers)

    def select_columns(self, masks: Sequence[np.ndarray]) -> Self:
        """Keep the features of each view that its mask marks."""
        pairs = list(zip(self.iterate_views(), masks, strict=True))
        variances = [None if variance is None else variance[:, mask] for (_, variance), mask in pairs]
        return replace(self, values=[values[:, mask] for (values, _), mask in pairs], variances=variances)


@dataclass(frozen=True)
class Block:
    """The n samples of one study that have one view, by the view's D varying features.

    Attributes
    ----------
    study, rows, influence
        The study's code; the samples' indices among all N, shape (n,); and 0 for an outlier and 1 for the others.
    values
        (n, D), centred, in the view's unit; 0 where missing.
    counts
        (D,), observations per feature; 0 where the feature is unmeasured or constant in this study.
    mask
        (n, D), 1 where a value is observed. None if values are missing only by whole features, so that all features
        share one Gram matrix.
    sampling_variance
        (n, D), in the view's unit, and infinite where a value is missing; or None.
    """

    study: int
    rows: np.ndarray
    influence: np.ndarray
    values: np.ndarray
    counts: np.ndarray
    mask: np.ndarray | None
    sampling_variance: np.ndarray | None


@cache
def get_triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows and columns of a symmetric matrix's upper triangle, and each entry's index among those."""
    rows, columns = np.triu_indices(size)
    index = np.empty((size, size), dtype=int)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    return rows, columns, index


@dataclass(frozen=True)
class View:
    """One view's blocks, and what is needed to undo their preparation.

    Attributes
    ----------
    blocks
        One for each study in which some feature varies.
    centres
        (G, all features), the means within study; NaN where never measured.
    varying
        The indices of the D features that vary within some study. The rest say nothing about the factors.
    unit
        The root mean square of the centred data. Dividing by it frees the fit from the view's units.
    """

    blocks: list[Block]
    centres: np.ndarray
    varying: np.ndarray
    unit: float

    @property
    def is_small(self) -> bool:
        """Whether fewer than `MIN_LARGE_VIEW` features vary."""
        return len(self.varying) < MIN_LARGE_VIEW

    @property
    def weighted_count(self) -> int:
        """The number of entries that have a sampling variance. The others cost too little to gain from threads."""
        return sum(block.values.size for block in self.blocks if block.sampling_variance is not None)


@dataclass(frozen=True)
class Data:
    """All views, and which of the G studies each of the N samples is in, as a (G, N) indicator.

    `influence` (N,) is as in a `Block`.
    """

    views: list[View]
    membership: np.ndarray
    influence: np.ndarray


def map_views[T, R](function: Callable[[T], R], views: Sequence[T], weighted_count: int) -> list[R]:
    """Apply `function` to each view, in threads if their `weighted_count` entries are enough to gain from them."""
    if weighted_count > _MIN_THREADED_SIZE * len(views):
        return map_in_threads(function, views)
    return list(map(function, views))


def prepare_data(data: TrainingData) -> Data:
    """Centre the views within study and split them into blocks."""
    codes = data.study_codes
    membership = codes == np.arange(codes.max() + 1)[:, None]
    influence = np.isin(np.arange(len(codes)), data.outliers, invert=True).astype(np.float32)
    for values in data.values if data.outliers else ():  # In a subset, a block may have no other samples.
        is_present = ~np.isnan(values).all(axis=1)
        influence[is_present & (np.bincount(codes, influence * is_present)[codes] == 0)] = 1
    weighted_count = sum(variance.size for variance in data.variances if variance is not None)
    views = map_views(
        lambda view: _prepare_view(*view, membership, influence), list(data.iterate_views()), weighted_count
    )
    return Data(views, membership.astype(float), influence)


def _prepare_view(y: np.ndarray, variance: np.ndarray | None, membership: np.ndarray, influence: np.ndarray) -> View:
    y, is_present = np.require(y, None if y.dtype == np.float32 else float, "C"), ~np.isnan(y).all(axis=1)
    row_sets = [np.flatnonzero(members & is_present) for members in membership]
    centres, counts, squares = np.stack([_compute_column_moments(y, rows) for rows in row_sets], axis=1)
    counts *= squares > counts * (_CONSTANT * centres) ** 2
    varying = np.flatnonzero(counts.any(axis=0))
    unit = float(np.sqrt(squares.sum(where=counts > 0) / counts.sum())) if len(varying) else 1.0
    blocks = []
    for study in np.flatnonzero(counts.any(axis=1)):
        rows, count = row_sets[study], counts[study, varying].astype(np.float32)
        values = _centre_values(y, rows, varying, np.where(count > 0, centres[study, varying], np.nan), 1 / unit)
        sampling = None if variance is None else variance[rows].take(varying, axis=1).astype(np.float32, copy=False)
        if sampling is not None:
            np.fmax(sampling / unit**2, 0, out=sampling)
        mask = None
        if (count < len(rows)).any():
            is_missing = np.isnan(values)
            values[is_missing] = 0
            if sampling is not None:
                sampling[is_missing] = np.inf
            elif ((count > 0) & (count < len(rows))).any():
                mask = (~is_missing).astype(np.float32)
        blocks.append(Block(int(study), rows, influence[rows], values, count, mask, sampling))
    return View(blocks, centres, varying, unit)


@compile_kernel(fastmath=True)
def _compute_column_moments(y: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the mean, count and centred sum of squares of each column's observed values in `rows`, shape (3, D)."""
    moments = np.zeros((3, y.shape[1]))
    mean, count, squares = moments[0], moments[1], moments[2]
    for n in rows:
        for d in range(y.shape[1]):
            is_observed = not np.isnan(y[n, d])
            mean[d] += y[n, d] if is_observed else 0.0
            count[d] += 1.0 if is_observed else 0.0
    for d in range(y.shape[1]):
        mean[d] /= count[d]
    for n in rows:
        for d in range(y.shape[1]):
            deviation = y[n, d] - mean[d]
            squares[d] += 0.0 if np.isnan(deviation) else deviation * deviation
    return moments


@compile_kernel(fastmath=True)
def _centre_values(y: np.ndarray, rows: np.ndarray, columns: np.ndarray, mean: np.ndarray, scale: float) -> np.ndarray:
    values = np.empty((len(rows), len(columns)), np.float32)
    for n, row in enumerate(rows):
        for d, column in enumerate(columns):
            values[n, d] = (y[row, column] - mean[d]) * scale
    return values


def align_rows(table: pd.DataFrame, samples: pd.Index) -> np.ndarray:
    """Return a view as an array with a row for each of `samples`, NaN where it lacks one."""
    return np.asarray((table if table.index.equals(samples) else table.reindex(samples)).to_numpy())


def build_training_data(
    views: Mapping[str, pd.DataFrame],
    corrections: Mapping[str, pd.DataFrame],
    variances: Mapping[str, pd.DataFrame],
    studies: pd.Series,
) -> TrainingData:
    """Align the views with `studies`, the samples' study codes, and add the corrections of those that have any."""
    values, sampling = [], list[np.ndarray | None]()
    for name, table in views.items():
        array = align_rows(table, studies.index)
        if name in corrections:
            array = np.add(array, align_rows(corrections[name], studies.index), dtype=np.float32)
        values.append(array)
        sampling.append(align_rows(variances[name], studies.index) if name in variances else None)
    return TrainingData(values, sampling, studies.to_numpy())
