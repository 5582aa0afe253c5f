"""SCDC (Dong et al. 2021) with one reference: MuSiC's regression with genes scaled by their within-type variance."""

import numpy as np

from cellchoir.aggregation.reference import Reference
from cellchoir.deconvolution.cross_donor import compute_donor_profiles, fit_reweighted_nnls, list_groups_by_type
from cellchoir.deconvolution.established import build_estimate, fit_samples, select_shared_genes
from cellchoir.deconvolution.method import Estimate, Problem
from cellchoir.errors import format_name_list

_TOLERANCE, _CLIP = 0.001, (0.15, 0.85)


def estimate_fractions(problem: Problem) -> Estimate:
    """Estimate cell fractions, with the reference's counts per cell as cell sizes."""
    reference, genes = problem.reference, select_shared_genes(problem)
    profiles, means = (
        compute_donor_profiles(reference, genes.indices),
        compute_weighted_profiles(reference).take(genes.indices, axis=1),
    )
    presence, notes = profiles.n_donors / reference.groups["donor"].nunique(), profiles.notes
    sizes = profiles.sizes * presence
    if (presence < 1).any() and problem.weights is None:
        notes.append(
            "SCDC counts a type's size as 0 in a donor that lacks it, which inflates the fractions of "
            f"{format_name_list(reference.cell_types[presence < 1])}."
        )
    fits = fit_samples(
        lambda sample: fit_reweighted_nnls(sample, means, profiles.variances, sizes, _TOLERANCE), genes.bulk
    )
    settings = {"n_genes_fitted": len(genes.indices)}
    return build_estimate(problem, fits, sizes, notes=notes, settings=settings, dropped=genes.dropped)


def compute_weighted_profiles(reference: Reference) -> np.ndarray:
    """Divide each donor's counts by `compute_max_deviations`, and average their profiles, as (n_types, n_genes)."""
    is_expressed, n_rows = reference.type_sums.any(axis=0), reference.groups["n_rows"].to_numpy()
    members = list_groups_by_type(reference)
    share = np.zeros(len(n_rows))
    for groups in members:
        share[groups] = 1 / len(groups)
    means = np.zeros((len(members), len(is_expressed)))
    for donor_groups in reference.groups.groupby("donor").indices.values():
        groups = donor_groups[share[donor_groups] > 0]
        sums = reference.get_sums(groups)
        scaled = sums / compute_max_deviations(sums, reference.get_squares(groups), n_rows[groups, None], is_expressed)
        means[reference.group_types[groups]] += scaled * (share[groups] / scaled.sum(axis=1))[:, None]
    return means


def compute_max_deviations(
    sums: np.ndarray, squares: np.ndarray, n: np.ndarray, is_expressed: np.ndarray
) -> np.ndarray:
    """Return each gene's largest standard deviation within one donor's types, clipped to the middle of all genes'.

    sums, squares: (n_types, n_genes). n: (n_types, 1), cells. The paper's division by the median cancels in a profile.
    """
    variances = ((squares - sums**2 / n) / np.maximum(n - 1, 1) * (n > 1)).max(axis=0, initial=0)
    if not variances.any():  # The donor has no two cells of one type.
        return np.ones(len(variances))
    low, high = np.maximum(np.quantile(variances[is_expressed], _CLIP), variances[variances > 0].min())
    return np.asarray(np.sqrt(np.clip(variances, low, high)))
