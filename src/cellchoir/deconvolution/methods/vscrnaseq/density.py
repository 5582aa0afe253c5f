"""The posterior of one sample, with the virtual counts X integrated out.

    y_g ~ N(sum_k x_k mu_kg, beta^2 + unit sum_k x_k mu_kg + phi^2 sum_k x_k^2 sigma2_kg)      x = c r
    r ~ Dirichlet(alpha base)      alpha, beta, phi ~ half-normal(0, 1)      log c ~ N(0, 2^2)

The sampler moves in (z, log alpha, log beta, log phi), where x_k = s_k softplus(z_k - exp(-z_k)) and s_k is about the
standard error of x_k. That map is linear where the likelihood dominates, so collinear types lie on a straight ridge.
It compresses the long tail of an absent type's log fraction into a short one, whatever alpha is.
"""

import math
from typing import NamedTuple

import numpy as np

from cellchoir.stats.compiled import compile_kernel

LOG_SCALE_SD = 2.0
N_HYPERPARAMETERS = 3


class Model(NamedTuple):
    """One sample and its prior. `y` is on about the scale of `means`, and arrays are contiguous."""

    y: np.ndarray  # (n_genes,)
    means: np.ndarray  # (n_types, n_genes)
    variances: np.ndarray  # (n_types, n_genes)
    base: np.ndarray  # (n_types,): all ones for the paper's symmetric prior.
    unit: float  # What one read is worth in `y`, or 0 if that is unknown.


def convert_to_amounts(z: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Map the sampler's coordinates to x, given the s of each type."""
    return np.asarray(steps * np.logaddexp(0, z - np.exp(-z)))


@compile_kernel()
def compute_energy(position: np.ndarray, steps: np.ndarray, model: Model) -> tuple[np.ndarray, float]:
    """Return the gradient of the negative log posterior, and its value up to a constant."""
    n_types, n_genes = model.means.shape
    gradient = np.zeros(len(position))
    x, log_x, log_slopes = np.empty(n_types), np.empty(n_types), np.empty(n_types)
    value, c = 0.0, 0.0
    for k in range(n_types):
        tail = math.exp(-position[k])
        w = position[k] - tail
        softplus = max(w, 0.0) + math.log1p(math.exp(-abs(w)))
        log_softplus, log_sigmoid = (w if w < -30 else math.log(softplus)), w - softplus
        x[k], log_x[k] = steps[k] * softplus, math.log(steps[k]) + log_softplus
        c += x[k]
        # The Jacobian is that of log x, so the two logs that run to minus infinity cancel before they are added.
        log_ratio = log_sigmoid - log_softplus
        log_slopes[k] = math.exp(log_ratio) * (1 + tail)
        value -= log_ratio + math.log1p(tail)
        gradient[k] = log_slopes[k] - math.exp(-softplus) * (1 + tail) + tail / (1 + tail)
    alpha, beta, phi = math.exp(position[-3]), math.exp(position[-2]), math.exp(position[-1])
    for i in range(n_types, len(position)):
        square = math.exp(2 * position[i])
        value += square / 2 - position[i]
        gradient[i] = square - 1

    mean, spread = np.zeros(n_genes), np.zeros(n_genes)
    for k in range(n_types):
        for g in range(n_genes):
            mean[g] += x[k] * model.means[k, g]
            spread[g] += x[k] ** 2 * model.variances[k, g]
    by_mean, by_variance = np.empty(n_genes), np.empty(n_genes)
    for g in range(n_genes):
        variance = beta**2 + model.unit * mean[g] + phi**2 * spread[g]
        scaled = (model.y[g] - mean[g]) / variance
        value += (math.log(variance) + scaled**2 * variance) / 2
        by_variance[g] = (1 / variance - scaled**2) / 2
        by_mean[g] = model.unit * by_variance[g] - scaled
        gradient[-2] += 2 * beta**2 * by_variance[g]
        gradient[-1] += 2 * phi**2 * spread[g] * by_variance[g]

    total, log_c = alpha * model.base.sum(), math.log(c)
    value += (log_c / LOG_SCALE_SD) ** 2 / 2 - math.lgamma(total)
    gradient[-3] -= total * _compute_digamma(total)
    for k in range(n_types):
        a, by_x = alpha * model.base[k], (total + log_c / LOG_SCALE_SD**2) / c
        for g in range(n_genes):
            by_x += model.means[k, g] * by_mean[g] + 2 * phi**2 * x[k] * model.variances[k, g] * by_variance[g]
        value += math.lgamma(a) - a * (log_x[k] - log_c)
        gradient[k] += log_slopes[k] * (x[k] * by_x - a)
        gradient[-3] += a * (_compute_digamma(a) - log_x[k] + log_c)
    if not math.isfinite(value + gradient.sum()):  # Overflow, far from the posterior: the step is rejected.
        return np.zeros(len(position)), math.inf
    return gradient, value


@compile_kernel()
def _compute_digamma(x: float) -> float:
    """Shift x up by the recurrence, then use the asymptotic series. SciPy's cannot be cached in compiled code."""
    value = 0.0
    while x < 8:
        value -= 1 / x
        x += 1
    square = 1 / x**2
    return value + math.log(x) - 1 / (2 * x) - square * (1 / 12 - square * (1 / 120 - square / 252))
