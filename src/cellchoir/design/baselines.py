"""How well each representation of the samples predicts each covariate, with donors held out."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.design.hypotheses import Hypothesis
from cellchoir.design.levels import MAX_LEVELS
from cellchoir.design.specification import Design
from cellchoir.design.terms import Term, Variable
from cellchoir.stats.mixed_model import compute_cluster_means

_COLUMNS = {"covariate": "str", "representation": "str", "metric": "str"}
_COLUMNS |= dict.fromkeys(("value", "lower", "upper"), "float") | {"n": "int"}
_MAX_FOLD_COUNT, _REPEAT_COUNT = 5, 5
_MIN_DONORS = 4


def compute_baselines(representations: Mapping[str, pd.DataFrame], design: Design, *, seed: int = 0) -> pd.DataFrame:
    """Cross-validate ridge regression of each covariate on each table of samples x features, which share an index.

    The `metric` is the AUROC for groups (one against the rest, for three or more), R squared for a quantity or a trend,
    and Harrell's concordance for survival. `lower` and `upper` are its 95% confidence interval.
    """
    rows, index = [], next(iter(representations.values())).index
    for hypothesis in _list_targets(design, index):
        samples, rng = hypothesis.samples, np.random.default_rng(seed)
        donors = np.arange(len(samples)) if hypothesis.donors is None else pd.factorize(hypothesis.donors)[0]
        if donors.max() + 1 < _MIN_DONORS:
            continue
        studies = pd.factorize(design.samples[design.study][samples])[0] if design.study else 0 * donors
        name, targets, is_ordered = _define_prediction(hypothesis, donors, studies)
        metric = (
            partial(_sum_explained_squares, targets)
            if is_ordered is None
            else partial(_count_concordant_pairs, is_ordered)
        )
        folds = np.vstack([_split_donors(targets, donors, rng) for _ in range(_REPEAT_COUNT)])
        for representation, table in representations.items():
            features = _standardize_within(table.loc[samples].to_numpy(dtype=float), studies)
            ratios = np.array([metric(fold, _predict_held_out(features, targets, fold)) for fold in folds])
            if features.size and ratios[:, 1].any():
                value, lower, upper = _pool_folds(*ratios.T).clip(-np.inf if is_ordered is None else 0, 1)
                if is_ordered is not None:
                    limits = _compute_score_interval(value, is_ordered, donors)
                    lower, upper = min(lower, limits[0]), max(upper, limits[1])
                rows.append((hypothesis.name, representation, name, value, lower, upper, len(samples)))
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def _list_targets(design: Design, samples: pd.Index) -> Iterator[Hypothesis]:
    """Yield each covariate alone on its complete samples, whichever terms it is part of."""
    survival = {term.name: term for term in design.terms if term.kind == "survival"}
    terms = [
        survival.get(column.name) or Term(column.name, (Variable.from_column(column),))
        for column in design.covariates
        if column.name not in (design.donor_name, design.study)
    ]
    for hypothesis in design.replace_terms(terms).build_hypotheses(samples):
        if hypothesis.tested_count < MAX_LEVELS:
            yield hypothesis


def _define_prediction(
    hypothesis: Hypothesis, donors: np.ndarray, studies: np.ndarray
) -> tuple[str, np.ndarray, np.ndarray | None]:
    """Return the name of the metric, the regression targets (n, target_count), and the pairs to order, if any."""
    if (survival := hypothesis.survival) is not None:
        time, event, strata = (array[donors] for array in survival)
        is_ordered = event[:, None] & (time[:, None] < time) & (strata[:, None] == strata)
        return "concordance", hypothesis.matrix[:, -1:], is_ordered[None]
    if (groups := hypothesis.groups) is not None:
        is_member = np.eye(len(groups.cat.categories), dtype=bool)[groups.cat.codes].T
        return "auroc", 1.0 * is_member.T, is_member[..., None] & ~is_member[:, None]
    targets = hypothesis.matrix[:, -1:]
    targets = targets - compute_cluster_means(targets, studies)[studies]
    return "r_squared", targets, None


def _standardize_within(features: np.ndarray, studies: np.ndarray) -> np.ndarray:
    centred = features - compute_cluster_means(features, studies)[studies]
    scales = centred.std(axis=0)
    return np.asarray(centred[:, scales > 1e-9] / scales[scales > 1e-9])


def _split_donors(targets: np.ndarray, donors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the masks (fold_count, n) of folds of two or more donors. Similar targets go to different folds."""
    means = compute_cluster_means(targets, donors).round(9)
    fold_indices = np.arange(min(_MAX_FOLD_COUNT, len(means) // 2))
    ranks = np.argsort(np.lexsort((rng.random(len(means)), *means.T)))
    labels = rng.permuted(np.tile(fold_indices, (len(means) // len(fold_indices) + 1, 1)), axis=1)
    return np.asarray(labels.ravel()[ranks][donors] == fold_indices[:, None])


def _predict_held_out(features: np.ndarray, targets: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """Predict the rows of the mask `fold` from the others, as deviations from the mean.

    The penalty is the number of features: the posterior mean if the features explain half of the variance a priori.
    """
    training, feature_count = features[~fold] - features[~fold].mean(axis=0), features.shape[1]
    gram = training.T @ training + feature_count * np.eye(feature_count)
    return np.asarray(features[fold] @ np.linalg.solve(gram, training.T @ targets[~fold]))


def _count_concordant_pairs(is_ordered: np.ndarray, fold: np.ndarray, predictions: np.ndarray) -> tuple[float, float]:
    """Count a fold's pairs that the predictions order as `is_ordered` (target_count, n, n) does, and all pairs."""
    is_counted = is_ordered[:, fold][..., fold]
    wins = (np.sign(predictions.T[..., None] - predictions.T[:, None]) + 1) / 2
    return wins[is_counted].sum(), is_counted.sum()


def _sum_explained_squares(targets: np.ndarray, fold: np.ndarray, predictions: np.ndarray) -> tuple[float, float]:
    total = (targets[fold] ** 2).sum()
    return total - ((targets[fold] - predictions) ** 2).sum(), total


def _compute_score_interval(value: float, is_ordered: np.ndarray, donors: np.ndarray) -> tuple[float, float]:
    """Return the 95% limits of a concordance that the number of donors alone sets, also where all folds agree.

    They enclose each true value t within 1.96 standard errors of `value`, by Hanley and McNeil's variance at t:
    t (1 - t) (1 + ((m + n) / 2 - 1) ((1 - t) / (2 - t) + t / (1 + t))) / (m n), for m donors on one side of the pairs
    and n on the other.
    """
    m, n = (np.mean([len(np.unique(donors[mask])) for mask in is_ordered.any(axis=axis)]) for axis in (1, 2))
    t = np.append(np.linspace(0, 1, 1001), value)
    variance = t * (1 - t) * (1 + ((m + n) / 2 - 1) * ((1 - t) / (2 - t) + t / (1 + t))) / (m * n)
    accepted = t[(t - value) ** 2 <= special.ndtri(0.975) ** 2 * variance]
    return accepted.min(), accepted.max()


def _pool_folds(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the ratio of the sums and its 95% limits, by the corrected resampled t interval.

    Folds share training data, so their variance is scaled by 1 / their number + test size / training size.
    """
    value, fold_count = numerators.sum() / denominators.sum(), len(numerators) // _REPEAT_COUNT
    variance = np.var((numerators - value * denominators) / denominators.mean(), ddof=1)
    error = np.sqrt(variance * (1 / len(numerators) + 1 / (fold_count - 1)))
    return np.asarray(value + error * special.stdtrit(fold_count - 1, [0.5, 0.025, 0.975]))
