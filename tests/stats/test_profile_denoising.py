import numpy as np
import pytest
from scipy import stats

from cellchoir.stats.profile_denoising import EffectiveCounts, _fit_pattern, denoise_profiles


def test_denoising_removes_false_contrasts_and_keeps_markers():
    rng = np.random.default_rng(0)
    truth = np.tile(rng.uniform(20, 60, 1000), (3, 1))
    truth[0, :50] *= 8
    counts = rng.poisson(truth)
    means, _ = denoise_profiles(EffectiveCounts(counts, np.ones(counts.shape)), np.arange(1000))
    contrast = np.log(means[0] / means[1])
    assert contrast[50:].std() < np.log(counts[0] / counts[1])[50:].std() / 5
    assert contrast[:50].mean() == pytest.approx(np.log(8), abs=0.07)


def test_posterior_variances_match_the_squared_errors():
    rng = np.random.default_rng(0)
    truth = rng.uniform(20, 60, 2000) * rng.lognormal(0, 0.1, (3, 2000))
    means, variances = denoise_profiles(EffectiveCounts(rng.poisson(truth), np.ones(truth.shape)), np.arange(2000))
    assert np.mean(np.log(means / truth) ** 2 / variances) == pytest.approx(1, abs=0.1)


def test_a_patterns_evidence_is_its_likelihood_integrated_over_the_level():
    logs, noise, t2 = np.random.default_rng(0).uniform(0.1, 2, (3, 4, 6))
    levels = np.linspace(-10, 10, 2001)[:, None, None]
    integrals = stats.norm.pdf(logs, levels, np.sqrt(noise + t2)).prod(axis=1).sum(axis=0)
    assert np.ptp(_fit_pattern(logs, noise, t2)[0] - np.log(integrals)) < 1e-8


def test_counts_near_zero_are_not_overestimated():
    rng, truth = np.random.default_rng(0), np.full((10, 1000), 0.5)
    truth[np.arange(1000) % 10, np.arange(1000)] = 30
    means, _ = denoise_profiles(EffectiveCounts(rng.poisson(truth), np.ones(truth.shape)), np.arange(1000))
    assert means[truth < 1].mean() == pytest.approx(0.5, rel=0.2)  # Adding half a count gives 1.


def test_effective_counts_have_the_given_relative_variance():
    profiles = np.random.default_rng(0).uniform(1, 100, (2, 50))
    data = EffectiveCounts.from_profiles(profiles, 3 * profiles / 10, np.full(2, 10.0))
    np.testing.assert_allclose(data.counts / data.depths, profiles)
    np.testing.assert_allclose(1 / data.counts, 3 * profiles / 10 / profiles**2)
