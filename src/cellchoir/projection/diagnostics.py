"""Whether the model suits the new samples: each one's misfit, and a shift that a whole cohort shares."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.projection.held_out import HeldOutFits
from cellchoir.projection.posterior import ObservedView

_FALSE_FLAG_RATE = 0.01
_MIN_FLAGGED_MISFIT = 1.3
# A shift counts once its variance is this share of the noise's, beyond what small numbers of samples give.
_MIN_SHIFT = 0.25


def compute_sample_diagnostics(
    views: Mapping[str, ObservedView],
    z: np.ndarray,
    held_out: HeldOutFits,
    cells: pd.DataFrame,
    reference_cells: pd.DataFrame,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each sample's misfit beside its limit, and its misfit by view.

    A typical held-out sample with as many cells has 1. Both tables of cells are samples x views, NaN where unknown.
    """
    n_features = np.column_stack([view.n_features for view in views.values()])
    held = pd.DataFrame(held_out.misfit, columns=list(views)).where(held_out.misfit > 0)
    held_cells = reference_cells.iloc[held_out.rows].set_axis(held.index)
    predict_misfit = _fit_expected_misfit(held, held_cells)
    held = held / predict_misfit(held_cells)
    misfit = np.column_stack([view.compute_misfit(z) for view in views.values()])
    by_view = (misfit / predict_misfit(cells)).where(n_features > 0)
    overall = np.average(by_view.fillna(0), axis=1, weights=n_features)
    limit = np.array([_compute_misfit_limit(held.to_numpy(), row) for row in n_features])
    columns = {
        "n_views": np.count_nonzero(n_features, axis=1),
        "n_features": n_features.sum(axis=1),
        "misfit": overall,
        "limit": limit,
        "worst_view": by_view.idxmax(axis="columns"),
        "flagged": overall > limit,
    }
    return pd.DataFrame(columns, cells.index), by_view


def _fit_expected_misfit(misfit: pd.DataFrame, cells: pd.DataFrame) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """Fit misfit as a power of the number of cells, with a level for each view.

    Profiles of few cells are several times noisier than the rest, which would hide every other cause of misfit.
    """
    y, x = np.log(misfit), np.log(cells.clip(lower=1)).where(misfit.notna())
    spread = x - x.mean()
    slope = np.clip((spread * y).sum(axis=None) / max((spread**2).sum(axis=None), 1e-9), -1, 0)
    level = (y - slope * spread.fillna(0)).median().fillna(0)

    def predict_misfit(n_cells: pd.DataFrame) -> pd.DataFrame:
        within_range = np.log(n_cells.clip(lower=1)).clip(x.min(), x.max(), axis="columns")
        return np.exp(level + slope * (within_range - x.mean()).fillna(0))

    return predict_misfit


def _compute_misfit_limit(held: np.ndarray, n_features: np.ndarray) -> float:
    """Find the misfit that about 1% of good samples with these numbers of features (M,) exceed. held: (H, M)."""
    weights = n_features * ~np.isnan(held)
    rows = weights.any(axis=1)
    if rows.sum() < 2:
        return np.inf
    logs = np.log(np.average(np.nan_to_num(held[rows]), axis=1, weights=weights[rows]))
    # Misfit has a long upper tail, so its spread is taken above the median; by a quantile, which outliers do not move.
    median, one_sd_above = np.quantile(logs, [0.5, special.ndtr(1)])
    variance = (one_sd_above - median) ** 2 * (1 + 1 / len(logs)) + 2 / n_features.sum()
    margin = special.stdtrit(len(logs) - 1, 1 - _FALSE_FLAG_RATE) * np.sqrt(variance)
    return max(_MIN_FLAGGED_MISFIT, float(np.exp(median + margin)))


def measure_cohort_shifts(
    views: Mapping[str, ObservedView], z: np.ndarray, held_out: HeldOutFits, cohorts: pd.Series, *, n_reference: float
) -> pd.DataFrame:
    """Measure the residual that each cohort's samples have in common, as a variance relative to the noise's.

    The mean product of two samples' residuals estimates the square of what they share, free of their own noise. The
    error of the reference's centres is shared too, and a few samples may be alike by chance or by donor.
    """
    members = pd.get_dummies(cohorts, dtype=float)
    weights = members.to_numpy().T
    products, pairs = np.zeros((2, len(weights)))
    for view, typical in zip(views.values(), held_out.typical_misfit, strict=True):
        residuals, n = view.compute_residuals(z), weights @ (view.tau > 0)
        products += ((weights @ residuals) ** 2 - weights @ residuals**2).sum(axis=1) / typical
        pairs += (n * (n - 1)).sum(axis=1)
    n_samples = weights.sum(axis=1)
    shift = (products / np.where(pairs > 0, pairs, np.nan)).clip(0)
    limit = _MIN_SHIFT + 1 / n_reference + 1 / n_samples
    columns = {"n": n_samples.astype(int), "shift": shift, "limit": limit, "shifted": shift > limit}
    return pd.DataFrame(columns, members.columns.rename("cohort"))
