"""The paper's repeated fits: sample cells at the known ratios, and fit non-negative weights to the bulk."""

from typing import NamedTuple

import numpy as np

from cellchoir.stats.nnls import solve_nnls_subsets
from cellchoir.weights.intervals import CONFIDENCE_LEVEL, PRIOR_SD, Uncertainty, normalize_weights

N_DRAWN = 100
MIN_FITS_PER_CELL = 101
_N_RESAMPLES, _N_RESAMPLED_FITS, _N_FITS_PER_SAMPLE = 30, 30, 100
_MIN_WEIGHT = 1e-3  # Fits give exact zeros, which have no logarithm.


class Draws(NamedTuple):
    """Sets of cells to fit. `cells` and `shares` are (n_draws, size), padded with -1 and 0."""

    cells: np.ndarray
    shares: np.ndarray  # The fraction of the sample's cells that each drawn cell stands for.
    targets: np.ndarray  # (n_draws,): the composition that each set was drawn for.


class CellSummary(NamedTuple):
    """Each cell's weights over its fits; all NaN for a cell that was in none."""

    weight: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    n_fits: np.ndarray


def group_compositions(fractions: np.ndarray, bulk: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct rows of `fractions`, the mean bulk of each, and each sample's row among them."""
    _, first, rows = np.unique(fractions.round(9), axis=0, return_index=True, return_inverse=True)
    return fractions[first], np.array([bulk[rows == row].mean(axis=0) for row in range(len(first))]), rows


def count_cells_per_draw(types: np.ndarray, compositions: np.ndarray, n_drawn: int = N_DRAWN) -> np.ndarray:
    """Return each type's cell count in a draw: at least 1 if the type is present, and at most the number available."""
    slots = np.clip(np.round(n_drawn * compositions), 1, np.bincount(types))
    return np.where(compositions > 0, slots, 0).astype(int)


def count_required_rounds(types: np.ndarray, compositions: np.ndarray) -> int:
    """Return the number of draws per composition that gives every cell of a present type `MIN_FITS_PER_CELL` fits."""
    slots = count_cells_per_draw(types, compositions).sum(axis=0)
    return int(np.ceil(MIN_FITS_PER_CELL * np.bincount(types)[slots > 0] / slots[slots > 0]).max())


def draw_cells(
    types: np.ndarray, compositions: np.ndarray, n_rounds: int, rng: np.random.Generator, n_drawn: int = N_DRAWN
) -> Draws:
    """Draw `n_rounds` sets per composition from consecutive permutations, so that cells are used equally often."""
    targets = np.repeat(np.arange(len(compositions)), n_rounds)
    slots = count_cells_per_draw(types, compositions, n_drawn)[targets]
    cells = np.full((len(targets), slots.sum(axis=1).max()), -1)
    shares, positions, ends = np.zeros(cells.shape), np.arange(cells.shape[1]), slots.cumsum(axis=1)
    for k, (n, end) in enumerate(zip(slots.T, ends.T, strict=True)):
        is_of_type = (positions >= (end - n)[:, None]) & (positions < end[:, None])
        cells[is_of_type] = _sample_without_replacement(np.flatnonzero(types == k), n, rng)
        shares[is_of_type] = np.repeat(compositions[targets, k] / np.maximum(n, 1), n)
    return Draws(cells, shares, targets)


def _sample_without_replacement(members: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return concatenated subsets of `members` with these `sizes`, each without duplicates."""
    n, ends = len(members), sizes.cumsum()
    permutations = rng.permuted(np.tile(np.arange(n), (-(-ends[-1] // n), 1)), axis=1)
    starts = (ends - sizes)[np.searchsorted(ends, n * np.arange(1, len(permutations)), side="right")]
    is_used = np.zeros(n, dtype=bool)
    for index, start in enumerate(starts, 1):
        if used_count := index * n - start:  # Move the cells that this subset already holds to the end.
            is_used[:] = False
            is_used[permutations[index - 1, -used_count:]] = True
            permutations[index] = permutations[index, np.argsort(is_used[permutations[index]], kind="stable")]
    return np.asarray(members[permutations.ravel()[: ends[-1]]])


def fit_draws(cpm: np.ndarray, bulk: np.ndarray, draws: Draws) -> np.ndarray:
    """Return each drawn cell's part of its bulk: its weight times its share. cpm: cells x genes."""
    return solve_nnls_subsets(cpm, bulk, draws.cells, draws.targets)


def compute_rna_shares(parts: np.ndarray, draws: Draws, types: np.ndarray) -> np.ndarray:
    """Return each type's mean share of the fitted RNA, as (n_compositions, n_types)."""
    n_targets, n_types = draws.targets.max() + 1, types.max() + 1
    groups = draws.targets[:, None] * n_types + types[draws.cells]
    sums = np.bincount(groups.ravel(), parts.ravel(), n_targets * n_types).reshape(n_targets, n_types)
    return normalize_weights(sums, np.ones(n_types))


def pool_weights(shares: np.ndarray, compositions: np.ndarray) -> np.ndarray:
    """Find the weights that give each type its RNA, summed over the compositions. An absent type gets 1.

    A bulk's own weights are `shares / compositions` times its mean cell's weight, so the two are updated alternately.
    """
    weights, cells = np.ones(shares.shape[1]), compositions.sum(axis=0)
    for _ in range(200):
        rna = (compositions @ weights) @ shares
        weights = np.maximum(np.divide(rna, cells, out=np.ones(len(cells)), where=cells > 0), _MIN_WEIGHT)
        weights = normalize_weights(weights, cells / len(compositions))
    return weights


def summarise_cells(parts: np.ndarray, draws: Draws, mean_cells: np.ndarray, n_cells: int) -> CellSummary:
    """Put the fits on one scale and summarise them by cell. mean_cells: each composition's mean weight."""
    fitted = np.bincount(draws.targets, parts.sum(axis=1)) / np.bincount(draws.targets)
    is_drawn = draws.cells >= 0
    scaled = parts * (mean_cells / np.maximum(fitted, 1e-300))[draws.targets, None]
    cells, weights = draws.cells[is_drawn], scaled[is_drawn] / draws.shares[is_drawn]
    n_fits = np.bincount(cells, minlength=n_cells)
    order = np.argsort(cells.astype(np.min_scalar_type(n_cells)), kind="stable")
    summary = np.full((n_cells, 4), np.nan)
    for row, cell_weights in zip(summary, np.split(weights[order], n_fits.cumsum()[:-1]), strict=True):
        if len(cell_weights):
            row[:] = (
                cell_weights.mean(),
                cell_weights.std(),
                *np.quantile(cell_weights, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]),
            )
    return CellSummary(*summary.T, n_fits=n_fits)  # type: ignore[misc]


def resample_fits(
    cpm: np.ndarray, types: np.ndarray, bulk: np.ndarray, fractions: np.ndarray, rng: np.random.Generator
) -> tuple[Uncertainty, np.ndarray]:
    """Return the log weights' variance (bootstrap over genes, jackknife over samples), and the weights per sample."""
    n_samples, mean_fractions = len(bulk), fractions.mean(axis=0)
    draws = draw_cells(types, fractions, -(-_N_RESAMPLED_FITS // n_samples), rng)
    replicates = []
    for genes in rng.integers(cpm.shape[1], size=(_N_RESAMPLES, cpm.shape[1])):
        replicates.append(
            pool_weights(compute_rna_shares(fit_draws(cpm[:, genes], bulk[:, genes], draws), draws, types), fractions)
        )
    within = np.log(replicates).var(axis=0, ddof=1)
    within[(mean_fractions == 0) | (np.max(replicates, axis=0) < 2 * _MIN_WEIGHT)] = PRIOR_SD**2

    draws = draw_cells(types, fractions, _N_FITS_PER_SAMPLE, rng)
    shares = compute_rna_shares(fit_draws(cpm, bulk, draws), draws, types)
    between = np.zeros(len(within))
    if n_samples > 1:
        jackknife = [
            pool_weights(np.delete(shares, s, axis=0), np.delete(fractions, s, axis=0)) for s in range(n_samples)
        ]
        between = (n_samples - 1) * np.log(normalize_weights(np.array(jackknife), mean_fractions)).var(axis=0)
    return Uncertainty(within, between), np.maximum(shares / np.maximum(fractions, 1e-300), _MIN_WEIGHT)
