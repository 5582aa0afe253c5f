"""Cox proportional hazards regression, with Efron's handling of ties, for many predictors in turn."""

from typing import NamedTuple

import numpy as np

from cellchoir.stats.linear_model import TermTest

_MAX_ITERATIONS, _TOLERANCE = 40, 1e-10
_MAX_BATCH_ELEMENTS = 4_000_000


class Survival(NamedTuple):
    """Right-censored times (n,), whether each ended in an event, and the codes of the strata."""

    time: np.ndarray
    event: np.ndarray
    strata: np.ndarray

    def build_risk_sets(self) -> np.ndarray:
        """Return each row's weight in the risk set of each event, (event_count, n).

        The l-th of d tied events (from 0) counts the tied rows with the weight 1 - l / d.
        """
        time, is_same_stratum = self.time[self.event, None], self.strata[self.event, None] == self.strata
        is_tied = is_same_stratum & (self.time == time) & self.event
        fractions = np.tril(is_tied[:, self.event], -1).sum(axis=1) / is_tied.sum(axis=1)
        return np.asarray((is_same_stratum & (self.time >= time)) - fractions[:, None] * is_tied)

    def compute_log_rank_scores(self) -> np.ndarray:
        """Return the martingale residuals (n,) of the model without predictors; they are high for early events."""
        risk_sets = self.build_risk_sets()
        return np.asarray(self.event - (1 / risk_sets.sum(axis=1)) @ risk_sets)


def run_cox_test(predictors: np.ndarray, adjusters: np.ndarray, survival: Survival) -> TermTest:
    """Estimate the log hazard ratio of each column of (n, k) beside `adjusters` (n, p), with its Wald test.

    The Wald statistic is normal, which `TermTest` expresses by a very large `df`.
    """
    scales = predictors.std(axis=0)
    is_varying = scales > 1e-12 * np.abs(predictors).max(axis=0)
    scales = np.where(is_varying, scales, 1)
    standardized = ((predictors - predictors.mean(axis=0)) / scales * is_varying).T
    basis = np.linalg.qr(adjusters - adjusters.mean(axis=0)).Q * len(adjusters) ** 0.5
    risk_sets = survival.build_risk_sets()
    batch_count = min(1 + predictors.size * (basis.shape[1] + 1) // _MAX_BATCH_ELEMENTS, len(standardized))
    results = []
    for batch in np.array_split(standardized, batch_count):
        x = np.concatenate([np.broadcast_to(basis, (len(batch), *basis.shape)), batch[..., None]], axis=2)
        results.append(_maximize_partial_likelihood(x, risk_sets, survival.event))
    estimates, errors = np.hstack(results) / scales
    df = np.full(len(scales), 1e9)
    return TermTest(estimates[None], errors[None], df[None], (estimates / errors) ** 2, np.ones(len(df)), df)


def _maximize_partial_likelihood(x: np.ndarray, risk_sets: np.ndarray, event: np.ndarray) -> np.ndarray:
    """Run Newton's method with step halving on designs (k, n, p); return the last coefficient and its error (2, k)."""
    accepted, step = np.zeros((2, len(x), x.shape[2]))
    best = np.full(len(x), -np.inf)
    for _ in range(_MAX_ITERATIONS):
        coefficients = accepted + step
        linear = np.matvec(x, coefficients)
        linear -= linear.max(axis=1, keepdims=True)
        hazards = np.exp(np.maximum(linear, -300))
        totals = hazards @ risk_sets.T
        likelihood = linear[:, event].sum(axis=1) - np.log(totals).sum(axis=1)
        expected = hazards * ((1 / totals) @ risk_sets)
        means = np.tensordot(hazards[..., None] * x, risk_sets, (1, 1)) / totals[:, None]
        information = (x.mT * expected[:, None]) @ x - means @ means.mT
        covariance = np.linalg.inv(information + 1e-10 * np.eye(x.shape[2]))
        is_worse = likelihood < best - _TOLERANCE
        gradient = np.vecmat(event - expected, x)
        accepted = np.where(is_worse[:, None], accepted, coefficients)
        step = np.where(is_worse[:, None], step / 2, np.matvec(covariance, gradient))
        best = np.maximum(best, likelihood)
        if not is_worse.any() and np.vecdot(step, gradient).max() < _TOLERANCE:
            break
    return np.stack([coefficients[:, -1], np.sqrt(np.abs(covariance[:, -1, -1]))])
