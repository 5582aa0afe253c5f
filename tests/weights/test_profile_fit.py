import numpy as np
import pytest
from scipy import stats

from cellchoir.io.single_cell.atlas import open_atlas
from cellchoir.simulate import simulate_mixtures
from cellchoir.weights import profile_fit
from cellchoir.weights.calibration import CalibrationOptions, read_calibration
from cellchoir.weights.intervals import compute_intervals, normalize_weights
from cellchoir.weights.profile_fit import fit_profiles


def calibrate(seed, **options):
    data = simulate_mixtures(equal_depth=True, seed=seed, **options)
    with open_atlas(data.reference) as cells:
        calibration = read_calibration(
            cells, data.bulk, data.cell_fractions, CalibrationOptions(cell_type="cell_type"), np.random.default_rng(0)
        )
    return data, calibration


def fit(seed, **options):
    data, calibration = calibrate(seed, **options)
    fractions = calibration.mixtures.fractions
    truth = normalize_weights(data.content[calibration.fractions.columns].to_numpy(), fractions.mean(axis=0))
    return fit_profiles(calibration.counts, calibration.mixtures), truth, fractions


def test_shallow_cells_and_weak_markers_leave_no_bias():
    # The small type has 4% of the RNA. A fit that takes the noisy profiles as exact overweighs it about fourfold.
    errors = []
    for seed in range(12):
        found, truth, _ = fit(seed, content=[6, 1], fractions=[[0.8, 0.2]] * 2, marker_fold=4, depth=500, n_genes=1000)
        errors.append(np.diff(np.log(found.weights / truth))[0])
    assert abs(np.mean(errors)) < np.log(1.2)


def test_many_types():
    found, truth, _ = fit(0, content=list(np.geomspace(1, 6, 12)), n_samples=4, n_cells=60, n_genes=1000)
    assert np.ptp(np.log(found.weights / truth)) < np.log(1.3)


@pytest.mark.parametrize("noise", [{"platform_spread": 0.4}, {"content_spread": 0.25}], ids=["genes", "bulks"])
def test_intervals_cover_the_truth(noise):
    covered = []
    for seed in range(25):
        found, truth, fractions = fit(seed, n_samples=4, n_genes=400, n_cells=40, **noise)
        lower, upper = compute_intervals(found.weights, found.uncertainty._replace(systematic=0), fractions)
        covered.append((lower < truth) & (truth < upper))
    # 100 intervals, correlated within a run: the standard error of their coverage is about 0.04.
    assert 0.78 <= np.mean(covered) <= 0.99


def test_the_variance_between_bulks_is_the_squared_standard_error_of_their_mean():
    _, data = calibrate(0, fractions=[[0.25] * 4] * 8, n_genes=400, content_spread=0.1)
    found = fit_profiles(data.counts, data.mixtures)
    expected = stats.sem(np.log(normalize_weights(found.sample_weights, data.mixtures.fractions))) ** 2
    np.testing.assert_allclose(found.uncertainty.between, expected, rtol=0.3)


def test_intervals_cover_a_platform_effect_that_a_types_markers_share():
    covered = []
    for seed in range(15):
        data, calibration = calibrate(seed, n_samples=2, n_genes=400, n_cells=40, platform_spread=0.4)
        counts, mixtures = calibration.counts, calibration.mixtures
        profiles = counts.add_pseudocounts()[0]
        effects = np.exp(np.random.default_rng(seed).normal(0, 0.4, 4) @ (profiles / profiles.sum(axis=0)))
        found = fit_profiles(counts, mixtures._replace(cpm=mixtures.cpm * effects))
        truth = normalize_weights(data.content[calibration.fractions.columns].to_numpy(), mixtures.fractions.mean(0))
        uncertainties = found.uncertainty, found.uncertainty._replace(systematic=0)
        limits = [compute_intervals(found.weights, uncertainty, mixtures.fractions) for uncertainty in uncertainties]
        covered.append([np.mean((lower < truth) & (truth < upper)) for lower, upper in limits])
    with_platform, without_platform = np.mean(covered, axis=0)
    assert without_platform < 0.6
    assert with_platform > 0.75


def test_averaging_a_large_cohort_in_sets_gives_the_same_weights(monkeypatch):
    _, data = calibrate(0, n_samples=24, n_genes=400, platform_spread=0.2)
    mixtures = data.mixtures._replace(cpm=data.mixtures.cpm * np.geomspace(0.3, 3, 24)[:, None])
    expected = fit_profiles(data.counts, data.mixtures).weights
    monkeypatch.setattr(profile_fit, "_MAX_STACKED_SAMPLES", 6)
    np.testing.assert_allclose(fit_profiles(data.counts, mixtures).weights, expected, rtol=0.05)
