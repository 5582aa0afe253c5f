"""Predict held-out replicates' groups with LightGBM, tuned by Optuna on the training replicates alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cellchoir.extras import import_extra

MIN_PER_GROUP = 3  # One to hold out, and two to test and tune on.
N_FOLDS, N_TRIALS = 5, 15
_N_INNER_FOLDS, _N_TREES = 3, 30
_FIXED_PARAMETERS = {
    "objective": "multiclass",
    "learning_rate": 0.2,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}


class Scores(NamedTuple):
    """Classification metrics. Each group counts equally in the macro averages."""

    accuracy: float
    macro_precision: float
    macro_recall: float
    macro_f1: float


def score_predictions(truth: np.ndarray, predicted: np.ndarray) -> Scores:
    """Score codes with no gaps. A group that is never predicted has precision 0."""
    sizes = np.bincount(truth)
    hits, predicted_counts = np.bincount(truth, truth == predicted), np.bincount(predicted, minlength=len(sizes))
    by_group = hits / predicted_counts.clip(1), hits / sizes, 2 * hits / (sizes + predicted_counts)
    return Scores(hits.sum() / len(truth), *(float(values.mean()) for values in by_group))


def cross_validate(
    x: np.ndarray,
    y: np.ndarray,
    select: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
    replicates: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's prediction while held out, and each column's gain summed over the folds.

    x: (n, n_features), NaN allowed. y: (n,), codes with no gaps. `select` marks the columns to use, given the training
    rows. Where it marks none, the prediction is the largest group. Rows with one code in `replicates` share a fold.
    """
    predicted, gains = np.full(len(y), np.bincount(y).argmax()), np.zeros(x.shape[1])
    codes = np.arange(len(y)) if replicates is None else replicates
    _, first_rows, codes = np.unique(codes, return_index=True, return_inverse=True)
    for is_held_out in _assign_folds(y[first_rows], N_FOLDS, rng)[:, codes]:
        if (columns := select(np.flatnonzero(~is_held_out))).any():
            training = x[~is_held_out][:, columns], y[~is_held_out]
            model = _train_model(*training, _tune_parameters(*training, rng))
            predicted[is_held_out] = model.predict(x[is_held_out][:, columns], num_threads=1).argmax(axis=1)
            gains[columns] += model.feature_importance("gain")
    return predicted, gains


def _assign_folds(y: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Assign rows to folds, stratified by `y`, and return a mask for each fold."""
    ranks = np.lexsort((rng.random(len(y)), y)).argsort()
    return np.asarray(ranks % n_folds == np.arange(min(n_folds, len(y)))[:, None])


def _train_model(x: np.ndarray, y: np.ndarray, parameters: dict[str, Any]) -> Any:
    lightgbm = import_extra("lightgbm", extra="ml")
    sizes = np.bincount(y)
    data = lightgbm.Dataset(x, y, weight=sizes.mean() / sizes[y])
    return lightgbm.train(_FIXED_PARAMETERS | parameters | {"num_class": len(sizes)}, data, _N_TREES)


def _tune_parameters(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
    """Search the paper's six parameters for the best cross-validated macro F1, in ranges scaled to the class sizes."""
    optuna = import_extra("optuna", extra="ml")
    folds, seed, smallest = _assign_folds(y, _N_INNER_FOLDS, rng), int(rng.integers(2**31)), int(np.bincount(y).min())

    def evaluate_trial(trial: Any) -> float:
        parameters = {
            "max_depth": trial.suggest_int("max_depth", 3, 12),
            "num_leaves": trial.suggest_int("num_leaves", 2, 256),
            "subsample": trial.suggest_float("subsample", float(np.clip(4 / smallest, 0.1, 1)), 1),
            "subsample_freq": trial.suggest_int("subsample_freq", 1, 7),
            "colsample_bytree": trial.suggest_float("colsample_bytree", 0.1, 1),
            "min_child_samples": trial.suggest_int("min_child_samples", 1, int(np.clip(smallest // 2, 1, 100))),
        }
        predicted = np.empty_like(y)
        for is_held_out in folds:
            model = _train_model(x[~is_held_out], y[~is_held_out], parameters | {"seed": seed})
            predicted[is_held_out] = model.predict(x[is_held_out], num_threads=1).argmax(axis=1)
        if (f1 := score_predictions(y, predicted).macro_f1) == 1:
            trial.study.stop()
        return f1

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        sampler = optuna.samplers.TPESampler(n_startup_trials=N_TRIALS // 2, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.optimize(evaluate_trial, n_trials=N_TRIALS)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {**study.best_params, "seed": seed}
