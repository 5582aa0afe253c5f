import numpy as np
import pytest


def awkward_cases():
    rng = np.random.default_rng(0)
    large, other = rng.normal(size=(2, 12, 60)) + rng.normal(size=(12, 1)) * rng.normal(size=(2, 1, 60))

    def without(view, rows):
        view = view.copy()
        view[rows] = np.nan
        return view

    return {
        "three samples": ([large[:3], other[:3]], None),
        "two samples": ([large[:2], other[:2, :5]], None),
        "one feature": ([large, other[:, :1]], None),
        "nothing but one feature": ([large[:, :1]], None),
        "no view in common": ([without(large, slice(6)), without(other, slice(6, None))], None),
        "a sample with no view": ([without(large, 0), without(other, 0)], None),
        "a view of two samples": ([large, without(other, slice(2, None))], None),
        "a view of one sample": ([large, without(other, slice(1, None))], None),
        "an empty view": ([large, without(other, slice(None))], None),
        "all constant": ([np.ones((12, 60))], None),
        "mostly gaps": ([without(large, rng.random(large.shape) < 0.8), other[:, :7]], None),
        "repeated samples": ([large[np.arange(12) % 3], other[np.arange(12) % 3, :7]], None),
        "repeated features": ([np.tile(large[:, :1], 60), np.tile(other[:, :1], 5)], None),
        "mixed units": ([large * np.logspace(-6, 6, 60), other[:, :7] * np.logspace(-6, 6, 7)], None),
        "integers and float32": ([(3 * large).astype(int), other.astype(np.float32)], None),
        "a study of one sample": ([large, other], np.arange(12) // 11),
        "a study without a view": ([large, without(other, slice(6))], np.arange(12) // 6),
        "studies with other genes": (
            [without(without(large, np.s_[:6, :5]), np.s_[6:, 55:]), without(other[:, :7], np.s_[:6, :3])],
            np.arange(12) // 6,
        ),
    }


@pytest.fixture(params=awkward_cases())
def awkward(request):
    """Views and study codes at the edge of what can be fitted."""
    return awkward_cases()[request.param]
