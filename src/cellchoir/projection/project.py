"""Give new samples scores on a fitted model's factors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from mudata import MuData

from cellchoir.aggregation.studies import NO_STUDY, read_cohorts
from cellchoir.design.columns import get_sample_column, to_categorical
from cellchoir.design.donors import DONOR_COLUMN, NO_DONOR
from cellchoir.design.metadata import join_metadata
from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.columns import require_column
from cellchoir.identifiers.sources import ensure_list
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters, select_options
from cellchoir.progress import track_step
from cellchoir.projection import classification
from cellchoir.projection.held_out import HeldOutFits
from cellchoir.projection.imputation import impute_views
from cellchoir.projection.new_samples import NewSamples, add_table_views, apply_subset, match_cohorts, match_views
from cellchoir.projection.preparation import SampleGroups
from cellchoir.projection.result import Projection
from cellchoir.projection.scores import remove_cohort_offsets, score_samples
from cellchoir.results.run_record import DirectoryPath
from cellchoir.stats.threads import limit_blas_threads
from cellchoir.views.nuisance import encode_new_samples
from cellchoir.views.options import Subset, parse_subset
from cellchoir.views.view_set import Views

# The squared correlation of residuals above which a new sample repeats a fitted one. It is 1 for identical counts.
_MIN_OVERLAP, _MIN_OVERLAP_OF_SAME_NAME = 0.6, 0.1


@document_parameters
def project(
    model: FactorModel | DirectoryPath,
    atlas: AtlasSource | Views,
    *,
    sample: str | None = None,
    cell_type: str | None = None,
    classify: str | None = None,
    method: Literal["posterior", "pinv"] = "posterior",
    centre: bool = False,
    donor: str | None = None,
    study: str | None = None,
    batch: str | None = None,
    metadata: TableSource | None = None,
    view: Mapping[str, TableSource] | None = None,
    min_cells: int | None = None,
    subset: Subset = None,
    layer: str | None = None,
    labels: TableSource | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
    scheduler: Any = None,
    seed: int = 0,
) -> Projection:
    """Score new samples on a model's factors, from whichever of its cell types and genes they have.

    Unless `centre` is set, a sample's scores do not depend on the other new samples.

    Parameters
    ----------
    model
        A fitted model, or its directory.
    atlas
        Raw counts of cells or of pseudobulk profiles: an AnnData, an .h5ad file, or a list of those. Or
        {view name: samples x features DataFrame}, prepared as the model's views were, with NaN for missing.
    sample, cell_type, study, batch, min_cells
        As in the fit, and the model's by default. A sample of a study or batch that the model knows gets its stored
        values; any other gets their average. Without a study column, each file is a study, unless `study` is
        "none", a file holds a single sample, or the files hold different cell types of the same samples.
    subset
        As in the fit, and the model's by default; "none" keeps every sample. The model's `regress_out`,
        `exclude_genes` and `exclude_cell_type` always apply.
    classify
        A column of the model's samples. A class-balanced random forest learns it from their scores and predicts it for
        the new samples. If they have that column too, the predictions are evaluated against it, without the samples
        and donors that the model was fitted on. A cohort with a platform shift gets no classes unless `centre` is set;
        its probabilities come from the centred scores, and rank its samples.
    method
        "posterior" weighs each gene by its noise. "pinv" is the paper's pseudo-inverse, taken on the observed genes.
    centre
        Centre each feature on the new cohort's mean. That removes a change of platform, and with it any real
        difference between the cohorts.
    donor
        The column that names donors, who are held out and resampled whole. By default the model's, or one that plainly
        is; "none" treats samples as independent.
    view
        The new samples' tables for the model's table views.
    label_map
        Translates cell types and classes into the model's.
    seed
        Seeds the held-out refits, the forest and the resampling. Scores do not depend on it.

    Raises
    ------
    InputError
        If the model has no factors, or too little of the new data matches it.

    Examples
    --------
    >>> import cellchoir as cc
    >>> views = cc.simulate.simulate_views(n_samples=30).views
    >>> model = cc.fit_programs({name: table[:25] for name, table in views.items()}, n_factors=3)
    >>> project(model, {"view1": views["view1"][25:]}).scores.shape
    (5, 3)
    """
    atlas_options, maps = select_options(AtlasOptions, locals()), read_name_maps(gene_map=gene_map, label_map=label_map)
    model = FactorModel.open(model)
    if model.scores.columns.empty:
        raise InputError(
            "The model has no factors, since none stood out from noise, so there is nothing to project onto. "
            "Fit it with more samples, or ask for a number of factors with n_factors (--factors)."
        )
    if method not in ("posterior", "pinv"):
        raise InputError(f"method is {method!r}. Choose 'posterior' or 'pinv'.")
    known_classes = None if classify is None else classification.get_reference_classes(model, classify)
    fitted = model.settings
    sample, cell_type = sample or fitted.get("sample", "sample"), cell_type or fitted.get("cell_type", "cell_type")
    min_cells = fitted.get("min_cells", 0) if min_cells is None else min_cells
    if isinstance(atlas, Mapping | MuData):
        new = match_views(model, atlas, maps)
    else:
        atlases = _validate_atlases(model, atlas)
        # A cohort need not be large enough to fit.
        cohorts = read_cohorts(atlases, atlas_options, sample=sample, cell_type=cell_type, study=study, min_samples=2)
        new = match_cohorts(model, cohorts, atlases, min_cells, maps)
    samples, unused = join_metadata(new.samples, metadata)
    new = replace(new, samples=samples, dropped=concat_exclusions(new.dropped, unused))
    conditions = parse_subset(subset or fitted.get("subset"))
    new = apply_subset(new, conditions, strict=bool(subset))
    nuisance, notes = encode_new_samples(new.samples, model.preparation)
    new = replace(new, notes=notes + new.notes)
    new = add_table_views(model, new, view or {})
    if donor not in (None, NO_DONOR):
        require_column(model.samples.columns.union(samples.columns), str(donor), option="donor", where="The data")
    donor = donor or fitted.get("donor")
    donors = classification.get_sample_donors(model.samples, donor, model.studies)
    settings = {"sample": sample, "cell_type": cell_type, "min_cells": min_cells, "seed": seed}
    settings |= {"method": method, "centre": centre, "classify": classify, "donor": donor, "layer": layer}
    settings |= {"study": study or fitted["study"], "batch": batch or fitted["batch"], "view": list(view or {})}
    settings["subset"] = conditions

    groups = _assign_groups(model, new, study, batch, nuisance)
    rng = np.random.default_rng(seed)
    with limit_blas_threads():
        with track_step("Refitting without some reference samples"):
            held_out = HeldOutFits.from_refits(model, pd.factorize(donors)[0], rng)
        with track_step("Projecting"):
            result = score_samples(model, new, groups, held_out, settings)
            result = impute_views(model, result, groups.select_rows(new.samples.index.isin(result.scores.index)))
    is_training_donor = _find_training_donors(model, result, donor)
    result = replace(result, diagnostics=_mark_training_samples(result.diagnostics))
    if known_classes is None:
        return result
    with track_step("Classifying"):
        sets = {"keys": [classification.REFERENCE, classification.NEW], "names": ["set", "sample"]}
        new_classes = classification.match_new_classes(result.samples, known_classes, maps)
        new_donors = classification.get_sample_donors(result.samples, donor, result.diagnostics["cohort"])
        new_scores = remove_cohort_offsets(model, new, groups, held_out, result)
        pairs = (model.scores, new_scores), (known_classes.astype("str"), new_classes), (donors, new_donors)
        found = classification.classify_scores(
            *(pd.concat(pair, **sets) for pair in pairs),
            is_training=result.scores.index.isin(result.training_samples) | is_training_donor,
            is_withheld=result.has_platform_shift.to_numpy(),
            rng=rng,
        )
    return replace(result, **vars(found) | {"dropped": concat_exclusions(result.dropped, found.dropped)})


def _mark_training_samples(diagnostics: pd.DataFrame) -> pd.DataFrame:
    """Name the fitted sample that each new one repeats, or "". Names alone do not show that: cohorts reuse them."""
    nearest, overlap = diagnostics["nearest_sample"], diagnostics["training_overlap"]
    has_same_name = nearest.str.rpartition(":")[2] == diagnostics.index.to_series().str.rpartition(":")[2]
    is_training = overlap > np.where(has_same_name, _MIN_OVERLAP_OF_SAME_NAME, _MIN_OVERLAP)
    return diagnostics.drop(columns="nearest_sample").assign(training_sample=nearest.where(is_training, ""))


def _find_training_donors(model: FactorModel, result: Projection, donor: str | None) -> np.ndarray:
    """Mark the new samples of donors of the fit.

    Cohorts reuse donor names, so equal names count only if most such samples of a cohort are nearest to that donor.
    """
    shared = model.samples.columns.intersection(result.samples.columns)
    names = [name for name in shared if (name == donor if donor else DONOR_COLUMN.fullmatch(str(name)))]
    if not names:
        return np.zeros(len(result.samples), dtype=bool)
    fitted, new = (to_categorical(samples[names[0]]).astype("str") for samples in (model.samples, result.samples))
    has_fitted_name, is_nearest = new.isin(fitted.dropna()), result.diagnostics["nearest_sample"].map(fitted) == new
    match_rate = is_nearest.astype(float).where(has_fitted_name).groupby(result.diagnostics["cohort"]).transform("mean")
    return np.asarray(has_fitted_name & (match_rate > 0.5))


def _validate_atlases(model: FactorModel, atlas: AtlasSource) -> list[AtlasSource]:
    if "tmm_reference" not in model.preparation:
        raise InputError(
            "This model was fitted on plain tables, so it holds no normalisation for counts. "
            "Give {view name: samples x features DataFrame}, prepared as those tables were."
        )
    if not (atlases := ensure_list(atlas)):
        raise InputError("There is no atlas to project. Give at least one.")
    return atlases


def _assign_groups(
    model: FactorModel, new: NewSamples, study: str | None, batch: str | None, nuisance: pd.DataFrame
) -> SampleGroups:
    """Find each sample's study and batch. A column that the user did not name may be absent."""
    labels = {}
    for option, named in (("study", study), ("batch", batch)):
        column = named or model.settings[option]
        labels[option] = pd.Series(np.nan, new.samples.index, dtype="str")
        if named != NO_STUDY and (named or column in new.samples):
            found = get_sample_column(new.samples, column, option=option, dropped=new.dropped)
            labels[option] = to_categorical(found).astype("str")
    cohorts = labels["study"].fillna(new.sources)
    if study is None:  # The fit names a study after its file when the column cannot tell the files apart.
        cohorts = cohorts.mask(
            ~cohorts.isin(model.centres.columns) & new.sources.isin(model.centres.columns), new.sources
        )
    studies = pd.DataFrame({name: cohorts == name for name in model.centres.columns})
    studies[~studies.any(axis="columns")] = True
    known_batches = [] if model.batch_effects is None else model.batch_effects.columns
    return SampleGroups(cohorts, studies, labels["batch"].where(labels["batch"].isin(known_batches)), nuisance)
