"""From atlas files to an interpreted model, in one call."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Literal

import pandas as pd

from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.pseudobulk import load_profiles
from cellchoir.aggregation.studies import NO_STUDY, ONE_STUDY, Studies, align_studies, read_cohorts
from cellchoir.design.columns import Columns
from cellchoir.design.levels import OrdinalLevels, ReferenceLevels
from cellchoir.design.metadata import join_metadata
from cellchoir.design.options import DesignOptions, SurvivalColumns
from cellchoir.design.specification import Design
from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions
from cellchoir.factor_model.fit import fit_model
from cellchoir.factor_model.model import FactorModel
from cellchoir.factor_model.options import FitOptions
from cellchoir.identifiers.maps import NameMaps
from cellchoir.identifiers.sources import ensure_list
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.tables.ligand_receptor import read_ligand_receptor_pairs
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters, select_options
from cellchoir.programs.analysis import Analysis, AnalysisContext
from cellchoir.programs.association import build_model_design
from cellchoir.programs.registry import ANALYSES
from cellchoir.programs.result import ProgramModel
from cellchoir.programs.scoring import GeneSets
from cellchoir.progress import track_step
from cellchoir.views.build import build_study_views
from cellchoir.views.filters import apply_filters
from cellchoir.views.ligand_receptor import add_ligand_receptor_view
from cellchoir.views.options import GeneFilters, Subset, VariableGenes, ViewOptions, Weighting


@document_parameters
def find_programs(
    atlas: AtlasSource,
    *,
    sample: str,
    cell_type: str,
    covariate: Columns = (),
    donor: str | None = None,
    adjust: Columns = (),
    formula: str | None = None,
    reference_level: ReferenceLevels | None = None,
    ordinal: OrdinalLevels | None = None,
    categorical: Columns = (),
    survival: SurvivalColumns | None = None,
    study: str | None = None,
    batch: str | None = None,
    regress_out: Columns = (),
    metadata: TableSource | None = None,
    n_factors: int | Literal["auto"] = "auto",
    weighting: Weighting = "counts",
    sparse_loadings: bool = False,
    min_cells: int | None = None,
    min_count: float | None = None,
    min_samples: int = 4,
    variable_genes: VariableGenes = "scran",
    remove_background: bool = True,
    composition: bool = False,
    view: Mapping[str, TableSource] | None = None,
    exclude_genes: GeneFilters = (),
    exclude_cell_type: str | Sequence[str] | None = (),
    subset: Subset = None,
    signature_fdr: float | None = None,
    gene_sets: GeneSets | None = None,
    ligand_receptor: TableSource | None = None,
    ligand_receptor_view: bool = False,
    state: str | None = None,
    stability: int = 0,
    differential: bool = False,
    tucker: bool = False,
    layer: str | None = None,
    labels: TableSource | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
    scheduler: Any = None,
    seed: int = 0,
) -> ProgramModel:
    """Do what `cellchoir programs` does: `pseudobulk`, `build_views`, `fit_programs` and `analyze_programs`.

    Each option is that of the function that uses it. Associations, signatures and diagnostics always run; the other
    analyses run if `gene_sets`, `ligand_receptor`, `state`, `stability` (a number of refits), `differential` or
    `tucker` is set. `signature_fdr` is the `max_fdr` of `signatures`.

    Several files are several studies. They are parts of one atlas instead if one has too few samples to be a study,
    if they hold different cell types of the same samples, if `labels` is given, or if `study` is "none".

    Returns
    -------
    The model, with a table for each analysis in `analyses`.
    """
    maps = read_name_maps(gene_map=gene_map, label_map=label_map)
    keywords = locals()
    view_options, design_options = select_options(ViewOptions, keywords), select_options(DesignOptions, keywords)
    fit_options = select_options(FitOptions, keywords | {"study": None})  # The views record their studies.
    analyses = [select_options(analysis, keywords) for analysis in ANALYSES]

    cohorts = read_cohorts(
        ensure_list(atlas),
        select_options(AtlasOptions, keywords),
        sample=sample,
        cell_type=cell_type,
        study=study,
        min_samples=min_samples,
    )
    studies, unused = _build_studies(cohorts, None if study == NO_STUDY else study, metadata, maps)
    studies = apply_filters(studies, view_options)
    # Invalid options are refused before the slow steps.
    design = Design.from_samples(
        studies.samples,
        design_options,
        batch=batch,
        regress_out=regress_out,
        study=studies.column,
        dropped=studies.dropped,
    )
    _validate_analyses(analyses, design, studies)

    views = build_study_views(studies, view_options)
    if ligand_receptor_view and ligand_receptor is not None:
        views = add_ligand_receptor_view(views, studies, read_ligand_receptor_pairs(ligand_receptor), maps)
    model = fit_model(views, fit_options)
    model = replace(model, dropped=concat_exclusions(model.dropped, unused), settings=model.settings | {"layer": layer})
    return _run_analyses(model, analyses, design_options, studies, seed)


@document_parameters
def analyze_programs(
    model: FactorModel,
    profiles: AtlasSource | Mapping[str, AtlasSource] | None = None,
    *,
    covariate: Columns = (),
    donor: str | None = None,
    adjust: Columns = (),
    formula: str | None = None,
    reference_level: ReferenceLevels | None = None,
    ordinal: OrdinalLevels | None = None,
    categorical: Columns = (),
    survival: SurvivalColumns | None = None,
    metadata: TableSource | None = None,
    signature_fdr: float | None = None,
    gene_sets: GeneSets | None = None,
    ligand_receptor: TableSource | None = None,
    stability: int = 0,
    differential: bool = False,
    tucker: bool = False,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
    seed: int = 0,
) -> ProgramModel:
    """Run the analyses of `find_programs` on a fitted model. This is the step after `fit_programs`.

    Parameters
    ----------
    model
        A fitted, loaded or imported model. It is not changed.
    profiles
        What was given to `build_views`. The analyses of all expressed genes need it, as do `differential` and `tucker`.
    signature_fdr, gene_sets, stability, differential, tucker
        As for `find_programs`.

    Returns
    -------
    A copy of the model, whose `analyses` replace any earlier ones. It saves and reports as that of `find_programs`.
    """
    keywords = locals()
    options, analyses = select_options(DesignOptions, keywords), [select_options(kind, keywords) for kind in ANALYSES]
    if profiles is None and (differential or tucker):
        raise InputError("differential and tucker need profiles. Give those that the views were built from.")
    samples, unused = join_metadata(model.samples, metadata)
    model, studies = replace(model, samples=samples, dropped=concat_exclusions(model.dropped, unused)), None
    if profiles is not None:
        named = profiles if isinstance(profiles, Mapping) else {"": profiles}
        cohorts = {str(name): load_profiles(source) for name, source in named.items()}
        # Views that were built as one study can be fitted as several.
        prepared = model.preparation.get("normalisation")
        is_split = len(cohorts) == 1 and (prepared is None or ONE_STUDY not in prepared.index.unique("study"))
        study = model.settings["study"] if is_split else None
        studies, _ = _build_studies(cohorts, study, samples, read_name_maps(gene_map=gene_map, label_map=label_map))
        studies = apply_filters(studies, select_options(ViewOptions, model.settings))
    _validate_analyses(analyses, build_model_design(model, options), studies)
    return _run_analyses(model, analyses, options, studies, seed)


def _validate_analyses(analyses: Sequence[Analysis], design: Design, studies: Studies | None) -> None:
    for analysis in analyses:
        if analysis.is_requested():
            analysis.validate(design, studies)


def _build_studies(
    cohorts: dict[str, Profiles], study: str | None, metadata: TableSource | None, maps: NameMaps
) -> tuple[Studies, pd.DataFrame]:
    """Assign the samples to studies and join the metadata. Also return the exclusions of that join."""
    if metadata is not None and study is not None:  # The column of studies may be in the metadata.
        cohorts = {name: replace(p, samples=join_metadata(p.samples, metadata)[0]) for name, p in cohorts.items()}
    studies = align_studies(cohorts, study=study, maps=maps)
    samples, unused = join_metadata(studies.samples, metadata)
    if studies.column:
        samples = samples.assign(**{studies.column: studies.samples[studies.column]})
    return replace(studies, samples=samples), unused


def _run_analyses(
    model: FactorModel, analyses: Sequence[Analysis], options: DesignOptions, studies: Studies | None, seed: int
) -> ProgramModel:
    """Return a copy of `model` with the tables, exclusions and settings of the requested analyses."""
    design = build_model_design(model, options)
    settings = model.settings | options.to_settings() | {"donor_used": design.donor_name}
    settings |= {name: getattr(analysis, name) for analysis in analyses for name in analysis.SETTINGS}
    model, dropped = replace(model, settings=settings, analyses={}), [model.dropped]
    for analysis in analyses:
        if analysis.is_requested():
            with track_step(analysis.TITLE):
                tables = analysis.run(AnalysisContext(model=model, design=design, studies=studies, seed=seed))
            dropped.append(tables.pop("dropped", []))
            model = replace(model, analyses=model.analyses | tables)
    values = {field.name: getattr(model, field.name) for field in fields(model)}
    return ProgramModel(**values | {"dropped": concat_exclusions(*dropped).drop_duplicates(ignore_index=True)})
