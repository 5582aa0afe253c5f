import numpy as np
import pandas as pd
import pytest

from cellchoir.deconvolution.diagnostics import assess_samples
from cellchoir.deconvolution.normalization import normalize_bulk
from cellchoir.deconvolution.profiles import TypeProfiles
from cellchoir.design.composition import compute_centred_log_ratios


@pytest.mark.parametrize("foreign", [0, 0.2])
def test_scatter_between_platforms_is_not_taken_for_foreign_rna(foreign):
    rng = np.random.default_rng(0)
    mixture = rng.uniform(200, 800, 2000)
    observed = mixture * rng.lognormal(0, 0.6, 2000)
    observed[:10] += foreign / (1 - foreign) * observed.sum() / 10
    profiles = TypeProfiles(pd.RangeIndex(2000), mixture[None], np.zeros((1, 2000)), np.ones(1), [])
    fits = assess_samples(normalize_bulk(observed[None], profiles.cpm), np.ones((1, 1)), profiles)
    assert not fits.is_flagged[0]
    assert fits.unexplained[0] == pytest.approx(foreign, abs=0.03)


def test_log_ratios_are_against_each_samples_geometric_mean():
    ratios = compute_centred_log_ratios(pd.DataFrame([[0.8, 0.2], [0.5, 0.5]]), prior=0.005)
    np.testing.assert_allclose(ratios, np.log([[2, 0.5], [1, 1]]), atol=0.02)
