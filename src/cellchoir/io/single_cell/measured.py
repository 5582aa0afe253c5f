"""The genes that were measured in each cell or profile, so that an unmeasured gene is not read as a count of zero."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class MeasuredGenes:
    """A boolean rows x genes matrix, stored as its distinct rows: row i is `patterns[indices[i]]`."""

    patterns: np.ndarray
    indices: np.ndarray

    @classmethod
    def from_shape(cls, row_count: int, gene_count: int) -> Self:
        """Mark every gene as measured in every row."""
        return cls(np.ones((1, gene_count), dtype=bool), np.zeros(row_count, dtype=np.intp))

    @classmethod
    def from_dense(cls, is_measured: np.ndarray) -> Self:
        """Find the distinct rows of a boolean matrix."""
        indices = pd.factorize(np.array([row.tobytes() for row in np.packbits(is_measured, axis=1)], dtype=object))[0]
        return cls(is_measured[np.unique(indices, return_index=True)[1]], indices)

    @property
    def is_complete(self) -> bool:
        """Whether every gene is measured in every row."""
        return bool(self.patterns.all())

    def select_rows(self, rows: np.ndarray) -> MeasuredGenes:
        """Keep `rows`, given as indices or as a mask."""
        used, indices = np.unique(self.indices[rows], return_inverse=True)
        return MeasuredGenes(self.patterns[used], indices)

    def intersect_masks(self, other: MeasuredGenes) -> MeasuredGenes:
        """Mark the genes that both mark."""
        pairs, indices = np.unique(np.column_stack([self.indices, other.indices]), axis=0, return_inverse=True)
        return MeasuredGenes(self.patterns[pairs[:, 0]] & other.patterns[pairs[:, 1]], indices)

    def merge_rows(self, groups: np.ndarray) -> MeasuredGenes:
        """Mark the genes that all rows of a group measured. `groups` has each row's group, or -1 to exclude it."""
        if self.is_complete:
            return self.from_shape(groups.max() + 1, self.patterns.shape[1])
        members = np.zeros((groups.max() + 2, len(self.patterns)), dtype=bool)
        members[groups, self.indices] = True
        combinations, indices = np.unique(members[:-1], axis=0, return_inverse=True)
        return MeasuredGenes(np.array([self.patterns[used].all(axis=0) for used in combinations]), indices)

    def merge_genes(self, gene_indices: np.ndarray) -> MeasuredGenes:
        """Mark a gene if any of its columns is measured. `gene_indices` has each column's gene."""
        patterns = np.zeros((len(self.patterns), gene_indices.max() + 1), dtype=bool)
        np.logical_or.at(patterns.T, gene_indices, self.patterns.T)
        return MeasuredGenes(patterns, self.indices)

    def to_dense(self) -> np.ndarray:
        """Return the whole matrix."""
        return np.asarray(self.patterns[self.indices])
