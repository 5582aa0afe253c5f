"""Random-effects meta-analysis of the effects of several studies."""

from typing import NamedTuple

import numpy as np
from scipy import special


class CombinedEffect(NamedTuple):
    """The mean effect with its 95% interval, and I squared: the share of the spread that is not sampling error."""

    effect: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    p_value: np.ndarray
    heterogeneity: np.ndarray


def combine_random_effects(effects: np.ndarray, standard_errors: np.ndarray) -> CombinedEffect:
    """Average effects along the last axis, which has two or more that are not NaN, with the Hartung-Knapp test.

    The weights are 1 / (se^2 + tau^2), with DerSimonian and Laird's tau^2. Studies that agree by chance make the
    Hartung-Knapp variance arbitrarily small, so the normal test is used where its p-value is the larger.

    Examples
    --------
    >>> float(combine_random_effects(np.array([0.4, 0.6]), np.array([0.2, 0.2])).effect.round(3))
    0.5
    """
    is_known = ~np.isnan(effects)
    effects, variances, df = (
        np.nan_to_num(effects),
        np.where(is_known, standard_errors**2 + 1e-100, np.inf),
        is_known.sum(-1) - 1,
    )

    def compute_weighted_mean(w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = np.vecdot(w, effects) / w.sum(axis=-1)
        return mean, np.vecdot(w, (effects - mean[..., None]) ** 2)

    w = 1 / variances
    q = compute_weighted_mean(w)[1]
    excess = np.maximum(q - df, 0)
    w = 1 / (variances + (excess / np.maximum(w.sum(-1) - np.vecdot(w, w) / w.sum(-1), 1e-300))[..., None])
    effect, spread = compute_weighted_mean(w)
    normal_error = w.sum(axis=-1) ** -0.5
    t_error = normal_error * np.sqrt(spread / df) + 1e-300
    half_width = np.maximum(special.ndtri(0.975) * normal_error, special.stdtrit(df, 0.975) * t_error)
    with np.errstate(over="ignore"):
        p_value = 2 * np.maximum(special.ndtr(-abs(effect) / normal_error), special.stdtr(df, -abs(effect) / t_error))
    return CombinedEffect(effect, effect - half_width, effect + half_width, p_value, excess / np.maximum(q, 1e-300))
