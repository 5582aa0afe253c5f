"""Run methods on folds, keep their failures, and score what they return."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from cellchoir.deconvolution.benchmark.folds import Fold
from cellchoir.deconvolution.benchmark.result import BASELINE, FAILED, NOT_RUN, OK
from cellchoir.deconvolution.deconvolve import build_interval_table
from cellchoir.deconvolution.method import METHODS, Problem
from cellchoir.deconvolution.scoring import FractionScore, score_fractions
from cellchoir.errors import InputError
from cellchoir.io.tables.fractions import KnownFractions
from cellchoir.progress import track_step
from cellchoir.stats.correlation import compute_correlation

_METRIC_COLUMNS = [
    "rmse",
    "correlation",
    "type_correlation",
    "median_rmse",
    "median_correlation",
    "coverage",
    "seconds",
]


@dataclass
class Trial:
    """What one method has returned so far."""

    fractions: list[pd.DataFrame] = field(default_factory=list)
    intervals: list[pd.DataFrame] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    seconds: float = 0.0
    has_rna_fractions: bool = False  # Whether some of `fractions` are RNA fractions, for lack of cell fractions.


def run_trials(methods: list[str], folds: Iterable[Fold], n_samples: int) -> dict[str, Trial]:
    """Run every method on every fold. An error ends only that method's run on that fold."""
    trials = {name: Trial() for name in methods}
    with track_step("Running the methods", total=n_samples * len(methods)) as advance:
        for problem, samples in folds:
            for name, trial in trials.items():
                _run_method(name, problem, samples, trial)
                advance(len(samples))
    return trials


def _run_method(name: str, problem: Problem, samples: pd.Index, trial: Trial) -> None:
    donor_count = problem.reference.groups["donor"].nunique()
    if requirement := METHODS[name].describe_unmet_requirement(problem.cells, donor_count):
        trial.errors.append(f"With the scored donors held out, it {requirement}.")
        return
    if not METHODS[name].needs_cohort:
        bulk = problem.bulk
        problem = replace(problem, bulk=replace(bulk, values=bulk.values.loc[samples], totals=bulk.totals[samples]))
    method, start = METHODS[name].import_estimator(), time.perf_counter()
    try:
        estimate = method(problem)
    except Exception as error:  # noqa: BLE001 (Any failure of a method is a benchmark result.)
        trial.errors.append(str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")
    else:
        fractions = estimate.fractions
        trial.has_rna_fractions |= estimate.cell_fractions is None
        trial.fractions.append(fractions[fractions.index.isin(samples)].dropna())
        trial.intervals.append(build_interval_table(estimate))
    trial.seconds += time.perf_counter() - start


def score_trial(trial: Trial, truth: KnownFractions) -> FractionScore | None:
    """Score the samples that have an estimate."""
    if not trial.fractions:
        return None
    # A type that only the held-out donors have is estimated as absent.
    fractions = pd.concat(trial.fractions).reindex(columns=list(truth.classes)).fillna(0)
    fractions = fractions[fractions.sum(axis="columns") > 0].rename_axis("sample")
    if fractions.empty:
        return None
    intervals = pd.concat(trial.intervals)
    if len(intervals):
        pairs = pd.MultiIndex.from_product(fractions.axes, names=["sample", "cell_type"])
        intervals = intervals.set_index(pairs.names).reindex(pairs, fill_value=0).reset_index()
    return score_fractions(fractions, truth.values, label_map=truth.classes, intervals=intervals)


def score_baseline(truth: pd.DataFrame, donors: pd.Series) -> FractionScore | None:
    """Score the mean truth of the other donors' samples as if it were an estimate."""
    if donors.nunique() < 2:
        return None
    score = score_fractions(truth.sum() - truth.groupby(donors).transform("sum"), truth)
    # Leaving a sample out makes this -1 whatever the data.
    return replace(score, by_type=score.by_type.assign(correlation=np.nan))


def build_metrics_table(
    scores: dict[str, FractionScore], trials: dict[str, Trial], skipped: dict[str, str], n_samples: int
) -> pd.DataFrame:
    """Make a row for each method and the baseline; complete runs first, by RMSE."""
    rows: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys([*trials, *scores]):
        row: dict[str, Any] = {"n_samples": 0}
        if score := scores.get(name):
            estimate, truth = score.estimate.to_numpy(), score.truth.to_numpy()
            row = {
                "rmse": score.rmse,
                "correlation": score.correlation,
                "type_correlation": score.by_type["correlation"].mean(),
                "median_rmse": np.median(np.sqrt(np.mean((estimate - truth) ** 2, axis=1))),
                "median_correlation": np.median(compute_correlation(estimate, truth)),
                "coverage": score.coverage,
                "n_samples": len(score.truth),
            }
        trial, n_failed = Trial() if name == BASELINE else trials[name], n_samples - row["n_samples"]
        reason = [*trial.errors, "It returned no fractions of the scored types."][0] if n_failed else ""
        status = FAILED if n_failed else OK
        rows[name] = row | {"seconds": trial.seconds, "n_failed": n_failed, "status": status, "reason": reason}
    for name, reason in skipped.items():
        rows[name] = {"n_samples": 0, "n_failed": 0, "status": NOT_RUN, "reason": reason}
    table = pd.DataFrame(list(rows.values()), pd.Index(rows, name="method"))
    table = table.reindex(columns=[*_METRIC_COLUMNS, "n_samples", "n_failed", "status", "reason"])
    return table.iloc[np.lexsort((table["rmse"], table["n_failed"], table["status"] == NOT_RUN))]


def build_long_tables(scores: dict[str, FractionScore]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `Benchmark.by_type` and `Benchmark.estimates`."""
    by_type = [score.by_type.reset_index().assign(method=name) for name, score in scores.items()]
    estimates = [
        pd.MultiIndex.from_product([[name], *score.truth.axes], names=["method", "sample", "cell_type"])
        .to_frame(index=False)
        .assign(estimate=score.estimate.to_numpy().ravel(), truth=score.truth.to_numpy().ravel())
        for name, score in scores.items()
    ]
    return (
        _concatenate_tables(by_type, ["method", "cell_type", "rmse", "bias", "correlation", "coverage"]),
        _concatenate_tables(estimates, ["method", "sample", "cell_type", "estimate", "truth"]),
    )


def _concatenate_tables(parts: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    return pd.concat(parts, ignore_index=True)[columns] if parts else pd.DataFrame(columns=columns, dtype="str")
