"""Marker genes for deconvolution: the genes that separate each cell type from the others."""

import numpy as np

_PSEUDOCOUNT = 4.0  # Per million. Fold changes below this level are mostly noise.
_STANDARD_ERRORS = 0.25  # By which a fold change is discounted.
_PAIRWISE_QUOTA = 3  # A type has at most this many pairwise markers for each exclusive one.


def rank_markers(profiles: np.ndarray, log_variances: np.ndarray, max_rank: int) -> np.ndarray:
    """Rank genes so that `ranks < n` selects the markers for any n up to `max_rank`. Other genes get infinity.

    Those are each type's n best genes against all other types at once, and its n best against each single type (3n in
    all at most), which give similar types the genes that separate them. The order of the genes has no effect.
    profiles: (n_types, n_genes), per million. log_variances: the same shape, the variance of the log of `profiles`.
    """
    margin = np.exp(_STANDARD_ERRORS * np.sqrt(log_variances))
    lower, upper = np.log(profiles / margin + _PSEUDOCOUNT), np.log(profiles * margin + _PSEUDOCOUNT)
    type_count, gene_count = profiles.shape
    ranks = np.full(gene_count, np.inf)
    for k in range(type_count if type_count > 1 else 0):
        log_folds = lower[k] - np.delete(upper, k, axis=0)
        pairwise = np.full(gene_count, np.inf)
        for log_fold in log_folds:
            # The fold change breaks ties between the ranks of different pairs.
            pairwise = np.minimum(pairwise, _rank_top(log_fold, max_rank) + 1 / (2 + np.abs(log_fold)))
        pairwise = np.maximum(pairwise, _rank_top(1 / pairwise, _PAIRWISE_QUOTA * max_rank) / _PAIRWISE_QUOTA)
        ranks = np.minimum(ranks, np.minimum(pairwise, _rank_top(log_folds.min(axis=0), max_rank)))
    if np.isfinite(ranks).sum() <= 2 * type_count:  # Types that nothing separates still need genes to be fitted on.
        return np.asarray(_rank_top(profiles.mean(axis=0), 10 * max_rank) / 10)
    return ranks


def select_markers(profiles: np.ndarray, log_variances: np.ndarray, marker_count: int) -> np.ndarray:
    """Return the sorted indices of the genes that `rank_markers` ranks under `marker_count`.

    Examples
    --------
    >>> profiles = np.array([[900.0, 700, 500, 100, 10, 20, 30], [10, 20, 30, 100, 900, 700, 500]])
    >>> select_markers(profiles, np.zeros(profiles.shape), 3).tolist()
    [0, 1, 2, 4, 5, 6]
    """
    return np.flatnonzero(rank_markers(profiles, log_variances, marker_count) < marker_count)


def _rank_top(scores: np.ndarray, count: int) -> np.ndarray:
    """Rank the `count` highest positive scores from 0; ties share the lower rank, and other scores get infinity."""
    top = np.flatnonzero(scores > 0)
    if len(top) > count:
        top = top[scores[top] >= np.partition(scores[top], -count)[-count]]
    ranks = np.full(len(scores), np.inf)
    ranks[top] = np.searchsorted(np.sort(-scores[top]), -scores[top])
    return ranks
