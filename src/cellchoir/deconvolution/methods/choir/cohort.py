"""The two fits of `choir`: samples against the reference, and then against the effects that their cohort shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellchoir.deconvolution.diagnostics import assess_samples
from cellchoir.deconvolution.methods.choir.response import Response
from cellchoir.deconvolution.normalization import NormalizedBulk
from cellchoir.deconvolution.profiles import MARKER_COUNT, TypeProfiles
from cellchoir.stats.mixture import PSEUDOCOUNT, MixtureFit, MixtureModel, estimate_gene_effects, fit_mixtures

_LEVEL_SD, _SAMPLE_LEVEL_SD = 1.0, 0.2  # Of the slope on a gene's log level: between platforms, and within a cohort.
_MAX_TRAINING_SAMPLES, _ROUND_COUNT = 48, 4
_FULL_PLATFORM_VARIANCE = 0.5  # Below this, the shrinkage fades out: on one platform there is no bias to shrink.
_MAX_RELATIVE_DRIFT, _MAX_ABSOLUTE_DRIFT = 0.15, 0.01
_MEDIAN_SQUARE = 0.455  # Of a standard normal variable.


class Settings(NamedTuple):
    """What `benchmarks/bench_accuracy.py` chooses among, with whole studies left out.

    Attributes
    ----------
    n_markers, n_cohort_markers
        Markers per contrast between types, in the fit against the reference and in the fit within the cohort.
    specificity_sd
        The prior standard deviation of the slope of a gene's platform effect on its log specificity for a type.
    shrinkage
        The number of standard errors that is added to each type's mean share, before shares are renormalized.
    """

    n_markers: int = MARKER_COUNT
    n_cohort_markers: int = 30
    specificity_sd: float = 0.025
    shrinkage: float = 3.0


class Covariate(NamedTuple):
    """A property of genes on which their log platform effect has a slope, with that slope's normal prior."""

    values: np.ndarray  # (n_genes,)
    mean: float
    sd: float


class SharedError(NamedTuple):
    """The error that samples share, from the fit against the reference. Arrays may have a leading sample axis."""

    log_bias: np.ndarray  # (n_types,): added to every sample's log amounts.
    covariance: np.ndarray  # (n_types + n_factors, same): of the log amounts and the scores.
    platform_variance: np.ndarray  # (): of the residuals against the reference.


class GeneEffects(NamedTuple):
    """The cohort's departure from the reference, on its markers."""

    genes: np.ndarray  # (n_markers,): indices.
    factors: np.ndarray
    levels: np.ndarray  # The log of each gene's mean in the cohort, centred.


@dataclass(frozen=True, eq=False)
class Deconvolver:
    """A reference, with what is known beforehand of the platform and of how programs move the profiles."""

    profiles: TypeProfiles
    covariates: list[Covariate]
    response: Response | None
    settings: Settings

    def select_genes(self, marker_count: int) -> np.ndarray:
        """Return the markers, and for each program the `marker_count` genes in which it shows most."""
        genes = self.profiles.select_markers(marker_count)
        for ratings in () if self.response is None else self.response.rate_genes(self.profiles.cpm):
            top = np.argsort(-ratings, kind="stable")[:marker_count]
            genes = np.union1d(genes, top[ratings[top] > 0])
        return genes

    def fit_against_reference(self, bulk: NormalizedBulk, advance: Callable[[float], None]) -> MixtureFit:
        """Fit each sample alone, with slopes of the platform effect on a gene's level and specificity.

        The slopes on specificity absorb what shifts a type's mild markers together, so amounts rest on the sharp ones.
        """
        genes = self.select_genes(self.settings.n_markers)
        cpm = self.profiles.cpm[:, genes]
        logs = np.log(cpm + 2 * PSEUDOCOUNT)
        given = np.array([each.values[genes] for each in self.covariates]).reshape(-1, len(genes))
        covariates = np.vstack([given, np.log(cpm.mean(axis=0) + PSEUDOCOUNT), logs - logs.mean(axis=0)])
        covariates -= covariates.mean(axis=1, keepdims=True)
        sds = [*(each.sd for each in self.covariates), _LEVEL_SD, *[self.settings.specificity_sd] * len(cpm)]
        factors = np.exp(np.array([each.mean for each in self.covariates]) @ covariates[: len(given)])
        return self._fit_samples(bulk, genes, covariates, np.array(sds), factors, advance=advance)

    def fit_within_cohort(
        self, bulk: NormalizedBulk, effects: GeneEffects, advance: Callable[[float], None] = lambda _: None
    ) -> MixtureFit:
        """Fit each sample alone, given the gene effects of a cohort."""
        sds = np.array([_SAMPLE_LEVEL_SD])
        return self._fit_samples(bulk, effects.genes, effects.levels[None], sds, effects.factors, advance=advance)

    def learn_cohort(self, bulk: NormalizedBulk) -> tuple[GeneEffects, SharedError]:
        """Alternate between the gene effects and the amounts of representative samples, from the reference's fit."""
        bulk, genes = self._select_training_samples(bulk), self.select_genes(self.settings.n_cohort_markers)
        fit = self.fit_against_reference(bulk, lambda _: None)
        is_flagged = assess_samples(bulk, fit.shares, self.profiles).is_flagged
        if 0 < is_flagged.mean() <= 0.5:  # A minority that the reference does not fit must not set the effects.
            bulk, fit = bulk.select_samples(~is_flagged), MixtureFit(*(field[~is_flagged] for field in fit))
        error = estimate_shared_error(fit, bulk, self.settings.shrinkage, pooled=True)
        anchor = fit.shares
        for _ in range(_ROUND_COUNT):
            effects = self._estimate_effects(bulk, genes, fit)
            fit = self.fit_within_cohort(bulk, effects)
            corrections = _limit_drift(fit.shares, anchor)
            fit = fit._replace(amounts=fit.amounts * np.exp(corrections))
        return effects, error._replace(log_bias=error.log_bias + corrections)

    def _select_training_samples(self, bulk: NormalizedBulk) -> NormalizedBulk:
        """Take evenly spaced samples by their mean log marker level, which does not depend on their order.

        A type that only a few samples hold adds its highest sample, or its markers' effects would be those of noise.
        """
        if len(bulk.values) <= _MAX_TRAINING_SAMPLES:
            return bulk
        cpm = self.profiles.cpm
        own_genes = np.argsort(-cpm / (cpm.sum(axis=0) + 10 * PSEUDOCOUNT), axis=1, kind="stable")[:, :10]
        levels = np.log(bulk.values[:, own_genes] + PSEUDOCOUNT).mean(axis=2)
        quantiles = (np.arange(_MAX_TRAINING_SAMPLES) + 0.5) / _MAX_TRAINING_SAMPLES
        rows = np.argsort(levels.mean(axis=1), kind="stable")[(quantiles * len(levels)).astype(int)]
        is_missed = levels.max(axis=0) > levels[rows].max(axis=0) + 1
        return bulk.select_samples(np.concatenate([rows, np.setdiff1d(levels.argmax(axis=0)[is_missed], rows)]))

    def _estimate_effects(self, bulk: NormalizedBulk, genes: np.ndarray, fit: MixtureFit) -> GeneEffects:
        cpm = self.profiles.cpm[:, genes]
        if self.response is not None:
            cpm, _ = self.response.select_genes(genes).shift_profiles(cpm, fit.scores)
        mixtures = np.vecmat(fit.shares, cpm)
        factors = estimate_gene_effects(bulk.get_linear_values(genes, fit.shares, self.profiles.cpm), mixtures)
        levels = np.log(factors * mixtures.mean(axis=0) + 2 * PSEUDOCOUNT)
        return GeneEffects(genes, factors, levels - levels.mean())

    def _fit_samples(
        self,
        bulk: NormalizedBulk,
        genes: np.ndarray,
        covariates: np.ndarray,
        slope_sds: np.ndarray,
        factors: np.ndarray,
        *,
        advance: Callable[[float], None],
    ) -> MixtureFit:
        cpm, response = self.profiles.cpm, None if self.response is None else self.response.select_genes(genes)
        model = MixtureModel(
            cpm[:, genes], self.profiles.noise[:, genes], covariates, slope_sds, factors, response=response
        )
        shares = np.full((len(bulk.values), len(cpm)), 1 / len(cpm))
        if bulk.is_microarray.any():  # An array is normalized to its own mixture, which a pilot fit gives.
            arrays = bulk.select_samples(bulk.is_microarray)
            values = arrays.get_linear_values(genes, shares[bulk.is_microarray], cpm)
            shares[bulk.is_microarray] = fit_mixtures(values, model).shares
        values = bulk.get_linear_values(genes, shares, cpm)
        return fit_mixtures(values, model, read_sizes=bulk.read_sizes, advance=advance)


def _limit_drift(shares: np.ndarray, anchor: np.ndarray) -> np.ndarray:
    """Return log factors that keep each type from rising far above `anchor`, in the samples that hold most of it.

    Gene effects can absorb any rescaling of a type. If the reference has ambient RNA of a type that most samples lack,
    they would shrink that type's markers, and so inflate it in the others.
    """
    weights = anchor / anchor.sum(axis=0)
    limits = (1 + _MAX_RELATIVE_DRIFT) * (weights * anchor).sum(axis=0) + _MAX_ABSOLUTE_DRIFT
    corrections = np.zeros(shares.shape[1])
    for _ in range(10):
        corrected = shares * np.exp(corrections)
        corrected /= corrected.sum(axis=1, keepdims=True)
        corrections += np.minimum(np.log(limits / (weights * corrected).sum(axis=0)), 0)
    return corrections


def estimate_shared_error(fit: MixtureFit, bulk: NormalizedBulk, shrinkage: float, *, pooled: bool) -> SharedError:
    """Summarize a fit against the reference: for the cohort if `pooled`, or else for each sample.

    A platform shifts all of a type's markers together, which no sample can reveal, and the estimated composition is
    then more uneven than the true one. So each type's mean share is raised by `shrinkage` standard errors. The error is
    conditional on the other types, or a pair of collinear types would be raised for the uncertainty of their split.
    """
    shares, type_count = fit.shares, fit.shares.shape[1]
    jacobians = np.tile(np.eye(fit.covariance.shape[1]), (len(shares), 1, 1))
    jacobians[:, :type_count, :type_count] = shares[:, :, None] * (np.eye(type_count) - shares[:, None])
    covariance = jacobians @ fit.covariance @ jacobians.mT
    reads = bulk.read_sizes[:, None]
    counting = reads * fit.expected / (fit.expected + PSEUDOCOUNT * np.maximum(reads, 1)) ** 2
    variance = np.maximum(np.median(fit.residuals**2, axis=1) / _MEDIAN_SQUARE - np.median(counting, axis=1), 0)
    if pooled:
        shares, covariance, variance = shares.mean(axis=0), covariance.mean(axis=0), np.median(variance)
    units = np.concatenate([shares, np.ones((*shares.shape[:-1], fit.scores.shape[1]))], axis=-1)
    covariance = covariance / units[..., None] / units[..., None, :]
    # Only differences of log amounts are identified. Adding a constant gives their covariance an inverse.
    centring = np.eye(type_count) - 1 / type_count
    precision = np.linalg.inv(centring @ covariance[..., :type_count, :type_count] @ centring + 1 / type_count)
    errors = (1 - shares) / np.sqrt(np.maximum(np.diagonal(precision, axis1=-2, axis2=-1) - 1 / type_count, 1e-3))
    strength = shrinkage * np.minimum(variance / _FULL_PLATFORM_VARIANCE, 1)
    return SharedError(np.log1p(np.asarray(strength)[..., None] * errors), covariance, np.asarray(variance))
