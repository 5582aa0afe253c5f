"""Loadings of the genes that a model's views lack, learnt where the reference holds the model's own samples.

Views keep the genes that vary more than others of their level. Where a program moves most of a type's markers, half of
them therefore fail that test, and they would pass for a change in composition.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.aggregation.reference import Reference
from cellchoir.factor_model.model import FactorModel
from cellchoir.stats.threads import map_in_threads
from cellchoir.views.normalisation import Normalisation, compute_log_cpm

_MIN_CELLS, _MIN_MEAN_COUNT, _MIN_GENES, _MIN_FREEDOM = 3, 3, 10, 4
_MAX_PROFILES = 400  # Per type. More would add little to the precision of a loading.
_MAX_SIZE_GENES = 1000  # Library sizes are estimated on this many genes, evenly spaced by expression.
_PRIOR_COUNTS = 2  # Of the median profile, added before taking logs.
_PRIOR_SD = 0.5  # Of a loading.
_MIN_T = 2.0  # Loadings are shrunk to zero at this many standard errors.


class ExtraLoadings(NamedTuple):
    """The genes of one cell type that move with the scores."""

    genes: np.ndarray  # (n_genes,): positions among all genes.
    loadings: np.ndarray  # (n_factors, n_genes)
    variances: np.ndarray  # (n_factors, n_genes)
    offsets: np.ndarray  # (n_genes,): how far the pool of the samples lies above scores of zero.
    prior: float  # What was added before taking logs, as a share of the pool's counts in all genes.


def estimate_extra_loadings(
    reference: Reference, model: FactorModel, views: dict[int, str], genes: pd.Index
) -> dict[int, ExtraLoadings]:
    """Regress `genes` on the scores in each type that has enough samples, view or not. Keys are positions."""
    if (profiles := reference.sample_profiles) is None:
        return {}
    obs = profiles.obs[profiles.obs["sample"].isin(model.scores.index)]
    gene_indices = profiles.genes.index.get_indexer(genes)

    def regress_type(k: int) -> ExtraLoadings | None:
        is_used = obs["sample"].isin(model.views[views[k]].index) if k in views else obs["n_cells"] >= _MIN_CELLS
        rows = obs[is_used & (obs["cell_type"] == reference.cell_types[k])]
        rows = rows.nlargest(_MAX_PROFILES, "n_cells")
        counts = profiles.get_counts(rows.index.to_numpy(), gene_indices)
        return _regress_on_scores(counts, model.scores.loc[rows["sample"]].to_numpy())

    regressions = map_in_threads(regress_type, range(len(reference.cell_types)))
    return {k: regression for k, regression in enumerate(regressions) if regression is not None}


def _regress_on_scores(counts: np.ndarray, z: np.ndarray) -> ExtraLoadings | None:
    genes = np.flatnonzero(counts.sum(axis=0) > _MIN_MEAN_COUNT * len(counts))
    has_counts = counts[:, genes].any(axis=1)
    counts, z = counts[has_counts], z[has_counts]
    if (freedom := len(z) - z.shape[1] - 1) < _MIN_FREEDOM or len(genes) < _MIN_GENES:
        return None
    expressed, totals = counts[:, genes], counts.sum(axis=0)
    subset = genes[np.argsort(totals[genes], kind="stable")[:: 1 + len(genes) // _MAX_SIZE_GENES]]
    _, sizes = Normalisation.fit(counts[:, subset], follow_depth=True)
    sizes = sizes * totals[genes].sum() / totals[subset].sum()
    prior_cpm = max(1.0, _PRIOR_COUNTS * 1e6 / np.median(sizes))
    y, x = compute_log_cpm(expressed, sizes, prior_cpm), z - z.mean(axis=0)
    y -= y.mean(axis=0)
    projections = np.linalg.qr(x)[0].T @ y
    noise = np.maximum(np.einsum("ng,ng->g", y, y) - (projections**2).sum(axis=0), 0) / freedom + 1e-6
    # Each gene's ridge regression, in the basis that makes them all diagonal.
    spread, basis = np.linalg.eigh(x.T @ x)
    inverse = 1 / (spread[:, None] + noise / _PRIOR_SD**2)
    w, variances = basis @ (inverse * ((x @ basis).T @ y)), basis**2 @ inverse * noise
    w *= np.maximum(1 - _MIN_T**2 * variances / (w**2 + 1e-12), 0)
    moves = w.any(axis=0)
    offsets = np.log(sizes @ np.exp(z @ w[:, moves]) / sizes.sum())
    prior = prior_cpm * sizes.sum() / totals.sum() / 1e6
    return ExtraLoadings(genes[moves], w[:, moves], variances[:, moves], offsets, prior)
