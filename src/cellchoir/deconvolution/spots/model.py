"""The parameters that the spots of a slide share: gene effects, type profiles, gene weights and the prior.

    y_sg ~ Poisson(a_g sum_k x_sk b_gk R_gk), with its log-likelihood weighted by w_g
    a_g, b_gk ~ Gamma with mean 1        theta_s ~ Dirichlet(alpha), theta_sk proportional to x_sk

R is the reference, a the platform's effect on each gene, b each type's deviation from its reference profile, and w the
gene's specificity over its overdispersion.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from cellchoir.deconvolution.spots.solver import Components, compute_posterior_variance, solve_spots
from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.marker_selection import select_markers
from cellchoir.stats.mixture import PSEUDOCOUNT, MixtureModel, fit_mixtures

_PRIOR_COUNTS = 2.0
_SHAPES = 2.0 ** np.arange(-1, 7)
_SHAPE_DISCOUNT = 0.5  # Markers give the differences between types heavier tails than the fitted gamma has.
_MAX_FIT_GENES = 2000
_MARKER_COUNT = 30
_MIN_PROFILE_VARIANCE = 0.1**2  # Of log b on the reference's own platform, beyond its sampling error.
_SHARED_DISPERSION = 0.3  # Of a gene's errors that all spots share, which the residuals cannot show.
_SWEEP_COUNT = 6
# Errors of the model are correlated between spots, so more spots than this add no evidence against the reference.
_MAX_EVIDENCE_SPOTS = 900
_VARIANCE_SPOT_COUNT = 64
_PRIOR_SPOT_COUNT = 10  # The weight, in spots, of a flat Dirichlet in the estimate of alpha.
_MIN_CONCENTRATION = 2.0


class Settings(NamedTuple):
    """What `benchmarks/bench_spots.py` chooses among, with whole studies left out.

    Attributes
    ----------
    half_weight_log_fold
        A gene whose log rate has this range over the types gets half the weight. Small differences between types do
        not carry over between studies, and thousands of them would outweigh the markers.
    profile_variance_ratio
        The variance of log b over that of log a: types deviate more from the reference on a more distant platform.
    """

    half_weight_log_fold: float = 1.0
    profile_variance_ratio: float = 0.3


class ReferenceProfiles(NamedTuple):
    """Genes x types: the expected fraction of a type's counts, and the variance of its log."""

    rates: np.ndarray
    log_variances: np.ndarray


class SlideModel(NamedTuple):
    """The fitted parameters of a slide."""

    components: Components
    priors: np.ndarray  # (n_types,): alpha.
    platform_variance: float  # The variance of log a.


def denoise_profiles(rates: np.ndarray, variances: np.ndarray, depths: np.ndarray) -> ReferenceProfiles:
    """Shrink each type's profile towards its best prediction from the other types.

    A rate with variance v is worth rate^2 / v Poisson counts. These meet a gamma prior whose mean is a non-negative
    mix of the other types, and whose shape is fitted. Otherwise sampling noise would pass for differences between
    similar types, and spots would be assigned to the type with the most reference cells.
    rates, variances: (n_genes, n_types), with no gene zero throughout. depths: (n_types,), counts behind each profile.
    """
    efficiency = np.divide(rates, variances * depths, out=np.zeros_like(rates), where=rates > 0)
    mean_efficiency = efficiency.sum(axis=1, keepdims=True) / (rates > 0).sum(axis=1, keepdims=True)
    exposures = np.where(rates > 0, efficiency, mean_efficiency) * depths
    counts = rates * exposures
    smoothed = (counts + _PRIOR_COUNTS) / (exposures + _PRIOR_COUNTS / rates.mean(axis=1, keepdims=True))
    if rates.shape[1] == 1:
        return ReferenceProfiles(smoothed, 1 / (counts + _PRIOR_COUNTS))
    subset = np.argsort(rates.sum(axis=1), kind="stable")[:: -max(1, len(rates) // _MAX_FIT_GENES)]
    y, mixing = counts[subset], 1 - np.eye(rates.shape[1])
    for _ in range(30):
        mixing *= (
            smoothed[subset].T @ ((y + 1e-6) / (smoothed[subset] @ mixing)) / (smoothed[subset].T @ exposures[subset])
        )
    predicted, shapes = smoothed @ mixing, _SHAPES[:, None, None]
    log_likelihoods = special.gammaln(y + shapes) - special.gammaln(shapes) + shapes * np.log(shapes)
    log_likelihoods -= (y + shapes) * np.log(shapes + (predicted * exposures)[subset])
    shape = _SHAPE_DISCOUNT * _SHAPES[log_likelihoods.sum(axis=1).argmax(axis=0)]
    return ReferenceProfiles((counts + shape) / (exposures + shape / predicted), 1 / (counts + shape))


def fit_slide_model(
    counts: sparse.csr_array, reference: ReferenceProfiles, shares: np.ndarray, settings: Settings
) -> SlideModel:
    """Fit the shared parameters by a fixed number of EM sweeps over (n_spots, n_genes), with no empty spot.

    The sweeps start from `shares`, the composition of the pooled spots, which identifies the gene effects. Their number
    is fixed because stopping early regularizes: further sweeps let the profiles drift towards cell states.
    """
    (spot_count, gene_count), (rates, log_variances) = counts.shape, reference
    gene_totals = counts.sum(axis=0, dtype=float)
    amounts = shares * gene_totals.sum()
    expected = rates @ amounts
    reference_variances = (rates**2 * log_variances) @ amounts**2 / expected**2
    platform_variance = _estimate_platform_variance(gene_totals, expected, reference_variances)
    effect_shapes = 1 / (platform_variance + reference_variances)
    deviation_shapes = 1 / (log_variances + _MIN_PROFILE_VARIANCE + settings.profile_variance_ratio * platform_variance)
    squared_log_folds = np.ptp(np.log(rates), axis=1) ** 2 + 1e-3
    specificity = squared_log_folds / (squared_log_folds + settings.half_weight_log_fold**2)
    effects, deviations = (gene_totals + effect_shapes) / (expected + effect_shapes), np.ones_like(rates)
    weights = specificity / (1 + _SHARED_DISPERSION * gene_totals / spot_count)
    theta = np.tile(amounts / amounts.sum(), (spot_count, 1))
    priors = len(amounts) * theta[0]
    rows = np.repeat(np.arange(spot_count), np.diff(counts.indptr))
    sample = slice(None, None, max(1, spot_count // _VARIANCE_SPOT_COUNT))
    sampled_counts = counts[sample]
    for sweep in range(_SWEEP_COUNT + 1):
        profiles = rates * deviations * effects[:, None]
        scales = weights @ profiles
        components = Components(np.arange(gene_count), weights, profiles / scales)
        if sweep == _SWEEP_COUNT:
            break
        theta, totals = solve_spots(counts, components, priors, theta, max_iter=2)
        priors = _estimate_priors(theta, compute_posterior_variance(sampled_counts, components, priors, theta[sample]))

        x = theta * totals[:, None] / scales
        ratios = counts.data / _multiply_entries(x, profiles, rows, counts.indices)
        assigned = profiles * (sparse.csr_array((ratios, counts.indices, counts.indptr), counts.shape).T @ x)
        amounts = x.sum(axis=0)
        expected = profiles @ amounts
        # Pearson's statistic less its Poisson expectation, sum_s ((y - mu)^2 - y) / mu, from the non-zero counts.
        excess = np.bincount(counts.indices, (counts.data - 1) * ratios, gene_count) - 2 * gene_totals + expected
        dispersions = 1 + (np.maximum(excess, 0) + _SHARED_DISPERSION * expected) / spot_count
        weights, evidence = specificity / dispersions, min(1, _MAX_EVIDENCE_SPOTS / spot_count) / dispersions[:, None]
        exposures = effects[:, None] * rates * amounts
        deviations = (deviation_shapes + evidence * assigned) / (deviation_shapes + evidence * exposures)
        effects = (gene_totals + effect_shapes) / ((rates * deviations) @ amounts + effect_shapes)
    return SlideModel(components, priors, platform_variance)


def compute_smoothing_priors(theta: np.ndarray, neighbour_means: np.ndarray, priors: np.ndarray) -> np.ndarray | None:
    """Return each spot's Dirichlet prior given its neighbours' mean weights, or None if these predict nothing.

    The prior mean moves towards `neighbour_means` by the regression slope of the true weights on them, and the
    concentration rises with the variance that this explains. theta, neighbour_means: (n_spots, n_types).
    """
    mean = theta.mean(axis=0, dtype=float)
    predictors, responses = neighbour_means - mean, theta - mean
    predictor_variance, estimated_variance = ((values**2).sum(axis=1).mean() for values in (predictors, responses))
    covariance = (predictors * responses).sum(axis=1).mean()
    if covariance <= 3 * np.sqrt(predictor_variance * estimated_variance / len(theta)):
        return None
    # Posterior means are shrunk by the fraction of the prior variance that they recover, which attenuates the slope.
    variance = max((1 - mean @ mean) / (priors.sum() + 1), estimated_variance)
    slope = min(covariance / predictor_variance * variance / estimated_variance, 0.95)
    residual_variance = max(variance - slope**2 * predictor_variance, 0.2 * variance)
    means = mean + slope * predictors
    return np.asarray(means * max((1 - (means**2).sum(axis=1).mean()) / residual_variance - 1, priors.sum()))


def fit_pooled_counts(totals: np.ndarray, cpm: np.ndarray, log_variances: np.ndarray) -> np.ndarray:
    """Return each type's share of the pooled counts (n_genes,), by the robust marker regression of bulk samples.

    A fit on all genes would take a platform's compression of fold changes for an even composition.
    cpm, log_variances: (n_types, n_genes), the reference before `denoise_profiles`.
    """
    cpm, read_size = cpm * (1e6 / cpm.sum(axis=1, keepdims=True)), 1e6 / totals.sum()
    genes = select_markers(cpm, log_variances, _MARKER_COUNT)
    levels = np.log(cpm[:, genes].mean(axis=0) + PSEUDOCOUNT)
    model = MixtureModel(cpm[:, genes], log_variances[:, genes], (levels - levels.mean())[None], np.ones(1))
    return np.asarray(fit_mixtures(totals[None, genes] * read_size, model, read_sizes=np.array([read_size])).shares[0])


def _estimate_platform_variance(totals: np.ndarray, expected: np.ndarray, reference_variances: np.ndarray) -> float:
    """Estimate the variance of log(totals / expected) beyond counting noise and the reference's sampling error."""
    residuals, variance = np.log((totals + 0.5) / (expected + 0.5)), 0.3
    for _ in range(30):
        weights = 1 / (variance + 1 / (expected + 0.5) + reference_variances)
        scores = weights * (residuals - np.average(residuals, weights=weights))
        variance = max(variance * np.sqrt(scores @ scores / weights.sum()), 1e-3)
    return variance


def _estimate_priors(theta: np.ndarray, posterior_variance: float) -> np.ndarray:
    """Match a Dirichlet to the mean of the spots' posteriors, and to their total variance."""
    spot_count, type_count = theta.shape
    fraction = spot_count / (spot_count + _PRIOR_SPOT_COUNT)
    mean = fraction * theta.mean(axis=0, dtype=float) + (1 - fraction) / type_count
    variance = (theta.var(axis=0, dtype=float).sum() + posterior_variance) / max(1 - mean @ mean, 1e-12)
    return np.asarray(mean * max(1 / (fraction * variance + (1 - fraction) / (type_count + 1)) - 1, _MIN_CONCENTRATION))


@compile_kernel(fastmath=True)
def _multiply_entries(x: np.ndarray, profiles: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the entries (rows, columns) of x profiles'."""
    products = np.zeros(len(rows))
    for entry in range(len(rows)):
        left, right, total = x[rows[entry]], profiles[columns[entry]], 0.0
        for k in range(len(left)):
            total += left[k] * right[k]
        products[entry] = total
    return products
