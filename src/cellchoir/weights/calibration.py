"""Cells, bulk samples and known fractions, read and matched once for all the fits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.aggregation.cell_statistics import read_rows, sample_cells_by_type
from cellchoir.aggregation.reference import Reference, build_reference, get_unique_genes
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.io.single_cell.atlas import Cells
from cellchoir.io.tables.alignment import align_bulk
from cellchoir.io.tables.bulk import BulkSource
from cellchoir.io.tables.fractions import FractionsSource, read_complete_fractions
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.io.tables.sheet import FilePath
from cellchoir.stats.profile_denoising import EffectiveCounts
from cellchoir.weights.cell_fits import group_compositions
from cellchoir.weights.preprocessing import (
    GeneRule,
    filter_genes,
    find_platform_outliers,
    fit_length_factors,
    is_artefact,
)
from cellchoir.weights.profile_fit import Mixtures

# The repeated fits hold a Gram matrix of all drawn cells: 128 MB at this size.
_MAX_CELLS, _MAX_CELLS_PER_TYPE = 4000, 500
_MIN_GENES = 10
_MIN_ROWS_FOR_VARIANCE = 3


@dataclass(frozen=True, eq=False)
class Calibration:
    """Everything that the fits need. `cell_cpm`, `counts` and `mixtures` have `genes` last, sorted by name."""

    genes: pd.Index
    bulk: pd.DataFrame
    fractions: pd.DataFrame
    mixtures: Mixtures
    counts: EffectiveCounts
    profiles: pd.DataFrame
    n_cells: np.ndarray
    cell_names: pd.Index
    cell_types: np.ndarray
    cell_cpm: sparse.csr_array
    overlap: str
    dropped: list[Exclusion]


@dataclass(frozen=True, kw_only=True, eq=False)
class CalibrationOptions:
    """The keywords of `cell_weights` from which a `Calibration` is built."""

    cell_type: str
    drop_outliers: bool = False
    gene_lengths: TableSource | pd.Series | None = None
    transcripts: MappingSource | None = None
    gene_map: MappingSource | None = None
    label_map: MappingSource | None = None


def read_calibration(
    cells: Cells,
    bulk: BulkSource | Sequence[FilePath],
    known_fractions: FractionsSource,
    options: CalibrationOptions,
    rng: np.random.Generator,
) -> Calibration:
    """Check the three inputs against each other, then stream the atlas: once for its sums and once for some cells."""
    cell_type, maps = options.cell_type, read_name_maps(gene_map=options.gene_map, label_map=options.label_map)
    labels, genes = cells.get_labels(cell_type, option="cell_type"), get_unique_genes(cells)
    cell_types = pd.Index(sorted(labels.categories), name="cell_type")
    if len(cell_types) < 2:
        raise InputError(
            f"{cells.name}: weights compare cell types, and {cell_type!r} holds only {format_name_list(cell_types)}. "
            "Set cell_type to a column with two or more."
        )
    aligned = align_bulk(bulk, genes, maps=maps, gene_lengths=options.gene_lengths, transcripts=options.transcripts)
    fractions, dropped = read_complete_fractions(known_fractions, cell_types, aligned.values.index, maps=maps)
    types = np.asarray(labels.set_categories(cell_types).codes, dtype=np.int64)
    reference = build_reference(cells, cell_type=cell_type)
    is_rna = ~is_artefact(genes if aligned.reference_genes is None else aligned.reference_genes)
    if len(empty := cell_types.difference(reference.cell_types[reference.profiles @ is_rna > 0])):
        raise InputError(f"{cells.name}: the cells of {format_name_list(empty)} have no counts. Remove that type.")
    shares = pd.DataFrame(reference.profiles, cell_types, genes.index.rename("gene")).loc[:, is_rna]
    rules: list[GeneRule] = [
        (~is_rna, "is a spike-in or a known artefact", "artefact"),
        (~reference.measured.all(axis=0), "not measured in every cell type of the reference", "not_measured"),
    ]
    is_usable, excluded = filter_genes(genes.index, rules)
    values = aligned.values.loc[fractions.index, aligned.values.columns.isin(genes.index[is_usable])]
    kept, unused = _select_genes(shares, values, fractions, drop_outliers=options.drop_outliers)
    gene_indices = genes.index.get_indexer(kept)
    # As in the paper, both sides are scaled to a million again once the outliers are removed.
    is_counted = genes.index.isin(kept) if options.drop_outliers else is_rna
    to_cpm = 1e6 / np.maximum(reference.profiles @ is_counted, 1e-12)
    profiles = shares.mul(to_cpm, axis="index")
    variances = _compute_profile_variances(reference)[:, gene_indices] * to_cpm[:, None] ** 2
    amounts = values[kept].to_numpy(dtype=float)
    units = 1e6 / amounts.sum(axis=1)
    if aligned.lengths is not None:
        expected = fractions.to_numpy() @ profiles[kept].to_numpy()
        amounts = amounts / fit_length_factors(amounts, expected, aligned.lengths[kept].to_numpy())
    cpm = 1e6 * amounts / amounts.sum(axis=1, keepdims=True)

    rows = sample_cells_by_type(types, int(np.clip(_MAX_CELLS // len(cell_types), 20, _MAX_CELLS_PER_TYPE)), rng)
    columns = genes.index.get_indexer(cells.var.index.astype("str"))
    drawn = read_rows(cells, rows, np.where(is_counted[columns], columns, -1))
    depths = drawn.sum(axis=1, dtype=float)
    if n_empty := np.count_nonzero(depths == 0):
        dropped.append(Exclusion("cells", f"{n_empty} cells", "", "were drawn, but have no counts", "no_counts"))
    dropped += _record_unsampled_cells(cell_types, np.bincount(types[types >= 0]), np.bincount(types[rows]))
    rows, drawn, depths = rows[depths > 0], drawn[depths > 0], depths[depths > 0]
    if len(empty := cell_types.delete(np.unique(types[rows]))):
        raise InputError(
            f"{cells.name}: nearly all cells of {format_name_list(empty)} have no counts. Remove empty cells."
        )
    return Calibration(
        genes=kept,
        bulk=values,
        fractions=fractions,
        mixtures=Mixtures(cpm, fractions.to_numpy(), units * aligned.is_counts),
        counts=EffectiveCounts.from_profiles(profiles[kept].to_numpy(), variances, reference.totals / to_cpm),
        profiles=profiles,
        n_cells=reference.n_cells.to_numpy(),
        cell_names=pd.Index(cells.obs.index[rows].astype("str"), name="cell"),
        cell_types=types[rows],
        cell_cpm=sparse.csr_array(sparse.diags_array(1e6 / depths) @ drawn[:, gene_indices]),
        overlap=aligned.overlap,
        dropped=[*dropped, *excluded, *reference.dropped, *aligned.dropped, *unused],
    )


def _compute_profile_variances(reference: Reference) -> np.ndarray:
    """Return the profiles' variances. One or two aggregated rows cannot show the variation between their cells.

    A gene's expression is then taken as exponentially distributed over the cells: a coefficient of variation of 1.
    """
    row_counts = reference.sum_by_type(reference.groups["n_rows"])[:, None]
    cell_counts, profiles = reference.n_cells.to_numpy()[:, None], reference.profiles
    is_unobserved = (row_counts < _MIN_ROWS_FOR_VARIANCE) & (cell_counts > row_counts)
    assumed = profiles / reference.totals[:, None] + profiles**2 / cell_counts
    return np.asarray(np.maximum(reference.profile_variances, is_unobserved * assumed))


def _select_genes(
    profiles: pd.DataFrame, bulk: pd.DataFrame, fractions: pd.DataFrame, *, drop_outliers: bool
) -> tuple[pd.Index, list[Exclusion]]:
    genes = bulk.columns.sort_values().rename("gene")
    is_outlier = np.zeros(len(genes), dtype=bool)
    if (is_expressed := profiles[genes].any().to_numpy()).any() and drop_outliers:
        counts, means = bulk[genes[is_expressed]].to_numpy(dtype=float), profiles[genes[is_expressed]].to_numpy()
        shares = counts / (counts.sum(axis=1, keepdims=True) + 1e-300)
        for composition, mean_bulk in zip(*group_compositions(fractions.to_numpy(), shares)[:2], strict=True):
            is_outlier[is_expressed] |= find_platform_outliers(means[composition > 0], mean_bulk)
    rules: list[GeneRule] = [
        (~is_expressed, "has no counts in the reference", "no_counts"),
        (is_outlier, "is an outlier between the platforms", "outlier"),
    ]
    is_kept, dropped = filter_genes(genes, rules)
    genes = genes[is_kept]
    n_expressed = (bulk[genes] > 0).sum(axis="columns")
    if n_expressed.min() < _MIN_GENES:
        raise InputError(
            f"Only {n_expressed.min()} usable genes are expressed in both the reference and {n_expressed.idxmin()!r}, "
            f"and at least {_MIN_GENES} are needed. Remove that sample, or give more genes."
        )
    return genes, dropped


def _record_unsampled_cells(cell_types: pd.Index, n_cells: np.ndarray, n_drawn: np.ndarray) -> list[Exclusion]:
    reason = "count towards the type's profile, but were not drawn for the forest and the fits of single cells"
    return [
        Exclusion("cells", f"{n - drawn:,} of {n:,}", name, reason, "subsampled")
        for name, n, drawn in zip(cell_types, n_cells, n_drawn, strict=True)
        if drawn < n
    ]
