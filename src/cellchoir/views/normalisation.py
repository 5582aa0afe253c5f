"""Normalised log counts per million, with stored parameters so that new samples get the same transform."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from cellchoir.aggregation.studies import ONE_STUDY
from cellchoir.stats.library_sizes import GeneRates, estimate_library_sizes, fit_gene_rates
from cellchoir.stats.tmm import compute_relative_tmm_factors, select_tmm_reference

# As in edgeR's log CPM. A larger prior reduces the variance of small counts, and shrinks their fold changes.
_PRIOR_COUNTS = 2


@dataclass(frozen=True)
class Normalisation:
    """How one cell type's counts become ln(CPM + `prior_cpm`).

    Attributes
    ----------
    reference_counts
        The profile that all others are compared with: one sample's for TMM, or else the mean at the median depth.
    centre
        The geometric mean of the fitted samples' TMM factors.
    dispersions
        Each gene's negative binomial dispersion for quasi-likelihood library sizes, or None for TMM.
    """

    reference_counts: np.ndarray
    centre: float
    prior_cpm: float
    dispersions: np.ndarray | None = None

    @classmethod
    def fit(cls, counts: np.ndarray, *, follow_depth: bool, tmm: bool = False) -> tuple[Self, np.ndarray]:
        """Estimate the parameters from counts (samples x genes); also return the effective library sizes.

        The prior is 1 CPM, or with `follow_depth` at least two counts of the median profile. In a shallow profile one
        count is many CPM, and with a prior of 1 the step from zero to one count would dominate the variance.
        """
        totals = counts.sum(axis=1, dtype=np.float64)
        prior_cpm = max(1.0, _PRIOR_COUNTS * 1e6 / float(np.median(totals))) if follow_depth else 1.0
        if not tmm:
            genes = fit_gene_rates(counts)
            normalisation = cls(genes.rates * np.median(totals), 1.0, prior_cpm, genes.dispersions)
            return normalisation, normalisation.estimate_library_sizes(counts)
        reference = counts[select_tmm_reference(counts)].copy()
        factors = compute_relative_tmm_factors(counts, reference)
        centre = float(np.exp(np.log(factors).mean()))
        return cls(reference, centre, prior_cpm), totals * factors / centre

    @classmethod
    def load(cls, preparation: Mapping[str, pd.DataFrame], view: str, study: str) -> tuple[Self, pd.Index]:
        """Read the parameters of one view and study from a model's `preparation`; also return their genes."""
        references = preparation["tmm_reference"].loc[view]
        study = study if study in references else ONE_STUDY  # Views built as one study can be fitted as several.
        has_gene, constants = references[study].notna().to_numpy(), preparation["normalisation"].loc[view, study]
        dispersions = preparation.get("dispersions")
        return cls(
            references[study].to_numpy()[has_gene],
            constants["tmm_centre"],
            constants["prior_cpm"],
            None if dispersions is None else dispersions.loc[view, study].to_numpy()[has_gene],
        ), references.index[has_gene]

    @property
    def rates(self) -> np.ndarray:
        """Each gene's share of the reference profile."""
        return np.asarray(self.reference_counts / self.reference_counts.sum())

    def estimate_library_sizes(self, counts: np.ndarray) -> np.ndarray:
        """Estimate the effective library size of each row of `counts` independently. NaN is not measured.

        A row is compared with the reference on its measured genes, and its size is scaled up by the reference's share
        in the others. A row with no counts gets NaN.
        """
        if self.dispersions is not None:
            return estimate_library_sizes(counts, GeneRates(self.rates, self.dispersions))
        library_sizes = np.full(len(counts), np.nan)
        for row, profile in enumerate(counts):
            measured = ~np.isnan(profile)
            query, reference = profile[measured].astype(np.float64), self.reference_counts[measured]
            if query.any() and reference.any():
                factor = compute_relative_tmm_factors(query[None], reference)[0] / self.centre
                library_sizes[row] = query.sum() * factor * self.reference_counts.sum() / reference.sum()
        return library_sizes

    def transform(self, counts: np.ndarray, library_sizes: np.ndarray) -> np.ndarray:
        """Convert counts (samples x any of the genes) to the values of a view."""
        return compute_log_cpm(counts, library_sizes, self.prior_cpm)


def compute_log_cpm(counts: np.ndarray, library_sizes: np.ndarray, prior_cpm: float) -> np.ndarray:
    """Compute ln(counts per million + `prior_cpm`) for samples x genes."""
    values: np.ndarray = counts * (1e6 / library_sizes)[:, None]
    values += prior_cpm
    return np.log(values, out=values)
