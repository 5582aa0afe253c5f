import numpy as np
import pytest

from cellchoir.stats.dispersion import moderate_variances


def test_recovers_a_planted_prior_and_beats_the_raw_variances():
    rng = np.random.default_rng(0)
    covariate, df = rng.uniform(0, 10, 20_000), rng.choice([0.0, 3.0, 6.0], 20_000)
    prior = np.exp(1 - covariate / 4)
    truth = prior * 8 / rng.chisquare(8, len(df))
    raw = truth * rng.gamma(df / 2, 2) / np.maximum(df, 1)
    moderated, prior_df = moderate_variances(raw, df, covariate)
    assert prior_df == pytest.approx(8, rel=0.15)
    np.testing.assert_allclose(moderated[df == 0], prior[df == 0], rtol=0.1)
    assert np.log(moderated / truth)[df > 0].std() < 0.6 * np.log(raw[df > 0] / truth[df > 0]).std()


def test_variances_that_differ_less_than_chance_are_pooled():
    moderated, prior_df = moderate_variances(np.tile([0.9, 1.1], 20), np.full(40, 4.0), np.zeros(40))
    assert prior_df == np.inf
    assert np.ptp(moderated) == 0
