"""Quasi-likelihood F-tests on counts (Lund and others 2012), as edgeR 3 runs them.

Counts follow a log-linear model with variance s^2 (mu + phi mu^2). phi is a trend in abundance, and s^2 is each gene's
residual deviance per degree of freedom, moderated towards a trend of its own.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from cellchoir.errors import InputError
from cellchoir.stats.block_design import BlockDesign
from cellchoir.stats.count_summaries import CountHistogram, WeightedCounts
from cellchoir.stats.dispersion import estimate_dispersion_trend, moderate_variances
from cellchoir.stats.negative_binomial import CountModel, Regression, build_one_way_model

_FOLD_CHANGE_PRIOR_COUNT = 0.125
_POISSON_DISPERSION = 1e-14


class QuasiLikelihoodTest(NamedTuple):
    """One contrast's result; each field has shape (n_genes,). `log_cpm` is average abundance, in log2."""

    log2_fold_change: np.ndarray
    f_statistic: np.ndarray
    p_value: np.ndarray
    log_cpm: np.ndarray


@dataclass(frozen=True)
class QuasiLikelihoodFit:
    """The full model, on which any number of contrasts can be tested.

    `design` has a row for each row of `model`. `dispersion` (phi), `variance` (moderated s^2), `df` (the denominator
    degrees of freedom) and `log_cpm` have shape (n_genes,).
    """

    model: CountModel
    design: np.ndarray
    regression: Regression
    dispersion: np.ndarray
    variance: np.ndarray
    df: np.ndarray
    log_cpm: np.ndarray

    @cached_property
    def log2_coefficients(self) -> np.ndarray:
        """The design's coefficients, (n_columns, n_genes), from counts with a small prior that keeps them finite."""
        padded = replace(self.model, data=self.model.data.add_prior(_FOLD_CHANGE_PRIOR_COUNT))
        coefficients = padded.fit(self.dispersion).coefficients
        to_design = np.linalg.lstsq(self.design, self.model.design.matrix)[0]
        log2_coefficients: np.ndarray = to_design @ coefficients / np.log(2)
        return log2_coefficients

    def test(self, contrast: np.ndarray) -> QuasiLikelihoodTest:
        """Test contrast . beta = 0, where `contrast` has one weight for each column of the design.

        F is the rise in deviance under that constraint over s^2, on 1 and `df` degrees of freedom.
        """
        contrast = np.asarray(contrast, dtype=np.float64)
        if contrast.shape != self.design.shape[1:] or not contrast.any():
            raise InputError(
                f"The contrast is {contrast.tolist()}. Give one weight for each of the design's"
                f" {self.design.shape[1]} columns, not all zero."
            )
        # Substituting for one coefficient leaves the other columns, and with them the blocks, as they are.
        pivot = int(np.abs(contrast).argmax())
        constrained = np.delete(self.design - np.outer(self.design[:, pivot], contrast / contrast[pivot]), pivot, 1)
        return QuasiLikelihoodTest(contrast @ self.log2_coefficients, *self.test_submodel(constrained), self.log_cpm)

    def test_submodel(self, reduced_design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return F and p, both (n_genes,), for the full model against a design nested in it, with the same rows."""
        null, _ = _build_count_model(self.model.data, reduced_design)
        tested_count = self.design.shape[1] - reduced_design.shape[1]
        deviance = np.maximum(2 * (self.regression.likelihood - null.fit(self.dispersion).likelihood), 0)
        f_statistic = deviance / tested_count / self.variance
        p_value = special.fdtrc(tested_count, self.df, f_statistic)

        # Where the fitted variance is below the Poisson variance, the Poisson p-value is a lower bound.
        smallest_mean = np.exp(self.model.compute_log_means(self.regression.coefficients).min(axis=0))
        genes = np.flatnonzero(self.variance * (1 + self.dispersion * smallest_mean) < 1)
        full, reduced = (model.select_genes(genes).fit(_POISSON_DISPERSION).likelihood for model in (self.model, null))
        p_value[genes] = np.maximum(p_value[genes], special.chdtrc(tested_count, 2 * np.maximum(full - reduced, 0)))
        return f_statistic, p_value


def fit_quasi_likelihood(counts: np.ndarray, design: np.ndarray, *, library_sizes: np.ndarray) -> QuasiLikelihoodFit:
    """Fit the full model, as edgeR's `estimateDisp` and `glmQLFit` do with their defaults.

    Parameters
    ----------
    counts
        Raw counts, (n_samples, n_genes).
    design
        (n_samples, n_columns), of full rank, with fewer columns than samples. Indicator columns for one factor with
        many levels, such as the donor, cost little.
    library_sizes
        Effective library sizes, (n_samples,): total counts times TMM factors.

    Raises
    ------
    InputError
        If there are no genes, a library is empty, or the design is not as described.
    """
    design = np.asarray(design, dtype=np.float64)
    library_sizes = np.asarray(library_sizes, dtype=np.float64)
    n_samples, n_columns = design.shape
    if not counts.shape[1]:
        raise InputError("There are no genes to test. Lower min_count.")
    if n_empty := np.count_nonzero(~(library_sizes > 0)):
        raise InputError(f"{n_empty} of {n_samples} samples have no counts. Leave them out.")
    if n_samples <= n_columns:
        raise InputError(f"{n_samples} samples leave no replicates for a design of {n_columns} columns. Drop terms.")
    if (rank := np.linalg.matrix_rank(design)) < n_columns:
        raise InputError(f"The design has {n_columns} columns but rank {rank}. Drop the terms that are confounded.")
    model, row_design = _build_count_model(WeightedCounts.from_samples(counts, library_sizes), design)
    return fit_summaries(model, row_design, CountHistogram.from_samples(counts))


def fit_summaries(model: CountModel, design: np.ndarray, histogram: CountHistogram) -> QuasiLikelihoodFit:
    """Fit the full model to counts that are already summarised. `design` spans the columns of `model.design`."""
    dispersion, log_cpm, start = estimate_dispersion_trend(model, histogram)
    regression = model.fit(dispersion, start=start)
    df = model.count_residual_df(regression.coefficients)
    deviance = np.maximum(2 * (histogram.compute_saturated_likelihood(dispersion) - regression.likelihood), 0)
    variance, prior_df = moderate_variances(deviance / np.maximum(df, 1), df, log_cpm)
    # The total df cannot exceed the residual df pooled over genes.
    pooled_df = len(df) * (model.data.weights.sum() - design.shape[1])
    total_df = np.minimum(df + prior_df, pooled_df)
    # A single gene with no residual df cannot be tested: df = 1e-12 gives p = 1.
    return QuasiLikelihoodFit(model, design, regression, dispersion, variance, np.maximum(total_df, 1e-12), log_cpm)


def _build_count_model(data: WeightedCounts, design: np.ndarray) -> tuple[CountModel, np.ndarray]:
    """Build the model, with fewer rows if the design only forms groups, and return the design for its rows."""
    blocked = BlockDesign.from_matrix(design)
    if not blocked.is_one_way:
        return CountModel(data, blocked), design
    groups = [np.flatnonzero(block) for block in blocked.blocks.T]
    model = build_one_way_model([WeightedCounts(data.counts[g], data.weights[g], data.log_sizes[g]) for g in groups])
    return model, model.design.matrix @ design[[group[0] for group in groups]]
