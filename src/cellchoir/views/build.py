"""From profiles to the views of the factor model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from cellchoir.aggregation.pseudobulk import load_profiles
from cellchoir.aggregation.studies import Studies, align_studies, collect_genes
from cellchoir.design.metadata import read_table_by_sample
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.io.single_cell.atlas import AtlasSource
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters, select_options
from cellchoir.results.conversion import ignore_duplicate_feature_warnings
from cellchoir.views.expression import MIN_GENES, ExpressionView, build_expression_views
from cellchoir.views.filters import FilteredStudies, apply_filters
from cellchoir.views.kinds import COMPOSITION, EXPRESSION, VIEW_KINDS, parse_view_name
from cellchoir.views.options import GeneFilters, Subset, VariableGenes, ViewOptions, Weighting
from cellchoir.views.view_set import ViewSet


@document_parameters
def build_views(
    profiles: AtlasSource | Mapping[str, AtlasSource],
    *,
    weighting: Weighting = "counts",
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
    study: str | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
) -> MuData:
    """Make one samples x genes view per cell type, in natural-log counts per million.

    Parameters
    ----------
    profiles
        What `pseudobulk` returns, or any atlas whose `obs` has `sample` and `cell_type`; or one per study, by name.
    weighting
        "counts" prepares the views for a fit with precision weights: shallow profiles are kept, library sizes and
        highly variable genes are estimated from the counts, and background is what ambient RNA could account for.
        "none" prepares them for MOFA's unweighted likelihood, with TMM and the removal of other types' markers.
    min_cells
        A profile of fewer cells is left out; its sample stays in the other views. By default 2, or 25 with
        `weighting="none"` or a `min_count`.
    min_count
        By default a gene must reach a count that follows the depth in a quarter of the samples, and at least two
        counts' worth of CPM is added before the log. A number gives the paper's rules: edgeR's `filterByExpr` with
        that count (the paper has 100), TMM, ln(1 + CPM) and the removal of other types' markers.
    min_samples
        A cell type with fewer profiles gets no view.
    variable_genes
        "scran" keeps genes above the mean-variance trend, "pagoda" those of normalised variance above 1.5, and "all"
        every gene that varies.
    remove_background
        Remove from each view the genes whose counts may come from other cell types.
    composition
        Add a view of cell-type composition, as centred log-ratios.
    view
        Further views by name: tables of samples x features. The fit scales each of their features to unit variance.
        A name of the form "NAME:composition" marks a table of counts, which become centred log-ratios.
    exclude_genes
        One or more of: a file of gene names, a gene name, or a regular expression to search in ids and symbols.
    exclude_cell_type
        Cell types to leave out of the views and the composition. They remain sources of ambient RNA.
    subset
        Keep the samples with these values: {column: value or values}, "COL=VALUE", or a list of such strings.
    study
        A column that splits the samples into studies. Each study is prepared alone. A view keeps the genes chosen in
        more than half of the studies that measured them, and they are missing in the others.

    Returns
    -------
    A MuData whose modalities hold only the samples that have them. `obs` has the sample-level columns,
    `uns["dropped"]` all that was left out, `uns["markers"]` each cell type's markers, and `uns["contamination"]` the
    estimated share of each type's counts that is RNA of each other type.

    Raises
    ------
    InputError
        If there are too few samples, or no cell type passes the filters.
    """
    options = select_options(ViewOptions, locals())
    maps = read_name_maps(gene_map=gene_map, label_map=label_map)
    named = profiles if isinstance(profiles, Mapping) else {"": profiles}
    atlases = {str(name): load_profiles(source) for name, source in named.items()}
    modalities, samples, uns = _build_modalities(align_studies(atlases, study=study, maps=maps), options)
    with ignore_duplicate_feature_warnings():
        return MuData(modalities, obs=samples, uns=uns)


def build_study_views(studies: Studies, options: ViewOptions) -> ViewSet:
    """Build the views of aligned studies, ready for the fit. This skips the MuData, which is slow to construct."""
    return ViewSet.from_modalities(*_build_modalities(studies, options))


def _build_modalities(
    studies: Studies, options: ViewOptions
) -> tuple[dict[str, AnnData], pd.DataFrame, dict[str, Any]]:
    studies = apply_filters(studies, options)
    samples, cell_counts, dropped = studies.samples, studies.count_cells(), [studies.dropped]
    tables = []
    for name, kind, source in ((*parse_view_name(text), source) for text, source in (options.view or {}).items()):
        tables.append((name, kind, _read_table_view(name, source, samples.index, dropped)))
    if options.composition:
        tables.append((COMPOSITION, COMPOSITION, cell_counts))

    modalities, study_tables = _build_expression_modalities(studies, options, dropped)
    for name, kind, table in tables:
        if name in modalities:
            raise InputError(f"Two views are named {name!r}. Give yours another name.")
        values = VIEW_KINDS[kind].transform(table)
        modalities[name] = AnnData(values.to_numpy(), values[[]], values.T[[]], uns={"kind": kind})

    has_view = samples.index.isin([sample for modality in modalities.values() for sample in modality.obs_names])
    unused = tabulate_exclusions("sample", samples.index[~has_view], "has no profile in any view", "no_profiles")
    settings = options.to_settings() | {"study": studies.column, "gene_overlaps": studies.gene_overlaps}
    uns = {
        "settings": studies.first.settings | settings,
        "dropped": concat_exclusions(dropped[0], unused, *dropped[1:]),
        **study_tables,
        "cell_counts": cell_counts,
        "genes": collect_genes(studies.profiles),
    }
    return modalities, samples[has_view].copy(), uns


def _read_table_view(name: str, source: TableSource, samples: pd.Index, dropped: list[pd.DataFrame]) -> pd.DataFrame:
    """Read a samples x features table, and append its exclusions to `dropped`."""
    table, unmatched_samples = read_table_by_sample(source, samples, role=f"View {name!r}")
    if text := [column for column, dtype in table.dtypes.items() if dtype.kind not in "biuf"]:
        raise InputError(f"View {name!r} has non-numeric columns: {format_name_list(text)}. Remove or encode them.")
    table = table.astype(float)
    is_varying = table.max() > table.min()
    if not is_varying.any():
        raise InputError(f"View {name!r} has no column that varies between the samples. Leave it out.")
    table, exclude = table.loc[:, is_varying].dropna(how="all"), partial(tabulate_exclusions, view=name)
    dropped += [
        exclude("sample", unmatched_samples, "not in the atlas", "unmatched"),
        exclude("profile", samples.difference(table.index, sort=False), "no values in the table", "missing_values"),
        exclude("feature", is_varying.index[~is_varying], "constant or empty", "constant"),
    ]
    return table


def _build_expression_modalities(
    studies: FilteredStudies, options: ViewOptions, dropped: list[pd.DataFrame]
) -> tuple[dict[str, AnnData], dict[str, pd.DataFrame]]:
    """Join the studies' views by cell type, and append the exclusions to `dropped`. Also stack their tables."""
    by_type: dict[str, dict[str, ExpressionView]] = {}
    markers, contamination, modalities = {}, {}, {}
    for name, profiles in studies.profiles.items():
        try:
            built = build_expression_views(profiles, options, studies.excluded.get(name))
        except InputError as error:
            raise InputError(f"Study {name!r}: {error}" if studies.column else str(error)) from None
        for cell_type, part in built.views.items():
            by_type.setdefault(cell_type, {})[name] = part
        markers[name], contamination[name] = built.markers, built.contamination
        records = built.dropped
        dropped.append(records.assign(reason=records["reason"] + f" in {name}") if studies.column else records)

    for cell_type, parts in sorted(by_type.items()):
        kept, others = _select_shared_genes(cell_type, parts, studies)
        if len(kept) < MIN_GENES:
            reason = f"the studies share fewer than {MIN_GENES} of its genes"
            dropped.append(tabulate_exclusions("cell type", [cell_type], reason, "too_few_genes"))
        else:
            reason = "selected in too few of the studies"
            dropped.append(tabulate_exclusions("gene", others, reason, "not_shared", view=cell_type))
            modalities[cell_type] = _build_expression_modality(parts, kept)
    if studies.column and not any(len(by_type[cell_type]) > 1 for cell_type in modalities):
        found = "; ".join(f"{name}: {format_name_list(p.count_cells())}" for name, p in studies.profiles.items())
        raise InputError(f"The studies share no cell type with enough genes ({found}). Give label_map (--label-map).")
    return modalities, {
        key: pd.concat(tables, names=["study"]).reset_index("study").reset_index(drop=True)
        for key, tables in (("markers", markers), ("contamination", contamination))
    }


def _select_shared_genes(
    cell_type: str, parts: dict[str, ExpressionView], studies: Studies
) -> tuple[pd.Index, pd.Index]:
    """Split the selected genes into those selected in most of the studies that measured them, and the rest."""
    votes = pd.concat([part.values.columns.to_series() for part in parts.values()]).value_counts(sort=False)
    profiles = [studies.profiles[name] for name in parts]
    measuring = sum(votes.index.isin(part.genes.index[part.get_measured_genes(cell_type)]) for part in profiles)
    genes, is_shared = votes.index.rename(None), 2 * votes.to_numpy() > measuring
    return genes[is_shared], genes[~is_shared]


def _build_expression_modality(parts: dict[str, ExpressionView], genes: pd.Index) -> AnnData:
    values = pd.concat([part.values.reindex(columns=genes) for part in parts.values()])
    normalisation = pd.DataFrame(
        [(part.normalisation.centre, part.normalisation.prior_cpm, float(part.min_count)) for part in parts.values()],
        list(parts),
        ["tmm_centre", "prior_cpm", "min_count"],
    )
    uns = {"kind": EXPRESSION, "normalisation": normalisation}
    arrays: dict[str, dict[str, np.ndarray | None]] = {
        "tmm_reference": {name: part.normalisation.reference_counts for name, part in parts.items()},
        "dispersions": {name: part.normalisation.dispersions for name, part in parts.items()},
        "background": {name: part.is_background for name, part in parts.items()},
    }
    for key, by_study in arrays.items():
        if all(array is not None for array in by_study.values()):
            uns[key] = pd.DataFrame({name: pd.Series(by_study[name], p.expressed, float) for name, p in parts.items()})
    obs = pd.concat([part.profiles for part in parts.values()])
    return AnnData(np.require(values.to_numpy(), requirements="W"), obs, pd.DataFrame(index=genes), uns=uns)
