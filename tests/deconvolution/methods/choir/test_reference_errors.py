"""What choir makes of errors in the weights, in the loadings, and in the state of the reference's cells."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cellchoir.deconvolution.content import _SD_IF_KNOWN, _SD_IF_UNKNOWN, Content, convert_weights_to_content
from cellchoir.deconvolution.method import INTERVAL_LEVEL
from cellchoir.deconvolution.methods.choir.extra_loadings import _regress_on_scores
from cellchoir.deconvolution.methods.choir.reference_state import View, estimate_reference_states
from cellchoir.deconvolution.methods.choir.response import Response


def test_an_unidentified_weight_has_the_variance_of_a_normal_posterior():
    lower, upper = stats.lognorm.interval(INTERVAL_LEVEL, 0.9)
    weights = pd.DataFrame({"weight": 1.0, "lower": lower, "upper": upper, "identified": [True, False]})
    log_sd = convert_weights_to_content(weights, Content(np.ones(2), np.ones(2), "", [])).log_sd
    np.testing.assert_allclose(log_sd**2 - _SD_IF_KNOWN**2, [0, 1 / (0.9**-2 + _SD_IF_UNKNOWN**-2)], atol=1e-12)


def test_the_variance_of_a_moved_profile_is_that_of_drawn_loadings():
    loadings = np.random.default_rng(0).normal(0.3, 0.02, (1, 1, 20_000))
    profiles, state, z = np.full((1, 20_000), 100.0), np.array([[1.0]]), np.array([[3.0]])
    response = Response(loadings, np.full(loadings.shape, 0.02**2), loadings[0] * state, profiles / 10, state)
    moved, _ = response.shift_profiles(profiles, z)
    assert response.compute_variance(profiles, 0 * profiles, moved, z).mean() == pytest.approx(moved.var(), rel=0.05)


@pytest.mark.parametrize(("planted", "expected"), [((0.98, 1.02), (1, 1)), ((-2, 2), (-2, 2))])
def test_types_in_nearly_one_state_are_drawn_together_and_others_are_not(planted, expected):
    w, zeros = np.random.default_rng(0).normal(size=(1, 200)), np.zeros(200)
    states, _ = estimate_reference_states(
        [View(np.arange(200), w, 0 * w, zeros + 1, 1, z * w[0], zeros) for z in planted]
    )
    np.testing.assert_allclose(states[:, 0], expected, atol=0.015)


def test_further_genes_know_how_far_the_pool_lies_above_scores_of_zero():
    rng = np.random.default_rng(0)
    z, w = rng.normal(0.5, 1, (60, 1)), np.repeat([[0.5, -0.5, 0]], [10, 10, 480], axis=1)
    counts = rng.poisson(2000 * np.exp(z @ w))
    found = _regress_on_scores(counts, z)
    np.testing.assert_allclose(found.offsets, np.log(counts.mean(axis=0) / 2000)[found.genes], atol=0.03)
