import h5py
import numpy as np
import pytest

from cellchoir.factor_model.blocks import TrainingData
from cellchoir.factor_model.initialization import compute_noise_bound
from cellchoir.factor_model.rank_selection import _compute_stable_probability, select_rank
from cellchoir.simulate.views import simulate_views


def select_from_arrays(views, studies=None, **options):
    return select_rank(TrainingData(views, studies=studies), rng=np.random.default_rng(0), **options)


def simulate_gaussian(**options):
    defaults = {"n_views": 5, "signal": 0.6, "active_views": 0.4, "missing_views": 0.15, "sample_noise_spread": 0.2}
    return [view.to_numpy(copy=True) for view in simulate_views(**defaults | options).views.values()]


def simulate_log_cpm(n_samples, n_factors, dispersion, seed):
    """Log1p CPM of the most variable genes, from profiles whose depths differ a hundredfold."""
    rng = np.random.default_rng(seed)
    scores, size = rng.normal(size=(n_samples, n_factors)), rng.lognormal(12, 0.5, size=(n_samples, 1))
    views = []
    for _ in range(3):
        shares = rng.lognormal(0, 1.5, size=2000)
        effects = rng.normal(0, 0.4, size=(n_factors, 2000)) * (rng.random((n_factors, 2000)) < 0.3)
        mean = size * rng.lognormal(0, 0.8, size=size.shape) * shares / shares.sum() * np.exp(scores @ effects)
        counts = rng.poisson(mean * rng.gamma(1 / dispersion, dispersion, size=mean.shape))
        counts = counts[:, np.median(counts, axis=0) >= 10]
        log_cpm = np.log1p(1e6 * counts / counts.sum(axis=1, keepdims=True))
        views.append(log_cpm[:, np.argsort(-log_cpm.var(axis=0))[:400]])
    return views


@pytest.mark.parametrize("n_samples", [27, 60, 120])
@pytest.mark.parametrize("n_factors", [2, 5, 9])
def test_planted_factors_are_counted(n_samples, n_factors):
    assert select_from_arrays(simulate_gaussian(n_samples=n_samples, n_factors=n_factors)).n_factors == n_factors


@pytest.mark.parametrize("n_samples", [6, 10, 16, 27, 120])
@pytest.mark.parametrize("seed", range(2))
def test_noise_holds_no_factor(n_samples, seed):
    views = simulate_gaussian(
        n_samples=n_samples, n_factors=0, n_genes=[500, 300, 60, 20, 7], sample_noise_spread=0.4, seed=seed
    )
    assert select_from_arrays(views).n_factors == 0


@pytest.mark.parametrize("n_samples", [8, 16, 60])
@pytest.mark.parametrize("dispersion", [1e-6, 0.1])
def test_depth_is_not_a_factor(n_samples, dispersion):
    assert select_from_arrays(simulate_log_cpm(n_samples, 0, dispersion, seed=0)).n_factors == 0


def test_programs_are_counted_in_pseudobulk_of_uneven_depth():
    assert select_from_arrays(simulate_log_cpm(40, 3, 0.05, seed=0)).n_factors == 3


@pytest.mark.parametrize("n_samples", [6, 8, 16])
def test_a_strong_response_is_kept_with_few_samples(n_samples):
    rng = np.random.default_rng(0)
    treated = np.arange(n_samples)[:, None] % 2
    views = [rng.normal(size=(n_samples, 300)) + 3 * treated * rng.normal(size=300) for _ in range(3)]
    assert select_from_arrays(views).n_factors == 1


def test_programs_of_a_few_strong_genes_are_counted():
    rng = np.random.default_rng(0)
    scores, loadings = rng.normal(size=(40, 3)), 3 * rng.normal(size=(2, 3, 1000)) * (rng.random((2, 3, 1000)) < 0.02)
    assert select_from_arrays(list(scores @ loadings + rng.normal(size=(2, 40, 1000)))).n_factors == 3


def test_one_outlying_sample_is_not_a_factor():
    views = simulate_gaussian(n_factors=2)
    for view in views:
        view[0] += 10 * np.random.default_rng(1).normal(size=view.shape[1])
    data = TrainingData(views, [np.full(view.shape, 0.1) for view in views])
    assert select_rank(data, rng=np.random.default_rng(0)).n_factors == 2


def test_scattered_gaps_add_no_factor():
    assert select_from_arrays(simulate_gaussian(n_factors=3, missing_values=0.2)).n_factors == 3


def test_study_specific_factors_count_and_study_means_do_not():
    views, studies = simulate_gaussian(n_samples=60, n_factors=4, n_studies=2, n_study_factors=2), np.arange(60) // 30
    views[0][:30, :100] = np.nan
    assert select_from_arrays(views, studies=studies).n_factors == 4


@pytest.mark.parametrize("n_samples", [27, 100])
@pytest.mark.parametrize("effect", [0, 1.5])
def test_a_composition_view_adds_a_factor_only_if_it_has_one(n_samples, effect):
    rng = np.random.default_rng(1)
    logs = rng.normal(size=(n_samples, 7)) + effect * rng.normal(size=(n_samples, 1)) * (-1) ** np.arange(7)
    choice = select_from_arrays(
        [*simulate_gaussian(n_samples=n_samples, n_factors=3), logs - logs.mean(axis=1, keepdims=True)]
    )
    assert choice.n_factors == 3 + (effect > 0)


def test_evidence_explains_the_choice_and_ignores_order_and_units():
    views = simulate_gaussian(n_factors=3)
    copies = [view.copy() for view in views]
    choice = select_from_arrays(views)
    np.testing.assert_array_equal(views, copies)
    evidence = choice.evidence
    assert len({len(column) for column in evidence.values()}) == 1
    np.testing.assert_array_equal(evidence["kept"], evidence["strength"] > evidence["threshold"])
    np.testing.assert_array_equal(evidence["kept"], evidence["candidate"] <= choice.n_factors)
    other = select_from_arrays([100 * view[::-1, ::-1] + 7 for view in views[::-1]])
    np.testing.assert_allclose(other.evidence["strength"][:3], evidence["strength"][:3], rtol=0.01)


def test_more_than_twenty_factors_are_counted():
    assert select_from_arrays(simulate_gaussian(n_samples=80, n_factors=22, n_views=8, signal=1)).n_factors == 22


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stretch", [0, 0.3])
def test_a_platform_that_stretches_genes_adds_no_factor(stretch, seed):
    rng = np.random.default_rng(seed)
    scores, loadings = rng.normal(size=(2, 30, 4)), rng.normal(size=(3, 1, 4, 300))
    scores[0, :, 3] = scores[1, :, 2] = 0
    views = scores @ loadings * rng.lognormal(0, stretch, (2, 1, 300)) + rng.normal(size=(3, 2, 30, 300))
    assert select_from_arrays(list(views.reshape(3, 60, 300)), studies=np.arange(60) // 30).n_factors == 4


def test_awkward_data_give_finite_evidence(awkward):
    views, studies = awkward
    choice = select_from_arrays(views, studies=studies)
    assert choice.n_factors <= 3
    assert all(np.isfinite(column).all() for column in choice.evidence.values())


def test_the_published_heart_views_hold_a_few_factors(public_data):
    with h5py.File(public_data / "atlas" / "foreign_files" / "mofacellular_testmodel.hdf5") as model:
        views = [view["single_group"][()] for view in model["data"].values()]
    assert 1 <= select_from_arrays(views).n_factors <= 8


@pytest.mark.parametrize("n_factors", [2, 5, 9])
def test_clean_views_with_sparse_loadings_add_no_factor(n_factors):
    rng = np.random.default_rng(60 + n_factors)
    loadings = rng.normal(size=(4, n_factors, 200)) * (rng.random((4, n_factors, 200)) < 0.3)
    views = rng.normal(size=(60, n_factors)) @ loadings + 0.1 * rng.normal(size=(4, 60, 200))
    assert select_from_arrays(list(views)).n_factors == n_factors


def test_independent_noise_exceeds_the_bound_about_once_in_a_thousand():
    noise = np.random.default_rng(0).normal(size=(20_000, 6, 50))
    largest = np.linalg.eigvalsh(noise @ noise.mT)[:, -1] / 50
    assert 2 <= np.sum(largest > compute_noise_bound(6, 50)) <= 60


def test_what_only_one_donors_samples_share_is_no_factor():
    rng, donors = np.random.default_rng(0), np.arange(36) // 3
    scores = rng.normal(size=(36, 2))
    views = scores @ rng.normal(0, 0.7, (3, 2, 300)) + rng.normal(size=(3, 12, 300))[:, donors]
    views = list(views + rng.normal(size=views.shape))
    assert select_from_arrays(views, donors=donors).n_factors == 2
    assert select_from_arrays(views).n_factors > 2


def test_the_probability_of_enough_stable_factors_matches_draws_from_the_posterior():
    found_counts = np.array([10, 9, 8, 7, 3])
    rates = np.random.default_rng(0).beta(1.5 + found_counts, 0.5 + 10 - found_counts, (100_000, 5))
    expected = ((rates >= 0.75).sum(axis=1) >= 4).mean()
    assert _compute_stable_probability(found_counts, 10) == pytest.approx(expected, abs=0.01)


def test_components_that_halves_of_the_donors_do_not_reproduce_are_listed_but_not_kept():
    rng = np.random.default_rng(0)
    # Two programs, and components of decreasing strength, each of which only three samples have.
    rare = np.kron(np.eye(13), np.ones((3, 1))) * 2.5 * 0.75 ** np.arange(13)
    views = np.hstack([rng.normal(size=(39, 2)), rare]) @ rng.normal(size=(3, 15, 400))
    choice = select_from_arrays(list(views + rng.normal(size=views.shape)))
    assert 2 <= choice.n_factors < (choice.evidence["strength"] > choice.evidence["threshold"]).sum()
