"""Classify new samples from their scores, and evaluate the predictions where their classes are known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cellchoir.aggregation.studies import STUDY
from cellchoir.design.columns import get_covariate_column, get_sample_column, is_numeric, to_categorical
from cellchoir.design.donors import NO_DONOR, resolve_donors
from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.labels import translate_labels
from cellchoir.identifiers.maps import NameMaps
from cellchoir.stats.threads import map_in_threads

REFERENCE, NEW = "reference", "new"
TREE_COUNT, _FOLD_COUNT = 500, 5
_MAX_NUMBERED_CLASSES, _RESAMPLES = 10, 2000
_AREAS = [f"{area}{part}" for area in ("auroc", "auprc") for part in ("", "_lower", "_upper")]


@dataclass(frozen=True)
class Classification:
    """The fields of `Projection` that a classifier fills, and what it left out."""

    probabilities: pd.DataFrame
    classes: pd.Series
    performance: pd.DataFrame
    dropped: pd.DataFrame


def get_reference_classes(model: FactorModel, column: str) -> pd.Series:
    """Return the reference samples' classes, refusing a column that holds none."""
    get_sample_column(model.samples, column, option="classify", dropped=model.dropped)
    values = get_covariate_column(model.samples, column)
    if is_numeric(values) and (values.nunique() > _MAX_NUMBERED_CLASSES or values.dropna().is_unique):
        raise InputError(
            f"Column {column!r} holds {values.nunique()} different numbers, not classes. "
            "Set classify (--classify) to a column of groups."
        )
    return to_categorical(values)


def match_new_classes(samples: pd.DataFrame, reference: pd.Series, maps: NameMaps) -> pd.Series:
    """Return the new samples' classes, under the reference's names where it has them; NaN where unknown."""
    if reference.name not in samples:
        return pd.Series(np.nan, samples.index, dtype="str")
    labels = to_categorical(samples[reference.name]).astype("str")
    names = translate_labels(labels.dropna().unique(), list(reference.cat.categories), maps=maps)
    return labels.map(names).astype("str")


def get_sample_donors(samples: pd.DataFrame, donor: str | None, studies: pd.Series) -> pd.Series:
    """Name each sample's donor. Where none has several samples, each sample is its own.

    The reference and the new samples may name that column differently, so one that is absent is looked for.
    """
    named = donor if donor in (*samples, NO_DONOR) else None
    found = resolve_donors(samples.assign(**{STUDY: studies}), named, study=STUDY)
    return samples.index.to_series() if found is None else found


def classify_scores(
    scores: pd.DataFrame,
    classes: pd.Series,
    donors: pd.Series,
    *,
    is_training: np.ndarray,
    is_withheld: np.ndarray,
    rng: np.random.Generator,
) -> Classification:
    """Train on the reference and predict the new samples. The three tables are indexed by (set, sample).

    The masks cover the new samples. Training samples are not evaluated, and withheld ones only by their ranking.
    """
    is_new = scores.index.get_level_values(0) == NEW
    is_trained = ~is_new & classes.notna().to_numpy()
    codes, names = pd.factorize(classes[is_trained], sort=True)
    donor_codes = pd.factorize(donors[is_trained])[0]
    if not donor_codes.any():
        raise InputError("All labelled reference samples come from one donor. Set donor (--donor) to 'none'.")
    training, query = scores[is_trained].to_numpy(), scores[is_new].to_numpy()
    votes = predict_with_balanced_forest(training, codes, donor_codes, query, rng=rng)
    probabilities = pd.DataFrame(np.vstack(votes), scores.index[is_trained | is_new], names)

    is_known, is_repeated, is_unclassified = (
        classes.isin(names),
        is_new.copy(),
        pd.Series(is_new, scores.index, copy=True),
    )
    is_repeated[is_new], is_unclassified[is_new] = is_training, is_withheld
    predicted = probabilities.idxmax(axis="columns").mask(is_unclassified[probabilities.index])
    rows = [
        _compute_class_metrics(probabilities.loc[known.index], known, predicted, donors, rng).assign(set=name)
        for name, known in classes[is_known & ~is_repeated].groupby(level=0, sort=False)
    ]
    samples = scores.index.get_level_values(1)
    unlabelled, unknown = samples[~is_new & ~is_trained], samples[is_new & ~is_known & classes.notna()]
    dropped = concat_exclusions(
        tabulate_exclusions("label", unlabelled, "reference sample without a class, so not trained on", "unlabelled"),
        tabulate_exclusions("label", unknown, "not a class of the reference, so not evaluated", "unmatched"),
        tabulate_exclusions(
            "label", samples[is_repeated], "a training sample or donor, so not evaluated", "training_sample"
        ),
    )
    performance = pd.concat(rows, ignore_index=True)[["set", "class", "n", "n_class", "recall", *_AREAS]]
    return Classification(probabilities, classes, performance, dropped)


def _compute_class_metrics(
    probabilities: pd.DataFrame, classes: pd.Series, predicted: pd.Series, donors: pd.Series, rng: np.random.Generator
) -> pd.DataFrame:
    """Evaluate each class that occurs against the rest."""
    predicted, codes, rows = predicted[classes.index], pd.factorize(donors[classes.index])[0], []
    for name in probabilities.columns.intersection(classes.unique()):
        is_class, areas = (classes == name).to_numpy(), np.full(len(_AREAS), np.nan)
        if not is_class.all():
            areas = bootstrap_curve_areas(is_class, probabilities[name].to_numpy(), codes, rng=rng).ravel()
        rows.append([name, len(classes), is_class.sum(), (predicted[is_class].dropna() == name).mean(), *areas])
    return pd.DataFrame(rows, columns=["class", "n", "n_class", "recall", *_AREAS])


def predict_with_balanced_forest(
    scores: np.ndarray, classes: np.ndarray, donors: np.ndarray, new_scores: np.ndarray, *, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return class probabilities: out of bag for the reference (N, C), and for the new samples (N', C).

    Each tree sets a fifth of the donors aside, and draws its bootstrap sample from the rest with balanced classes.
    A plain bootstrap would leave out a sample but not its donor, and rarely a sample of a rare class.
    scores: (N, K). classes, donors: (N,), codes with no gaps, and at least two donors. new_scores: (N', K).
    """
    from sklearn.tree import DecisionTreeClassifier

    points = np.vstack([scores, new_scores]).astype(np.float32)
    n, n_donors = len(scores), donors.max() + 1
    n_folds = min(_FOLD_COUNT, n_donors)

    def grow_trees(rng: np.random.Generator) -> np.ndarray:
        votes, folds = np.zeros((len(points), classes.max() + 1)), rng.permutation(n_donors)[donors] % n_folds
        tree = DecisionTreeClassifier(max_features="sqrt", random_state=np.random.RandomState(rng.integers(2**32)))
        for fold in range(n_folds):
            in_bag = folds != fold
            draw_weights = in_bag / np.bincount(classes, in_bag).clip(1)[classes]
            tree.fit(points[:n], classes, rng.multinomial(n, draw_weights / draw_weights.sum()), check_input=False)
            is_held_out = np.append(~in_bag, np.ones(len(new_scores), dtype=bool))
            votes[is_held_out] += tree.predict_proba(points[is_held_out], check_input=False)
        return votes

    votes = np.sum(map_in_threads(grow_trees, rng.spawn(TREE_COUNT // n_folds)), axis=0)
    probabilities = votes / votes.sum(axis=1, keepdims=True)
    return probabilities[:n], probabilities[n:]


def compute_precision_recall(is_positive: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return precision and recall at each distinct probability, from the highest down."""
    (true,), (false,) = _count_above_thresholds(is_positive, probability, np.ones((1, len(is_positive))))
    return true / (true + false), true / true[-1]


def compute_curve_areas(is_positive: np.ndarray, probability: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute AUROC and AUPRC (average precision) for each row of sample weights (B, N), shape (B, 2).

    Every row must give weight to both classes.

    Examples
    --------
    >>> compute_curve_areas(np.array([True, False, True]), np.array([0.9, 0.5, 0.1]), np.ones((1, 3))).round(3)
    array([[0.5  , 0.833]])
    """
    true, false = _count_above_thresholds(is_positive, probability, weights)
    new_true, new_false = np.diff(true, prepend=0), np.diff(false, prepend=0)
    roc = np.vecdot(new_false, true - new_true / 2) / (true[:, -1] * false[:, -1])
    return np.column_stack([roc, np.vecdot(new_true, true / np.maximum(true + false, 1)) / true[:, -1]])


def bootstrap_curve_areas(
    is_positive: np.ndarray, probability: np.ndarray, donors: np.ndarray, *, rng: np.random.Generator
) -> np.ndarray:
    """Return AUROC and AUPRC (rows) with their 95% percentile intervals (columns: value, lower, upper).

    donors: (N,), codes with no gaps. The intervals are NaN unless each class has two donors to resample.
    """
    estimate = compute_curve_areas(is_positive, probability, np.ones((1, len(donors))))[0]
    if min(len(np.unique(donors[side])) for side in (is_positive, ~is_positive)) < 2:
        return np.column_stack([estimate, np.full((2, 2), np.nan)])
    n_donors = donors.max() + 1
    weights = rng.multinomial(n_donors, np.full(n_donors, 1 / n_donors), _RESAMPLES)[:, donors]
    has_both = weights[:, is_positive].any(axis=1) & weights[:, ~is_positive].any(axis=1)
    resampled = compute_curve_areas(is_positive, probability, weights[has_both])
    return np.column_stack([estimate, np.quantile(resampled, [0.025, 0.975], axis=0).T])


def _count_above_thresholds(
    is_positive: np.ndarray, probability: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Sum the weights of the positives, and of the negatives, at or above each distinct probability."""
    order = np.argsort(-probability)
    ends = np.flatnonzero(np.diff(probability[order], append=-np.inf))
    return tuple((weights * side)[:, order].cumsum(axis=1)[:, ends] for side in (is_positive, ~is_positive))
