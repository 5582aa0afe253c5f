"""Weighted regression of many genes on a few scores, with a random intercept per donor and moderated variances."""

from dataclasses import dataclass

import numpy as np

from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.logarithms import sum_logarithms

_CORRELATIONS = (0.0, 0.2, 0.4, 0.6, 0.8, 0.95)
_CONSENSUS_GENES = 200
_BLOCK_VALUES, _MAX_BLOCK_GENES = 2**18, 2048
# The weight of the median residual variance in each gene's, in samples.
PRIOR_SAMPLES = 3


@dataclass(frozen=True)
class GeneData:
    """D genes in N samples, whose noise has the variance `sampling_variance` + gene's variance x `row_variance`.

    Attributes
    ----------
    values, sampling_variance
        (N, D), float32. A missing value is 0, and has an infinite variance.
    row_variance
        (N,), each sample's relative residual variance.
    donors
        (N,), sorted codes, or None if the samples are independent.
    """

    values: np.ndarray
    sampling_variance: np.ndarray
    row_variance: np.ndarray
    donors: np.ndarray | None

    def select_columns(self, columns: np.ndarray | slice) -> GeneData:
        """Keep some genes, in contiguous arrays."""
        values, variance = (np.ascontiguousarray(array[:, columns]) for array in (self.values, self.sampling_variance))
        return GeneData(values, variance, self.row_variance, self.donors)

    @property
    def donor_starts(self) -> np.ndarray:
        """The first row of each donor, and then N."""
        if self.donors is None:
            return np.arange(len(self.values) + 1)
        return np.flatnonzero(np.diff(self.donors, prepend=-1, append=-1))


@dataclass(frozen=True)
class GeneFit:
    """`coefficients` and their `unscaled_variance`, (D, q); and the whitened residual `squares`, (D,)."""

    coefficients: np.ndarray
    unscaled_variance: np.ndarray
    squares: np.ndarray


def regress_genes(data: GeneData, design: np.ndarray) -> GeneFit:
    """Regress each gene on `design` (N, q) by generalised least squares.

    Each gene's residual variance is a moment estimate, shrunk to the median. The fraction of it that a donor's samples
    share is at least a consensus, which maximises the restricted likelihood of a subset of the genes.
    """
    gene_count = data.values.shape[1]
    size = min(max(_BLOCK_VALUES // len(design), 32), _MAX_BLOCK_GENES)
    blocks = [slice(start, start + size) for start in range(0, gene_count, size)]
    subset = slice(None, None, max(gene_count // _CONSENSUS_GENES, 1))
    few = data.select_columns(subset)
    row_weights = _compute_row_weights(few)
    projector = (np.linalg.pinv((design.T * row_weights) @ design) @ design.T * row_weights).astype(np.float32)

    def estimate_moments(block: slice) -> np.ndarray:
        part = data.select_columns(block)
        residuals = part.values - design.astype(np.float32) @ (projector @ part.values)
        inflation = len(design) / max(len(design) - design.shape[1], 1)
        arrays = part.sampling_variance, data.row_variance, row_weights, data.donor_starts
        return _estimate_moments(residuals, *arrays, inflation)

    variance, shared = np.hstack([estimate_moments(block) for block in blocks])
    typical = max(np.median(variance), 0.01 * np.abs(variance).mean(), 1e-12)
    variance = (len(design) * variance.clip(0) + PRIOR_SAMPLES * typical) / (len(design) + PRIOR_SAMPLES)
    correlation = np.zeros(gene_count)
    if data.donors is not None:
        deviances = [_compute_deviance(few, design, variance[subset], value) for value in _CORRELATIONS]
        # The residuals understate the correlation, so only a gene's excess over the others is used.
        moment = (shared / variance).clip(-1, 1)
        correlation = _CORRELATIONS[np.argmin(deviances)] + (moment - np.median(moment)).clip(0)
    shared = variance * correlation.clip(0, _CORRELATIONS[-1])
    fits = [_solve_regression(data.select_columns(part), design, variance[part], shared[part])[0] for part in blocks]
    return GeneFit(*map(np.concatenate, zip(*(vars(fit).values() for fit in fits), strict=True)))


def _compute_deviance(data: GeneData, design: np.ndarray, variance: np.ndarray, correlation: float) -> float:
    """Return minus twice the genes' restricted log likelihood, with the scale of each profiled out."""
    fit, log_determinant = _solve_regression(data, design, variance, correlation * variance)
    dof = np.maximum(np.isfinite(data.sampling_variance).sum(axis=0) - design.shape[1], 0)
    return float(dof @ np.log(fit.squares + 1e-12)) + log_determinant


def _compute_row_weights(data: GeneData) -> np.ndarray:
    """Return each sample's relative precision (N,) for a typical gene."""
    is_observed = np.isfinite(data.sampling_variance)
    sampling = np.sum(data.sampling_variance, axis=1, where=is_observed) / np.maximum(is_observed.sum(axis=1), 1)
    weights = 1 / (sampling + np.median(np.mean(data.values**2, axis=0)) / 2 * data.row_variance + 1e-20)
    return np.asarray(weights / weights.max())


@compile_kernel(fastmath=True)
def _estimate_moments(  # noqa: PLR0917
    residuals: np.ndarray,
    sampling_variance: np.ndarray,
    row_variance: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    inflation: float,
) -> np.ndarray:
    """Estimate each gene's residual variance and its donors' share of that, (2, D), from a fit with row `weights`.

    `inflation` is the number of samples over the fit's degrees of freedom.
    """
    gene_count = residuals.shape[1]
    moments, scales, pair_scale = np.zeros((2, gene_count)), np.full(gene_count, 1e-20), 1e-20
    donor_sums = np.zeros(gene_count)
    for donor in range(len(starts) - 1):
        donor_scale = 0.0
        donor_sums[:] = 0
        for n in range(starts[donor], starts[donor + 1]):
            scale, root = weights[n] * row_variance[n], weights[n] * np.sqrt(row_variance[n])
            for d in range(gene_count):
                is_observed = sampling_variance[n, d] < np.inf
                residual = residuals[n, d] if is_observed else np.float32(0)
                excess = inflation * residual * residual - sampling_variance[n, d] if is_observed else 0.0
                moments[0, d] += weights[n] * scale * excess
                scales[d] += scale * scale if is_observed else 0.0
                moments[1, d] += donor_sums[d] * root * residual
                donor_sums[d] += root * residual
            pair_scale, donor_scale = pair_scale + donor_scale * scale, donor_scale + scale
    for d in range(gene_count):
        moments[0, d] /= scales[d]
        moments[1, d] *= inflation / pair_scale
    return moments


def _solve_regression(
    data: GeneData, design: np.ndarray, variance: np.ndarray, shared: np.ndarray
) -> tuple[GeneFit, float]:
    """Fit at given variances (D,), of which a donor's samples share `shared` (D,).

    Also returns the sum over genes of the log determinants of the covariance and of the information.
    """
    x, count = np.ascontiguousarray(design, np.float32), design.shape[1]
    variances = [array.astype(np.float32) for array in (data.row_variance, variance, shared)]
    weights, gram, log_determinant = _invert_covariance(
        data.values, data.sampling_variance, x, data.donor_starts, *variances
    )
    rows, columns = np.triu_indices(count)
    gram[rows, columns] += (x[:, rows] * x[:, columns]).T @ weights
    weights *= data.values
    gram[:count, count] += x.T @ weights
    total = gram[count, count] = gram[count, count] + np.einsum("nd,nd->d", weights, data.values)
    swept = gram.astype(float)
    log_determinant += _sweep_terms(swept)
    squares = np.maximum(swept[count, count], 1e-6 * total)
    return GeneFit(swept[:count, count].T, -np.einsum("qqd->dq", swept)[:, :count], squares), log_determinant


@compile_kernel(fastmath=True)
def _invert_covariance(  # noqa: PLR0917
    y: np.ndarray,
    sampling_variance: np.ndarray,
    x: np.ndarray,
    starts: np.ndarray,
    row_variance: np.ndarray,
    variance: np.ndarray,
    shared: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Split each gene's inverse covariance, by Woodbury's identity, into a diagonal and a term of rank one per donor.

    Returns the diagonals (N, D); the upper triangle of [x y]' (those terms) [x y], shape (q + 1, q + 1, D); and the
    summed log determinants of the covariances.
    """
    count, gene_count, one = x.shape[1], y.shape[1], np.float32(1)
    weights, gram = np.empty_like(y), np.zeros((count + 1, count + 1, gene_count), np.float32)
    inflations, sums = np.ones((len(starts) - 1, gene_count), np.float32), np.empty_like(gram[0])
    scaled = np.empty_like(variance)
    for donor, inflation in enumerate(inflations):
        start, stop = starts[donor], starts[donor + 1]
        removed = np.float32(stop - start > 1)
        for n in range(start, stop):
            for d in range(gene_count):
                weights[n, d] = one / (sampling_variance[n, d] + row_variance[n] * (variance[d] - removed * shared[d]))
        if not removed:
            continue
        sums[:] = 0
        for n in range(start, stop):
            root = np.sqrt(row_variance[n])
            for d in range(gene_count):
                scaled[d] = weights[n, d] * root
                inflation[d] += shared[d] * scaled[d] * root
                sums[count, d] += scaled[d] * y[n, d]
            for j in range(count):
                for d in range(gene_count):
                    sums[j, d] += scaled[d] * x[n, j]
        for j in range(count + 1):
            for d in range(gene_count):
                scaled[d] = sums[j, d] * shared[d] / inflation[d]
            for k in range(j, count + 1):
                for d in range(gene_count):
                    gram[j, k, d] -= scaled[d] * sums[k, d]
    return weights, gram, sum_logarithms(inflations) - sum_logarithms(weights)


@compile_kernel(fastmath=True)
def _sweep_terms(gram: np.ndarray) -> float:
    """Sweep all pivots but the last of symmetric matrices (q + 1, q + 1, D), whose upper triangles are given.

    That leaves minus the inverse of X'WX, the coefficients, and the residual sum of squares. Returns the summed log
    determinants of X'WX. A ridge gives a term that a gene's samples do not determine a very large variance.
    """
    size, _, gene_count = gram.shape
    ridge, column, log_determinant = np.full(gene_count, 1e-20), np.empty_like(gram[0]), 0.0
    for j in range(size - 1):
        for d in range(gene_count):
            ridge[d] += 1e-6 * gram[j, j, d] / (size - 1)
    for pivot in range(size - 1):
        for j in range(size):
            for d in range(gene_count):
                column[j, d] = gram[min(j, pivot), max(j, pivot), d]
        inverse = column[pivot]
        for d in range(gene_count):
            inverse[d] = 1 / (max(inverse[d], 0) + ridge[d])
            log_determinant -= np.log(inverse[d])
        for j in range(size):
            for k in range(j, size):
                for d in range(gene_count):
                    gram[j, k, d] -= column[j, d] * column[k, d] * inverse[d]
        for j in range(size):
            for d in range(gene_count):
                gram[min(j, pivot), max(j, pivot), d] = -inverse[d] if j == pivot else column[j, d] * inverse[d]
    return log_determinant
