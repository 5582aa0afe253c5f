"""Fit the factor model to labelled views."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd

from cellchoir.aggregation.studies import ONE_STUDY
from cellchoir.design.columns import get_sample_column, to_categorical
from cellchoir.design.donors import resolve_donors
from cellchoir.errors import ConvergenceWarning, InputError, format_name_list
from cellchoir.factor_model.blocks import TrainingData, build_training_data
from cellchoir.factor_model.factorisation import fit_factors
from cellchoir.factor_model.model import FactorModel, name_factors, tabulate_variance
from cellchoir.factor_model.options import FitOptions
from cellchoir.factor_model.outliers import fit_without_outliers
from cellchoir.factor_model.rank_selection import select_rank
from cellchoir.progress import track_step
from cellchoir.stats.threads import map_in_threads
from cellchoir.views.kinds import VIEW_KINDS
from cellchoir.views.nuisance import build_nuisance_design, remove_nuisance
from cellchoir.views.sampling import WorkingValues, get_profile_depths
from cellchoir.views.view_set import ViewSet

# The variance between samples that the weights assume until the fit has estimated it.
_TYPICAL_VARIANCE = 0.1


def fit_model(data: ViewSet, options: FitOptions) -> FactorModel:
    """Weight the views, remove nuisance effects, select the rank if it is "auto", fit the factors and label them."""
    options = replace(options, study=options.study or data.settings.get("study"))
    working = _compute_working_values(data, options) if options.weighting == "counts" else {}
    options = replace(options, weighting="counts" if working else "none")
    batch_effects = None
    if options.batch is not None or options.regress_out:
        weighted = {
            name: (data.values[name] + view.corrections, 1 / (view.variances + _TYPICAL_VARIANCE))
            for name, view in working.items()
        }
        data, batch_effects = remove_nuisance(
            data, batch=options.batch, regress_out=options.regress_out, study=options.study, working=weighted
        )
    samples = data.samples.index
    options.validate_sample_count(len(samples))
    studies = _get_studies(data, options.study)

    # A user's table has a unit of its own in each column. Genes are not scaled: a program of one study widens its
    # genes there, so scaling would give the shared programs other loadings in each study.
    scaled = [name for name, kind in data.kinds.items() if VIEW_KINDS[kind].is_scaled and name in data.values]
    scales = {name: _compute_scales(data.values[name], studies) for name in scaled}
    values = data.values | {
        name: data.values[name] / scale[studies.cat.codes[data.values[name].index]] for name, scale in scales.items()
    }
    kept = {name: (view, values[name].index) for name, view in working.items() if name in values}
    corrections = {name: view.corrections.reindex(rows) for name, (view, rows) in kept.items()}
    variances = {name: view.variances.reindex(rows) for name, (view, rows) in kept.items()}
    training = build_training_data(values, corrections, variances, studies.cat.codes)
    get_evidence = cache(partial(_select_rank, training, data, options))
    evidence = get_evidence() if options.n_factors == "auto" else None
    rank = int(options.n_factors if evidence is None else evidence["kept"].sum())
    with track_step("Fitting the factors"):
        rng = np.random.default_rng(options.seed)
        fit_data = partial(
            fit_factors, n_factors=rank, rng=rng, sparse=options.sparse_loadings, max_iter=options.max_iter
        )
        training, fit = fit_without_outliers(training, fit_data, lambda: get_evidence()["kept"].sum())
    if not fit.converged:
        message = f"The fit did not converge in {options.max_iter} iterations. Raise max_iter, or fit fewer factors."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)

    factors, features = name_factors(fit.scores.shape[1]), _build_feature_index(values)
    study_names = pd.Index(studies.cat.categories, name="study")

    def stack_studies(parts: Iterable[np.ndarray]) -> pd.DataFrame:
        return pd.DataFrame(np.hstack(list(parts)).T, features, study_names)

    fits = dict(zip(values, fit.views, strict=True))
    profile_weights = {name: view.profile_weights for name, view in fits.items() if name in kept}
    variance, total_variance, study_variance = tabulate_variance(fit.sums_of_squares, study_names, list(values))
    return FactorModel(
        scores=pd.DataFrame(fit.scores, samples, factors),
        score_sd=pd.DataFrame(fit.score_sd, samples, factors),
        loadings=pd.DataFrame(fit.loadings, features, factors),
        loading_sd=pd.DataFrame(np.vstack([view.loading_sd for view in fit.views]), features, factors),
        variance=variance,
        total_variance=total_variance,
        study_variance=study_variance,
        elbo=fit.elbo,
        converged=bool(fit.converged),
        factor_evidence=evidence,
        outliers=samples[list(training.outliers)].tolist(),
        samples=data.samples,
        views=values,
        view_kinds={name: data.kinds[name] for name in values},
        centres=stack_studies(view.centres for view in fit.views),
        scales=stack_studies(scales.get(name, np.ones_like(view.centres)) for name, view in fits.items()),
        noise_precision=stack_studies(view.noise_precision for view in fit.views),
        profile_weights=pd.DataFrame(profile_weights, samples) if kept else None,
        residual_variance=stack_studies(view.residual_variance for view in fit.views) if kept else None,
        mean_cpm={name: view.mean_cpm for name, (view, _) in kept.items()},
        dispersion={name: view.dispersion for name, (view, _) in kept.items()},
        depth_corrections=corrections,
        sampling_variances=variances,
        score_precision=pd.DataFrame(fit.score_precision, study_names, factors),
        batch_effects=batch_effects,
        preparation=data.preparation,
        dropped=data.dropped,
        settings=data.settings | options.to_settings(),
    )


def _compute_working_values(data: ViewSet, options: FitOptions) -> dict[str, WorkingValues]:
    """Linearize the views that were built from counts."""
    studies, built_as = _get_studies(data, options.study), _get_studies(data, data.settings.get("study"))
    depths = {name: get_profile_depths(data.preparation, name, built_as[v.index]) for name, v in data.values.items()}
    counted = {name: own for name, own in depths.items() if own}
    working = map_in_threads(lambda name: WorkingValues.compute(data.values[name], counted[name], studies), counted)
    return dict(zip(counted, working, strict=True))


def _select_rank(training: TrainingData, data: ViewSet, options: FitOptions) -> pd.DataFrame:
    """Return the evidence for the number of factors."""
    donors = resolve_donors(data.samples, options.donor, study=options.study, dropped=data.dropped)
    # Sorted, so that the splits do not depend on the order of the samples.
    codes = pd.factorize(data.samples.index if donors is None else donors, sort=True)[0]
    nuisance = build_nuisance_design(data.samples, options.batch, options.regress_out)
    with track_step("Selecting the number of factors"):
        evidence = select_rank(
            training, rng=np.random.default_rng(options.seed), donors=codes, nuisance=nuisance
        ).evidence
    return pd.DataFrame(evidence | {"view": np.array([*data.values, "all views"])[evidence["view"]]})


def _get_studies(data: ViewSet, column: str | None) -> pd.Series:
    if column is None:
        return pd.Series(ONE_STUDY, data.samples.index, "category")
    studies = to_categorical(get_sample_column(data.samples, column, option="study", dropped=data.dropped))
    if len(unlabelled := studies.index[studies.isna()]):
        raise InputError(f"Column {column!r} has no study for {format_name_list(unlabelled)}. Give each sample one.")
    return studies


def _compute_scales(table: pd.DataFrame, studies: pd.Series) -> np.ndarray:
    """Return each feature's standard deviation within each study, as (studies, features), and 1 where it is 0."""
    deviation = table.groupby(studies, observed=False).std()
    return np.asarray(deviation.where(deviation > 0, 1.0))


def _build_feature_index(views: Mapping[str, pd.DataFrame]) -> pd.MultiIndex:
    # From codes, which skips a sort of all names that would take a good part of a small fit's time.
    first, *others = (table.columns for table in views.values())
    codes, features = first.append(others).factorize()
    view_codes = np.repeat(np.arange(len(views)), [table.shape[1] for table in views.values()])
    return pd.MultiIndex(
        [list(views), features], [view_codes, codes], names=["view", "feature"], verify_integrity=False
    )
