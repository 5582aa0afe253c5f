"""Each sample's weights, measured with one reference and one set of genes, and the test of a change in their ratios.

Each sample's log weights d are fitted by the mixture regression of `stats.mixture`, with its known fractions as
offsets and the profiles P_kg exp(e_kg). The corrections e have normal priors, and absorb the platform's effects and the
reference's errors, which all samples share. The fit does not use the groups.
"""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import block_diag

from cellchoir.stats.mixture import DEGREES_OF_FREEDOM, PSEUDOCOUNT, MixtureModel, estimate_gene_effects
from cellchoir.weights.intervals import PRIOR_SD
from cellchoir.weights.profile_fit import Mixtures, fit_sample_weights

_BACKGROUND_ERROR = 0.25  # The relative standard deviation of a marker's level in the other types.
_MARKER_DF = 20  # A ratio depends on some tens of markers.
_MEDIAN_SQUARE = 0.455  # Of a standard normal variable.
_ROUND_COUNT = 4
_TYPE_VARIANCE = 0.04  # Of a gene's log expression in one type, between the reference's cells and the tissue's.


class Changes(NamedTuple):
    """Log weights, each sample on a scale of its own, and what could move them without any change in content."""

    log_weights: np.ndarray  # (n_samples, n_types), NaN where a type is absent.
    gene_influences: np.ndarray  # (n_samples, n_types, n_genes): the influence of each gene's residual on them.
    background_shifts: np.ndarray  # (n_samples, n_types): their change if the markers were less specific.


class Contrast(NamedTuple):
    """The difference in a log ratio between two groups. Without two samples in each, all but `n` are NaN."""

    n: int
    effect: float
    error: float
    df: float
    p_value: float


class _Linearization:
    """The weighted least squares problem of all samples' log weights d and the corrections e, at a fit of d."""

    def __init__(self, slopes: np.ndarray, precisions: np.ndarray, gene_priors: np.ndarray) -> None:
        type_count = slopes.shape[1]
        self.slopes, self.weighted = slopes, slopes * precisions[:, None]
        self.gene_covariances = np.linalg.inv(self.weighted.T.copy() @ slopes.T.copy().mT + gene_priors)
        self.prior = (np.eye(type_count) - (1 - 1e-4) / type_count) / PRIOR_SD**2
        # The information on d, with e profiled out.
        self.information = block_diag(*(self.weighted @ slopes.mT + self.prior))
        for column in (slopes.transpose(2, 0, 1) @ np.linalg.cholesky(self.gene_covariances)).T:
            cross = (self.weighted * column[:, None]).reshape(len(self.information), -1)
            self.information -= cross @ cross.T

    def fit_corrections(self, residuals: np.ndarray, prior_gradients: np.ndarray | float = 0) -> np.ndarray:
        """Return the step in e at fixed d, as (n_genes, n_types)."""
        gradients = np.einsum("skg,sg->gk", self.weighted, residuals) - prior_gradients
        return np.asarray(np.matvec(self.gene_covariances, gradients))

    def remove_corrections(self, residuals: np.ndarray, prior_gradients: np.ndarray | float = 0) -> np.ndarray:
        """Return the residuals that remain after that step."""
        steps = self.fit_corrections(residuals, prior_gradients)
        return np.asarray(residuals - np.einsum("skg,gk->sg", self.slopes, steps))

    def solve_scores(self, scores: np.ndarray) -> np.ndarray:
        """Convert scores of (n_samples, n_types, ...) to steps in d."""
        return np.linalg.solve(self.information, scores.reshape(len(self.information), -1)).reshape(scores.shape)


def fit_changes(mixtures: Mixtures, model: MixtureModel, weights: np.ndarray) -> Changes:
    """Alternate between each sample's weights, with a prior around `weights`, and a Newton step in the corrections."""
    cpm, fractions, read_sizes = mixtures
    reference, pseudocounts = model.profiles, PSEUDOCOUNT * np.maximum(read_sizes, 1)[:, None]
    effects = np.log(estimate_gene_effects(cpm, fractions * weights @ reference / (fractions @ weights)[:, None]))
    reference, effects = reference * np.exp(effects.mean()), effects - effects.mean()
    type_variances = (model.log_variances.T + _TYPE_VARIANCE)[:, None] * np.eye(len(weights))
    gene_priors = np.linalg.inv(type_variances + max(effects.var(), _TYPE_VARIANCE))
    corrections = np.tile(effects[:, None], len(weights))
    for _ in range(_ROUND_COUNT):
        profiles = reference * np.exp(corrections.T)
        log_weights, fit = fit_sample_weights(mixtures, model._replace(profiles=profiles), weights)
        slopes = fit.amounts[:, :, None] * profiles / (fit.expected + pseudocounts)[:, None]
        linear, prior_gradients = (
            _Linearization(slopes, fit.precisions, gene_priors),
            np.matvec(gene_priors, corrections),
        )
        residuals = linear.remove_corrections(fit.residuals, prior_gradients)
        # The scores of d at fixed e cancel those of its prior.
        steps = linear.solve_scores(np.matvec(linear.weighted, residuals - fit.residuals))
        corrections += linear.fit_corrections(fit.residuals - np.vecmat(steps, slopes), prior_gradients).clip(-1, 1)

    # A residual's weight falls as it grows, so the curvature is less than fixed weights would give.
    curvatures = fit.precisions * (1 - 2 * fit.precisions * fit.residuals**2 / (DEGREES_OF_FREEDOM + 1))
    inflation = 1 / max(curvatures.sum() / fit.precisions.sum(), 0.1)
    # The known composition at the mean weights, so that a true change in content does not count against itself.
    deviations = log_weights - np.log(weights)
    scales = np.nanmean(deviations, axis=1, keepdims=True)
    typical = fractions * weights * np.exp(scales + np.nanmean(deviations - scales, axis=0))
    blurred = np.minimum(profiles * (1 + _BACKGROUND_ERROR) + PSEUDOCOUNT, profiles.max(axis=0))
    shifts = linear.remove_corrections(np.log((typical @ blurred + pseudocounts) / (typical @ profiles + pseudocounts)))
    scores = np.dstack([inflation * linear.weighted * residuals[:, None], np.matvec(linear.weighted, shifts)])
    influences = linear.solve_scores(scores)
    return Changes(log_weights, influences[..., :-1], influences[..., -1])


def average_replicates(changes: Changes, pair: tuple[int, int], membership: np.ndarray) -> Changes:
    """Return the two types of `pair`, averaged over each replicate's samples that have both; NaN if there are none.

    membership: (n_replicates, n_samples), boolean.
    """
    is_used = membership & ~np.isnan(changes.log_weights[:, pair]).any(axis=1)
    averaging = is_used / is_used.sum(axis=1, keepdims=True).clip(1)
    means = Changes(*(np.tensordot(averaging, np.nan_to_num(values[:, pair]), 1) for values in changes))
    means.log_weights[~is_used.any(axis=1)] = np.nan
    return means


def compute_contrast(changes: Changes, pair: tuple[int, int], group: np.ndarray, baseline: np.ndarray) -> Contrast:
    """Test a pair of types' log ratio between two sets of rows: Welch's test, with errors that replicates share.

    Those are the markers' disagreement about the change, beyond what the samples' own noise explains (errors clustered
    by both sample and gene), and the part of a difference in composition that could pass for one in content.
    """
    a, b = pair
    ratios = changes.log_weights[:, a] - changes.log_weights[:, b]
    row_sets = [rows[~np.isnan(ratios[rows])] for rows in (group, baseline)]
    sizes = np.array([len(rows) for rows in row_sets])
    if sizes.min() < 2:
        return Contrast(int(sizes.sum()), np.nan, np.nan, np.nan, np.nan)

    # A sample with little of a type measures it badly, and counts for less.
    influences = changes.gene_influences[:, a] - changes.gene_influences[:, b]
    noise = (influences**2).sum(axis=1)
    typical = np.median(noise[np.concatenate(row_sets)])
    scatter = (
        np.median(np.concatenate([(ratios[rows] - ratios[rows].mean()) ** 2 for rows in row_sets])) / _MEDIAN_SQUARE
    )
    precision = 1 / (np.maximum(noise, typical) + max(scatter, typical, 1e-12))
    weights = [precision[rows] / precision[rows].sum() for rows in row_sets]

    def compute_difference(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the difference of the two weighted means, and each one's sampling variance."""
        means = [row_weights @ values[rows] for row_weights, rows in zip(weights, row_sets, strict=True)]
        variances = [
            row_weights**2 / (1 - row_weights) @ (values[rows] - mean) ** 2
            for row_weights, rows, mean in zip(weights, row_sets, means, strict=True)
        ]
        return means[0] - means[1], np.array(variances)

    def compute_excess_variance(values: np.ndarray) -> float:
        shift, explained = compute_difference(values)
        return max(float(np.sum(shift**2) - explained.sum()), 1e-12)

    effect, sample_variances = compute_difference(ratios)
    marker_variance = compute_excess_variance(influences)
    variance = (
        sample_variances.sum()
        + marker_variance
        + compute_excess_variance(changes.background_shifts[:, a] - changes.background_shifts[:, b])
    )
    freedom = np.array([max(1 / (row_weights @ row_weights) - 1, 1) for row_weights in weights])
    df = variance**2 / ((sample_variances**2 / freedom).sum() + marker_variance**2 / _MARKER_DF)
    p_value = 2 * special.stdtr(df, -abs(effect) / np.sqrt(variance))
    return Contrast(int(sizes.sum()), float(effect), float(np.sqrt(variance)), float(df), float(p_value))
