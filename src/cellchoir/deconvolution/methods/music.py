"""MuSiC (Wang et al. 2019): non-negative least squares with genes weighted by cross-donor consistency."""

import numpy as np

from cellchoir.deconvolution.cross_donor import compute_donor_profiles, fit_reweighted_nnls
from cellchoir.deconvolution.established import Fit, build_estimate, fit_samples, select_shared_genes
from cellchoir.deconvolution.method import Estimate, Problem

_TOLERANCE = 0.01


def estimate_fractions(problem: Problem) -> Estimate:
    """Estimate cell fractions, with the reference's counts per cell as cell sizes."""
    genes = select_shared_genes(problem)
    profiles = compute_donor_profiles(problem.reference, genes.indices)

    def fit_sample(sample: np.ndarray) -> Fit:
        nonzero = np.flatnonzero(sample)
        means, variances = profiles.means.take(nonzero, axis=1), profiles.variances.take(nonzero, axis=1)
        return fit_reweighted_nnls(sample[nonzero], means, variances, profiles.sizes, _TOLERANCE)

    fits, settings = fit_samples(fit_sample, genes.bulk), {"n_genes_fitted": len(genes.indices)}
    return build_estimate(problem, fits, profiles.sizes, notes=profiles.notes, settings=settings, dropped=genes.dropped)
