"""From prepared samples to labelled scores, their uncertainty and their diagnostics."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.factor_model.blocks import align_rows
from cellchoir.factor_model.model import FactorModel
from cellchoir.projection.diagnostics import compute_sample_diagnostics, measure_cohort_shifts
from cellchoir.projection.held_out import HeldOutFits
from cellchoir.projection.new_samples import NewSamples
from cellchoir.projection.posterior import (
    ObservedView,
    centre_cohorts,
    compute_joint_posterior,
    compute_posterior,
    compute_pseudo_inverse_scores,
    estimate_training_overlap,
    weight_views,
)
from cellchoir.projection.preparation import MIN_SAMPLES_TO_CENTRE, SampleGroups, prepare_view
from cellchoir.projection.result import Projection


def score_samples(
    model: FactorModel, new: NewSamples, groups: SampleGroups, held_out: HeldOutFits, settings: dict[str, object]
) -> Projection:
    """Compute all of a projection but its classes."""
    centre, factors = bool(settings["centre"]), model.scores.columns
    prepared = {name: prepare_view(model, name, new, groups, centre=centre) for name in model.views}
    has_score = np.any([view.n_features for view, _ in prepared.values()], axis=0)
    dropped = concat_exclusions(
        new.dropped,
        *(excluded for _, excluded in prepared.values()),
        tabulate_exclusions(
            "sample", new.samples.index[~has_score], "has no usable profile in any of the model's views", "no_profiles"
        ),
    )
    _require_scored_sample(has_score, dropped, centre=centre)
    groups, samples = groups.select_rows(has_score), new.samples.index[has_score].rename("sample")

    prior_variance = groups.average_studies(1 / model.score_precision.T)
    scored = [view.select_rows(has_score) for view, _ in prepared.values()]
    if centre:
        scored = centre_cohorts(scored, 1 / prior_variance, pd.get_dummies(groups.cohorts, dtype=float).to_numpy().T)
    residuals = (align_rows(model.compute_residuals(name, factors)[0], model.scores.index) for name in prepared)
    scored, similarity = estimate_training_overlap(scored, residuals, 1 / prior_variance)
    # The misfit is measured before the profiles are weighted, since a low weight would hide it.
    views = dict(zip(prepared, scored, strict=True))
    weighted = dict(zip(prepared, weight_views(scored, 1 / prior_variance), strict=True))
    z, covariance = compute_joint_posterior(list(weighted.values()), 1 / prior_variance)
    cells = new.cells.reindex(index=samples, columns=list(views))
    reference_cells = model.preparation.get("cell_counts", pd.DataFrame())
    reference_cells = reference_cells.reindex(index=model.scores.index, columns=list(views))
    diagnostics, view_misfit = compute_sample_diagnostics(
        views, z, held_out, cells.astype(float), reference_cells.astype(float)
    )
    diagnostics["training_overlap"] = similarity.max(axis=1)
    diagnostics["nearest_sample"] = model.scores.index[similarity.argmax(axis=1)]
    n_reference = model.studies.value_counts().min()
    cohorts = measure_cohort_shifts(views, z, held_out, groups.cohorts, n_reference=n_reference)

    variance = _estimate_score_variance(
        scored, list(weighted.values()), z, covariance, held_out=held_out, prior_variance=prior_variance
    )
    if centre:  # The cohort's mean score is taken to be 0.
        variance += prior_variance / cohorts.loc[groups.cohorts, ["n"]].to_numpy()
    estimate = compute_pseudo_inverse_scores(scored) if settings["method"] == "pinv" else z
    scores = pd.DataFrame(estimate, samples, factors)
    return Projection(
        scores=scores,
        score_sd=pd.DataFrame(np.sqrt(variance + (estimate - z) ** 2), samples, factors),
        view_scores=_compute_view_scores(weighted, 1 / prior_variance, scores),
        diagnostics=pd.concat([groups.cohorts.rename("cohort").set_axis(samples), diagnostics], axis="columns"),
        view_misfit=view_misfit,
        cohorts=cohorts,
        samples=new.samples[has_score].set_axis(samples),
        reference_scores=model.scores.copy(),
        notes=new.notes + _describe_groups(model, groups),
        dropped=dropped,
        settings=settings,
    )


def remove_cohort_offsets(
    model: FactorModel, new: NewSamples, groups: SampleGroups, held_out: HeldOutFits, result: Projection
) -> pd.DataFrame:
    """Return the scores of `result`, with those of each shifted cohort estimated under a free offset per feature.

    An offset that all samples share moves each one's scores by a different amount, because their views and precisions
    differ. Under a flat prior on the offsets, the differences between samples are those of the centred scores.
    """
    cohorts = result.diagnostics["cohort"]
    max_profile_counts = result.view_misfit.groupby(cohorts).count().max(axis="columns")
    is_selected = result.cohorts["shifted"] & (max_profile_counts >= MIN_SAMPLES_TO_CENTRE)
    if result.settings["centre"] or not is_selected.any():
        return result.scores
    rows = groups.cohorts.isin(is_selected.index[is_selected]).to_numpy()
    new = replace(new, samples=new.samples[rows], sources=new.sources[rows])
    centred = score_samples(model, new, groups.select_rows(rows), held_out, result.settings | {"centre": True}).scores
    return centred.reindex(result.scores.index).fillna(result.scores)


def _estimate_score_variance(
    views: list[ObservedView],
    weighted: list[ObservedView],
    z: np.ndarray,
    covariance: np.ndarray,
    *,
    held_out: HeldOutFits,
    prior_variance: np.ndarray,
) -> np.ndarray:
    """Add the error of held-out samples with the same views to the posterior variance, and widen both by the noise."""
    n_features = np.column_stack([view.n_features for view in views])
    patterns, pattern = np.unique(n_features > 0, axis=0, return_inverse=True)
    excess = np.array([held_out.compute_excess_variance(row) for row in patterns])
    parts = np.einsum("nkk->nk", covariance), excess[pattern]
    # The posterior assumes the noise of the weighted profiles, and the excess that of the held-out ones.
    misfits = [np.column_stack([view.compute_misfit(z) for view in group]) for group in (weighted, views)]
    misfits[1] /= held_out.typical_misfit
    noise = [np.average(misfit, axis=1, weights=n_features).clip(1) for misfit in misfits]
    widened = parts[0] * noise[0][:, None] + parts[1] * noise[1][:, None]
    # What the views cannot tell stays as uncertain as the prior, however noisy they are.
    return np.asarray(np.maximum(parts[0] + parts[1], np.minimum(widened, prior_variance)))


def _compute_view_scores(views: Mapping[str, ObservedView], beta: np.ndarray, like: pd.DataFrame) -> pd.DataFrame:
    by_view = {
        name: pd.DataFrame(compute_posterior(view.gram, view.target, beta)[0], like.index, like.columns)[
            view.n_features > 0
        ]
        for name, view in views.items()
    }
    return pd.concat(by_view, names=["view", "sample"])


def _describe_groups(model: FactorModel, groups: SampleGroups) -> list[str]:
    known = {}
    if groups.studies.shape[1] > 1:
        known["study"] = groups.cohorts[~groups.studies.all(axis="columns")]
    if model.batch_effects is not None:
        known["batch"] = groups.batches.dropna()
    n = len(groups.cohorts)
    return [
        f"{len(labels)} of {n} samples are from a {what} of the model ({format_name_list(labels.unique())}) "
        "and got its stored "
        f"values{'; the others got the average' * (len(labels) < n)}."
        if len(labels)
        else f"No sample is from a {what} that the model knows, so all got the average {what}'s values."
        for what, labels in known.items()
    ]


def _require_scored_sample(has_score: np.ndarray, dropped: pd.DataFrame, *, centre: bool) -> None:
    if has_score.any():
        return
    reasons = "; ".join(dropped.loc[dropped["kind"] == "profile", "reason"].unique()) or "no cell type has a view"
    fix = f"Centring needs {MIN_SAMPLES_TO_CENTRE} samples or more: leave out centre (--centre). " * centre
    raise InputError(
        f"No new sample has a usable profile in any of the model's views ({reasons}). {fix}"
        "Check the labels, or lower min_cells (--min-cells)."
    )
