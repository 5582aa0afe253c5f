from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.projection.diagnostics import _compute_misfit_limit, _fit_expected_misfit, measure_cohort_shifts
from cellchoir.projection.held_out import HeldOutFits
from cellchoir.projection.posterior import ObservedView, compute_joint_posterior


def test_a_free_level_is_one_more_factor_with_a_flat_prior():
    rng = np.random.default_rng(0)
    w, y, tau = rng.normal(1, 1, (6, 2)), np.append(rng.normal(size=5), np.nan), rng.uniform(0.5, 2, 6)
    (z,), (covariance,) = compute_joint_posterior(
        [ObservedView.from_values(y[None], tau[None], w, w, is_relative=True)], np.array([[4, 0.5]])
    )
    x = np.column_stack([w, np.ones(6)])[:5]
    expected = np.linalg.inv(x.T * tau[:5] @ x + np.diag([4, 0.5, 0]))
    np.testing.assert_allclose(covariance, expected[:2, :2])
    np.testing.assert_allclose(z, (expected @ x.T @ (tau * y)[:5])[:2])


def test_error_beyond_the_posteriors_is_recovered():
    rng, n = np.random.default_rng(0), 20_000
    # All the views give a precision of 4 + 4, and the one that is left gives 4. The second factor errs more.
    z, ones = rng.normal(size=(n, 2)), np.ones((n, 1))
    first, second = 4 * z + rng.normal(0, 2, (2, n, 2))
    held_out = HeldOutFits(
        gram=np.tile(4 * np.eye(2), (n, 1, 1, 1)),
        target=first[:, None],
        beta=np.ones((n, 2)),
        rotation=np.tile(np.eye(2), (n, 1, 1)),
        expected=(first + second) / 9 + rng.normal(0, [0, 0.5], (n, 2)),
        expected_variance=np.full((n, 2), 1 / 9),
        misfit=ones,
        n_features=ones,
        rows=np.arange(n),
    )
    np.testing.assert_allclose(held_out.compute_excess_variance(np.array([True])), [0, 0.25], atol=0.015)


def test_centring_adds_the_error_of_the_cohorts_mean(cohorts):
    few = cohorts.new[cohorts.new.obs["sample"].isin(cohorts.truth.scores.index[30:34])]
    assert cc.project(cohorts.model, few, centre=True).score_sd.median(axis=None) == pytest.approx(4**-0.5, rel=0.15)


def test_a_planted_shift_is_measured_as_a_variance_and_noise_as_none():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(6, 5000)) + np.outer([0, 0, 0, 1, 1, 1], rng.normal(0, 0.5**0.5, 5000))
    view = ObservedView.from_values(y, np.ones(y.shape), np.zeros((5000, 1)), np.zeros((5000, 1)))
    held_out, labels = SimpleNamespace(typical_misfit=[1]), pd.Series(list("aaabbb"))
    shifts = measure_cohort_shifts({"view": view}, np.zeros((6, 1)), held_out, labels, n_reference=30)
    np.testing.assert_allclose(shifts["shift"], [0, 0.5], atol=0.05)


def test_the_usual_misfit_follows_a_planted_power_of_the_cell_number():
    cells, new = pd.DataFrame({"B": [10.0, 40, 160, 640]}), pd.DataFrame({"B": [16.0, 400]})
    np.testing.assert_allclose(_fit_expected_misfit(10 / cells**0.5, cells)(new), [[2.5], [0.5]])


def test_one_good_sample_in_a_hundred_exceeds_the_limit():
    held, new = np.random.default_rng(0).lognormal(0, 0.5, (2, 20_000, 1))
    assert np.mean(new > _compute_misfit_limit(held, np.array([1000]))) == pytest.approx(0.01, abs=0.003)
