"""Bisque (Jew et al. 2020) without paired samples: match gene moments to the reference's donors, then regress."""

import numpy as np

from cellchoir.aggregation.cell_statistics import compute_mean_cpm, find_reference_indices
from cellchoir.deconvolution.established import Fit, build_estimate, fit_samples, select_shared_genes
from cellchoir.deconvolution.method import Estimate, Problem
from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion
from cellchoir.stats.nnls import solve_nnls_gram

_SAME_COMPOSITION = 0.02
_NOTE = (
    "Bisque assumes that the samples have, on average, the composition of the reference's donors. It estimates only "
    "how they differ from that, and each sample's result depends on the others."
)


def estimate_fractions(problem: Problem) -> Estimate:
    """Estimate cell fractions around those of the reference's donors."""
    reference, genes = problem.reference, select_shared_genes(problem, expressed=False)
    cpm = 1e6 * genes.bulk / np.maximum(genes.bulk.sum(axis=1, keepdims=True), 1e-300)
    is_variable = np.ptp(cpm, axis=0) > 1e-9 * cpm.max(axis=0)
    if not is_variable.any():
        raise InputError("Bisque needs at least 2 bulk samples that differ. Give more, or use another method.")
    indices = find_reference_indices(problem.cells, reference, cell_type=problem.cell_type, donor=problem.donor)
    profiles = compute_mean_cpm(problem.cells, indices, genes.indices)
    is_used = is_variable & profiles.any(axis=0)
    names = reference.genes.index[genes.indices[~is_used]].tolist()
    constant_genes = [
        Exclusion("gene", gene, "", "does not vary in the bulk or in the reference", "constant") for gene in names
    ]

    n_cells = reference.groups.pivot(index="donor", columns="cell_type", values="n_cells")[reference.cell_types]
    counts = n_cells[n_cells.sum(axis="columns") > 0].fillna(0).to_numpy()
    profiles, compositions = profiles[:, is_used], counts / counts.sum(axis=1, keepdims=True)
    transformed = match_moments(cpm[:, is_used], compositions @ profiles)
    fits = fit_samples(lambda sample: Fit(fit_on_simplex(sample, profiles)), transformed)

    notes = [_NOTE]
    if np.ptp(compositions, axis=0).max() < _SAME_COMPOSITION:
        notes.append("The reference's donors have nearly one composition, so Bisque gives it to every sample.")
    if problem.weights is not None:
        notes.append("The weights did not change the cell fractions, which Bisque reaches without RNA content.")
    settings = {"n_genes_fitted": int(is_used.sum())}
    return build_estimate(
        problem, fits, None, notes=notes, settings=settings, dropped=[*genes.dropped, *constant_genes]
    )


def match_moments(bulk: np.ndarray, donors: np.ndarray) -> np.ndarray:
    """Give each gene of `bulk` the mean that it has in `donors`, and their shrunken spread. Genes are last."""
    spread = np.sqrt(donors.var(axis=0) * len(donors) / (len(donors) + 1))
    return np.asarray(donors.mean(axis=0) + (bulk - bulk.mean(axis=0)) * (spread / bulk.std(axis=0, ddof=1)))


def fit_on_simplex(y: np.ndarray, profiles: np.ndarray) -> np.ndarray:
    """Minimise |y - p @ profiles|^2 over p >= 0 that sum to 1, exactly.

    There the error is |p @ (profiles - y)|^2, which only scales with p. So a penalty on (sum p - 1)^2 sets the length
    of the non-negative solution and leaves its direction alone.
    """
    differences = profiles - y
    gram = differences @ differences.T
    amounts = solve_nnls_gram(gram / (gram.max() or 1) + 1, np.ones(len(gram)))
    return np.asarray(amounts / amounts.sum())
