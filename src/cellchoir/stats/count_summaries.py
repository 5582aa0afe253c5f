"""Two summaries of a count matrix that together give its negative binomial likelihood at a fraction of the cost.

With dispersion phi, r = 1 / phi and mean mu, the log-likelihood of a count y is, up to a constant,

    y log(mu) - (y + r) log(1 + phi mu)    +    log Gamma(y + r) - log Gamma(r) + y log(phi)

The first part is linear in y and smooth in the library size, so many samples with one expected rate can be replaced by
a few weighted rows (`WeightedCounts`). The second depends on y alone, so it needs only each gene's distinct counts
(`CountHistogram`). Neither grows much with the number of samples.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse, special

_INTERPOLATION_ERROR = 2e-7
_BLOCK_SIZE = 1 << 18


@dataclass(frozen=True)
class WeightedCounts:
    """Rows that each represent `weights` samples of one library size, with `counts` the sum of their counts.

    counts: (n_rows, n_genes). weights, log_sizes: (n_rows,).
    """

    counts: np.ndarray
    weights: np.ndarray
    log_sizes: np.ndarray

    @classmethod
    def from_samples(cls, counts: np.ndarray, library_sizes: np.ndarray) -> Self:
        """Make one row of each sample."""
        return cls(np.ascontiguousarray(counts, dtype=np.float64), np.ones(len(counts)), np.log(library_sizes))

    @classmethod
    def stack(cls, parts: Sequence[WeightedCounts]) -> Self:
        """Concatenate the rows of `parts`."""
        return cls(
            np.vstack([part.counts for part in parts]),
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.log_sizes for part in parts]),
        )

    def select_genes(self, genes: np.ndarray) -> Self:
        """Keep the genes with these indices."""
        return replace(self, counts=self.counts.take(genes, axis=1))

    def add_prior(self, prior_count: float) -> Self:
        """Add `prior_count` to a library of mean size, and to the others in proportion; libraries grow by twice it."""
        sizes = np.exp(self.log_sizes)
        rate = prior_count * self.weights.sum() / (self.weights @ sizes)
        counts = self.counts + (rate * self.weights * sizes)[:, None]
        return replace(self, counts=counts, log_sizes=self.log_sizes + math.log1p(2 * rate))

    def compress_rows(self) -> Self:
        """Replace rows that share one expected rate by fewer rows with the same likelihood.

        For smooth f, sum_i y_i f(t_i) = sum_k (sum_i L_k(t_i) y_i) f(t_k), where t are log library sizes and L_k is the
        Lagrange polynomial of Chebyshev point t_k. The smallest and largest sizes are among the points. Single weights
        and counts can come out negative; only such sums have a meaning.
        """
        low, high = self.log_sizes.min(), self.log_sizes.max()
        centre, radius = (low + high) / 2, max((high - low) / 2, 1e-9)
        # log(1 + e^t) is analytic within pi of the real axis, which sets the rate at which the error falls.
        degree = math.ceil(-math.log(_INTERPOLATION_ERROR) / math.asinh(math.pi / radius))
        if degree + 1 >= len(self.weights):
            return self
        points = np.cos(np.linspace(0, np.pi, degree + 1))
        at_points, at_rows = (
            np.polynomial.chebyshev.chebvander(t, degree) for t in (points, (self.log_sizes - centre) / radius)
        )
        lagrange = np.linalg.solve(at_points.T, at_rows.T)
        return type(self)(lagrange @ self.counts, lagrange @ self.weights, centre + radius * points)


@dataclass(frozen=True)
class CountHistogram:
    """Distinct counts: `frequencies`, sparse (n_genes, n_levels), says how often a gene has each of `levels`."""

    levels: np.ndarray
    frequencies: sparse.csr_array

    @classmethod
    def from_samples(cls, counts: np.ndarray) -> Self:
        """Count the distinct values of `counts`, (n_samples, n_genes), which need not be whole numbers."""
        n_samples, n_genes = counts.shape
        width = max(_BLOCK_SIZE // n_samples, 32)
        values, repeats, n_distinct = [], [], [np.zeros(1, dtype=np.int64)]
        for start in range(0, n_genes, width):
            ordered = np.array(np.ascontiguousarray(counts[:, start : start + width]).T, order="C")
            ordered.sort(axis=1)
            is_new = np.ones(ordered.shape, dtype=bool)
            np.not_equal(ordered[:, 1:], ordered[:, :-1], out=is_new[:, 1:])
            firsts = np.flatnonzero(is_new)
            values.append(ordered.take(firsts))
            repeats.append(np.diff(firsts, append=ordered.size).astype(np.float64))
            n_distinct.append(is_new.sum(axis=1))
        levels, columns = _find_distinct_values(np.concatenate(values))
        parts = np.concatenate(repeats), columns, np.concatenate(n_distinct).cumsum()
        return cls(levels, sparse.csr_array(parts, shape=(n_genes, len(levels))))

    @cached_property
    def totals(self) -> np.ndarray:
        """Each gene's total count, (n_genes,)."""
        totals: np.ndarray = self.frequencies @ self.levels
        return totals

    def sum_gamma_terms(self, dispersion: float) -> np.ndarray:
        """Sum log Gamma(y + r) - log Gamma(r) + y log(phi) over samples, shape (n_genes,)."""
        if dispersion not in self._gamma_term_cache:
            y, r = self.levels, 1 / dispersion
            terms = special.gammaln(y + r) - special.gammaln(r) - y * math.log(r)
            self._gamma_term_cache[dispersion] = self.frequencies @ terms
        return self._gamma_term_cache[dispersion]

    def compute_saturated_likelihood(self, dispersion: np.ndarray) -> np.ndarray:
        """Sum y log(y) - (y + r) log(1 + phi y) over samples, with one dispersion per gene; shapes (n_genes,)."""
        starts = self.frequencies.indptr
        sums = self._y_log_y.copy()
        edges = np.unique(starts.searchsorted([*range(0, starts[-1], _BLOCK_SIZE // 8), starts[-1]]))
        for first, last in pairwise(edges):
            entries = slice(starts[first], starts[last])
            x = np.repeat(dispersion[first:last], np.diff(starts[first : last + 1]))
            x *= self.levels.take(self.frequencies.indices[entries])
            x += 1
            terms = np.log(x) * x * self.frequencies.data[entries]
            sums[first:last] -= np.add.reduceat(terms, starts[first:last] - starts[first]) / dispersion[first:last]
        return sums

    @cached_property
    def _y_log_y(self) -> np.ndarray:
        sums: np.ndarray = self.frequencies @ special.xlogy(self.levels, self.levels)
        return sums

    @cached_property
    def _gamma_term_cache(self) -> dict[float, np.ndarray]:
        """Terms by dispersion. They are independent of the design, so all marker tests share them."""
        return {}


def _find_distinct_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values as floats, and the index of each value among them."""
    if values.max() < 16 * len(values) and ((whole := values.astype(np.intp)) == values).all():
        # A lookup table of integers avoids the sort.
        present = np.zeros(whole.max() + 1, dtype=bool)
        present[whole] = True
        return np.flatnonzero(present).astype(np.float64), (present.cumsum(dtype=np.int32) - 1).take(whole)
    levels, indices = np.unique(values, return_inverse=True)
    return levels.astype(np.float64), indices
