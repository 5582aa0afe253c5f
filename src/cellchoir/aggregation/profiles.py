"""Pseudobulk profiles, which the later steps read one cell type at a time."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from cellchoir.aggregation.compressed_rows import CompressedRows
from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion
from cellchoir.io.single_cell.measured import MeasuredGenes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profiles:
    """Counts, profiles x genes. `obs` has `sample`, `cell_type` and `n_cells`; `samples` has a row per sample."""

    counts: CompressedRows
    obs: pd.DataFrame
    genes: pd.DataFrame
    measured_genes: MeasuredGenes
    samples: pd.DataFrame
    dropped: pd.DataFrame
    settings: dict[str, Any]

    @cached_property
    def library_sizes(self) -> np.ndarray:
        """The total count of each profile."""
        return np.rint(self.counts.totals).astype(np.int64)

    def get_counts(self, rows: np.ndarray, genes: np.ndarray | None = None) -> np.ndarray:
        """Decompress some profiles, as int32 if that holds them. `rows` and `genes` are indices or masks.

        Sums of fractional counts are rounded.
        """
        return self.counts.select_rows(rows).to_dense(genes, self.counts.integer_dtype)

    def sum_by_type(self) -> pd.DataFrame:
        """Sum all samples, as cell types x genes."""
        types, names = pd.factorize(self.obs["cell_type"], sort=True)
        return pd.DataFrame(self.counts.sum_rows(types, len(names)), names, self.genes.index)

    def count_cells(self) -> pd.DataFrame:
        """Count cells, as samples x cell types."""
        counts = self.obs.pivot_table("n_cells", "sample", "cell_type", aggfunc="sum", fill_value=0)
        return counts.loc[self.samples.index, self.obs["cell_type"].unique()].rename_axis(columns=None)

    def get_measured_genes(self, cell_type: str) -> np.ndarray:
        """Mark the genes that were measured in all profiles of `cell_type`."""
        rows = (self.obs["cell_type"] == cell_type).to_numpy()
        return np.asarray(self.measured_genes.select_rows(rows).patterns.all(axis=0))

    def get_measured_mask(self, rows: np.ndarray) -> np.ndarray | None:
        """Mark the measured genes of each of `rows`, or return None if all genes are measured in them."""
        measured = self.measured_genes.select_rows(rows)
        return None if measured.is_complete else measured.to_dense()

    def select_rows_by_type(self, min_cells: int) -> tuple[dict[str, np.ndarray], list[Exclusion]]:
        """Return each cell type's rows that have counts and at least `min_cells` cells, and a record of the others."""
        if min_cells < 0:
            raise InputError(f"min_cells is {min_cells}. Give the minimum number of cells per profile, such as 10.")
        if min_cells > 1 and (self.obs["n_cells"] == 1).all():
            logger.warning(
                "The rows of the atlas are pseudobulk profiles, but no column of obs gives their numbers of cells, so "
                "min_cells is not applied and composition is unknown. Add obs['n_cells']."
            )
            min_cells = 1
        is_kept = (self.obs["n_cells"].to_numpy() >= min_cells) & (self.library_sizes > 0)
        dropped = [
            Exclusion("profile", sample, cell_type, f"fewer than {min_cells} cells", "too_few_cells")
            if cell_count < min_cells
            else Exclusion("profile", sample, cell_type, "no counts", "no_counts")
            for sample, cell_type, cell_count in self.obs[~is_kept].to_numpy()
        ]
        rows_by_type = sorted(self.obs.groupby("cell_type").indices.items())
        return {name: rows[is_kept[rows]] for name, rows in rows_by_type}, dropped

    def select_rows(self, rows: np.ndarray) -> Self:
        """Keep `rows`, given as indices or as a mask, and the samples that they belong to."""
        obs = self.obs.iloc[rows].reset_index(drop=True)
        samples, measured = self.samples[self.samples.index.isin(obs["sample"])], self.measured_genes.select_rows(rows)
        return replace(self, counts=self.counts.select_rows(rows), obs=obs, samples=samples, measured_genes=measured)

    def select_genes(self, is_kept: np.ndarray) -> Self:
        """Keep the genes of a mask."""
        counts = self.counts.map_columns(np.where(is_kept, is_kept.cumsum() - 1, -1))
        measured = replace(self.measured_genes, patterns=self.measured_genes.patterns[:, is_kept])
        return replace(self, counts=counts, genes=self.genes[is_kept], measured_genes=measured)

    def rename_samples(self, names: dict[str, str]) -> Self:
        """Give every sample its new, distinct name."""
        obs = self.obs.assign(sample=self.obs["sample"].map(names))
        return replace(self, obs=obs, samples=self.samples.rename(index=names))

    def rename_cell_types(self, names: dict[str, str]) -> Self:
        """Give every cell type its new name, and sum the profiles of a sample that then share a name."""
        if all(old == new for old, new in names.items()):
            return self
        obs = self.obs.assign(cell_type=self.obs["cell_type"].map(names))
        grouped = obs.groupby(["sample", "cell_type"], sort=False)
        if grouped.ngroups == len(obs):
            return replace(self, obs=obs)
        groups = grouped.ngroup().to_numpy()
        counts = self.counts.merge_rows(groups, grouped.ngroups)
        obs = grouped["n_cells"].sum().reset_index()
        return replace(self, counts=counts, obs=obs, measured_genes=self.measured_genes.merge_rows(groups))

    def rename_genes(self, names: pd.Index) -> Self:
        """Give the genes new `names`, in order, and sum those that then share a name."""
        is_first = ~names.duplicated()
        gene_indices = names[is_first].get_indexer(names)
        genes, measured = self.genes.set_axis(names)[is_first].copy(), self.measured_genes.merge_genes(gene_indices)
        return replace(self, counts=self.counts.map_columns(gene_indices), genes=genes, measured_genes=measured)
