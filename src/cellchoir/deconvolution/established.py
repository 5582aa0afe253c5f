"""What MuSiC, SCDC, Bisque and DWLS share: gene selection, and conversion of their solutions to fractions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from cellchoir.deconvolution.content import resolve_content, uses_reference_counts
from cellchoir.deconvolution.method import Estimate, Problem
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.progress import track_step
from cellchoir.weights.preprocessing import GeneRule, filter_genes


class Fit(NamedTuple):
    """One sample's solution."""

    amounts: np.ndarray  # (n_types,): in proportion to the method's cell fractions; all zero if it has no answer.
    n_iterations: int = 1
    converged: bool = True


class SharedGenes(NamedTuple):
    """The genes that a method fits."""

    indices: np.ndarray  # (n_genes,): their positions in the reference.
    bulk: np.ndarray  # (n_samples, n_genes)
    dropped: list[Exclusion]


def select_shared_genes(problem: Problem, *, expressed: bool = True) -> SharedGenes:
    """Keep the shared genes that were measured in every type and, if `expressed`, have counts on both sides."""
    reference, names, bulk = problem.reference, problem.bulk.values.columns, problem.bulk.values.to_numpy()
    gene_indices = reference.genes.index.get_indexer(names)
    rules: list[GeneRule] = [
        (
            ~reference.measured.all(axis=0)[gene_indices],
            "not measured in every cell type of the reference",
            "not_measured",
        ),
        (expressed & ~reference.type_sums.any(axis=0)[gene_indices], "has no counts in the reference", "no_counts"),
        (expressed & ~bulk.any(axis=0), "is zero in every bulk sample", "no_counts"),
    ]
    is_kept, dropped = filter_genes(names, rules)
    if is_kept.sum() < len(reference.cell_types):
        raise InputError(
            f"Only {is_kept.sum()} of the shared genes ({format_name_list(names)}) are measured and expressed on "
            f"both sides, for {len(reference.cell_types)} cell types. Give more genes."
        )
    return SharedGenes(gene_indices[is_kept], np.ascontiguousarray(bulk[:, is_kept]), dropped)


def fit_samples(solve: Callable[[np.ndarray], Fit], bulk: np.ndarray) -> list[Fit]:
    """Solve each row of `bulk`, showing progress."""
    fits = []
    with track_step("Fitting the samples", total=len(bulk)) as advance, threadpool_limits(1):
        for sample in bulk:
            fits.append(solve(sample))
            advance(1)
    return fits


def build_estimate(
    problem: Problem,
    fits: Sequence[Fit],
    sizes: np.ndarray | None,
    *,
    notes: Sequence[str] = (),
    settings: dict[str, Any],
    dropped: Sequence[Exclusion],
) -> Estimate:
    """Turn a method's own fractions into an estimate.

    sizes: (n_types,), the RNA per cell that is built into the method's profiles. Weights replace it, so that nothing is
    corrected twice. None for a method that reaches cell fractions without content, whose answer weights must not move.
    If nothing informs RNA content, the sizes are sequencing depths, so the estimate has no cell fractions.
    """
    reference, samples, notes = problem.reference, problem.bulk.values.index, list(notes)
    amounts = np.array([fit.amounts for fit in fits])
    is_solved = amounts.sum(axis=1) > 0
    if not is_solved.any():
        raise InputError(
            f"No sample ({format_name_list(samples)}) expresses the genes that the method fits. Check the bulk."
        )
    unsolved = [
        Exclusion("sample", name, "", "is zero in every fitted gene", "no_counts") for name in samples[~is_solved]
    ]

    known = resolve_content(problem)
    content, source = known.values, known.source
    if problem.weights is not None or (problem.content is not None and not uses_reference_counts(problem)):
        notes += known.notes
    elif sizes is not None and known.is_informative:
        content, source = sizes / sizes.mean(), "taken from the reference's mean count per cell, as the method does"
    if sizes is None:
        rna, source = amounts * content, f"{source}, and used only for the RNA fractions"
    else:
        rna = amounts * sizes

    def normalize_solved(values: np.ndarray) -> pd.DataFrame:
        kept = values[is_solved]
        return pd.DataFrame(kept / kept.sum(axis=1, keepdims=True), samples[is_solved], reference.cell_types)

    diagnostics = pd.DataFrame([fit[1:] for fit in fits], samples, Fit._fields[1:])[is_solved]
    if len(unconverged := diagnostics.index[~diagnostics["converged"]]):
        notes.append(
            f"The gene weights did not converge for {format_name_list(unconverged)}; the last iterate is used."
        )
    return Estimate(
        cell_fractions=normalize_solved(rna / content) if known.is_informative or sizes is None else None,
        rna_fractions=normalize_solved(rna),
        content=pd.Series(content, reference.cell_types),
        content_source=source,
        diagnostics=diagnostics,
        notes=notes,
        settings=settings,
        dropped=[*dropped, *unsolved],
    )
