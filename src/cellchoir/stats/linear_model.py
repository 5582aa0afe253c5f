"""Tests of one term of a linear model, for many responses on one design matrix."""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

RANK_TOLERANCE = 1e-8


class TermTest(NamedTuple):
    """The joint test of a term and the estimates of its contrasts. The last axis of every array is the response.

    `estimates`, `standard_errors` and `contrast_df` are (contrast_count, k). The other arrays are (k,), and `df` is
    the denominator degrees of freedom of `f_statistic`.
    """

    estimates: np.ndarray
    standard_errors: np.ndarray
    contrast_df: np.ndarray
    f_statistic: np.ndarray
    numerator_df: np.ndarray
    df: np.ndarray

    @property
    def p_value(self) -> np.ndarray:
        """The p-value of the joint test."""
        return np.asarray(special.fdtrc(self.numerator_df, self.df, self.f_statistic))

    @property
    def contrast_p_values(self) -> np.ndarray:
        """The two-sided p-values of the contrasts."""
        return np.asarray(2 * special.stdtr(self.contrast_df, -np.abs(self.estimates) / self.standard_errors))

    @property
    def confidence_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The 95% intervals of the contrasts, which exclude 0 exactly where `contrast_p_values` is under 0.05."""
        margins = special.stdtrit(self.contrast_df, 0.975) * self.standard_errors
        return self.estimates - margins, self.estimates + margins

    @property
    def share(self) -> np.ndarray:
        """Partial eta squared: the term's share of the variance that it and the error have together."""
        explained = self.f_statistic * self.numerator_df
        return np.asarray(explained / (explained + self.df))

    def select_responses(self, selection: np.ndarray) -> Self:
        """Return the results of the responses given by a mask or by indices."""
        return type(self)(*(array[..., selection] for array in self))

    def replace_responses(self, is_replaced: np.ndarray, other: Self) -> Self:
        """Return a copy in which the responses of the mask (k,) have the results of `other`, which has only those."""
        arrays = [array.copy() for array in self]
        for array, replacement in zip(arrays, other, strict=True):
            array[..., is_replaced] = replacement
        return type(self)(*arrays)


def find_independent_columns(design: np.ndarray) -> np.ndarray:
    """Mark the columns of (n, p) that are not linear combinations of the preceding columns."""
    basis, rank = np.empty((min(design.shape), len(design))), 0
    is_independent = np.zeros(design.shape[1], dtype=bool)
    for index, column in enumerate(design.T):
        residual = column - (basis[:rank] @ column) @ basis[:rank]
        residual -= (basis[:rank] @ residual) @ basis[:rank]
        if (norm := np.linalg.norm(residual)) > RANK_TOLERANCE * np.linalg.norm(column):
            basis[rank], is_independent[index] = residual / norm, True
            rank += 1
    return is_independent


def compute_orthonormal_basis(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis (n, rank) of columns (n, p) whose norms are at most about 1."""
    vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(vectors[:, singular_values > RANK_TOLERANCE])


def compute_variance_floor(y: np.ndarray) -> np.ndarray:
    """Return the rounding error of the variances of (n, k): it keeps an exact fit finite and a constant at F = 0."""
    return np.asarray(1e-18 * (y**2).mean(axis=0) + 1e-200)


def run_linear_test(
    y: np.ndarray, design: np.ndarray, tested_count: int, contrasts: np.ndarray | None = None
) -> TermTest:
    """Test the last `tested_count` columns of a full-rank design (n, p), n > p, for each column of y (n, k).

    contrasts: (contrast_count, tested_count), weights of the tested coefficients; by default each coefficient.
    """
    q, r = np.linalg.qr(design)
    projected, df = q.T @ y, len(y) - design.shape[1]
    variance = ((y - q @ projected) ** 2).sum(axis=0) / df + compute_variance_floor(y)
    weights = np.eye(tested_count) if contrasts is None else contrasts
    weights = np.linalg.solve(r[-tested_count:, -tested_count:].T, weights.T).T
    errors = np.outer(np.linalg.norm(weights, axis=1), np.sqrt(variance))
    f_statistic = (projected[-tested_count:] ** 2).mean(axis=0) / variance
    ones = np.ones(y.shape[1])
    return TermTest(
        weights @ projected[-tested_count:],
        errors,
        np.full(errors.shape, float(df)),
        f_statistic,
        tested_count * ones,
        df * ones,
    )
