"""`deconvolve`: from an atlas and bulk samples to the fractions of each cell type."""

# Keeps the signature readable although the factor model is imported only when one is given.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cellchoir.deconvolution.diagnostics import compute_sample_diagnostics, list_collinear_pairs
from cellchoir.deconvolution.known_composition import CalibrationOptions
from cellchoir.deconvolution.method import ContentSource, Estimate, Problem, ProblemOptions, find_method
from cellchoir.deconvolution.result import Deconvolution
from cellchoir.deconvolution.signature_table import CELL_TYPE_COLUMN, is_signature_table, read_signature_table
from cellchoir.design.donors import NO_DONOR
from cellchoir.design.levels import OrdinalLevels, ReferenceLevels
from cellchoir.design.options import DesignOptions, SurvivalColumns
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.tables.bulk import BulkSource
from cellchoir.io.tables.fractions import FractionsSource
from cellchoir.io.tables.mappings import MappingSource
from cellchoir.io.tables.samples import TableSource
from cellchoir.io.tables.sheet import FilePath
from cellchoir.options import document_parameters, select_options
from cellchoir.progress import track_step
from cellchoir.results.run_record import DirectoryPath
from cellchoir.weights.result import CellWeights

if TYPE_CHECKING:
    from cellchoir.design.specification import Design
    from cellchoir.programs.result import ProgramModel

_LABELLED_INPUTS = ("weights", "programs", "prior", "content", "known_fractions", "expected_fractions")
_EXCLUSIVE_OPTIONS = {
    "content": {"weights"},
    "cohort_effects": {"weights", "content", "known_fractions", "sample", "expected_fractions", "per_sample"},
}


@document_parameters
def deconvolve(
    reference: AtlasSource | pd.DataFrame,
    bulk: BulkSource | Sequence[FilePath],
    *,
    cell_type: str | None = None,
    donor: str | None = None,
    method: str = "choir",
    weights: CellWeights | DirectoryPath | None = None,
    content: ContentSource | None = None,
    known_fractions: FractionsSource | None = None,
    sample: str | None = None,
    expected_fractions: FractionsSource | None = None,
    per_sample: bool = False,
    cohort_effects: Deconvolution | DirectoryPath | None = None,
    programs: ProgramModel | DirectoryPath | None = None,
    expression: bool = False,
    metadata: TableSource | None = None,
    covariate: str | Sequence[str] = (),
    adjust: str | Sequence[str] = (),
    formula: str | None = None,
    reference_level: ReferenceLevels | None = None,
    ordinal: OrdinalLevels | None = None,
    categorical: str | Sequence[str] = (),
    survival: SurvivalColumns | None = None,
    gene_lengths: TableSource | pd.Series | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
    layer: str | None = None,
    labels: TableSource | None = None,
    transcripts: MappingSource | None = None,
    prior: Mapping[str, float] | pd.Series | TableSource | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> Deconvolution:
    """Estimate which cells bulk samples are made of.

    Parameters
    ----------
    reference
        Raw counts of single cells or of summed profiles: an AnnData, or an .h5ad file, which is streamed. Or a
        signature table of genes x cell types, as CIBERSORTx writes.
    bulk
        Counts, CPM or TPM, not logged: a file of genes x samples, several with different samples, or a DataFrame of
        samples x genes.
    cell_type, donor
        The columns of `obs` that name each cell's type and donor. `choir` pools the donors. `donor` also names the
        metadata's column of donors, whose samples are tested as repeated measures; that one is detected if not set.
    method
        "choir", which needs no calibration; "vscrnaseq", which needs `weights`; "dwls"; or "music", "scdc" or
        "bisque", which need `donor`.
    weights
        The result of `cell_weights`, or its directory. It gives each type's RNA content and the platform's effects.
    content
        RNA per cell by type, in place of the reference's: "equal", a table or a mapping. "reference" takes the
        reference's mean counts per cell even if they are read counts, as the R packages of MuSiC, SCDC and DWLS do.
    known_fractions
        Measured cell fractions of some of the bulk's samples, which calibrate the others. They may be coarser than the
        reference's types, or cover only some of them.
    sample
        The column of `obs` that names each cell's sample. Bulk samples of the same name take its cell counts as known
        fractions.
    expected_fractions
        One row: the expected mean composition of the cohort, or of its reference level if there is a covariate.
    per_sample
        Fit each sample alone. By default the samples share gene effects and a bias per type, which is more accurate.
    cohort_effects
        An earlier result of `choir`, or its directory. Its cohort's effects and calibration score these samples alike.
    expression
        Estimate each type's expression in each sample, and with a covariate test it within each type.
    programs
        The result of `find_programs`, or its directory. `choir` then fits each sample's scores together with its
        fractions, which tells more cells of a type from the same cells in another state.
    metadata
        A table with a row per bulk sample, whose columns composition and scores are tested against.
    label_map
        Two columns that translate between the reference's cell types and the labels of the other inputs.
    prior, draws
        For "vscrnaseq": the expected fraction of each type, and the number of posterior draws.

    Returns
    -------
    RNA fractions, cell fractions, 90% confidence intervals and diagnostics; with `programs`, scores; with `covariate`,
    tests. If nothing informs RNA content, only Bisque gives cell fractions, and the rest is about RNA fractions.

    Raises
    ------
    InputError
        If the bulk holds logs, too few genes are shared, the weights lack one of the reference's types, or the model
        has none of them.

    Examples
    --------
    >>> import cellchoir as cc
    >>> data = cc.simulate.simulate_mixtures(content={"big": 6, "small": 1}, fractions=[[0.2, 0.8]])
    >>> result = cc.deconvolve(data.reference, data.bulk, cell_type="cell_type")
    >>> result.cell_fractions.round(1).to_dict("records"), result.rna_fractions.round(1).to_dict("records")
    ([{'big': 0.2, 'small': 0.8}], [{'big': 0.6, 'small': 0.4}])
    """
    keywords = locals()
    atlas_options, design_options = select_options(AtlasOptions, keywords), select_options(DesignOptions, keywords)
    calibration = select_options(CalibrationOptions, keywords)
    method_options: dict[str, Any] = {name: keywords[name] for name in ("prior", "draws") if keywords[name] is not None}
    given = {*method_options, *calibration.given_names, *["per_sample"] * per_sample}
    given |= set() if cohort_effects is None else {"cohort_effects"}
    selected = find_method(method, sorted(given), has_weights=weights is not None, has_programs=programs is not None)
    _check_compatible(given | {name for name in ("weights", "content") if keywords[name] is not None})
    if metadata is None and (design_options.has_terms or design_options.adjust_names):
        raise InputError("covariate names a column of the bulk's metadata. Give that table as metadata (--metadata).")
    if per_sample:
        method_options["per_sample"] = True
    if cohort_effects is not None:
        method_options["cohort_effects"] = Deconvolution.open(cohort_effects).get_cohort_effects()
    atlas: AtlasSource
    if is_signature_table(reference):
        if sample is not None:
            raise InputError("sample names a column of cells, which a signature table lacks. Give known_fractions.")
        atlas, cell_type = read_signature_table(reference), CELL_TYPE_COLUMN
    else:
        atlas = reference

    with atlas_options.open(atlas) as cells:
        if cell_type is None:
            columns = format_name_list(cells.obs.columns, 10)
            raise InputError(f"Set cell_type (--cell-type) to the column of cell types in {cells.name}: {columns}.")
        is_atlas_donor = donor in cells.obs or (metadata is None and donor != NO_DONOR)
        atlas_donor = donor if is_atlas_donor else None
        options = select_options(ProblemOptions, keywords | {"cell_type": cell_type, "donor": atlas_donor})
        donor_count = None if atlas_donor is None else len(cells.get_labels(atlas_donor, option="donor").categories)
        if requirement := selected.describe_unmet_requirement(cells, donor_count):
            raise InputError(f"Method {method!r} {requirement}, or use method 'choir'.")
        aligned = options.read_bulk(cells, bulk)
        samples, design, unused_rows = aligned.values.index, None, concat_exclusions()
        if metadata is not None:
            from cellchoir.deconvolution import group_tests

            design, unused_rows = group_tests.build_bulk_design(
                samples, metadata, design_options, is_atlas_donor=is_atlas_donor
            )
        problem = options.build_problem(cells, aligned)
        baseline = samples if design is None else group_tests.select_baseline_samples(design)
        estimate = selected.import_estimator()(
            problem, **method_options | calibration.read_compositions(problem, baseline)
        )
        expression_tests = None
        if expression:
            estimate, expression_tests = _add_expression(problem, estimate, design)

    settings = {"method": method} | design_options.to_settings() | options.to_settings(problem, atlas_options)
    settings |= calibration.to_settings() | {"per_sample": per_sample, "cohort_effects": cohort_effects is not None}
    settings |= {"donor": donor, "content": content is not None, "expression": expression}
    result = replace(_build_result(problem, estimate, settings, unused_rows), expression_tests=expression_tests)
    if label_map is not None and all(keywords[name] is None for name in _LABELLED_INPUTS):
        result.notes.append("The label map was not used: no other input has cell-type labels.")
    return result if design is None else group_tests.compare_groups(result, design, problem)


def _check_compatible(given: set[str]) -> None:
    """Refuse two sources of the same information."""
    for option, excluded in _EXCLUSIVE_OPTIONS.items():
        if option in given and (conflicts := sorted(given & excluded)):
            raise InputError(f"{option} replaces {format_name_list(conflicts)}. Give only one of them.")


def _add_expression(
    problem: Problem, estimate: Estimate, design: Design | None
) -> tuple[Estimate, pd.DataFrame | None]:
    """Give the estimate each type's expression, and return the tests within each type if there is a design."""
    from cellchoir.deconvolution.expression import compute_expression_tests, describe_expression, estimate_expression

    expression = estimate_expression(problem, estimate.rna_fractions)
    tests = None if design is None else compute_expression_tests(problem, estimate.rna_fractions, design)
    return replace(
        estimate, expression=expression, notes=describe_expression(expression, tests) + estimate.notes
    ), tests


def _build_result(
    problem: Problem, estimate: Estimate, settings: dict[str, Any], unused_rows: pd.DataFrame
) -> Deconvolution:
    reference, groups = problem.reference, problem.collinear_groups

    def label_axes(table: pd.DataFrame) -> pd.DataFrame:
        return table[reference.cell_types].rename_axis(index="sample", columns=None)

    with track_step("Checking the fit"):
        diagnostics = compute_sample_diagnostics(problem.bulk, label_axes(estimate.rna_fractions), problem.profiles)
    if estimate.diagnostics is not None:
        diagnostics = diagnostics.join(estimate.diagnostics)
    too_alike, sum_intervals = "; ".join(list_collinear_pairs(problem.type_pairs)), None
    if len(groups) and estimate.lower is not None and groups.index.isin(estimate.lower.columns).all():
        sum_intervals = _list_intervals(estimate, groups.index.rename("cell_types"))
        sum_intervals.insert(2, "fraction", (label_axes(estimate.fractions) @ groups.T).to_numpy().ravel())
    cell_counts = np.nan if problem.is_signature else reference.n_cells
    return Deconvolution(
        cell_fractions=None if estimate.cell_fractions is None else label_axes(estimate.cell_fractions),
        rna_fractions=label_axes(estimate.rna_fractions),
        intervals=build_interval_table(estimate),
        sum_intervals=sum_intervals,
        diagnostics=diagnostics.assign(content_source=estimate.content_source, too_alike=too_alike),
        content=pd.DataFrame({"content": estimate.content, "n_cells": cell_counts}, reference.cell_types),
        content_source=estimate.content_source,
        type_pairs=problem.type_pairs,
        notes=[*estimate.notes, problem.bulk.overlap],
        expression=estimate.expression,
        cohort_effects=estimate.cohort_effects,
        scores=estimate.scores,
        score_sd=estimate.score_sd,
        dropped=concat_exclusions(problem.dropped, estimate.dropped, unused_rows),
        settings=settings | estimate.settings,
    )


def build_interval_table(estimate: Estimate) -> pd.DataFrame:
    """List the intervals by sample and cell type; there are no rows if the method has none."""
    return _list_intervals(estimate, estimate.fractions.columns.rename("cell_type"))


def _list_intervals(estimate: Estimate, columns: pd.Index) -> pd.DataFrame:
    samples = estimate.fractions.index.rename("sample")
    table = pd.MultiIndex.from_product([samples, columns]).to_frame(index=False)
    if estimate.lower is None or estimate.upper is None:
        return table.assign(lower=np.nan, upper=np.nan).iloc[:0]
    lower, upper = (limits.loc[samples, columns].to_numpy().ravel() for limits in (estimate.lower, estimate.upper))
    return table.assign(lower=lower, upper=upper)
