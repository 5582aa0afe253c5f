"""The deconvolution reference: moments of an atlas's counts by cell type and donor, streamed from its files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cellchoir.aggregation.compressed_rows import CompressedRows
from cellchoir.aggregation.moments import MomentAccumulator, Moments
from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.pseudobulk import (
    MAX_CELL_TYPES,
    MAX_SUMS,
    record_duplicate_genes,
    record_unlabelled_cells,
    sum_profiles,
)
from cellchoir.aggregation.summation import sum_by_group
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.io.single_cell.atlas import Cells
from cellchoir.io.single_cell.cell_counts import has_row_per_sample

_MAX_SINGLE_SHARE = 0.25
_MIN_READS_PER_CELL = 60_000
_MAX_PANEL = 1_000
_MIN_PROFILE_TOTAL = 10_000


@dataclass(eq=False)
class _GroupSums:
    """Sums by donor and cell type. Only some methods use them, so a missing one is computed on first use."""

    cells: Cells
    row_groups: np.ndarray
    row_totals: np.ndarray
    gene_indices: np.ndarray
    by_power: dict[int, CompressedRows]

    def get_rows(self, power: int) -> CompressedRows:
        if power not in self.by_power:
            group_count = self.row_groups.max() + 1
            self.by_power[power] = sum_by_group(self.cells, self.row_groups, group_count, power=power)
        return self.by_power[power].map_columns(self.gene_indices)


@dataclass(frozen=True, eq=False)
class Reference:
    """An atlas summed by donor and cell type. A group is one such pair that has cells.

    A row is a cell, or a profile if the atlas was already aggregated. All arrays have genes last.

    Attributes
    ----------
    genes
        The atlas's `var`, each gene once. The counts of repeated genes are summed.
    cell_types
        Sorted names.
    groups
        `cell_type`, `donor` (empty without a donor column), `n_cells`, `n_rows`, and `total` and `total_squares`: the
        sum over rows of a row's total count, and of its square. `molecules` is `total` before any depth correction.
    moments
        Types x genes: the sums over rows of a gene's count, of its square, and of its product with the row's total.
    measured
        Types x genes: False where a zero means that the gene was not measured.
    has_read_counts
        Whether the counts are amplified reads, as from Smart-seq2, and not molecules (UMIs).
    has_cell_counts
        False if the rows are profiles of unknown numbers of cells, so that `content` has no meaning.
    has_full_totals
        False if the rows' totals cover only selected genes, so that `content` has no meaning. True if `obs` gave the
        totals over all genes, and None if the atlas shows no selection.
    sample_profiles
        The same cells summed by sample, if a sample column was given.
    """

    genes: pd.DataFrame
    cell_types: pd.Index
    groups: pd.DataFrame
    moments: Moments
    measured: np.ndarray
    has_read_counts: bool
    has_cell_counts: bool
    has_full_totals: bool | None
    dropped: list[Exclusion]
    sample_profiles: Profiles | None
    _group_sums: _GroupSums
    _group_indices: np.ndarray  # Of `groups` in `_group_sums`.

    @cached_property
    def group_types(self) -> np.ndarray:
        """Each group's index in `cell_types`."""
        return np.asarray(self.cell_types.get_indexer(self.groups["cell_type"]))

    def sum_by_type(self, values: np.ndarray | pd.Series) -> np.ndarray:
        """Sum values whose first axis is the groups over each type's donors."""
        array = np.asarray(values)
        return np.stack([array[self.group_types == k].sum(axis=0, dtype=float) for k in range(len(self.cell_types))])

    def get_sums(self, groups: np.ndarray, genes: np.ndarray | None = None) -> np.ndarray:
        """Return the summed counts of some groups. `groups` and `genes` are indices or masks."""
        return self._group_sums.get_rows(1).select_rows(self._group_indices[groups]).to_dense(genes)

    def get_squares(self, groups: np.ndarray, genes: np.ndarray | None = None) -> np.ndarray:
        """Return the summed squared counts of some groups."""
        return self._group_sums.get_rows(2).select_rows(self._group_indices[groups]).to_dense(genes)

    def hold_out_folds(self, group_folds: np.ndarray) -> Iterator[Reference]:
        """Yield the reference without each fold in turn. `group_folds` has each group's fold, or -1 for none."""
        source, type_count, part_count = self._group_sums, len(self.cell_types), group_folds.max() + 2
        parts = np.full(source.row_groups.max() + 2, -1)
        parts[self._group_indices] = (group_folds + 1) * type_count + self.group_types
        row_parts = parts[source.row_groups]
        accumulator = MomentAccumulator(row_parts, part_count * type_count, source.gene_indices, source.row_totals)
        accumulator.add_atlas(source.cells)
        by_fold = [values.reshape(part_count, type_count, -1) for values in accumulator.moments]
        for fold in range(part_count - 1):
            moments = Moments(*(np.delete(values, fold + 1, axis=0).sum(axis=0) for values in by_fold))
            yield replace(self, moments=moments).select_groups(group_folds != fold)

    def select_groups(self, is_kept: np.ndarray) -> Reference:
        """Keep the groups that `moments` covers, and the cell types that have counts in them."""
        has_counts = self.sum_by_type(self.groups["total"] * self.groups["n_cells"] * is_kept) > 0
        is_kept = is_kept & has_counts[self.group_types]
        return replace(
            self,
            cell_types=self.cell_types[has_counts],
            groups=self.groups[is_kept].reset_index(drop=True),
            moments=Moments(*(values[has_counts] for values in self.moments)),
            measured=self.measured[has_counts],
            _group_indices=self._group_indices[is_kept],
        )

    @property
    def type_sums(self) -> np.ndarray:
        """Types x genes: the summed counts."""
        return self.moments.sums

    @cached_property
    def n_cells(self) -> pd.Series:
        """The number of cells of each type."""
        return pd.Series(self.sum_by_type(self.groups["n_cells"]).astype(int), self.cell_types, name="n_cells")

    @cached_property
    def totals(self) -> np.ndarray:
        """The total count of each type."""
        return self.sum_by_type(self.groups["total"])

    @cached_property
    def content(self) -> pd.Series:
        """The mean count per cell of each type. It stands for RNA content only if the counts are molecules."""
        return (self.sum_by_type(self.groups["molecules"]) / self.n_cells).rename("content")

    @cached_property
    def profiles(self) -> np.ndarray:
        """Types x genes: each gene's share of the type's counts, all cells pooled."""
        return np.asarray(self.type_sums / self.totals[:, None])

    @cached_property
    def profile_variances(self) -> np.ndarray:
        """Types x genes: the variance of `profiles` over draws of the rows, and at least that of Poisson counts."""
        p, totals = self.profiles, self.totals[:, None]
        n, total_squares = (self.sum_by_type(self.groups[column])[:, None] for column in ("n_rows", "total_squares"))
        scatter = self.moments.squares - 2 * p * self.moments.products + p**2 * total_squares
        return np.asarray(np.maximum(scatter * n / np.maximum(n - 1, 1) / totals**2, p / totals))


def get_unique_genes(cells: Cells) -> pd.DataFrame:
    """Return the atlas's `var` with each gene once, indexed by text."""
    genes = cells.var.set_axis(cells.var.index.astype("str"))
    return genes[~genes.index.duplicated()]


def build_reference(cells: Cells, *, cell_type: str, donor: str | None = None, sample: str | None = None) -> Reference:
    """Stream an open atlas into a reference. `cell_type`, `donor` and `sample` name columns of its `obs`.

    Raises
    ------
    InputError
        If a column is missing, or no labelled cell has counts.
    """
    row_types = cells.get_labels(cell_type, option="cell_type")
    if len(row_types.categories) > MAX_CELL_TYPES:
        raise InputError(
            f"{cells.name}: {cell_type!r} has {len(row_types.categories):,} labels "
            f"({format_name_list(row_types.categories)}), too many to be cell types. Set cell_type to another column."
        )
    labels = pd.DataFrame({"cell_type": row_types, "donor": "", "n_cells": cells.count_cells_per_row()})
    label_columns = {("cell type", cell_type): row_types}
    if donor is not None:
        labels["donor"] = label_columns["donor", donor] = cells.get_labels(donor, option="donor")
    dropped = [*cells.dropped, *record_unlabelled_cells(cells, label_columns), *record_duplicate_genes(cells)]
    grouped = labels.astype({"cell_type": "str", "donor": "str"}).groupby(["cell_type", "donor"])
    codes = grouped.ngroup().fillna(-1).to_numpy(dtype=np.int64)
    groups = grouped["n_cells"].agg(n_cells="sum", n_rows="size").reset_index()
    if groups.empty:
        raise InputError(f"{cells.name}: no cell has a label in {cell_type!r}. Set cell_type to a column of labels.")
    if len(groups) * len(cells.var) > MAX_SUMS:
        raise InputError(
            f"{cells.name}: {donor!r} and {cell_type!r} make {len(groups):,} pairs of donor and cell type, too many "
            "to hold. Check that donor names donors, or leave it out."
        )

    genes = get_unique_genes(cells)
    columns = genes.index.get_indexer(cells.var.index.astype("str"))
    group_types, cell_types = pd.factorize(groups["cell_type"])
    row_type_indices = np.append(group_types, -1)[codes]
    accumulator = MomentAccumulator.for_atlas(cells, row_type_indices, len(cell_types), columns)
    # One pass gives the moments and the sums that are known to be needed.
    sample_profiles, sums_by_power = None, {}
    if sample is not None:
        sample_profiles = sum_profiles(cells, sample=sample, cell_type=cell_type, on_block=accumulator.add_block)
    elif donor is not None:
        sums_by_power[1] = sum_by_group(cells, codes, len(groups), on_block=accumulator.add_block)
    else:
        accumulator.add_atlas(cells)
    for column, power in (("total", 1), ("total_squares", 2)):
        groups[column] = np.bincount(codes + 1, accumulator.totals**power)[1:]
    groups["molecules"] = np.bincount(codes + 1, _get_uncorrected_totals(cells.obs, accumulator.totals))[1:]

    has_counts = np.bincount(group_types, groups["total"] * groups["n_cells"]) > 0
    if not has_counts.any():
        raise InputError(f"{cells.name}: the labelled cells have no counts. Check cell_type and layer.")
    dropped += [
        Exclusion("cell type", name, "", "its cells have no counts", "no_counts") for name in cell_types[~has_counts]
    ]
    measured = cells.find_measured_genes(row_types).merge_rows(row_type_indices).merge_genes(columns)
    reference = Reference(
        genes=genes.copy(),
        cell_types=pd.Index(cell_types, name="cell_type"),
        groups=groups,
        moments=accumulator.moments,
        measured=measured.to_dense(),
        has_read_counts=_detect_read_counts(accumulator, labels["n_cells"].to_numpy()),
        has_cell_counts=not _lacks_cell_counts(cells, row_types, accumulator.totals),
        has_full_totals=accumulator.has_full_totals,
        dropped=dropped,
        sample_profiles=sample_profiles,
        _group_sums=_GroupSums(cells, codes, accumulator.totals, columns, sums_by_power),
        _group_indices=np.arange(len(groups)),
    )
    return reference.select_groups(has_counts[group_types])


def _get_uncorrected_totals(obs: pd.DataFrame, totals: np.ndarray) -> np.ndarray:
    """Return Seurat's `nCount_RNA` if the counts are those of SCTransform, which gives all cells a similar total."""
    if not {"nCount_RNA", "nCount_SCT"} <= set(obs.select_dtypes("number")):
        return totals
    original, corrected = (obs[name].to_numpy(dtype=float, na_value=np.nan) for name in ("nCount_RNA", "nCount_SCT"))
    return np.asarray(original) if np.isfinite(original).all() and np.allclose(corrected, totals, rtol=0.05) else totals


def _lacks_cell_counts(cells: Cells, row_types: pd.Categorical, totals: np.ndarray) -> bool:
    """Detect profiles without cell counts: one row for each sample and cell type, or one deep row for each type."""
    if "n_cells" in cells.obs:
        return False
    is_one_per_type = not row_types.dropna().duplicated().any() and np.median(totals) >= _MIN_PROFILE_TOTAL
    return bool(is_one_per_type) or has_row_per_sample(cells.obs, row_types)


def _detect_read_counts(accumulator: MomentAccumulator, n_cells: np.ndarray) -> bool:
    """Tell amplified reads from molecules: a tenth or so of their non-zero counts are 1, against a third or more."""
    is_deep = accumulator.totals.sum() > _MIN_READS_PER_CELL * n_cells.sum()
    if n_cells.max() > 1:  # Sums hide the ones.
        return bool(is_deep)
    # A panel of well-expressed genes has few ones too, but it is shallow, and small or nearly free of zeros.
    n_genes, (detected_count, singleton_count) = accumulator.moments.sums.shape[1], accumulator.value_counts
    is_sparse = n_genes > _MAX_PANEL and 2 * detected_count < len(n_cells) * n_genes
    return bool(singleton_count < _MAX_SINGLE_SHARE * detected_count and (is_deep or is_sparse))
