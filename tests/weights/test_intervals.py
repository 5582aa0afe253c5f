import numpy as np
from scipy import stats

from cellchoir.weights.intervals import CONFIDENCE_LEVEL, Uncertainty, compute_intervals


def test_the_interval_is_students_between_bulks_and_normal_within_them():
    uncertainty = Uncertainty(within=np.array([0, 0.04]), between=np.array([0.09, 0]))
    limits = compute_intervals(np.exp([1.0, -1.0]), uncertainty, np.full((4, 2), 0.5))
    expected = stats.t.interval(CONFIDENCE_LEVEL, 3, 1, 0.3), stats.norm.interval(CONFIDENCE_LEVEL, -1, 0.2)
    np.testing.assert_allclose(np.log(limits).T, expected, rtol=1e-5)
