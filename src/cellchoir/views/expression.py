"""One study's expression views, built one cell type at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.studies import Studies
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.progress import track_step
from cellchoir.stats.threads import map_in_threads
from cellchoir.views.ambient import estimate_contamination, find_ambient_genes
from cellchoir.views.gene_selection import filter_genes, score_variable_genes
from cellchoir.views.markers import build_marker_table, find_background_genes
from cellchoir.views.normalisation import Normalisation
from cellchoir.views.options import ViewOptions

MIN_GENES = 10
# A study's views hold at most this many values (200 MB), unless that leaves a view fewer genes than this.
_MAX_VALUE_COUNT, _MIN_GENE_LIMIT = 25_000_000, 1000
# The marker test uses each type's deepest profiles: this many, or if it decides the background, this many in all.
_MARKER_PROFILES_PER_TYPE, _MAX_MARKER_PROFILES = 16, 2000


@dataclass(frozen=True)
class ExpressionView:
    """Log CPM of the selected genes. `normalisation` covers all `expressed` genes, and `is_background` marks them."""

    values: pd.DataFrame
    profiles: pd.DataFrame
    expressed: pd.Index
    is_background: np.ndarray
    normalisation: Normalisation
    min_count: float


@dataclass(frozen=True)
class StudyViews:
    """The views by cell type, each type's markers and contamination by other types, and the exclusions."""

    views: dict[str, ExpressionView]
    markers: pd.DataFrame
    contamination: pd.DataFrame
    dropped: pd.DataFrame


@dataclass(frozen=True)
class _CellTypeSummary:
    """One cell type's usable rows, and its genes' total counts (NaN if not measured) and filter result."""

    rows: np.ndarray
    sums: np.ndarray
    is_expressed: np.ndarray
    min_count: float


def build_expression_views(profiles: Profiles, options: ViewOptions, excluded: Profiles | None = None) -> StudyViews:
    """Build a view for each cell type that has enough samples and genes, and raise `InputError` if none has.

    The cell types of `excluded` get no view, but are sources of ambient RNA.
    """
    if len(profiles.samples) < options.min_samples:
        raise InputError(
            f"Column {profiles.settings['sample']!r} has only {len(profiles.samples)} samples "
            f"({format_name_list(profiles.samples.index)}), and min_samples is {options.min_samples}. "
            "Set sample to the column of biological samples, or add samples."
        )
    rows_by_type, small_profiles = profiles.select_rows_by_type(options.resolved_min_cells)
    with track_step("Finding cell-type markers"):
        summaries = _summarize_cell_types(profiles, options)
        differences = _test_markers(profiles, summaries if options.remove_background else {}, options)
    markers = differences[differences["log2_fold_change"] > 0].reset_index(drop=True)
    contamination = pd.DataFrame()
    if options.is_count_aware and options.remove_background and summaries:
        sources = summaries if excluded is None else summaries | _summarize_cell_types(excluded, options)
        sums = pd.DataFrame([summary.sums for summary in sources.values()], list(sources), profiles.genes.index)
        contamination = estimate_contamination(sums).loc[list(summaries)]
        reasons = {name: "ambient RNA from " + find_ambient_genes(sums, row) for name, row in contamination.iterrows()}
    else:
        evidence = differences if options.min_count is None else markers  # The paper's rule uses the markers alone.
        reasons = {name: "background: a marker of " + find_background_genes(evidence, name) for name in summaries}

    with track_step("Building views"):
        results = map_in_threads(
            lambda name: _build_view(profiles, name, summaries.get(name), reasons.get(name), options), rows_by_type
        )
    views = {name: view for name, (view, _) in zip(rows_by_type, results, strict=True) if view is not None}
    dropped = concat_exclusions(small_profiles, *(table for _, tables in results for table in tables))
    if not views:
        raise InputError(_describe_missing_views(profiles, dropped, options))
    pairs = contamination.rename_axis(index="cell_type", columns="source").stack().rename("contamination").reset_index()
    return StudyViews(views, markers, pairs[pairs["cell_type"] != pairs["source"]], dropped)


def iterate_expressed_views(
    studies: Studies, preparation: Mapping[str, pd.DataFrame]
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each view's name and values on all its expressed genes except the background; NaN where a study has none.

    `studies` are the profiles that the views were built from. Batch and other nuisance effects are not removed.
    """
    if len(absent := preparation["normalisation"].index.unique("study").difference(list(studies.profiles))):
        raise InputError(
            f"The views were built from the studies {format_name_list(absent)}, but the profiles have "
            f"{format_name_list(studies.profiles)}. Give the profiles by study, with the same names."
        )
    for view in preparation["normalisation"].index.unique("view"):
        library_sizes, parts = preparation["profiles"].loc[view, "library_size"], []
        for study in preparation["normalisation"].loc[view].index:
            profiles, (normalisation, genes) = studies.profiles[study], Normalisation.load(preparation, view, study)
            rows = np.flatnonzero(
                (profiles.obs["cell_type"] == view) & profiles.obs["sample"].isin(library_sizes.index)
            )
            genes = genes[preparation["background"].loc[view, study].dropna().to_numpy() == 0]
            samples = pd.Index(profiles.obs["sample"].iloc[rows])
            counts = profiles.get_counts(rows, profiles.genes.index.get_indexer(genes))
            values = normalisation.transform(counts.astype(np.float32), library_sizes[samples].to_numpy(np.float32))
            parts.append(pd.DataFrame(values, samples, genes.rename("feature"), copy=False))
        yield view, pd.concat(parts) if parts[1:] else parts[0]


def _summarize_cell_types(profiles: Profiles, options: ViewOptions) -> dict[str, _CellTypeSummary]:
    rows_by_type, _ = profiles.select_rows_by_type(options.resolved_min_cells)

    def summarize_cell_type(name: str) -> _CellTypeSummary:
        is_measured, counts = profiles.get_measured_genes(name), profiles.get_counts(rows_by_type[name])
        counts[:, ~is_measured] = 0
        is_expressed, min_count = filter_genes(counts, options)
        sums = np.where(is_measured, counts.sum(axis=0, dtype=np.int64), np.nan)
        return _CellTypeSummary(rows_by_type[name], sums, is_expressed & is_measured, min_count)

    names = [name for name, rows in rows_by_type.items() if len(rows)]
    return dict(zip(names, map_in_threads(summarize_cell_type, names), strict=True))


def _test_markers(profiles: Profiles, summaries: dict[str, _CellTypeSummary], options: ViewOptions) -> pd.DataFrame:
    # Types too rare for a view are tested as well, since their RNA is in the background too.
    tested = np.any([summary.is_expressed for summary in summaries.values()], axis=0)
    if len(summaries) < 2 or not tested.any():
        return pd.DataFrame({"cell_type": "", "gene": "", "log2_fold_change": 0.0, "p_adjusted": 1.0}, index=[])
    limit = max(_MARKER_PROFILES_PER_TYPE, 0 if options.is_count_aware else _MAX_MARKER_PROFILES // len(summaries))
    by_depth = [s.rows[np.argsort(-profiles.library_sizes[s.rows], kind="stable")] for s in summaries.values()]
    rows = np.concatenate([np.sort(rows[:limit]) for rows in by_depth])
    cell_types = pd.Categorical(profiles.obs["cell_type"].to_numpy()[rows], list(summaries))
    measured = np.array([~np.isnan(summary.sums[tested]) for summary in summaries.values()])
    counts, genes = profiles.get_counts(rows, tested), profiles.genes.index[tested]
    return build_marker_table(counts, cell_types, genes, measured, prefilter=options.is_count_aware)


def _build_view(
    profiles: Profiles, name: str, summary: _CellTypeSummary | None, reasons: pd.Series | None, options: ViewOptions
) -> tuple[ExpressionView | None, list[pd.DataFrame]]:
    """Build one view and list its exclusions. `reasons` says for each background gene why it is one."""
    if summary is None or reasons is None or len(summary.rows) < options.min_samples:
        reason = f"fewer than {options.min_samples} samples have {options.resolved_min_cells} or more cells"
        return None, [tabulate_exclusions("cell type", [name], reason, "too_few_samples")]
    counts, obs = profiles.get_counts(summary.rows, summary.is_expressed), profiles.obs.iloc[summary.rows]
    has_counts = counts.any(axis=1)
    counts = counts if has_counts.all() else counts[has_counts]
    if counts.shape[1] < MIN_GENES or len(counts) < options.min_samples:
        reason = f"fewer than {MIN_GENES} genes reach {summary.min_count:g} counts"
        return None, [tabulate_exclusions("cell type", [name], reason, "too_few_genes")]

    all_genes, is_measured = profiles.genes.index, ~np.isnan(summary.sums)
    genes = all_genes[summary.is_expressed]
    follow_depth, tmm = options.min_count is None, not options.is_count_aware
    counts = counts if tmm else counts.astype(np.float32)
    normalisation, library_sizes = Normalisation.fit(counts, follow_depth=follow_depth, tmm=tmm)
    scores = score_variable_genes(counts, library_sizes, normalisation, options)
    is_background = reasons.index.get_indexer(genes) >= 0
    is_candidate = (scores > 0) & ~is_background
    if is_candidate.sum() < MIN_GENES:
        reason = f"fewer than {MIN_GENES} variable genes remain"
        return None, [tabulate_exclusions("cell type", [name], reason, "too_few_genes")]
    limit, is_kept = max(_MIN_GENE_LIMIT, _MAX_VALUE_COUNT // len(profiles.obs)), is_candidate.copy()
    if options.is_count_aware and options.variable_genes != "all":
        is_kept[np.argsort(np.where(is_candidate, -scores, np.inf), kind="stable")[limit:]] = False

    exclude, low = partial(tabulate_exclusions, view=name), f"under {summary.min_count:g} counts in too many samples"
    reasons = reasons[genes[is_background]].sort_values(kind="stable")
    dropped = [
        exclude("profile", obs["sample"][~has_counts], "no counts in the expressed genes", "no_counts"),
        exclude("gene", all_genes[~is_measured], "not measured", "not_measured"),
        exclude("gene", all_genes[is_measured & ~summary.is_expressed], low, "low_expression"),
        exclude("gene", genes[~is_candidate & ~is_background], "not variable", "not_variable"),
        exclude("gene", genes[is_candidate & ~is_kept], f"not among the {limit} most variable", "subsampled"),
        exclude("gene", reasons.index, "", "ambient_rna").assign(reason=reasons.array),
    ]
    table = obs[has_counts].set_index("sample")[["n_cells"]].assign(library_size=library_sizes)
    values = normalisation.transform(counts.compress(is_kept, axis=1), library_sizes)
    view = pd.DataFrame(values, table.index, genes[is_kept], copy=False)
    return ExpressionView(view, table, genes, is_background, normalisation, summary.min_count), dropped


def _describe_missing_views(profiles: Profiles, dropped: pd.DataFrame, options: ViewOptions) -> str:
    max_cells = profiles.count_cells().apply(lambda counts: counts.nlargest(options.min_samples).min()).max()
    if max_cells < options.resolved_min_cells:
        return (
            f"No cell type has {options.resolved_min_cells} or more cells in at least {options.min_samples} samples; "
            f"the best has {max_cells}. Lower min_cells (--min-cells), or use coarser cell types."
        )
    excluded_types = dropped[dropped["kind"] == "cell type"].head(5)
    return (
        f"No cell type is left ({'; '.join(excluded_types['name'] + ': ' + excluded_types['reason'])}). "
        "Lower min_count (--min-count), or set variable_genes to 'all'."
    )
