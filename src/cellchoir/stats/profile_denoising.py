"""Empirical Bayes shrinkage of the sampling noise in reference profiles.

Noise makes types look more different than they are, most of all in genes that were selected for differing. A sample
would then seem more mixed than it is. Posterior means are free of that selection bias.

    counts_kg ~ Poisson(depth_kg P_kg)      log P_kg = m_g + d_kg      d_kg ~ N(0, t_k^2)      m_g flat

Each gene has one of many patterns t: a standard deviation that all types share, alone or with a larger one in a single
type. The proportions of the patterns are fitted to all genes by EM.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

_SHARED_SDS = (0.01, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
_SPECIFIC_SDS = (1.0, 3.0)
_TRAINING_GENE_COUNT, _EM_ITERATIONS, _NEWTON_STEPS = 2000, 100, 2
_MIN_PROPORTION = 1e-4


class EffectiveCounts(NamedTuple):
    """Poisson counts that are as noisy as the profiles `counts / depths`. Both are (n_types, n_genes)."""

    counts: np.ndarray
    depths: np.ndarray

    @classmethod
    def from_profiles(cls, profiles: np.ndarray, variances: np.ndarray, depths: np.ndarray) -> EffectiveCounts:
        """Divide `depths`, each type's counts per unit of `profiles`, by the overdispersion that `variances` imply."""
        dispersions = np.divide(variances * depths[:, None], profiles, out=np.zeros(profiles.shape), where=profiles > 0)
        for row, profile in zip(dispersions, profiles, strict=True):
            # A gene that few cells express cannot show its overdispersion, so it gets at least the typical one.
            is_weak = (profile > 0) & (profile <= np.median(profile[profile > 0] if profile.any() else 0))
            np.maximum(row, np.median(row[is_weak]) if profile.any() else 1, out=row)
        return cls(profiles * depths[:, None] / dispersions, depths[:, None] / dispersions)

    def add_pseudocounts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the profiles with half a count added, and the variance of their logs."""
        return (self.counts + 0.5) / self.depths, 1 / (self.counts + 0.5)


def denoise_profiles(data: EffectiveCounts, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the profiles on `genes`, as the exponential of the posterior mean log, and the variance of that log."""
    smoothed, noise = data.add_pseudocounts()
    logs, patterns = np.log(smoothed), _build_variance_patterns(len(smoothed))
    training = np.flatnonzero(data.counts.max(axis=0) >= min(5, data.counts.max()))
    # Evenly spaced in expression, so that the order of the genes has no effect.
    training = training[np.argsort(logs[:, training].sum(axis=0))][:: 1 + len(training) // _TRAINING_GENE_COUNT]
    likelihoods = softmax([_fit_pattern(logs[:, training], noise[:, training], t2)[0] for t2 in patterns], axis=0)
    proportions = np.full(len(patterns), 1 / len(patterns))
    for _ in range(_EM_ITERATIONS):
        proportions = (proportions * (likelihoods @ (1 / (proportions @ likelihoods))) + 1e-3) / len(training)
    patterns, proportions = patterns[proportions > _MIN_PROPORTION], proportions[proportions > _MIN_PROPORTION]

    logs, noise, counts, depths = (values[:, genes] for values in (logs, noise, *data))
    evidence = np.array([_fit_pattern(logs, noise, t2)[0] for t2 in patterns]) + np.log(proportions)[:, None]
    first_moment, second_moment = np.zeros((2, *logs.shape))
    for t2, probability in zip(patterns, softmax(evidence, axis=0), strict=True):
        _, mean, variance = _fit_pattern(logs, noise, t2)
        for _ in range(_NEWTON_STEPS):  # On the Poisson likelihood: the normal approximation overestimates zeros.
            expected = np.exp(mean) * depths
            _, mean, variance = _fit_pattern(mean + np.minimum(counts / expected - 1, 3), 1 / expected, t2)
        first_moment += probability * mean
        second_moment += probability * (mean**2 + variance)
    return np.exp(first_moment), second_moment - first_moment**2


def _build_variance_patterns(type_count: int) -> np.ndarray:
    """Return the variances of all patterns, as (n_patterns, n_types, 1)."""
    specific = np.vstack([np.zeros(type_count), *(sd**2 * np.eye(type_count) for sd in _SPECIFIC_SDS)])
    return np.vstack([specific + sd**2 for sd in _SHARED_SDS])[:, :, None]


def _fit_pattern(logs: np.ndarray, noise: np.ndarray, t2: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each gene's log evidence for a pattern, and the posterior mean and variance of the log profiles."""
    precision = 1 / (noise + t2)
    total, shrinkage = precision.sum(axis=0), noise * precision
    deviations = logs - (precision * logs).sum(axis=0) / total
    evidence = (np.log(precision) - precision * deviations**2).sum(axis=0) - np.log(total)
    return evidence / 2, logs - shrinkage * deviations, shrinkage * t2 + shrinkage**2 / total
