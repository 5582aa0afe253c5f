"""Negative binomial regression with a log link, for all genes at once (McCarthy, Chen and Smyth 2012).

Counts have mean mu = library size * exp(X beta) and variance mu + phi mu^2. Arrays hold genes last.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from cellchoir.stats.block_design import BlockDesign
from cellchoir.stats.count_summaries import WeightedCounts

_MAX_STEPS = 100
_NEARLY_POISSON = 1e-6
_BLOCK_SIZE = 1 << 15
# A fitted mean below this, for a count of zero, is an exact zero that the iteration has not quite reached.
_ZERO_MEAN = 1e-4


class Regression(NamedTuple):
    """Coefficients on the columns of a `BlockDesign`, (n_columns, n_genes), and the likelihood there, (n_genes,).

    The likelihood is the sum of y log(mu) - (y + 1 / phi) log(1 + phi mu): the terms that depend on the mean.
    """

    coefficients: np.ndarray
    likelihood: np.ndarray


@dataclass(frozen=True)
class CountModel:
    """Counts and the design for their rows. Methods take a `dispersion` that is one number or one per gene."""

    data: WeightedCounts
    design: BlockDesign

    def select_genes(self, genes: np.ndarray) -> Self:
        """Keep the genes with these indices."""
        return replace(self, data=self.data.select_genes(genes))

    def fit(
        self, dispersion: float | np.ndarray, *, start: np.ndarray | None = None, tolerance: float = 1e-6
    ) -> Regression:
        """Maximise each gene's likelihood by damped Newton steps, until its error is about `tolerance`.

        Where the maximum lies at infinity, as for a group of zeros, the means end near zero and all stays finite.
        """
        coefficients = self._initialize_coefficients() if start is None else start.copy()
        n_genes = coefficients.shape[1]
        phi = np.broadcast_to(dispersion, n_genes)
        likelihood, error = np.empty(n_genes), np.empty(n_genes)
        active = np.arange(n_genes)
        for _ in range(_MAX_STEPS):
            for part in self._iterate_blocks(len(active)):
                genes = part if len(active) == n_genes else active[part]
                coefficients[:, genes], likelihood[genes], error[genes] = self._take_newton_step(
                    _take_columns(self.data.counts, genes), _take_columns(coefficients, genes), phi[genes]
                )
            active = active[error[active] > tolerance]
            if not len(active):
                break
        return Regression(coefficients, likelihood)

    def compute_log_means(self, coefficients: np.ndarray) -> np.ndarray:
        """Compute log(mu) for one sample of each row, (n_rows, n_genes)."""
        eta: np.ndarray = np.dot(self.design.matrix, coefficients)
        eta += self.data.log_sizes[:, None]
        return eta

    def compute_log_information(self, coefficients: np.ndarray, dispersion: float) -> np.ndarray:
        """Compute log det(X'WX) with W = mu / (1 + phi mu), shape (n_genes,).

        Coefficients that only fit zeros carry no information; a ridge makes their share a constant.
        """
        result = np.empty(coefficients.shape[1])
        for genes in self._iterate_blocks(len(result)):
            inverse_mean = np.exp(np.minimum(-self.compute_log_means(coefficients[:, genes]), 300))
            weights = self.data.weights[:, None] / (inverse_mean + dispersion)
            result[genes] = np.log(self.design.compute_pivots(weights, ridge=_ZERO_MEAN)).sum(axis=0)
        return result

    def count_residual_df(self, coefficients: np.ndarray) -> np.ndarray:
        """Count each gene's residual degrees of freedom, less those of exactly fitted zeros (Lun and Smyth 2017)."""
        counts, weights = self.data.counts, self.data.weights
        if self.design.is_one_way:
            blocks = self.design.blocks.T
            df: np.ndarray = (np.rint(blocks @ weights) - 1) @ (blocks @ counts > 0)
            return df
        informative = (counts > 0) | (self.compute_log_means(coefficients) > np.log(_ZERO_MEAN))
        df = np.full(counts.shape[1], float(len(counts) - len(coefficients)))
        with_zeros = np.flatnonzero(~informative.all(axis=0))
        for part in self._iterate_blocks(len(with_zeros)):
            rows = informative[:, with_zeros[part]].astype(np.float64)
            df[with_zeros[part]] = rows.sum(axis=0) - (self.design.compute_pivots(rows, ridge=1e-11) > 1e-6).sum(axis=0)
        return df

    def _iterate_blocks(self, n_genes: int) -> Iterator[slice]:
        width = max(_BLOCK_SIZE // len(self.data.weights), 64)
        return (slice(start, start + width) for start in range(0, n_genes, width))

    def _initialize_coefficients(self) -> np.ndarray:
        """Start each block at its Poisson estimate, and the covariates at zero."""
        blocks = self.design.blocks.T
        exposure = blocks @ (self.data.weights * np.exp(self.data.log_sizes))
        rates = np.maximum(blocks @ self.data.counts, 1e-12) / exposure[:, None]
        return np.vstack([np.log(rates), np.zeros((self.design.n_covariates, rates.shape[1]))])

    def _take_newton_step(
        self, y: np.ndarray, beta: np.ndarray, phi: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the next coefficients, the likelihood expected there, and the size of the error in that."""
        x = self.design.matrix
        eta = self.compute_log_means(beta)
        likelihood = np.einsum("ig,ig->g", y, eta)
        odds = np.exp(np.minimum(eta, 300, out=eta), out=eta)
        odds *= phi
        trials = self.data.weights[:, None] / phi
        trials += y
        inflation = odds + 1
        # log is faster than log1p, and its rounding error matters only for phi below _NEARLY_POISSON.
        logs = np.log(inflation) if phi.min() > _NEARLY_POISSON else np.log1p(odds)
        likelihood -= np.einsum("ig,ig->g", trials, logs)
        expected = np.multiply(trials, odds, out=trials)
        expected /= inflation
        gradient = x.T @ (y - expected)
        step = self.design.solve(np.divide(expected, inflation, out=expected), gradient, ridge=1e-8)

        gain = np.einsum("jg,jg->g", gradient, step) / 2
        step_norm = np.abs(x @ step if self.design.n_covariates else step).max(axis=0, initial=1e-300)
        # The third derivative in log(mu) never exceeds the second, so this step size needs no line search.
        step *= np.minimum(step_norm, np.log1p(step_norm) + 0.5) / step_norm
        return beta + step, likelihood + gain, gain * np.minimum(step_norm, 1)


def build_one_way_model(groups: list[WeightedCounts]) -> CountModel:
    """Give each of `groups` a rate of its own; the coefficients are the logarithms of those rates."""
    compressed = [group.compress_rows() for group in groups]
    blocks = np.repeat(np.eye(len(groups)), [len(group.weights) for group in compressed], axis=0)
    return CountModel(WeightedCounts.stack(compressed), BlockDesign(blocks, len(groups)))


def estimate_average_log_cpm(data: WeightedCounts, dispersion: float) -> np.ndarray:
    """Fit one rate to all samples, with a prior count of 2, and return it as log2 counts per million, (n_genes,)."""
    log_rate: np.ndarray = build_one_way_model([data.add_prior(2)]).fit(dispersion).coefficients[0]
    log_cpm: np.ndarray = (log_rate + np.log(1e6)) / np.log(2)
    return log_cpm


def _take_columns(matrix: np.ndarray, genes: slice | np.ndarray) -> np.ndarray:
    # Indexing with an array would return Fortran order, which slows every later step.
    return matrix[:, genes] if isinstance(genes, slice) else matrix.take(genes, axis=1)
