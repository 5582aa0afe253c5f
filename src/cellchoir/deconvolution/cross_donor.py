"""The regression of MuSiC and SCDC, which weights genes by their inverse variance between donors."""

from typing import NamedTuple

import numpy as np

from cellchoir.aggregation.reference import Reference
from cellchoir.deconvolution.established import Fit
from cellchoir.errors import InputError, format_name_list
from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.nnls import solve_nnls_gram

_BULK_TOTAL, _FLOOR, _MAX_ITERATIONS = 100, 1e-4, 1000


class DonorProfiles(NamedTuple):
    """Each type's profile over its donors, who count equally. A profile is each gene's share of all counts."""

    means: np.ndarray  # (n_types, n_genes)
    variances: np.ndarray  # (n_types, n_genes)
    sizes: np.ndarray  # (n_types,): the mean over donors of their mean count per cell.
    n_donors: np.ndarray  # (n_types,)
    notes: list[str]


def list_groups_by_type(reference: Reference) -> list[np.ndarray]:
    """List, for each type, its groups that have cells and counts."""
    has_counts = (reference.groups[["total", "n_cells"]].to_numpy() > 0).all(axis=1)
    return [np.flatnonzero(has_counts & (reference.group_types == k)) for k in range(len(reference.cell_types))]


def compute_donor_profiles(reference: Reference, genes: np.ndarray) -> DonorProfiles:
    """Summarise the donors of each type on `genes`, which are positions in the reference."""
    totals, n_cells = reference.groups["total"].to_numpy(), reference.groups["n_cells"].to_numpy()
    members = list_groups_by_type(reference)
    means, variances = np.zeros((2, len(members), len(genes)))
    for k, groups in enumerate(members):
        shares = reference.get_sums(groups, genes) / totals[groups, None]
        means[k], variances[k] = shares.mean(axis=0), shares.var(axis=0, ddof=min(1, len(groups) - 1))
    n_donors, notes = np.array([len(groups) for groups in members]), []
    if (has_one_donor := n_donors == 1).all():
        raise InputError("No cell type is in 2 or more donors, as this method needs. Check donor, or use 'choir'.")
    if has_one_donor.any():
        # Dropping such a type would assign its cells to the others, and zero variance would overweight its genes.
        relative = variances.sum() / max(np.square(means[~has_one_donor]).sum(), 1e-300)
        variances[has_one_donor] = relative * means[has_one_donor] ** 2
        names = format_name_list(reference.cell_types[has_one_donor])
        notes.append(f"Seen in one donor only, so taken to vary between donors as the other types do: {names}.")
    sizes = np.array([np.mean(totals[groups] / n_cells[groups]) for groups in members])
    return DonorProfiles(means, variances, sizes, n_donors, notes)


def fit_reweighted_nnls(
    y: np.ndarray, means: np.ndarray, variances: np.ndarray, sizes: np.ndarray, tolerance: float
) -> Fit:
    """Fit y ~ sum_k u_k means_k with u >= 0, and return u / sizes.

    Gene g weighs 1 / (floor + r_g^2 + sum_k u_k^2 variances_kg), with r the weighted residual of the pass before. It
    stops when the fractions move by less than `tolerance` in all. y: (n_genes,). means, variances: (n_types, n_genes).
    """
    if not (means @ y).any():
        return Fit(np.zeros(len(means)))
    y = y * (_BULK_TOTAL / y.sum())
    weights, previous = np.ones(len(y)), np.full(len(means), np.inf)
    rna = solve_nnls_gram(means @ means.T, means @ y)
    for iteration in range(_MAX_ITERATIONS + 1):
        rna = solve_nnls_gram(*_update_weights(weights, y, means, variances, rna))
        fractions = rna / sizes / np.sum(rna / sizes)
        if np.abs(fractions - previous).sum() < tolerance:
            return Fit(fractions, iteration)
        previous = fractions
    return Fit(previous, _MAX_ITERATIONS, converged=False)


@compile_kernel(fastmath=True)
def _update_weights(
    weights: np.ndarray, y: np.ndarray, means: np.ndarray, variances: np.ndarray, rna: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Update `weights` in place, and return the weighted normal equations."""
    n_types, n_genes = means.shape
    residuals, noise = y.copy(), np.full(n_genes, _FLOOR)
    for k in range(n_types):
        for g in range(n_genes):
            residuals[g] -= rna[k] * means[k, g]
            noise[g] += rna[k] ** 2 * variances[k, g]
    for g in range(n_genes):
        weights[g] = 1 / (noise[g] + weights[g] * residuals[g] ** 2)
    gram, cross, weighted = np.empty((n_types, n_types)), np.empty(n_types), residuals
    for k in range(n_types):
        for g in range(n_genes):
            weighted[g] = weights[g] * means[k, g]
        cross[k] = weighted @ y
        gram[k, : k + 1] = gram[: k + 1, k] = means[: k + 1] @ weighted
    return gram, cross
