"""How much more a gene varies between samples than genes of its abundance do."""

from typing import NamedTuple

import numpy as np
from scipy import special

from cellchoir.stats.smoothing import (
    compute_weighted_median,
    estimate_kernel_density,
    fit_penalised_spline,
    fit_weighted_lowess,
)

_MIN_MEAN = 0.1
_MIN_VARIANCE = 1e-8
# With fewer genes a local line would pass through each of them, and rounding would decide which are variable.
_MIN_GENES_FOR_TREND = 20


class GeneMoments(NamedTuple):
    """Each gene's mean and variance of log expression, and its number of non-zero samples; all (n_genes,)."""

    means: np.ndarray
    variances: np.ndarray
    expressing_counts: np.ndarray
    sample_count: int

    @classmethod
    def from_values(cls, values: np.ndarray) -> GeneMoments:
        """Summarise log1p of counts per million, (n_samples, n_genes). A constant gene gets a variance of exactly 0."""
        means = variances = np.zeros(values.shape[1])
        if len(values) > 1:
            means, variances = values.mean(axis=0, dtype=np.float64), values.var(axis=0, ddof=1, dtype=np.float64)
        variances = np.where(variances > _MIN_VARIANCE, variances, 0)
        return cls(means, variances, np.count_nonzero(values, axis=0), len(values))


def estimate_biological_variance(log_expression: np.ndarray | GeneMoments) -> np.ndarray:
    """Compute each gene's variance less the trend at its mean, as `bio` of scran's `modelGeneVar`; shape (n_genes,).

    The trend (Lun, McCarthy and Marioni 2016) is a curve a m / (m^n + b) in the mean m, times a LOWESS fit to the log
    ratios that remain, scaled so that the median gene lies on it. Genes count inversely to the density of their means.
    Genes that are constant or have a mean under 0.1 do not shape the trend; if under 20 do, the trend is their median.

    Parameters
    ----------
    log_expression
        log1p of counts per million, (n_samples, n_genes), or its moments. A variable gene has a result above 0.
    """
    means, variances, _, _ = _compute_moments(log_expression)
    used = np.flatnonzero((variances > 0) & (means >= _MIN_MEAN))
    if not len(used):
        return np.zeros(len(means))
    used = used[np.argsort(means[used], kind="stable")]
    m, v = means[used], variances[used]
    if len(used) < _MIN_GENES_FOR_TREND:
        return np.asarray(variances - np.median(v))
    weights = 1 / estimate_kernel_density(m)
    curve = _evaluate_saturating_curve(np.maximum(means, 1e-300), _fit_saturating_curve(m, v, weights))
    trend = curve * np.exp(np.interp(means, m, fit_weighted_lowess(m, np.log(v / curve[used]), weights)))
    biological: np.ndarray = variances - trend * compute_weighted_median(v / trend[used], weights)
    # The median gene lies on the trend, and must not pass a threshold of zero by rounding.
    biological[np.abs(biological) < 1e-12 * variances] = 0
    return biological


def compute_normalised_variance(log_expression: np.ndarray | GeneMoments) -> np.ndarray:
    """Compute PAGODA2's adjusted variance as scITD applies it to pseudobulks; shape (n_genes,).

    A spline of rank 5 is fitted to log variance against log mean. A gene's ratio of variance to that trend has an upper
    tail probability under F(k, k), where k samples express it. The result is the chi-squared quantile on n - 1 degrees
    of freedom with the same tail, over the number of samples n.

    Parameters
    ----------
    log_expression
        log1p of counts per million, (n_samples, n_genes), or its moments. A typical gene scores just under 1.
    """
    means, variances, expressing_counts, sample_count = _compute_moments(log_expression)
    used = (variances > 0) & (means > 0)
    scores = np.zeros(len(means))
    if not used.any():
        return scores
    log_variance = np.log(variances[used])
    ratio = np.exp(log_variance - fit_penalised_spline(np.log(means[used]), log_variance, rank=5))
    n_expressing = expressing_counts[used]
    tail = np.maximum(special.fdtrc(n_expressing, n_expressing, ratio), 1e-300)
    scores[used] = special.chdtri(sample_count - 1, tail) / sample_count
    return scores


def _compute_moments(values: np.ndarray | GeneMoments) -> GeneMoments:
    return values if isinstance(values, GeneMoments) else GeneMoments.from_values(values)


def _evaluate_saturating_curve(m: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Compute a m / (m^n + b) from log(a), log(b) and log(n - 1)."""
    log_a, log_b, log_excess = parameters
    log_m = np.log(m)
    curve: np.ndarray = np.exp(log_a + log_m - np.logaddexp((1 + np.exp(log_excess)) * log_m, log_b))
    return curve


def _fit_saturating_curve(m: np.ndarray, v: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Minimise the weighted squared error of `_evaluate_saturating_curve` by Gauss-Newton steps. m is sorted.

    On filtered log CPM the variance often only falls, so the best curve is a limit (b = 0 or n = 1) and the search
    fails. The starting curve is then kept and the rest left to LOWESS, as in scran; following the limit instead would
    change up to 8% of the variable genes.
    """
    log_m, root_weights = np.log(m), np.sqrt(weights)
    parameters = start = _initialize_saturating_curve(m, v)
    curve, length = _evaluate_saturating_curve(m, parameters), 1.0
    for _ in range(500):
        excess = np.exp(parameters[2])
        share = special.expit((1 + excess) * log_m - parameters[1])
        jacobian = root_weights * curve * np.array([np.ones_like(m), share - 1, -share * log_m * excess])
        residuals = root_weights * (v - curve)
        step, _, rank, _ = np.linalg.lstsq(jacobian.T, residuals, rcond=1e-10)
        if rank < 3:
            break
        loss = residuals @ residuals
        if np.sum((step @ jacobian) ** 2) <= 1e-10 * loss:
            return parameters
        while length >= 2**-10:
            trial = parameters + length * step
            with np.errstate(over="ignore", invalid="ignore"):
                trial_curve = _evaluate_saturating_curve(m, trial)
                if trial_curve.min() > 1e-100 and weights @ (v - trial_curve) ** 2 <= loss:
                    break
            length /= 2
        else:
            break
        parameters, curve, length = trial, trial_curve, min(2 * length, 1)
    return start


def _initialize_saturating_curve(m: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Take the slope at the origin, a / b, from the rarest genes, and b and n from a coarse grid. m is sorted."""
    rarest = slice(min(100, len(m) // 10))
    slope = m[rarest] @ v[rarest] / (m[rarest] @ m[rarest])
    bs, ns = np.geomspace(2**-5, 2**5, 10), np.geomspace(1, 2**10, 10)
    with np.errstate(over="ignore"):
        errors = [np.sum((v - slope * bs[:, None] * m / (m**n + bs[:, None])) ** 2, axis=1) for n in ns]
    row, column = np.unravel_index(np.argmin(errors), (len(ns), len(bs)))
    return np.log([slope * bs[column], bs[column], max(ns[row] - 1, 1e-8)])
