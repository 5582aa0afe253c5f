"""Predictions of the views that new samples lack, with standard deviations."""

from dataclasses import replace

import numpy as np
import pandas as pd

from cellchoir.factor_model.model import FactorModel
from cellchoir.projection.preparation import SampleGroups
from cellchoir.projection.result import Projection


def impute_views(model: FactorModel, result: Projection, groups: SampleGroups) -> Projection:
    """Fill `imputed` and `imputed_sd`. `groups` describes the scored samples."""
    means, deviations = {}, {}
    for view in model.views:
        if (is_missing := result.view_misfit[view].isna().to_numpy()).any():
            scores, score_sd = result.scores[is_missing], result.score_sd[is_missing]
            means[view], deviations[view] = _impute_view(model, view, scores, score_sd, groups.select_rows(is_missing))
    return replace(result, imputed=means, imputed_sd=deviations)


def _impute_view(
    model: FactorModel, view: str, scores: pd.DataFrame, score_sd: pd.DataFrame, groups: SampleGroups
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Predict a view in its units before nuisance effects and scales were removed.

    The variance is that of a typical profile's value: the sum of those from the scores, the loadings and the noise.
    """

    def average_known_studies(by_study: pd.DataFrame) -> np.ndarray:
        # Where a sample's study lacks a feature, the mean of the other studies is used.
        own_study = groups.average_studies(by_study)
        return np.where(np.isnan(own_study), by_study.mean(axis="columns"), own_study)

    scales, precision = model.scales.loc[view], model.noise_precision.loc[view]
    z, z_variance = scores.to_numpy(), score_sd.to_numpy() ** 2
    w, w_variance = model.loadings.loc[view].to_numpy(), model.loading_sd.loc[view].fillna(0).to_numpy() ** 2
    scale, centres = average_known_studies(scales), model.centres.loc[view] * scales
    values = groups.compute_nuisance_effects(model, view) + average_known_studies(centres) + scale * (z @ w.T)
    noise = np.nan_to_num(average_known_studies(1 / precision.where(precision > 0)))
    variance = z_variance @ (w**2).T + (z**2 + z_variance) @ w_variance.T + noise
    if view in model.cell_types and "normalisation" in model.preparation:
        # A linear prediction for an outlying sample can leave the range of 0 to a million CPM.
        prior = model.preparation["normalisation"].loc[view, "prior_cpm"].min()
        values = np.clip(values, np.log(prior), np.log(1e6))
    return pd.DataFrame(values, scores.index, scales.index), pd.DataFrame(
        scale * variance**0.5, scores.index, scales.index
    )
