from functools import partial

import h5py
import numpy as np
import pytest

from cellchoir.factor_model.blocks import TrainingData
from cellchoir.factor_model.factorisation import fit_factors
from cellchoir.factor_model.outliers import fit_without_outliers
from cellchoir.simulate.views import simulate_views
from cellchoir.stats.variance_explained import to_variance_fractions

MISSING = {
    "complete": {},
    "views": {"missing_views": 0.2},
    "scattered": {"missing_views": 0.1, "missing_values": 0.2},
    "studies": {"missing_views": 0.1, "n_studies": 2, "n_study_factors": 1},
}


def simulate_arrays(**options):
    data = simulate_views(**{"signal": 0.6} | options)
    studies = None if data.studies is None else data.studies.factorize()[0]
    return [view.to_numpy(copy=True) for view in data.views.values()], data.scores.to_numpy(), studies


def fit_arrays(views, n_factors, *, studies=None, variances=(), **options):
    return fit_factors(TrainingData(views, variances, studies), n_factors, rng=np.random.default_rng(0), **options)


def get_variance(result):
    return to_variance_fractions(result.sums_of_squares)


def correlate_scores(truth, scores):
    k = truth.shape[1]
    return np.abs(np.corrcoef(truth.T, scores[:, scores.std(axis=0) > 0].T)[:k, k:])


def assert_finite(result):
    arrays = [result.scores, result.score_sd, result.score_precision, result.elbo]
    for array in [*arrays, *(a for v in result.views for a in (v.loadings, v.loading_sd, v.noise_precision))]:
        assert np.isfinite(array).all()
    for shares in (get_variance(result)[..., -1], get_variance(result)[..., :-1]):
        assert ((shares >= 0) & (shares <= 1)).all()


@pytest.mark.parametrize("design", MISSING)
def test_fit_is_a_fixed_point_of_the_dense_updates_and_has_their_elbo(design):
    views, _, studies = simulate_arrays(n_samples=30, n_views=3, n_genes=60, active_views=1, **MISSING[design])
    if studies is not None:
        views[0][studies == 1, :10] = np.nan
    result = fit_arrays(views, 3, studies=studies, tol=1e-5, max_iter=300)
    study = np.zeros(30, dtype=int) if studies is None else studies

    z, v, beta = result.scores, result.score_sd**2, result.score_precision[study]
    elbo = (1 + np.log(beta * v) - beta * (z**2 + v)).sum() / 2
    z_gradient, z_precision = -beta * z, beta.copy()
    for m, view in enumerate(views):
        seen, y = ~np.isnan(view), np.nan_to_num(view - result.views[m].centres[study])
        w, s, tau = (
            result.views[m].loadings,
            result.views[m].loading_sd ** 2,
            result.views[m].noise_precision[study] * seen,
        )
        alpha = 1 / (w**2 + s).mean(axis=0)
        residual = y - z @ w.T
        expected = residual**2 + z**2 @ s.T + v @ (w**2 + s).T + 1e-4 * y**2
        unit = np.mean(y[seen] ** 2)
        elbo += (np.log(tau[seen] * unit / (2 * np.pi)) - (tau * expected)[seen]).sum() / 2
        elbo += np.log(alpha * s).sum() / 2
        z_gradient += (tau * residual) @ w - z * (tau @ s)
        z_precision += tau @ (w**2 + s)
        w_gradient = ((tau * residual).T @ z - w * (tau.T @ v)) - alpha * w
        np.testing.assert_allclose(w_gradient * s, 0, atol=2e-3)
        np.testing.assert_allclose(1 / s, alpha + tau.T @ (z**2 + v), rtol=5e-3)
        for g in np.unique(study):
            rows = study == g
            np.testing.assert_allclose((tau * expected)[rows].sum(axis=0), seen[rows].sum(axis=0), rtol=1e-3)
            parts = [z[:, [k]] @ w[:, [k]].T for k in range(3)] + [z @ w.T]
            shares = [1 - ((y - part) ** 2 * seen)[rows].sum() / (y[rows] ** 2).sum() for part in parts]
            found = [*get_variance(result)[..., :-1][g, m], get_variance(result)[..., -1][g, m]]
            np.testing.assert_allclose(found, np.clip(shares, 0, 1), atol=1e-5)
    np.testing.assert_allclose(z_gradient * v, 0, atol=2e-3)
    np.testing.assert_allclose(1 / v, z_precision, rtol=5e-3)
    assert result.elbo[-1] == pytest.approx(elbo, abs=0.05)


@pytest.mark.parametrize("design", MISSING)
@pytest.mark.parametrize("n_factors", [2, 7])
def test_elbo_never_falls_by_more_than_round_off(design, n_factors):
    views, _, studies = simulate_arrays(n_genes=[100, 100, 100, 7], **MISSING[design])
    elbo = fit_arrays(views, n_factors, studies=studies, tol=1e-4, max_iter=80).elbo
    assert np.diff(elbo).min() > -1e-6 * abs(elbo[-1])


@pytest.mark.parametrize("design", MISSING)
def test_planted_factors_come_back_one_by_one(design):
    views, truth, studies = simulate_arrays(n_samples=80, n_views=6, n_factors=5, **MISSING[design])
    result = fit_arrays(views, 5, studies=studies)
    assert result.converged
    assert correlate_scores(truth, result.scores).max(axis=1).min() > 0.95


def test_many_samples_give_the_same_fit_from_any_seed():
    views, truth, _ = simulate_arrays(n_samples=320, n_genes=100, missing_views=0.1)
    first, second = (fit_factors(TrainingData(views), 3, rng=np.random.default_rng(seed)) for seed in (0, 1))
    assert correlate_scores(truth, first.scores).max(axis=1).min() > 0.95
    np.testing.assert_allclose(first.scores, second.scores, atol=0.02)
    np.testing.assert_array_equal(first.scores, fit_arrays(views, 3).scores)


def test_shared_and_study_specific_factors_are_told_apart():
    views, truth, studies = simulate_arrays(n_samples=80, n_factors=4, n_studies=2, n_study_factors=2)
    views[0][studies == 0, :100] = np.nan
    result = fit_arrays(views, 4, studies=studies)
    match = correlate_scores(truth, result.scores).argmax(axis=1)
    variance = get_variance(result)[..., :-1].sum(axis=1)[:, match]
    np.testing.assert_array_equal(variance > 0.05 * variance.max(axis=0), [[1, 1, 1, 0], [1, 1, 0, 1]])
    assert result.score_precision[1, match[2]] > 20 * result.score_precision[0, match[2]]
    assert np.isnan(result.views[0].centres[0, :100]).all()
    assert not result.views[0].noise_precision[0, :100].any()


def test_posterior_standard_deviations_match_the_errors():
    data = simulate_views(n_samples=200, n_views=2, n_genes=100, n_factors=1, active_views=1, missing_views=0.2)
    result = fit_arrays([view.to_numpy() for view in data.views.values()], 1)
    z, w = data.scores.to_numpy(), data.loadings.to_numpy()
    z = z - z.mean()
    scale = np.sign(np.vdot(z, result.scores)) * z.std()
    assert np.std((result.scores - z / scale) / result.score_sd) == pytest.approx(1, abs=0.15)
    assert np.std(
        (result.loadings - w * scale) / np.vstack([view.loading_sd for view in result.views])
    ) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("design", MISSING)
def test_order_and_units_do_not_matter_and_inputs_are_unchanged(design):
    views, _, studies = simulate_arrays(**MISSING[design])
    copies = [view.copy() for view in views]
    result = fit_arrays(views, 3, studies=studies)
    np.testing.assert_array_equal(views, copies)

    rng = np.random.default_rng(0)
    samples, genes, units = rng.permutation(40), rng.permutation(300), [1e-30, 1, 50, 1e30]
    changed = [(view[samples][:, genes] + 1000) * unit for view, unit in zip(views, units, strict=True)]
    other = fit_arrays(changed[::-1], 3, studies=None if studies is None else studies[samples])
    np.testing.assert_allclose(other.scores, result.scores[samples], atol=5e-3)
    np.testing.assert_allclose(other.views[0].loadings / 1e30, result.views[3].loadings[genes], atol=5e-3)
    np.testing.assert_allclose(get_variance(other)[..., :-1][:, ::-1], get_variance(result)[..., :-1], atol=1e-3)


def test_factors_are_sorted_and_their_extreme_features_go_up():
    views, _, _ = simulate_arrays(n_factors=5)
    result = fit_arrays(views, 5)
    assert (np.diff(get_variance(result)[..., :-1].sum(axis=(0, 1))) <= 0).all()
    scaled = [
        w / np.sqrt(view.var(axis=0).mean()) for w, view in zip((v.loadings for v in result.views), views, strict=True)
    ]
    assert ((np.vstack(scaled) ** 3).sum(axis=0) > 0).all()


def test_factors_of_pure_noise_explain_next_to_nothing():
    views, _, _ = simulate_arrays(n_samples=100, n_genes=200, n_factors=0)
    assert get_variance(fit_arrays(views, 5))[..., :-1].mean(axis=1).max() < 0.005


def test_surplus_factors_shrink_and_in_the_end_vanish():
    views, _, _ = simulate_arrays(n_samples=100, n_genes=200, n_factors=2)
    assert get_variance(fit_arrays(views, 5))[..., :-1][..., 2:].mean(axis=1).max() < 0.005
    result = fit_arrays(views, 5, tol=1e-4)
    assert_finite(result)
    assert not result.scores[:, 2:].any()
    assert (result.score_sd[:, 2:] == 1).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_small_view_keeps_its_own_factor_although_large_views_have_more_to_give(seed):
    views, _, _ = simulate_arrays(n_genes=1000, n_factors=6, seed=seed)
    rng = np.random.default_rng(seed + 100)
    own, noise = rng.normal(size=(40, 1)), rng.normal(size=(40, 7))
    result = fit_arrays([*views, noise + 1.5 * own * rng.choice([-1, 1], size=7)], 5)
    assert correlate_scores(own, result.scores).max() > 0.85
    assert np.diff(result.elbo).min() > -1e-6 * abs(result.elbo[-1])

    without, with_noise = fit_arrays(views, 6), fit_arrays([*views, noise], 6)
    assert correlate_scores(without.scores, with_noise.scores).max(axis=1).min() > 0.99
    assert get_variance(with_noise)[..., -1][0, -1] < 0.1


def test_a_small_view_that_follows_a_shared_factor_takes_none_for_itself():
    views, truth, _ = simulate_arrays(missing_views=0.2)
    follower = 5 * truth[:, [0]] + np.random.default_rng(0).normal(size=(40, 7))
    assert correlate_scores(truth, fit_arrays([*views, follower], 3).scores).max(axis=1).min() > 0.9


def test_constant_and_unmeasured_features_change_nothing():
    views, _, _ = simulate_arrays()
    padded = [np.column_stack([views[0], np.full((40, 2), [0.1, np.nan])]), *views[1:], np.zeros((40, 3))]
    result = fit_arrays(padded, 3)
    assert_finite(result)
    np.testing.assert_allclose(result.scores, fit_arrays(views, 3).scores, atol=1e-3)
    np.testing.assert_allclose(result.views[0].centres[0, -2:], [0.1, np.nan])
    assert not result.views[0].loadings[-2:].any()


def test_no_factors_gives_the_means_and_variances():
    views, _, _ = simulate_arrays(missing_values=0.1)
    result = fit_arrays(views, 0)
    assert (result.scores.shape, result.views[0].loadings.shape) == ((40, 0), (300, 0))
    assert result.converged
    np.testing.assert_allclose(result.views[0].centres[0], np.nanmean(views[0], axis=0))
    np.testing.assert_allclose(1 / result.views[0].noise_precision[0], np.nanvar(views[0], axis=0), rtol=1e-3)


@pytest.mark.parametrize("n_factors", [3, 6])
def test_noise_free_data_are_explained(n_factors):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(30, 3))
    result = fit_arrays([z @ rng.normal(size=(3, 80)) for _ in range(2)], n_factors)
    assert_finite(result)
    assert result.converged
    assert get_variance(result)[..., -1].min() > 0.999
    assert not result.scores[:, 3:].any()


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"variances": 0.1}])
def test_degenerate_data_give_finite_results(awkward, options):
    views, studies = awkward
    if "variances" in options:
        options = {"variances": [np.full(view.shape, 0.1) for view in views]}
    for n_factors in (0, 2, len(views[0]) - 1, len(views[0]) + 2):
        result = fit_arrays(views, n_factors, studies=studies, max_iter=20, **options)
        assert_finite(result)
        assert result.scores.shape == (len(views[0]), n_factors)


def test_running_out_of_sweeps_is_reported():
    result = fit_arrays(simulate_arrays()[0], 3, max_iter=2)
    assert (len(result.elbo), result.converged) == (2, False)


def test_the_published_heart_model_is_recovered(public_data):
    with h5py.File(public_data / "atlas" / "foreign_files" / "mofacellular_testmodel.hdf5") as model:
        views = [view["single_group"][()] for view in model["data"].values()]
        published = model["expectations/Z/single_group"][:3].T
    result = fit_arrays(views, 5)
    assert result.converged
    assert (correlate_scores(published, result.scores).diagonal() > 0.98).all()


def test_factors_are_sorted_as_mofa2_sorts_them():
    rng, studies = np.random.default_rng(0), np.arange(80) // 65
    scores = rng.normal(size=(80, 2)) * np.where(studies[:, None] == [0, 1], [1, 2], 0)
    views = list(scores @ rng.normal(0, 0.6, (2, 2, 200)) + rng.normal(size=(2, 80, 200)))
    result = fit_arrays(views, 2, studies=studies)
    # The small study's factor leads in the sum over studies, although it explains less of the pooled variance.
    assert correlate_scores(scores, result.scores).argmax(axis=1).tolist() == [1, 0]
    assert np.diff(to_variance_fractions(result.sums_of_squares.sum(axis=0))[:, :2].sum(axis=0)) > 0


def simulate_weighted_arrays(design):
    """Add noise of a known variance, which differs a thousandfold between profiles."""
    views, truth, studies = simulate_arrays(n_samples=30, n_views=3, n_genes=150, active_views=1, **MISSING[design])
    rng = np.random.default_rng(1)
    variances = [10 ** rng.uniform(-1.5, 1.5, (30, 1)) * rng.lognormal(0, 0.5, view.shape) for view in views]
    views = [rng.normal(view, np.sqrt(variance)) for view, variance in zip(views, variances, strict=True)]
    if studies is not None:
        views[0][studies == 1, :10] = np.nan
    return views, variances, truth, studies


@pytest.mark.parametrize("design", MISSING)
def test_weighted_fit_is_a_stationary_point_of_the_dense_bound(design):
    views, variances, _, studies = simulate_weighted_arrays(design)
    result = fit_arrays(views, 3, studies=studies, variances=variances, tol=1e-4, max_iter=150)
    assert np.diff(result.elbo).min() > -1e-6 * abs(result.elbo[-1])
    study, z, v = np.zeros(30, dtype=int) if studies is None else studies, result.scores, result.score_sd**2
    z_gradient = -result.score_precision[study] * z
    for values, sampling, view in zip(views, variances, result.views, strict=True):
        w, s, variance = (
            view.loadings,
            view.loading_sd**2,
            view.residual_variance[study] / view.profile_weights[:, None],
        )
        precision = np.nan_to_num(1 / (sampling + variance)) * ~np.isnan(values)
        residual = np.nan_to_num(values - view.centres[study] - z @ w.T)
        z_gradient += (precision * residual) @ w - z * (precision @ s)
        scales = np.ones((len(w), 1))
        for _ in range(100):  # The precisions of Student's t prior.
            alpha = 1 / (scales * (w**2 + s)).mean(axis=0).clip(1e-12)
            scales = 5 / (4 + alpha * (w**2 + s))
        w_gradient = (precision * residual).T @ z - w * (precision.T @ v + alpha * scales)
        np.testing.assert_allclose(w_gradient * s, 0, atol=0.02)
        offset_variance = 1 / np.array([precision[study == g].sum(axis=0) for g in study]).clip(1e-9)
        expected = residual**2 + z**2 @ s.T + v @ (w**2 + s).T + offset_variance
        slope = np.nansum(variance * precision * (precision * expected - 1), axis=1) + 10 * (view.profile_weights - 1)
        assert np.nanmax(np.abs(slope)) < 5  # Of terms that sum to as much as 150.
    np.testing.assert_allclose(z_gradient * v, 0, atol=2e-3)


def test_weights_lower_the_error_and_an_outlier_takes_no_factor():
    views, variances, truth, _ = simulate_weighted_arrays("complete")
    for view in views:
        view[0] += np.random.default_rng(2).normal(0, 12, view.shape[1])
    weighted, unweighted = fit_arrays(views, 3, variances=variances), fit_arrays(views, 3)
    errors = [
        np.linalg.lstsq(np.column_stack([np.ones(29), r.scores[1:]]), truth[1:])[1].sum()
        for r in (weighted, unweighted)
    ]
    assert errors[0] < errors[1] / 3
    assert all(view.profile_weights[0] < 0.05 for view in weighted.views)
    assert (weighted.score_sd[0] > weighted.score_sd[1:].max(axis=0)).all()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_sparse_loadings_separate_factors_of_the_same_views(is_weighted):
    rng = np.random.default_rng(0)
    scores, loadings = rng.normal(size=(50, 3)), rng.normal(size=(3, 600)) * (rng.random((3, 600)) < 0.1)
    views = np.hsplit(scores @ loadings + rng.normal(size=(50, 600)), 2)
    variances = [np.full((50, 300), 0.3)] * 2 if is_weighted else ()
    sparse, dense = (fit_arrays(views, 3, variances=variances, sparse=flag) for flag in (True, False))
    assert np.diff(sparse.elbo).min() > -1e-6 * abs(sparse.elbo[-1])
    assert sparse.elbo[-1] > dense.elbo[-1]
    assert correlate_scores(scores, sparse.scores).max(axis=1).min() > 0.98
    is_null = ~loadings.any(axis=0)
    assert np.abs(sparse.loadings[is_null]).mean() < np.abs(fit_arrays(views, 3).loadings[is_null]).mean() / 4


def test_student_loadings_separate_sparse_programs_of_equal_strength():
    rng = np.random.default_rng(0)
    scores, loadings = rng.normal(size=(50, 4)), rng.normal(size=(4, 1000)) * (rng.random((4, 1000)) < 0.08)
    views = np.hsplit(scores @ loadings + rng.normal(size=(50, 1000)), 2)
    weighted, gaussian = fit_arrays(views, 4, variances=[np.full((50, 500), 0.3)] * 2), fit_arrays(views, 4)
    assert correlate_scores(scores, gaussian.scores).max(axis=1).min() < 0.9
    assert correlate_scores(scores, weighted.scores).max(axis=1).min() > 0.97


def test_an_outlier_takes_only_a_surplus_factor_and_keeps_its_scores():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(24, 2))
    values = scores @ rng.normal(size=(2, 900)) + rng.normal(size=(24, 900))
    values[0] += rng.normal(0, 8, 900) * (rng.random(900) < 0.1)
    views = np.hsplit(values, 3)
    data = TrainingData(views, [np.full((24, 300), 0.1)] * 3)
    fit_data = partial(fit_factors, n_factors=3, rng=rng)
    (robust, weighted), (plain, surplus) = (fit_without_outliers(data, fit_data, lambda n=n: n) for n in (3, 2))
    assert (robust.outliers, plain.outliers, weighted.converged) == ([0], (), True)
    assert robust.select_rows(np.array([5, 0, 2])).outliers == [1]
    shares = [(fit.scores[0] ** 2 / (fit.scores**2).sum(axis=0).clip(1e-9)).max() for fit in (weighted, surplus)]
    assert shares[0] < 0.5 < shares[1]
    design = np.column_stack([weighted.scores, np.ones(24)])
    assert np.abs(design[0] @ np.linalg.lstsq(design[1:], scores[1:])[0] - scores[0]).max() < 0.3
    assert all(view.profile_weights.argmin() == 0 for view in weighted.views)


def test_profile_weights_converge_when_they_differ_widely():
    views, variances, _, _ = simulate_weighted_arrays("complete")
    rng = np.random.default_rng(3)
    for view, variance in zip(views, variances, strict=True):
        variance[0] *= rng.lognormal(2, 2, view.shape[1])
        view[0] += rng.normal(0, 6, view.shape[1]) * np.sqrt(variance[0])
    last, previous = (fit_arrays(views, 3, variances=variances, tol=0, max_iter=count) for count in (40, 39))
    for one, other in zip(last.views, previous.views, strict=True):
        np.testing.assert_allclose(one.profile_weights, other.profile_weights, rtol=0.01)
        np.testing.assert_allclose(one.residual_variance, other.residual_variance, rtol=0.02)


@pytest.mark.parametrize("study_count", [1, 2])
def test_a_study_or_a_view_of_only_outliers_gives_finite_results(study_count):
    views, variances, _, _ = simulate_weighted_arrays("complete")
    views[0][2:] = np.nan
    studies = (np.arange(30) < 2) * (study_count - 1)
    assert_finite(fit_factors(TrainingData(views, variances, studies, [0, 1]), 2, rng=np.random.default_rng(0)))
