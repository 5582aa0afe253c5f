"""DWLS (Tsoucas et al. 2019): least squares on marker genes, with dampened weights for weakly expressed ones."""

from itertools import accumulate

import numpy as np

from cellchoir.aggregation.cell_statistics import compute_detection_statistics, find_reference_indices
from cellchoir.deconvolution.established import Fit, build_estimate, fit_samples, select_shared_genes
from cellchoir.deconvolution.method import Estimate, Problem
from cellchoir.errors import InputError, format_name_list
from cellchoir.stats.hurdle import compute_hurdle_p_values
from cellchoir.stats.multiple_testing import adjust_p_values
from cellchoir.stats.nnls import solve_nnls_gram

_PSEUDOCOUNT, _MIN_LOG2_FOLD, _MAX_FDR = 0.1, 0.5, 0.01
_SIZES = range(50, 201)
_N_HALVES, _STEP, _MAX_ITERATIONS = 100, 0.2, 1000
_TOLERANCE, _RELATIVE_TOLERANCE = 0.01, 1e-4


def estimate_fractions(problem: Problem) -> Estimate:
    """Estimate cell fractions, with the reference's counts per cell as cell sizes."""
    reference, shared = problem.reference, select_shared_genes(problem, expressed=False)
    sums, n_cells = reference.type_sums, reference.n_cells.to_numpy()[:, None]
    means, size, chosen, notes = sums / n_cells, None, shared.indices, []
    if not problem.is_signature:  # A signature table is used whole.
        indices = find_reference_indices(problem.cells, reference, cell_type=problem.cell_type, donor=problem.donor)
        p_values = compute_hurdle_p_values(compute_detection_statistics(problem.cells, indices, _PSEUDOCOUNT))
        is_allowed = reference.measured.all(axis=0) & ~reference.genes.index.str.contains("MIR|Mir")
        markers = rank_markers(sums, n_cells, p_values, is_allowed)
        size, chosen = choose_signature(means, markers)
        if len(
            unmarked := reference.cell_types[[not np.isin(genes[:size], shared.indices).any() for genes in markers]]
        ):
            notes.append(f"Types without a marker gene, whose fractions are uncertain: {format_name_list(unmarked)}.")

    is_used = np.isin(shared.indices, chosen)
    signature = means[:, shared.indices[is_used]]
    if is_used.sum() < 2 * len(means):
        raise InputError(
            f"DWLS found {len(chosen)} marker genes, of which the bulk has {is_used.sum()}: too few for "
            f"{len(means)} cell types. Give more cells or genes, merge similar types, or use another method."
        )
    halves = np.random.default_rng(problem.seed).random((_N_HALVES, is_used.sum())).argsort(axis=1) % 2
    fits = fit_samples(lambda sample: fit_dampened_wls(sample, signature, halves), shared.bulk[:, is_used])

    settings = {"n_markers": size, "n_genes_fitted": int(is_used.sum())}
    sizes = reference.content.to_numpy()
    return build_estimate(problem, fits, sizes, notes=notes, settings=settings, dropped=shared.dropped)


def rank_markers(sums: np.ndarray, n_cells: np.ndarray, p_values: np.ndarray, allowed: np.ndarray) -> list[np.ndarray]:
    """List each type's significant genes by decreasing fold change over all other cells.

    sums, p_values: (n_types, n_genes). n_cells: (n_types, 1). allowed: (n_genes,).
    """
    others = (sums.sum(axis=0) - sums) / np.maximum(n_cells.sum() - n_cells, 1)
    folds = np.log2((sums / n_cells + _PSEUDOCOUNT) / (others + _PSEUDOCOUNT))
    markers = []
    for fold, p in zip(folds, p_values, strict=True):
        upregulated = np.flatnonzero(fold > _MIN_LOG2_FOLD)
        genes = upregulated[(adjust_p_values(p[upregulated]) < _MAX_FDR) & allowed[upregulated]]
        markers.append(genes[np.argsort(-fold[genes], kind="stable")])
    return markers


def choose_signature(means: np.ndarray, markers: list[np.ndarray]) -> tuple[int, np.ndarray]:
    """Return the number of markers per type that makes `means` best conditioned, and the genes that it gives."""
    ranks = np.full(means.shape[1], np.inf)
    for genes in markers:
        ranks[genes] = np.minimum(ranks[genes], np.arange(len(genes)))
    signatures = (means[:, np.flatnonzero(ranks < size)] for size in _SIZES)
    eigenvalues = np.linalg.eigvalsh([signature @ signature.T for signature in signatures])
    size = _SIZES[np.argmax(eigenvalues[:, 0] / np.maximum(eigenvalues[:, -1], 1e-300))]
    return size, np.flatnonzero(ranks < size)


def fit_dampened_wls(y: np.ndarray, signature: np.ndarray, halves: np.ndarray) -> Fit:
    """Fit y ~ x @ signature with x >= 0, where a gene weighs the inverse square of its fitted value, up to a cap.

    y: (n_genes,). signature: (n_types, n_genes). halves: (n_halves, n_genes), 1 for the genes in each random half.
    """
    x = solve_nnls_gram(signature @ signature.T, signature @ y)
    if not x.any():
        return Fit(x)
    cap = select_dampening_constant(y, signature, _compute_relative_weights(x @ signature), halves)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        weighted = signature * np.minimum(_compute_relative_weights(x @ signature), cap)
        change = _STEP * (solve_nnls_gram(weighted @ signature.T, weighted @ y) - x)
        x += change
        # The absolute limit alone would stop at once on a bulk in small units.
        if np.abs(change).sum() <= min(_TOLERANCE, _RELATIVE_TOLERANCE * x.sum()):
            return Fit(x, iteration)
    return Fit(x, _MAX_ITERATIONS, converged=False)


def select_dampening_constant(y: np.ndarray, signature: np.ndarray, weights: np.ndarray, halves: np.ndarray) -> float:
    """Return the power of 2 that, as a cap on `weights`, makes unconstrained fractions vary least between halves."""
    levels = np.ceil(np.log2(weights))  # The first cap that leaves a gene's weight alone.
    n_caps = max(1, int(levels[np.isfinite(levels)].max()))
    levels, rows = np.minimum(levels, n_caps), np.vstack([signature, y])
    first, second = np.triu_indices(len(rows))
    square = np.zeros((len(rows), len(rows)), dtype=int)  # Where each entry of the symmetric equations is kept.
    square[first, second] = square[second, first] = np.arange(len(first))
    # Each gene enters two sums of normal equations, with its own weight and with 1, and every cap is a mix of those.
    free, capped = [], []
    for level in range(n_caps + 1):
        subset = levels == level
        products = (rows[:, subset][first] * rows[:, subset][second]).T
        capped.append(halves[:, subset] @ products)
        free.append((halves[:, subset] * np.minimum(weights[subset], 2.0**level)) @ products)
    sides = zip(accumulate(free[:-1]), list(accumulate(capped[:0:-1]))[::-1], strict=True)
    spreads = [
        _compute_solution_variance((below + 2.0**level * above).take(square[:-1], 1))
        for level, (below, above) in enumerate(sides)
    ]
    return float(2.0 ** np.argmin(spreads))


def _compute_solution_variance(equations: np.ndarray) -> float:
    """Solve normal equations, (n_halves, n_types, n_types + 1), and sum the fractions' variances between halves."""
    gram, cross, diagonal = equations[..., :-1], equations[..., -1:], np.arange(equations.shape[1])
    gram[:, diagonal, diagonal] += 1e-12 * gram[:, diagonal, diagonal] + 1e-100  # A half may lack a type's genes.
    x = np.linalg.solve(gram, cross)[..., 0]
    totals = x.sum(axis=1, keepdims=True)
    return float(np.divide(x, totals, out=np.zeros_like(x), where=totals != 0).var(axis=0).sum())


def _compute_relative_weights(fitted: np.ndarray) -> np.ndarray:
    """Return 1 / fitted^2 over its minimum; infinite where the fit is zero."""
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray((fitted.max() / fitted) ** 2)
