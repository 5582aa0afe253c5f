"""Signature genes: their ranking by a random forest, and their number by reconstitution of held-out genes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.stats.correlation import compute_correlation
from cellchoir.weights.cell_fits import Draws, draw_cells, fit_draws, group_compositions

N_TREES = 500
_TEST_FRACTION = 0.2
# Both bound the forest's time. The candidates are several times more than any signature.
_N_CANDIDATES, _CELLS_PER_TREE = 1500, 800


class Ranking(NamedTuple):
    """Gene indices by decreasing importance, and the forest's performance on held-out cells."""

    genes: np.ndarray
    importance: np.ndarray
    f1: np.ndarray  # By type; NaN for a type with one cell, which cannot be held out.
    n_held_out: np.ndarray


def rank_genes(cpm: sparse.csr_array, types: np.ndarray, rng: np.random.Generator) -> Ranking:
    """Rank genes by Gini importance. cpm: (n_cells, n_genes). types: (n_cells,), from 0, each present."""
    from sklearn.ensemble import RandomForestClassifier

    n_types = types.max() + 1
    is_held_out = np.zeros(len(types), dtype=bool)
    for k in range(n_types):
        members = rng.permutation(np.flatnonzero(types == k))
        is_held_out[members[: min(int(np.ceil(_TEST_FRACTION * len(members))), len(members) - 1)]] = True
    train, test = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    candidates = _select_candidate_genes(cpm[train], types[train])
    features = cpm[:, candidates].toarray().astype(np.float32)
    forest = RandomForestClassifier(
        N_TREES, max_samples=min(len(train), _CELLS_PER_TREE), random_state=int(rng.integers(2**31)), n_jobs=-1
    ).fit(np.asfortranarray(features[train]), types[train])
    forest.set_params(n_jobs=1)  # Threads add the votes in any order, which could break a tie another way.

    predicted = forest.predict(features[test]) if len(test) else types[test]
    hits, n_held_out, n_predicted = (
        np.bincount(labels, minlength=n_types)
        for labels in (predicted[predicted == types[test]], types[test], predicted)
    )
    f1 = np.where(n_held_out > 0, 2 * hits / np.maximum(n_held_out + n_predicted, 1), np.nan)
    importance = forest.feature_importances_
    order = np.argsort(-importance, kind="stable")
    return Ranking(candidates[order], importance[order], f1, n_held_out)


def _select_candidate_genes(cpm: sparse.csr_array, types: np.ndarray) -> np.ndarray:
    """Select the genes with the largest standardized contrast for each type, in round-robin order."""
    roots = cpm.sqrt()  # The square root stabilizes the variance.
    membership = np.equal.outer(np.arange(types.max() + 1), types)
    averaging = membership / membership.sum(axis=1, keepdims=True)
    means = averaging @ roots
    spread = np.sqrt(np.maximum(averaging @ cpm - means**2, 0).mean(axis=0))
    contrast = (means - means.mean(axis=0)) / (spread + 1)
    round_robin = np.argsort(-contrast, axis=1, kind="stable").T.ravel()
    return np.asarray(round_robin[np.sort(np.unique(round_robin, return_index=True)[1])][:_N_CANDIDATES])


SIGNATURE_SIZES = (100, 300, 500)
_N_GENE_FOLDS = 5
_N_DRAWS, _MIN_DRAWS = 60, 3


def count_ranked_genes(sizes: Sequence[int]) -> int:
    """Return the number of top-ranked genes that leaves the largest signature after one fold is held out."""
    return -(-max(sizes) * _N_GENE_FOLDS // (_N_GENE_FOLDS - 1))


def evaluate_reconstitution(
    cpm: np.ndarray,
    types: np.ndarray,
    bulk: np.ndarray,
    fractions: np.ndarray,
    *,
    sizes: Sequence[int],
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Tabulate Pearson's r by `sample` (its index), `n_genes`, `genes` and `draw`.

    cpm, bulk: cells and samples x genes, the most important gene first. Every fifth gene is held out in turn and
    predicted from a fit to the best of the others, so that all sizes are scored on the same genes.
    """
    compositions, means, rows = group_compositions(fractions, bulk)
    draws = draw_cells(types, compositions, max(_N_DRAWS // len(compositions), _MIN_DRAWS), rng)
    unweighted, gene_folds = _sum_weighted_cells(draws.shares, draws, cpm), np.arange(cpm.shape[1]) % _N_GENE_FOLDS

    def predict_bulk(genes: np.ndarray) -> np.ndarray:
        return _sum_weighted_cells(fit_draws(cpm[:, genes], means[:, genes], draws), draws, cpm)

    records = []
    for size in sizes:
        fitted, held_out = predict_bulk(np.arange(size)), np.empty_like(unweighted)
        for fold in range(_N_GENE_FOLDS):
            is_held_out = gene_folds == fold
            held_out[:, is_held_out] = predict_bulk(np.flatnonzero(~is_held_out)[:size])[:, is_held_out]
        for name, weighted, genes in (("fitted", fitted, slice(size)), ("held out", held_out, slice(None))):
            for sample, row in enumerate(rows):
                predictions = np.stack([weighted[draws.targets == row, genes], unweighted[draws.targets == row, genes]])
                correlations = compute_correlation(predictions, bulk[sample, genes]).T
                records += [(sample, size, name, draw, *pair) for draw, pair in enumerate(correlations, 1)]
    return pd.DataFrame(records, columns=["sample", "n_genes", "genes", "draw", "r_weighted", "r_unweighted"])


def select_signature_size(reconstitution: pd.DataFrame) -> int:
    """Return the number of genes whose fits predict held-out genes best."""
    held_out = reconstitution[reconstitution["genes"] == "held out"]
    return int(held_out.groupby("n_genes")["r_weighted"].mean().idxmax())


def _sum_weighted_cells(parts: np.ndarray, draws: Draws, cpm: np.ndarray) -> np.ndarray:
    is_drawn = draws.cells >= 0
    indices = is_drawn.nonzero()[0], draws.cells[is_drawn]
    return np.asarray(sparse.csr_array((parts[is_drawn], indices), shape=(len(parts), len(cpm))) @ cpm)
