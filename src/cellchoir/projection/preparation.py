"""Pass new samples through the model's stored normalisation, batch effects, scales and centres."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import pandas as pd

from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.projection.new_samples import NewSamples
from cellchoir.projection.posterior import ObservedView
from cellchoir.views.expression import MIN_GENES
from cellchoir.views.kinds import COMPOSITION, LIGAND_RECEPTOR, VIEW_KINDS
from cellchoir.views.ligand_receptor import compute_interaction_scores, select_large_profiles
from cellchoir.views.normalisation import Normalisation
from cellchoir.views.sampling import ProfileDepths, RatePrior, WorkingValues, get_profile_depths

MIN_SAMPLES_TO_CENTRE = 3


@dataclass(frozen=True)
class SampleGroups:
    """The cohort, study and batch of each of N new samples.

    Attributes
    ----------
    cohorts
        Each sample's study, or else its file.
    studies
        Samples x the model's studies: true for a sample's own, or for all if it is from none of them.
    batches
        Each sample's batch if the model knows it, and NaN if not.
    nuisance
        Samples x the terms that the model regressed out.
    """

    cohorts: pd.Series
    studies: pd.DataFrame
    batches: pd.Series
    nuisance: pd.DataFrame

    def select_rows(self, rows: np.ndarray) -> SampleGroups:
        """Keep the samples in the mask `rows`."""
        return SampleGroups(self.cohorts[rows], self.studies[rows], self.batches[rows], self.nuisance[rows])

    def average_studies(self, by_study: pd.DataFrame) -> np.ndarray:
        """Average features x studies over each sample's studies, shape (N, D). NaN is skipped."""
        table, weights = by_study[self.studies.columns], self.studies.to_numpy(dtype=float)
        return _divide_by_count(weights @ table.fillna(0).to_numpy().T, weights @ table.notna().to_numpy().T)

    def compute_nuisance_effects(self, model: FactorModel, view: str) -> np.ndarray:
        """Sum the stored effects of each sample's batch and other nuisance terms on a view, shape (N, D)."""
        total = np.zeros((len(self.cohorts), len(model.centres.loc[view])))
        if model.batch_effects is not None:
            total += model.batch_effects.loc[view].reindex(columns=self.batches.to_numpy()).fillna(0).to_numpy().T
        if self.nuisance.shape[1]:
            total += self.nuisance.to_numpy() @ model.preparation["nuisance_effects"].loc[view].fillna(0).to_numpy().T
        return total


def prepare_view(
    model: FactorModel, view: str, new: NewSamples, groups: SampleGroups, *, centre: bool
) -> tuple[ObservedView, pd.DataFrame]:
    """Return one view of the new samples as the fit would have seen it, and what was left out.

    A sample from none of the model's studies is centred as a sample of each, and the results are averaged.
    """
    samples, centres, scales = groups.studies.index, model.centres.loc[view], model.scales.loc[view]
    total, sampling, count = np.zeros((3, len(samples), len(centres)))
    shifts, table = groups.compute_nuisance_effects(model, view), _read_input(model, view, new)
    for study, is_member in groups.studies.items():
        rows = is_member.to_numpy()
        if table is not None and rows.any() and centres[study].notna().any():
            values = table[table.index.isin(samples[rows])]
            sizes = new.library_sizes.get(view, pd.Series())
            if view not in new.values:
                values, sizes = _transform_counts(model, view, study, values)
            values = values.reindex(index=samples[rows], columns=centres.index)
            centred = (values.to_numpy() - shifts[rows]) / scales[study].to_numpy() - centres[study].to_numpy()
            if view in model.sampling_variances:
                depths = _get_depths(model, view, study, sizes, new.cells.reindex(values.index))
                cohorts = groups.cohorts[rows] if centre else None
                corrections, variances = _linearize_values(model, view, study, values, depths=depths, cohorts=cohorts)
                centred += corrections
                sampling[rows] += np.where(np.isnan(centred), 0, variances)
            total[rows] += np.nan_to_num(centred)
            count[rows] += ~np.isnan(centred)
    y = pd.DataFrame(_divide_by_count(total, count), samples)

    exclude, is_observed = partial(tabulate_exclusions, view=view), y.notna()
    if table is None:
        dropped = [tabulate_exclusions("view", [view], "not in the new data, so it is imputed", "imputed")]
    else:
        unusable = table.index.intersection(samples[~is_observed.any(axis="columns")])
        dropped = [
            exclude("profile", unusable, "too few measured genes, or its study lacks this view", "too_few_genes"),
            exclude("feature", centres.index[~is_observed.any()], "not measured in the new data", "not_measured"),
        ]
    precision, variance = model.noise_precision.loc[view], None
    tau = 1 / groups.average_studies(1 / precision.where(precision > 0))
    if view in model.sampling_variances and model.residual_variance is not None:
        variance = groups.average_studies(model.residual_variance.loc[view])
        tau = 1 / (variance + _divide_by_count(sampling, count))
    if centre:
        weights = is_observed * np.nan_to_num(tau)
        sums = [part.groupby(groups.cohorts).transform("sum") for part in (y * weights, weights, is_observed)]
        y = (y - sums[0] / sums[1]).where(sums[2] >= MIN_SAMPLES_TO_CENTRE)
        uncentred = samples[is_observed.any(axis="columns") & y.isna().all(axis="columns")]
        reason = f"fewer than {MIN_SAMPLES_TO_CENTRE} in its cohort to centre on"
        dropped.append(exclude("profile", uncentred, reason, "too_few_samples"))

    observed = ObservedView.from_values(
        y.to_numpy(np.float32),
        tau.astype(np.float32),
        model.loadings.loc[view].to_numpy(),
        model.loading_sd.loc[view].to_numpy(),
        residual_variance=None if variance is None else variance.astype(np.float32),
        is_relative=VIEW_KINDS[model.view_kinds[view]].is_relative,
    )
    return observed, concat_exclusions(*dropped)


def _read_input(model: FactorModel, view: str, new: NewSamples) -> pd.DataFrame | None:
    """Return the values or counts that the new data has for `view`."""
    if view in new.values or not new.profiles:
        return new.values.get(view)
    if view in model.cell_types:
        return new.read_counts(view, model.preparation["tmm_reference"].loc[view].index)
    if view == LIGAND_RECEPTOR and "ligand_receptor" in model.preparation:
        tables = {name: _read_input(model, name, new) for name in model.cell_types}
        large = {name: select_large_profiles(t, new.cells[name]) for name, t in tables.items() if t is not None}
        return pd.concat(large, axis="columns") if large else None
    return new.cells if view == model.view_kinds[view] == COMPOSITION else None


def _transform_counts(
    model: FactorModel, view: str, study: str, counts: pd.DataFrame
) -> tuple[pd.DataFrame, pd.Series]:
    """Convert counts of cells or genes to values on the scale of `study`, and library sizes. Unusable rows get none."""
    if view == LIGAND_RECEPTOR:
        names = [name for name in counts.columns.unique(0) if model.centres.loc[name, study].notna().any()]
        by_type = {name: _transform_counts(model, name, study, counts[name])[0] for name in names}
        return compute_interaction_scores(by_type, model.preparation["ligand_receptor"]), pd.Series()
    if view not in model.cell_types:
        reference = model.preparation["cell_counts"].loc[model.studies.index[model.studies == study]]
        cell_types = model.centres.loc[view, study].dropna().index
        counts = _mask_uncounted_types(counts[cell_types], reference[cell_types])
        return VIEW_KINDS[COMPOSITION].transform(counts[counts.count(axis="columns") > 1]), pd.Series()
    normalisation, genes = Normalisation.load(model.preparation, view, study)
    array = counts.to_numpy() if genes.equals(counts.columns) else counts.loc[:, genes].to_numpy()
    is_usable = np.count_nonzero(~np.isnan(array), axis=1) >= MIN_GENES
    sizes = np.where(is_usable, normalisation.estimate_library_sizes(array), np.nan)
    is_feature = genes.isin(model.views[view].columns)
    values = normalisation.transform(array.compress(is_feature, axis=1), sizes)
    return pd.DataFrame(values, counts.index, genes[is_feature], copy=False), pd.Series(sizes, counts.index)


def _get_depths(model: FactorModel, view: str, study: str, sizes: pd.Series, cells: pd.DataFrame) -> ProfileDepths:
    """Describe the profiles of the samples that index `cells`. One of unknown depth counts as the study's median."""
    fitted = model.studies[model.views[view].index]
    reference = cast(ProfileDepths, get_profile_depths(model.preparation, view, fitted[fitted == study]))
    is_known = sizes.reindex(cells.index).notna()
    return ProfileDepths(
        np.where(is_known, sizes.reindex(cells.index).to_numpy(float), np.median(reference.library_sizes)),
        np.where(is_known, cells.reindex(columns=[view])[view].to_numpy(float), np.median(reference.cell_counts)),
        np.full(len(cells), reference.prior_cpm[0]),
    )


def _linearize_values(
    model: FactorModel, view: str, study: str, values: pd.DataFrame, *, depths: ProfileDepths, cohorts: pd.Series | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return corrections and sampling variances about the rates of `study`, or else about each cohort's own."""
    if cohorts is None:
        prior = RatePrior(model.mean_cpm[view][study].to_numpy(), model.dispersion[view][study].to_numpy())
        return prior.linearize(values.to_numpy(), depths)
    working = WorkingValues.compute(values, depths, cohorts.astype("category"))
    return working.corrections.to_numpy(), working.variances.to_numpy()


def _mask_uncounted_types(cells: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """Decide, for each sample alone, whether a type without cells was counted as zero or not counted.

    Zeros are kept if the reference's samples lacked those types too, and at least as many at once.
    """
    is_absent, was_absent = cells.to_numpy() == 0, reference.to_numpy() == 0
    is_uncounted = is_absent.sum(axis=1) > was_absent.sum(axis=1).max()
    is_uncounted |= is_absent[:, ~was_absent.any(axis=0)].any(axis=1)
    return cells.mask(is_absent & is_uncounted[:, None])


def _divide_by_count(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.asarray(total / np.where(count > 0, count, np.nan))
