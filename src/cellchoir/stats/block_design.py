"""Design matrices in a form that is cheap to solve for thousands of genes at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np


class _Eliminated(NamedTuple):
    """X'WX once the blocks are eliminated, with genes last."""

    diagonal: np.ndarray  # B'WB, (n_blocks, n_genes)
    slopes: np.ndarray  # Z'WB (B'WB)^-1, (n_covariates, n_blocks, n_genes)
    complement: np.ndarray  # Z'WZ - Z'WB (B'WB)^-1 B'WZ, (n_covariates, n_covariates, n_genes)


@dataclass(frozen=True)
class BlockDesign:
    """A basis X = [B Z] of a design's column space, (n_rows, n_columns), whose first `n_blocks` columns are B.

    B holds the indicators of disjoint sets of rows, such as groups or donors, so B'WB is diagonal for any weights W.
    Only the few covariates Z that remain need a linear solve for each gene.
    """

    matrix: np.ndarray
    n_blocks: int

    @classmethod
    def from_matrix(cls, design: np.ndarray) -> Self:
        """Find the blocks of a full-rank `design`, (n_rows, n_columns)."""
        free = np.ones(len(design), dtype=bool)
        blocks = []
        # Taking the smallest sets first prefers many donors to a few conditions.
        for column in sorted(design.T, key=np.count_nonzero):
            rows = column != 0
            if free[rows].all() and np.ptp(column[rows]) == 0:
                blocks.append(rows)
                free &= ~rows
        # The reference level of a factor has no column, but lies in the span if there is an intercept.
        basis = np.linalg.qr(design).Q
        if free.any() and np.allclose(basis @ (basis.T @ free), free, rtol=0, atol=1e-9):
            blocks.append(free)
        b = np.array(blocks, dtype=np.float64).reshape(len(blocks), len(design)).T
        within_blocks = basis - (b / b.sum(axis=0)) @ (b.T @ basis)
        z = np.linalg.svd(within_blocks, full_matrices=False).U[:, : design.shape[1] - len(blocks)]
        return cls(np.hstack([b, z * np.sqrt(len(design))]), len(blocks))

    @property
    def blocks(self) -> np.ndarray:
        """B, (n_rows, n_blocks)."""
        return self.matrix[:, : self.n_blocks]

    @property
    def n_covariates(self) -> int:
        """The number of columns of Z."""
        return int(self.matrix.shape[1]) - self.n_blocks

    @property
    def is_one_way(self) -> bool:
        """Whether the design only puts each row into one group."""
        return not self.n_covariates and bool(self.blocks.any(axis=1).all())

    def solve(self, weights: np.ndarray, right: np.ndarray, *, ridge: float) -> np.ndarray:
        """Solve (X'WX + ridge I) x = right for each gene. weights: (n_rows, n_genes). right: (n_columns, n_genes)."""
        diagonal, slopes, complement = self._eliminate_blocks(weights, ridge)
        of_blocks, of_covariates = right[: self.n_blocks], right[self.n_blocks :]
        x = np.vstack([of_blocks / diagonal, of_covariates - np.einsum("ikg,kg->ig", slopes, of_blocks)])
        z = x[self.n_blocks :]
        pivots = _triangularize_matrices(complement, z, ridge)
        for i in reversed(range(self.n_covariates)):
            z[i] = (z[i] - (complement[i, i + 1 :] * z[i + 1 :]).sum(axis=0)) / pivots[i]
            x[: self.n_blocks] -= slopes[i] * z[i]
        return x

    def compute_pivots(self, weights: np.ndarray, *, ridge: float) -> np.ndarray:
        """Compute the pivots of X'WX + ridge I, (n_columns, n_genes). Their product is the determinant."""
        diagonal, _, complement = self._eliminate_blocks(weights, ridge)
        return np.vstack([diagonal, _triangularize_matrices(complement, np.zeros(complement.shape[1:]), ridge)])

    @cached_property
    def _products(self) -> np.ndarray:
        """Each covariate times each column, (n_covariates * n_columns, n_rows)."""
        columns = self.matrix.T
        products: np.ndarray = columns[self.n_blocks :, None] * columns
        return products.reshape(-1, len(self.matrix))

    def _eliminate_blocks(self, weights: np.ndarray, ridge: float) -> _Eliminated:
        diagonal = self.blocks.T @ weights + ridge
        sums = (self._products @ weights).reshape(self.n_covariates, self.matrix.shape[1], weights.shape[1])
        cross = sums[:, : self.n_blocks]
        slopes = cross / diagonal
        return _Eliminated(diagonal, slopes, sums[:, self.n_blocks :] - np.einsum("ikg,jkg->ijg", slopes, cross))


def _triangularize_matrices(matrices: np.ndarray, right: np.ndarray, ridge: float) -> np.ndarray:
    """Run Gaussian elimination in place on semi-definite `matrices` + ridge I, (q, q, n_genes); return the pivots.

    For small q this is faster than a LAPACK call per gene, and a singular matrix raises no error.
    """
    pivots = np.empty_like(right)
    for i in range(len(matrices)):
        pivots[i] = np.maximum(matrices[i, i], 0) + ridge
        ratios = matrices[i, i + 1 :] / pivots[i]
        matrices[i + 1 :, i + 1 :] -= ratios[:, None] * matrices[i, i + 1 :]
        right[i + 1 :] -= ratios * right[i]
    return pivots
