"""The samples and cell types that a benchmark can score, and their true fractions."""

from dataclasses import replace

from cellchoir.deconvolution.method import Problem
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.maps import NameMaps
from cellchoir.identifiers.samples import match_samples
from cellchoir.io.tables.fractions import KnownFractions, read_known_fractions
from cellchoir.io.tables.samples import TableSource


def read_truth(source: TableSource, problem: Problem, maps: NameMaps) -> KnownFractions:
    """Read the truth of the samples that can be scored, with rows that sum to 1 over the shared types."""
    cell_types, samples = problem.reference.cell_types, problem.bulk.values.index
    known = read_known_fractions(source, cell_types, samples, maps=maps, role="the truth", broadcast=False)
    values = known.values
    if values.shape[1] < 2:
        raise InputError(
            f"The reference ({format_name_list(cell_types)}) and the truth share fewer than 2 cell types "
            f"({format_name_list(values)}). Translate one side's labels with label_map (--label-map)."
        )
    incomplete = values.index[values.isna().any(axis="columns") | (values == 0).all(axis="columns")]
    calibrating = [] if problem.weights is None else list(match_samples(problem.weights.bulk.index, samples))
    dropped = [
        *known.dropped,
        *(Exclusion("cell type", name, "", "not in the truth", "unmatched") for name in cell_types.drop(known.classes)),
        *(Exclusion("cell type", name, "", "not in the reference", "unmatched") for name in known.unmatched),
        *(Exclusion("sample", name, "", "has no known fractions", "missing_values") for name in incomplete),
        *(Exclusion("sample", name, "", "calibrated the weights", "calibration") for name in calibrating),
    ]
    known = replace(known, values=values.drop([*incomplete, *calibrating], errors="ignore"), dropped=dropped)
    if known.values.empty:
        raise InputError(
            "No sample is left to score: each has the name of one that calibrated the weights, or lacks known "
            "fractions. Give other samples."
        )
    return replace(known, values=known.normalize_rows())
