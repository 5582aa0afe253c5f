"""Where each cell type's RNA content comes from, and how far to trust it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.aggregation.reference import Reference
from cellchoir.deconvolution.method import INTERVAL_Z_SCORE, ContentSource, Problem
from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.genes import match_gene_pattern
from cellchoir.identifiers.labels import match_labels
from cellchoir.identifiers.maps import NameMaps
from cellchoir.identifiers.sources import describe_source
from cellchoir.io.tables.samples import read_sample_table

EQUAL, REFERENCE = "equal", "reference"
# Standard deviations of log content: between samples, and between the types of a tissue.
_SD_IF_KNOWN, _SD_IF_UNKNOWN = 0.15, 0.7
_SD_IF_NUCLEI = _SD_IF_UNKNOWN / 2
_EQUAL_DEPTH_RATIO, _NOISY_DEPTH_RATIO = 1.1, 1.2
_RIBOSOMAL_GENE = re.compile(r"rp[ls]\d+[a-z]?", re.IGNORECASE)
# Ribosomal proteins have 7% to 28% of the UMIs of whole cells in the public sets, and under 1% of those of nuclei.
_MIN_RIBOSOMAL_GENES, _MAX_NUCLEAR_RIBOSOMAL_SHARE = 40, 0.02
_NUCLEAR_EXPONENT = 0.75  # A nucleus holds a part of its cell's RNA that differs between types.
_MAX_SUBSET_GENES, _MAX_SUBSET_BULK_SHARE = 5_000, 0.8
_GENE_SUBSET_CAUSE = "the reference holds only highly variable genes or another subset, and no total counts in obs"
_STUDY_COLUMN = re.compile(r"(study|source|dataset|batch|assay|platform|technology|file)([ _.-]?id)?", re.IGNORECASE)


class Content(NamedTuple):
    """RNA per cell by type, the standard deviation of its log, a phrase on its source, and what a user should know.

    Where nothing informs content, `is_informative` is false and the values are 1.
    """

    values: np.ndarray
    log_sd: np.ndarray
    source: str
    notes: list[str]
    is_informative: bool = True


def resolve_content(problem: Problem) -> Content:
    """Take the content that the user gave, or else that of the weights, or else the reference's."""
    cell_types = problem.reference.cell_types
    if uses_reference_counts(problem):
        counts = problem.reference.content.to_numpy()
        source = "taken from the reference's mean count per cell"
        return Content(counts / counts.mean(), np.full(len(counts), _SD_IF_KNOWN), source, [])
    if problem.content is not None:
        return read_content(problem.content, cell_types, problem.maps)
    if problem.is_signature:
        content = _build_unknown_content(len(cell_types), "a signature table does not hold it")
    elif _is_unflagged_gene_subset(problem):
        content = _build_unknown_content(len(cell_types), _GENE_SUBSET_CAUSE)
    else:
        content = _widen_between_studies(estimate_reference_content(problem.reference), problem)
    if problem.weights is None:
        return content
    labels = [problem.weight_labels[name] for name in cell_types]
    return convert_weights_to_content(
        problem.weights.get_calibration_factors().loc[labels].set_axis(cell_types), content
    )


def uses_reference_counts(problem: Problem) -> bool:
    """Return whether `content` is "reference", which takes the counts per cell as content whatever their kind."""
    is_selected = isinstance(problem.content, str) and problem.content.lower() == REFERENCE
    if is_selected and problem.is_signature:
        raise InputError(
            "content is 'reference', but a signature table has no counts per cell. Give 'equal' or a table."
        )
    return is_selected


def estimate_reference_content(reference: Reference) -> Content:
    """Take the mean UMI count per cell, unless the reference's counts say nothing of content."""
    counts, type_count = reference.content.to_numpy(), len(reference.cell_types)
    for is_uninformative, cause in (
        (reference.has_read_counts, "the reference holds read counts"),
        (not reference.has_cell_counts, "the reference's profiles have no cell counts"),
        (reference.has_full_totals is False, _GENE_SUBSET_CAUSE),
        (_has_equal_depths(reference), "all cell types of the reference have nearly one depth, as after downsampling"),
    ):
        if is_uninformative and type_count > 1:
            return _build_unknown_content(type_count, cause)
    source, log_sd = "taken from the reference's mean UMI count per cell", np.full(type_count, _SD_IF_KNOWN)
    is_ribosomal = match_gene_pattern(reference.genes, _RIBOSOMAL_GENE)
    ribosomal_share = reference.profiles[:, is_ribosomal].sum(axis=1).mean()
    if is_ribosomal.sum() < _MIN_RIBOSOMAL_GENES:  # Nuclei cannot be ruled out.
        log_sd = np.full(type_count, _SD_IF_NUCLEI)
    elif ribosomal_share < _MAX_NUCLEAR_RIBOSOMAL_SHARE:
        counts, source = (
            counts**_NUCLEAR_EXPONENT,
            "taken from the reference's mean UMI count per nucleus, shrunk towards equal",
        )
        log_sd = np.hypot(_SD_IF_NUCLEI, np.log(counts) - np.log(counts).mean())
    return Content(counts / counts.mean(), log_sd, source, [])


def convert_weights_to_content(weights: pd.DataFrame, fallback: Content) -> Content:
    """Take calibrated weights, indexed by the reference's types. One that is not identified is shrunk to `fallback`."""
    logs, is_identified = np.log(np.maximum(weights["weight"].to_numpy(), 1e-3)), weights["identified"].to_numpy()
    limits = np.maximum(weights[["lower", "upper"]].to_numpy(), 1e-6)
    variance = (np.log(limits[:, 1] / limits[:, 0]) / (2 * INTERVAL_Z_SCORE)) ** 2
    reliability = np.where(is_identified, 1, _SD_IF_UNKNOWN**2 / (_SD_IF_UNKNOWN**2 + variance))
    differences = logs - np.log(fallback.values)
    logs -= (1 - reliability) * (differences - np.average(differences, weights=reliability))
    # The error of an identified weight is absorbed by the gene effects learnt from the same samples.
    log_sd = np.sqrt(_SD_IF_KNOWN**2 + np.where(is_identified, 0, reliability * variance))
    notes = []
    if not is_identified.all():
        names = format_name_list(weights.index[~is_identified], 10)
        target = f"content {fallback.source}" if fallback.is_informative else "equal content"
        notes.append(f"Weights that are not identified ({names}) were shrunk towards {target}.")
    return Content(np.exp(logs), log_sd, "taken from the weights", notes)


def read_content(source: ContentSource, cell_types: pd.Index, maps: NameMaps) -> Content:
    """Read "equal", or one positive value per cell type. A label may stand for several types through the label map."""
    if isinstance(source, str) and source.lower() == EQUAL:
        return Content(np.ones(len(cell_types)), np.full(len(cell_types), _SD_IF_KNOWN), "taken as equal", [])
    name = describe_source(source, "The content table")
    table = pd.DataFrame({"content": dict(source.items())}) if isinstance(source, Mapping | pd.Series) else source
    table = read_sample_table(table, known=cell_types).select_dtypes("number")
    table = table.T if len(table) == 1 and len(cell_types) > 1 else table
    columns = table.columns.intersection(["content", "weight"])[:1] if table.shape[1] > 1 else table.columns
    if len(columns) != 1:
        raise InputError(
            f"{name} has the numeric columns {format_name_list(table.columns)}. Give a row per cell type and one "
            "column of RNA per cell, or name that column 'content'."
        )
    labels = {cell_type: label for label, cell_type in match_labels(cell_types, table.index, maps=maps).items()}
    labels |= match_labels(table.index, cell_types, maps=maps)
    if missing := [cell_type for cell_type in cell_types if cell_type not in labels]:
        raise InputError(
            f"{name} lacks the reference's {format_name_list(missing, 10)}; it has "
            f"{format_name_list(table.index, 10)}. Add them, or translate the labels with label_map (--label-map)."
        )
    values = table.loc[[labels[cell_type] for cell_type in cell_types], columns[0]].astype(float)
    if len(invalid := values.index[~values.between(0, np.inf, inclusive="neither")]):
        raise InputError(f"{name}: the content of {format_name_list(invalid)} is not a positive number.")
    return Content(
        (values / values.mean()).to_numpy(), np.full(len(values), _SD_IF_KNOWN), "taken from the given table", []
    )


def _build_unknown_content(type_count: int, cause: str) -> Content:
    return Content(np.ones(type_count), np.full(type_count, _SD_IF_UNKNOWN), f"unknown, since {cause}", [], False)


def _is_unflagged_gene_subset(problem: Problem) -> bool:
    """Detect a reference without recorded totals whose few genes hold only a part of the bulk's expression."""
    reference, bulk = problem.reference, problem.bulk
    if reference.has_full_totals or len(reference.genes) > _MAX_SUBSET_GENES:
        return False
    return bool((bulk.values.sum(axis="columns") / bulk.totals).median() < _MAX_SUBSET_BULK_SHARE)


def _has_equal_depths(reference: Reference) -> bool:
    """Detect types whose mean depths agree within noise, or cells that were downsampled to a common maximum."""
    depths, row_counts = reference.content.to_numpy(), reference.sum_by_type(reference.groups["n_rows"])
    second_moments = reference.sum_by_type(reference.groups["total_squares"]) * row_counts / reference.totals**2
    variation = np.sqrt(np.maximum(second_moments - 1, 0))
    ratio, deviations = depths.max() / depths.min(), np.abs(np.log(depths / depths.mean()))
    is_noise = ratio < _NOISY_DEPTH_RATIO and (deviations < 3 * variation / np.sqrt(row_counts)).all()
    is_capped = (row_counts >= 10) & (variation < 0.1) & (depths * _EQUAL_DEPTH_RATIO > depths.max())
    return bool(ratio < _EQUAL_DEPTH_RATIO or is_noise or is_capped.sum() > max(1, len(depths) / 2))


def _widen_between_studies(content: Content, problem: Problem) -> Content:
    """Treat content as uncertain for types that share no donor or study with the main types: depth may differ."""
    obs, cell_types = problem.cells.obs, problem.reference.cell_types
    columns = [name for name in obs if name == problem.donor or _STUDY_COLUMN.fullmatch(str(name))]
    for column in columns if content.is_informative else ():
        pairs = obs[list({problem.cell_type, column})].drop_duplicates().astype("str")
        incidence = pd.crosstab(pairs[problem.cell_type], pairs[column]).reindex(cell_types, fill_value=0).to_numpy()
        is_linked = incidence @ incidence.T > 0
        for _ in range(len(cell_types).bit_length()):
            is_linked = is_linked @ is_linked
        is_separate = ~is_linked[is_linked.sum(axis=1).argmax()] & incidence.any(axis=1)
        if is_separate.any() and column != problem.cell_type:
            names = format_name_list(cell_types[is_separate])
            note = f"The cells of {names} share no {column!r} with the other types, so their RNA content is uncertain."
            return content._replace(log_sd=np.where(is_separate, _SD_IF_UNKNOWN, content.log_sd), notes=[note])
    return content
