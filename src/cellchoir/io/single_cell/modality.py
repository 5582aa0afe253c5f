"""One assay of an atlas file, whatever its format, and the choice of the matrix that holds its raw counts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.io.single_cell.count_checks import describe_invalid_values, describe_normalization, has_fractions
from cellchoir.io.single_cell.frames import Frame
from cellchoir.io.single_cell.matrix import Matrix, sample_rows

MAX_CELLS = 200_000_000
MAX_GENES = 1_000_000
RAW = "raw.X"
RAW_COUNTS_HINT = "Store the raw counts in X, a layer or raw."
# RNA velocity layers hold whole numbers too, but each has only a part of a cell's RNA.
_PARTIAL_LAYERS = {f"layers[{name!r}]" for name in ("spliced", "unspliced", "ambiguous", "nascent", "mature")}
_CONVENTIONAL_SOURCES = ("layers['counts']", "x", "raw.x", "layers['sum']")  # scanpy's aggregate writes the last.
_MAX_SUBSET_SHARE = 0.9
_RNA = {"rna", "gex", "mrna", "scrna", "gene expression", "gene_expression"}


@dataclass(frozen=True)
class Modality:
    """An assay's matrices by name, and functions that read its labels. `read_var` takes a matrix's name."""

    matrices: Mapping[str, Matrix]
    read_obs: Callable[[], Frame]
    read_var: Callable[[str], pd.DataFrame]
    read_measured: Callable[[], Any] = lambda: None


def find_counts(name: str, modalities: Mapping[str, Modality], layer: str | None) -> tuple[str, str, bool]:
    """Return the names of the modality and of the matrix with the raw counts, and whether they have fractions.

    A plain file's only modality is "".
    """
    prefix, _, rest = (layer or "").partition(":")
    if prefix and prefix in modalities:
        selected, layer = prefix, rest or None
    elif len(rna := [key for key in modalities if key.casefold() in _RNA or len(modalities) == 1]) == 1:
        selected = rna[0]
    else:
        matrices = {
            f"{key}:{source}": matrix
            for key, modality in modalities.items()
            for source, matrix in modality.matrices.items()
        }
        reasons = {
            source: _describe_invalid_matrix(name, source, matrix) or _describe_fractions(matrix)
            for source, matrix in matrices.items()
        }
        if all(reasons.values()):
            raise _build_no_counts_error(name, reasons)
        raise InputError(
            f"{name} holds several modalities or genomes: {format_name_list(modalities)}. "
            "Set layer to the one with the RNA counts, as NAME or NAME:LAYER."
        )
    found = modalities[selected].matrices
    source = _search_count_matrix(name, found) if layer is None else _get_named_matrix(name, found, layer)
    _check_size(name, source, found[source])
    is_fractional = _has_fractions(found[source])
    if layer is not None and is_fractional and (reason := _describe_fractions(found[source], is_selected=True)):
        raise InputError(f"{name}: {source} has {reason}. {RAW_COUNTS_HINT}")
    return selected, source, is_fractional


def _get_named_matrix(name: str, matrices: Mapping[str, Matrix], layer: str) -> str:
    for source in (f"layers[{layer!r}]", layer, f"{layer}.X"):
        if source in matrices:
            return source
    raise InputError(f"{name} has no layer {layer!r}. Found: {', '.join(matrices)}. Set layer to one of these.")


def _search_count_matrix(name: str, matrices: Mapping[str, Matrix]) -> str:
    """Prefer whole numbers to fractional counts, and a conventional location to another layer."""
    conventional = [source for key in _CONVENTIONAL_SOURCES for source in matrices if source.casefold() == key]
    others = [source for source in matrices if source not in conventional]
    reasons: dict[str, str | None] = {}
    for allows_fractions, sources in product((False, True), [*([source] for source in conventional), others]):
        for source in sources:
            if not allows_fractions:
                reasons[source] = _describe_invalid_matrix(name, source, matrices[source])
            elif reasons[source] is None:
                reasons[source] = _describe_fractions(matrices[source])
        candidates = [
            source
            for source in sources
            if reasons[source] is None and (allows_fractions or not _has_fractions(matrices[source]))
        ]
        if len(candidates) > 1:
            raise InputError(
                f"{name}: several layers could be the raw counts: {format_name_list(candidates)}. Set layer to one."
            )
        if candidates:
            return RAW if _is_gene_subset(name, matrices[candidates[0]], matrices.get(RAW)) else candidates[0]
    raise _build_no_counts_error(name, reasons)


def _is_gene_subset(name: str, matrix: Matrix, raw: Matrix | None) -> bool:
    """Whether `raw` holds counts of further genes that matter, as after a selection of highly variable genes."""
    if raw is None or raw.shape[1] <= matrix.shape[1] or _describe_invalid_matrix(name, RAW, raw):
        return False
    subset_size, raw_size = (np.mean(each.sample_values() != 0) * each.n_values for each in (matrix, raw))
    return bool(subset_size < _MAX_SUBSET_SHARE * raw_size) and _describe_fractions(raw) is None


def _describe_invalid_matrix(name: str, source: str, matrix: Matrix) -> str | None:
    _check_size(name, source, matrix)
    if source in _PARTIAL_LAYERS:
        return "only a part of each cell's RNA"
    return describe_invalid_values(matrix.sample_values()) if matrix.n_values else "no values"


def _has_fractions(matrix: Matrix) -> bool:
    return bool(matrix.n_values) and has_fractions(matrix.sample_values())


def _describe_fractions(matrix: Matrix, *, is_selected: bool = False) -> str | None:
    if not _has_fractions(matrix):
        return None
    rows = sample_rows(matrix)[1]
    return describe_invalid_values(rows.data) or describe_normalization(rows, is_selected=is_selected)


def _build_no_counts_error(name: str, reasons: Mapping[str, str | None]) -> InputError:
    found = "; ".join(f"{source} has {reason}" for source, reason in reasons.items()) or "it holds no matrix"
    return InputError(f"{name} has no raw counts: {found}. {RAW_COUNTS_HINT}")


def _check_size(name: str, source: str, matrix: Matrix) -> None:
    n_cells, n_genes = matrix.shape
    if n_cells > MAX_CELLS or n_genes > MAX_GENES:
        raise InputError(
            f"{name}: {source} has {n_cells:,} cells and {n_genes:,} genes, and the limits are {MAX_CELLS:,} and "
            f"{MAX_GENES:,}. Check that cells are in rows, or export a part of the atlas."
        )
