"""The number of factors: the largest that exceeds noise and that other donors would reproduce.

If the factors of the parallel analysis leave independent noise, the model is complete. In real cohorts they do not: the
residuals have a continuum of significant components, most of them particular to a few donors. The number is then
lowered until disjoint halves of the donors reproduce the factors, or to 1.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from scipy import special

from cellchoir.factor_model.blocks import TrainingData, prepare_data
from cellchoir.factor_model.factorisation import fit_factors
from cellchoir.factor_model.inference import Posterior
from cellchoir.factor_model.initialization import find_small_view_components
from cellchoir.factor_model.outliers import fit_without_outliers
from cellchoir.factor_model.parallel_analysis import run_parallel_analysis
from cellchoir.factor_model.split_half import MIN_AGREEMENT, MIN_DONORS, MIN_SPLIT_FRACTION, iterate_half_fits
from cellchoir.stats.correlation import compute_correlation
from cellchoir.stats.threads import limit_blas_threads

_MIN_STABLE_FRACTION = 0.75
# The beta prior of the rate at which splits find a factor. Its mean is the rate that counts as stable.
_RATE_PRIOR = 2 * MIN_SPLIT_FRACTION, 2 * (1 - MIN_SPLIT_FRACTION)
# The splits stop early once the probability that enough factors are stable leaves this range.
_MIN_SPLITS, _MAX_SPLITS, _UNDECIDED = 3, 16, (0.2, 0.9)
# A step lowers the rank by up to one in this many. Trying more ranks would favour a lucky one.
_RANK_STEP = 4
# A factor must explain 1% of a view's variance, and about 200 samples show that as surely as more do.
_MAX_SAMPLES, _SAMPLES_PER_STUDY, _MIN_SUBSAMPLED_DONORS = 180, 20, 50
# The parallel analysis and the refits use about this many features. More change the outcome little.
_ANALYSIS_FEATURES, _REFIT_FEATURES = 10_000, 5000
_MIN_VIEW_FEATURES = 100
_MAX_ITER = 8


@dataclass(frozen=True)
class RankSelection:
    """The number of factors, and the components that decided it.

    Attributes
    ----------
    n_factors
        At most half the samples.
    evidence
        The columns of `FactorModel.factor_evidence`: a row per component that exceeds noise, the kept ones first, and
        one for the next. `view` is a view's index, or -1 for all views together.
    """

    n_factors: int
    evidence: dict[str, np.ndarray]


def select_rank(
    data: TrainingData,
    *,
    rng: np.random.Generator,
    donors: np.ndarray | None = None,
    nuisance: np.ndarray | None = None,
) -> RankSelection:
    """Select the number of factors.

    Parameters
    ----------
    data
        The views.
    rng
        The source of the splits.
    donors
        (N,), codes. With fewer than `MIN_DONORS`, the samples count as independent.
    nuisance
        (N, any), the design of effects that were removed from the views, which cost degrees of freedom.
    """
    sample_count = len(data.values[0])
    donors = np.arange(sample_count) if donors is None or donors.max() + 1 < MIN_DONORS else donors
    nuisance = np.zeros((sample_count, 0)) if nuisance is None else nuisance
    if len(rows := _subsample_donors(data, donors, nuisance.shape[1], rng)) < sample_count:
        data, nuisance, sample_count = data.select_rows(rows), nuisance[rows], len(rows)
        donors = np.unique(donors[rows], return_inverse=True)[1]
    data = _subsample_features(data, _ANALYSIS_FEATURES)
    with limit_blas_threads():
        null = Posterior.from_data(prepared := prepare_data(data))
        limit = (sample_count - len(null.membership) + 1) // 2
        significant, rejected, scores = run_parallel_analysis(null, donors, nuisance, limit=limit)
        rank = len(significant)
        is_complete = bool(rejected) and all(part.strength <= max(part.noise, part.negligible) for part in rejected)
        if rank and not is_complete and sample_count >= MIN_DONORS:
            masks = [np.full(view.centres.shape[1], not view.is_small) for view in prepared.views]
            subset = _subsample_features(data.select_columns(masks), _REFIT_FEATURES)
            # A half needs two donors for each factor. Further samples of a donor count half.
            rank = min(rank, max(int(max(donors.max() + 1, sample_count / 2)) // 4, 1))
            rank = _reduce_to_stable_rank(subset, rank, donors, int(rng.integers(2**32)))
        # A small view's factors are reserved for it in the fit, and its few features cannot show their agreement.
        private = find_small_view_components(null, np.hstack([nuisance, scores]))[: limit - rank]

    tested = significant + rejected[:1]
    components = [*tested[:rank], *private, *tested[rank:]]
    view_indices = np.array([*(index for index, view in enumerate(prepared.views) if view.blocks), -1])
    evidence = {
        "candidate": np.arange(1, len(components) + 1),
        "strength": np.array([component.strength for component in components]),
        "noise": np.array([component.noise for component in components]),
        "threshold": np.array([component.threshold for component in components]),
        "view": view_indices[[component.view for component in components]],
        "kept": np.arange(len(components)) < rank + len(private),
    }
    return RankSelection(rank + len(private), evidence)


def _subsample_donors(data: TrainingData, donors: np.ndarray, term_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the rows of random donors, as many as the selection needs with `term_count` nuisance terms."""
    study_count = int(data.study_codes.max()) + 1
    ranks = rng.permutation(donors.max() + 1)[donors]
    needed = min(_MAX_SAMPLES + _SAMPLES_PER_STUDY * study_count + term_count, len(donors))
    return np.flatnonzero(ranks <= max(np.sort(ranks)[needed - 1], _MIN_SUBSAMPLED_DONORS))


def _subsample_features(data: TrainingData, feature_count: int) -> TrainingData:
    """Keep about `feature_count` features, at equal steps in the rank of their variance, whatever their order."""
    if (step := round(sum(values.shape[1] for values in data.values) / feature_count)) < 2:
        return data
    masks = []
    for values in data.values:
        counts, filled = np.maximum(np.isfinite(values).sum(axis=0), 1), np.nan_to_num(values)
        variances = np.einsum("nd,nd->d", filled, filled, dtype=float) / counts - (filled.sum(0, float) / counts) ** 2
        masks.append(variances.argsort().argsort() % np.clip(values.shape[1] // _MIN_VIEW_FEATURES, 1, step) == 0)
    return data.select_columns(masks)


def _reduce_to_stable_rank(data: TrainingData, rank: int, donors: np.ndarray, seed: int) -> int:
    """Lower `rank` until enough of its factors are stable, or it is 1. Every rank is judged on the same splits."""
    while rank > 1 and not _is_rank_stable(data, rank, donors, np.random.default_rng(seed)):
        rank -= max(rank // _RANK_STEP, 1)
    return rank


def _is_rank_stable(data: TrainingData, rank: int, donors: np.ndarray, rng: np.random.Generator) -> bool:
    """Fit `rank` factors, and refit halves of the donors until it is clear whether enough of them are stable."""
    fit_data = partial(fit_factors, n_factors=rank, rng=rng, max_iter=4 * _MAX_ITER)
    data, fit = fit_without_outliers(data, fit_data, lambda: rank)
    weights = np.sqrt(np.concatenate([view.noise_precision.mean(axis=0) for view in fit.views]))
    splits = iterate_half_fits(data, fit.loadings.T * weights, weights, donors, rng=rng, max_iter=_MAX_ITER)
    found_counts = np.zeros(rank)
    for split_count in range(1, _MAX_SPLITS + 1):
        found_counts += compute_correlation(*next(splits)) > MIN_AGREEMENT
        probability = _compute_stable_probability(found_counts, split_count)
        if split_count >= _MIN_SPLITS and not _UNDECIDED[0] < probability < _UNDECIDED[1]:
            break
    return probability > 0.5


def _compute_stable_probability(found_counts: np.ndarray, split_count: int) -> float:
    """Return the posterior probability that enough factors are stable, given how many splits found each."""
    is_stable = special.betaincc(
        _RATE_PRIOR[0] + found_counts, _RATE_PRIOR[1] + split_count - found_counts, MIN_SPLIT_FRACTION
    )
    count_distribution = reduce(np.convolve, np.column_stack([1 - is_stable, is_stable]))
    return float(count_distribution[math.ceil(_MIN_STABLE_FRACTION * len(found_counts)) :].sum())
