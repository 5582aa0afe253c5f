import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from cellchoir.projection.classification import bootstrap_curve_areas, compute_curve_areas, predict_with_balanced_forest
from cellchoir.projection.posterior import ObservedView, compute_joint_posterior, compute_pseudo_inverse_scores
from cellchoir.views.normalisation import Normalisation, compute_log_cpm

seeds = st.integers(0, 1000)


@given(seeds)
def test_scores_are_the_gaussian_conditional_and_the_pseudo_inverse_of_the_observed_rows(seed):
    rng = np.random.default_rng(seed)
    w, y, tau = rng.normal(size=(12, 3)), rng.normal(size=(1, 12)), rng.uniform(0.5, 2, (1, 12))
    seen = rng.permutation(12) < rng.integers(1, 13)
    views = [ObservedView.from_values(np.where(seen, y, np.nan), tau, w, w)]
    (z,), (covariance,) = compute_joint_posterior(views, np.ones((1, 3)))
    gain = np.linalg.solve(w[seen] @ w[seen].T + np.diag(1 / tau[0, seen]), w[seen]).T
    np.testing.assert_allclose(z, gain @ y[0, seen], atol=1e-9)
    np.testing.assert_allclose(covariance, np.eye(3) - gain @ w[seen], atol=1e-9)
    np.testing.assert_allclose(compute_pseudo_inverse_scores(views)[0], np.linalg.pinv(w[seen]) @ y[0, seen], atol=1e-6)


def test_part_of_a_composition_has_no_level():
    rng = np.random.default_rng(0)
    w, y = rng.normal(size=(6, 2)), np.append(rng.normal(size=5), np.nan)
    z, _ = compute_joint_posterior(
        [ObservedView.from_values(np.array([y, y + 3]), np.ones((2, 6)), w, w, is_relative=True)], np.ones((2, 2))
    )
    np.testing.assert_allclose(z[0], z[1])


def test_normalisation_repeats_the_fit_and_keeps_its_scale_without_the_top_genes():
    rng = np.random.default_rng(0)
    means = np.sort(rng.lognormal(5, 1.5, 1000))
    counts = rng.poisson(means * rng.lognormal(0, 0.5, (8, 1))).astype(float)
    normalisation, sizes = Normalisation.fit(counts, follow_depth=True)
    fitted = compute_log_cpm(counts, sizes, normalisation.prior_cpm)
    np.testing.assert_allclose(normalisation.transform(counts, normalisation.estimate_library_sizes(counts)), fitted)
    counts = np.where(np.arange(1000) < 700, counts, np.nan)
    assert (
        np.abs(normalisation.transform(counts, normalisation.estimate_library_sizes(counts)) - fitted)[:, :700].max()
        < 0.03
    )
    assert np.isnan(normalisation.estimate_library_sizes(0 * counts)).all()


@given(seeds)
def test_areas_match_scikit_learn_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    truth, score, weights = np.arange(30) < 11, rng.integers(6, size=30) / 5, rng.integers(1, 4, 30)
    expected = [area(truth, score, sample_weight=weights) for area in (roc_auc_score, average_precision_score)]
    np.testing.assert_allclose(compute_curve_areas(truth, score, weights[None])[0], expected)


def test_copies_of_a_donor_do_not_narrow_the_interval():
    truth, donors = np.arange(20) < 10, np.arange(20)
    score = truth + np.random.default_rng(0).normal(size=20)
    once, often = (
        bootstrap_curve_areas(*(np.repeat(x, n) for x in (truth, score, donors)), rng=np.random.default_rng(0))
        for n in (1, 5)
    )
    np.testing.assert_allclose(once, often)


def test_the_forest_cannot_recognise_donors_out_of_bag():
    rng = np.random.default_rng(0)
    donors = np.repeat(np.arange(80), 3)
    scores = rng.normal(size=(80, 4))[donors] + rng.normal(0, 0.01, (240, 4))
    votes, _ = predict_with_balanced_forest(scores, donors % 2, donors, scores[:1], rng=rng)
    assert (votes.argmax(axis=1) == donors % 2).mean() == pytest.approx(0.5, abs=0.17)


def test_the_forest_finds_a_rare_class():
    rng = np.random.default_rng(0)
    classes = (np.arange(100) < 8) * 1
    scores = rng.normal(size=(100, 2)) + 3 * classes[:, None]
    _, new = predict_with_balanced_forest(scores, classes, np.arange(100), rng.normal(3, 1, (500, 2)), rng=rng)
    assert new.argmax(axis=1).mean() > 0.8
