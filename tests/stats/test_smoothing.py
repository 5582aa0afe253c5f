import numpy as np
from scipy.interpolate import CubicSpline

from cellchoir.stats.smoothing import build_natural_spline_basis


def test_the_basis_spans_scipys_natural_spline_and_its_straight_ends():
    knots, x = np.array([1.0, 2, 4, 7]), np.linspace(-2, 10, 50)
    spline, inside = CubicSpline(knots, [3, -1, 2, 0], bc_type="natural"), x.clip(1, 7)
    y, basis = spline(inside) + spline(inside, 1) * (x - inside), build_natural_spline_basis(x, knots)
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, y)[0], y, atol=1e-9)
