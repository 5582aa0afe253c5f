"""Weights of cell types from their mean profiles, by the mixture regression of `stats.mixture`.

With f the known fractions, P the denoised profiles and a a free scale for each sample s,

    log(a_s y_sg + c) ~ Student-t(log(sum_k f_sk w_k P_kg + c), s^2 + v_sg)      log w_k ~ N(0, 1.5^2)

All samples are stacked into one regression with the profiles f_sk P_kg. Their log likelihoods are averaged, not summed,
because they share their largest errors: the platform's and the reference's.
"""

from typing import NamedTuple

import numpy as np

from cellchoir.stats.marker_selection import select_markers
from cellchoir.stats.mixture import PSEUDOCOUNT, MixtureFit, MixtureModel, fit_mixtures
from cellchoir.stats.profile_denoising import EffectiveCounts, denoise_profiles
from cellchoir.weights.intervals import PRIOR_SD, Uncertainty, normalize_weights

MARKER_COUNT = 90
_NOISE_INFLATION = 4  # The sampling errors of a profile's genes are correlated.
# The standard deviation of an effect that all markers of a type share, over the Student-t scale of single genes.
# It is about the robust standard deviation of the genes' residuals, since the error does not average out over markers.
_PLATFORM_SD_RATIO = 1.3
_MIN_SEPARATING_GENES, _SEPARATING_Z_SCORE = 3, 3.0
_MAX_STACKED_SAMPLES = 48
_MAX_ITERATIONS, _TOLERANCE = 10, 0.01


class Mixtures(NamedTuple):
    """Bulk samples of known composition."""

    cpm: np.ndarray  # (n_samples, n_genes)
    fractions: np.ndarray  # (n_samples, n_types)
    read_sizes: np.ndarray  # (n_samples,): the CPM of one read, or 0 if that is unknown.


class ProfileFit(NamedTuple):
    """Weights on the scale of the mean cell, and their uncertainty."""

    weights: np.ndarray
    uncertainty: Uncertainty
    sample_weights: np.ndarray  # (n_samples, n_types), each row on its own scale.
    is_collinear: np.ndarray  # (n_types,): whether a type shares its weight with types that have the same profile.


def build_marker_model(reference: EffectiveCounts, marker_count: int) -> tuple[np.ndarray, MixtureModel]:
    """Select markers on the denoised profiles. Return their indices, and the model of mixtures on them."""
    candidates = select_markers(*reference.add_pseudocounts(), 3 * marker_count)
    profiles, variances = denoise_profiles(reference, candidates)
    markers = select_markers(profiles, variances, marker_count)
    model = MixtureModel(
        profiles[:, markers], variances[:, markers], np.empty((0, len(markers))), np.empty(0), amount_sd=PRIOR_SD
    )
    return candidates[markers], model


def fit_sample_weights(mixtures: Mixtures, model: MixtureModel, weights: np.ndarray) -> tuple[np.ndarray, MixtureFit]:
    """Fit each sample with a prior centred on `weights`. Return its log weights, NaN for absent types, and the fit."""
    fractions = np.where(mixtures.fractions > 0, mixtures.fractions, np.nan)
    offsets = np.nan_to_num(np.log(fractions * weights), nan=-np.inf)
    fit = fit_mixtures(mixtures.cpm, model, read_sizes=mixtures.read_sizes, offsets=offsets)
    return np.log(fit.amounts / fractions), fit


def fit_profiles(reference: EffectiveCounts, mixtures: Mixtures) -> ProfileFit:
    """Fit the weights to all samples together, and to each alone."""
    genes, model = build_marker_model(reference, MARKER_COUNT)
    mixtures, mean_fractions = mixtures._replace(cpm=mixtures.cpm[:, genes]), mixtures.fractions.mean(axis=0)
    membership = _group_collinear_types(model)
    model = model._replace(log_variances=_NOISE_INFLATION * model.log_variances)
    fit, stacked_count = _fit_shared_weights(mixtures, model, membership)
    weights = normalize_weights(fit.amounts[0] @ membership, mean_fractions)
    log_weights, sample_fits = fit_sample_weights(mixtures, model, weights)

    # The derivative of the normalized log weights by the unnormalized ones.
    jacobian = np.eye(len(weights)) - mean_fractions * weights
    is_collinear = membership.sum(axis=1) @ membership > 1
    covariance = stacked_count * membership.T @ fit.covariance[0] @ membership
    uncertainty = Uncertainty(
        within=np.vecdot(jacobian @ covariance, jacobian) + is_collinear * PRIOR_SD**2 / 2,
        between=_compute_between_variance(log_weights - np.log(weights), jacobian, sample_fits),
        systematic=(_PLATFORM_SD_RATIO * fit.scale[0]) ** 2 * (jacobian**2).sum(axis=1),
    )
    return ProfileFit(weights, uncertainty, np.exp(np.nan_to_num(log_weights)), is_collinear)


def _group_collinear_types(model: MixtureModel) -> np.ndarray:
    """Group the types that no genes separate. Return the indicator matrix of groups x types."""
    logs, variances = np.log(model.profiles), model.log_variances
    separating_counts = [
        np.count_nonzero((logs - row) ** 2 > _SEPARATING_Z_SCORE**2 * (variances + variance), axis=1)
        for row, variance in zip(logs, variances, strict=True)
    ]
    is_similar = np.less(separating_counts, _MIN_SEPARATING_GENES)
    # A type so noisy that it resembles two distinct ones must not join them.
    return np.asarray(np.unique(is_similar & (is_similar[:, None] == is_similar).all(axis=2), axis=0), dtype=float)


def _fit_shared_weights(mixtures: Mixtures, model: MixtureModel, membership: np.ndarray) -> tuple[MixtureFit, int]:
    """Alternate between the samples' scales and one weight per group. Also return the number of stacked samples."""
    cpm, fractions, read_sizes = mixtures
    # Scaled mixtures are additive, so a large cohort is averaged in sets of similar composition.
    sets = np.array_split(np.lexsort(fractions.T), min(len(cpm), _MAX_STACKED_SAMPLES))
    parts = np.array([fractions[rows].mean(axis=0) for rows in sets]).T[:, :, None] * model.profiles[:, None]
    parts = parts.reshape(len(parts), -1)
    profiles = membership @ parts
    variances = membership @ (parts**2 * np.tile(model.log_variances, len(sets))) / np.maximum(profiles, 1e-12) ** 2
    stacked = MixtureModel(
        profiles, variances, np.empty((0, parts.shape[1])), np.empty(0), amount_sd=PRIOR_SD / np.sqrt(len(sets))
    )
    read_size = np.median(read_sizes, keepdims=True) * len(sets) / len(cpm)
    log_scales = _estimate_log_scales(cpm, fractions @ model.profiles)
    for _ in range(_MAX_ITERATIONS):
        scaled = cpm / np.exp(log_scales)[:, None]
        values = np.concatenate([scaled[rows].mean(axis=0) for rows in sets])
        fit = fit_mixtures(values[None], stacked, read_sizes=read_size)
        previous = log_scales
        log_scales = _estimate_log_scales(cpm, fractions * (fit.amounts @ membership) @ model.profiles)
        if np.abs(log_scales - previous).max() < _TOLERANCE:
            break
    return fit, len(sets)


def _estimate_log_scales(cpm: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each sample's median log ratio on the better expressed half of the genes, less the mean of all."""
    ratios = np.log((cpm + PSEUDOCOUNT) / (expected + PSEUDOCOUNT))
    medians = np.nanmedian(np.where(expected >= np.median(expected, axis=1, keepdims=True), ratios, np.nan), axis=1)
    return np.asarray(medians - medians.mean())


def _compute_between_variance(deviations: np.ndarray, jacobian: np.ndarray, fit: MixtureFit) -> np.ndarray:
    """Return the variance of the precision-weighted mean of the samples' log weights, from their scatter (HC2)."""
    is_present, shares = ~np.isnan(deviations), fit.shares
    deviations = np.nan_to_num(deviations)
    deviations = (deviations - np.vecdot(deviations, shares)[:, None]) * is_present @ jacobian.T
    centring = np.eye(len(jacobian)) - shares[:, None]
    variances = np.vecdot(centring @ fit.covariance, centring)
    precisions = is_present / (variances + np.median(variances, axis=0) + 1e-6)
    leverages = precisions / np.maximum(precisions.sum(axis=0), 1e-300)
    residuals = deviations - (leverages * deviations).sum(axis=0)
    return np.asarray((leverages**2 * residuals**2 / np.maximum(1 - leverages, 1e-6)).sum(axis=0))
