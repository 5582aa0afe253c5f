"""Whether a program reflects a change in the abundance of cell states, or a shift within all states."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.aggregation.cell_statistics import compute_log_moments
from cellchoir.aggregation.pseudobulk import group_rows, read_profile_labels, sum_profiles
from cellchoir.aggregation.studies import Studies
from cellchoir.design.columns import Columns, get_covariate_column
from cellchoir.design.matrices import build_design_matrix, encode_column
from cellchoir.design.significance import select_significant
from cellchoir.design.specification import Design
from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion, concat_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.genes import match_genes
from cellchoir.identifiers.labels import translate_labels
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import select_options
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables, prefix_tables
from cellchoir.programs.association import associate
from cellchoir.programs.enrichment import compute_overrepresentation
from cellchoir.programs.signatures import signatures
from cellchoir.results.base import TableResult
from cellchoir.stats.linear_model import run_linear_test
from cellchoir.stats.multiple_testing import adjust_p_values
from cellchoir.views.normalisation import Normalisation, compute_log_cpm

_MARKER_FDR, _MARKER_LOG2_FOLD_CHANGE = 0.05, 0.5
_SPLIT_FDR = 0.01
_MAX_STATES = 500
_GROUP = ["covariate", "factor", "view"]
_MARKER_COLUMNS = ["view", "state", "gene", "log2_fold_change", "statistic", "p_value", "p_adjusted"]
_SPLIT_COLUMNS = [*_GROUP, "gene", "loading", "eta2_covariate", "eta2_state", "log2_ratio", "eta2_within_states"]
_SPLIT_COLUMNS += ["p_adjusted_covariate", "p_adjusted_state", "dependence"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CellStates(TableResult):
    """How the programs relate to cell states.

    Attributes
    ----------
    markers
        Each state's markers against the other cells of its type: Welch's t-test, adjusted p < 0.05, log2 change >= 0.5.
    enrichment
        Hypergeometric tests of each state's markers in each signature of its cell type.
    variance
        For each signature gene of a factor associated with a covariate: the share of variance that the covariate
        explains between samples (`eta2_covariate`), that the state explains between profiles of sample and state
        (`eta2_state`), their `log2_ratio`, the share that the covariate explains once the state is known
        (`eta2_within_states`), and its `dependence`: "state-dependent", "state-independent" or "neither".
    tests
        Per factor and cell type, a t-test of the mean log ratio; above 0, the program is independent of the states.
    """

    KIND: ClassVar[str] = "states"

    markers: pd.DataFrame
    enrichment: pd.DataFrame
    variance: pd.DataFrame
    tests: pd.DataFrame


def cell_states(
    model: FactorModel,
    atlas: AtlasSource,
    *,
    state: str,
    covariates: Columns = (),
    layer: str | None = None,
    labels: TableSource | None = None,
    label_map: MappingSource | None = None,
) -> CellStates:
    """Relate a model's signatures to the cell states in the atlas that it was fitted on.

    Parameters
    ----------
    model
        A model of views from `build_views`.
    atlas, layer, labels, label_map
        The single cells, which are streamed, and how they were read for the model.
    state
        The column of `obs` that names each cell's state within its type.
    covariates
        The covariates whose factors are split. By default, those of the model's own associations.
    """
    if "profiles" not in model.preparation:
        raise InputError("Cell states need a model of views from build_views, whose samples and cell types are known.")
    associations = associate(model, covariates) if covariates else model.analyses.get("associations")
    maps = read_name_maps(label_map=label_map)
    with select_options(AtlasOptions, locals()).open(atlas) as cells:
        sample = model.settings["sample"]
        _, cell_types = read_profile_labels(cells, sample=sample, cell_type=model.settings["cell_type"])
        views = pd.Categorical(cell_types.map(translate_labels(cell_types.categories, model.cell_types, maps=maps)))
        states = cells.get_labels(state, option="state")
        if (cells.count_cells_per_row() > 1).any():
            raise InputError(f"{cells.name} is aggregated, and state markers need single cells. Leave out state.")
        if len(states.categories) > _MAX_STATES:
            raise InputError(
                f"Column {state!r} has {len(states.categories):,} values, over the limit of {_MAX_STATES} states."
            )
        groups, pooled = group_rows(cells, {"view": views, "state": states})
        grouped = cells.obs.assign(**{state: pd.Categorical.from_codes(groups, pooled.index.astype("str"))})
        profiles = sum_profiles(replace(cells, obs=grouped), sample=sample, cell_type=state)
        sums, squares = compute_log_moments(
            cells, groups, profiles.genes.index.get_indexer(cells.var.index.astype("str"))
        )

    match = match_genes(model.preparation["genes"], profiles.genes, names=("the model", cells.name), min_shared=1)
    genes = pd.Index([match.pairs.get(gene, gene) for gene in profiles.genes.index])
    obs = pooled.iloc[profiles.obs["cell_type"].astype(int), :2].astype("str").reset_index(drop=True)
    obs = obs.join(profiles.obs[["sample", "n_cells"]])
    dropped, markers, splits = list[Exclusion](), [], []
    if unlabelled_count := states.isna().sum():
        dropped.append(Exclusion("cells", f"{unlabelled_count} cells", "", f"no label in {state!r}", "unlabelled"))
    table, min_cells = signatures(model, associations), model.settings["min_cells"]
    for view in model.cell_types:
        rows = np.flatnonzero((pooled["view"] == view) & (pooled["n_cells"] > 1))
        if len(rows) < 2:
            dropped.append(Exclusion("state analysis", view, "", f"fewer than two states in {state!r}", "not_testable"))
            continue
        markers.append(_find_markers(pooled.iloc[rows], sums[rows], squares[rows], genes).assign(view=view))
        is_in_view = (obs["view"] == view) & obs["sample"].isin(model.views[view].index)
        is_large = is_in_view & (obs["n_cells"] >= min_cells) & (profiles.library_sizes > 0)
        dropped += [
            Exclusion("state profile", "|".join(names), view, f"fewer than {min_cells} cells", "too_few_cells")
            for names in obs.loc[is_in_view & ~is_large, ["sample", "state"]].to_numpy()
        ]
        if associations is None:
            continue
        if build_design_matrix([], encode_column(obs["state"][is_large])) is None:
            dropped.append(Exclusion("state split", view, "", "too few states have enough cells", "not_testable"))
            continue
        counts = pd.DataFrame(profiles.get_counts(np.flatnonzero(is_large)), columns=genes)
        splits += _partition_variance(model, view, obs[is_large], counts, select_significant(associations), table)
    if not markers:
        raise InputError(
            f"No cell type has two states in {state!r}. Set state to a column that divides the cell types."
        )

    marker_table = pd.concat(markers, ignore_index=True)[_MARKER_COLUMNS]
    sets = marker_table.rename(columns={"state": "source", "gene": "target"}).assign(weight=1.0)
    variance = pd.concat([pd.DataFrame(), *splits], ignore_index=True).reindex(columns=_SPLIT_COLUMNS)
    enrichment = compute_overrepresentation(model, table, sets).rename(columns={"gene_set": "state"})
    return CellStates(
        markers=marker_table,
        enrichment=enrichment,
        variance=variance,
        tests=_test_log_ratios(variance),
        dropped=concat_exclusions(dropped),
    )


def _find_markers(states: pd.DataFrame, sums: np.ndarray, squares: np.ndarray, genes: pd.Index) -> pd.DataFrame:
    """Test each state's cells against the other cells of the type."""
    sizes = states["n_cells"].to_numpy(dtype=float)[:, None]
    n, total, square = (np.stack([own, own.sum(axis=0) - own]) for own in (sizes, sums, squares))
    mean = total / n
    error = np.maximum(square / n - mean**2, 0) / (n - 1)
    variance = np.where(mean.any(axis=0), error.sum(axis=0) + 1e-30, np.nan)
    statistic = (mean[0] - mean[1]) / np.sqrt(variance)
    p_value = 2 * special.stdtr(variance**2 / ((error**2 / (n - 1)).sum(axis=0) + 1e-60), -np.abs(statistic))
    change = np.log2((np.expm1(mean[0]) + 1e-9) / (np.expm1(mean[1]) + 1e-9))
    p_adjusted = adjust_p_values(p_value)
    rows, columns = np.nonzero((p_adjusted < _MARKER_FDR) & (change >= _MARKER_LOG2_FOLD_CHANGE))
    values = {"log2_fold_change": change, "statistic": statistic, "p_value": p_value, "p_adjusted": p_adjusted}
    table = pd.DataFrame({name: matrix[rows, columns] for name, matrix in values.items()})
    table = table.assign(state=states["state"].astype("str").array[rows], gene=genes[columns])
    return table.sort_values(["state", "statistic"], ascending=[True, False])


def _partition_variance(  # noqa: PLR0917
    model: FactorModel,
    view: str,
    profiles: pd.DataFrame,
    counts: pd.DataFrame,
    tests: pd.DataFrame,
    table: pd.DataFrame,
) -> list[pd.DataFrame]:
    """Partition the variance of a view's signature genes (`table`) between the state and each covariate of `tests`."""
    signature_genes = table[table["view"] == view]
    counts = counts[counts.columns.intersection(model.preparation["tmm_reference"].loc[view].index)]
    normalisation, sizes = Normalisation.fit(counts.to_numpy(), follow_depth=model.settings["min_count"] is None)
    by_state = pd.DataFrame(compute_log_cpm(counts.to_numpy(), sizes, normalisation.prior_cpm), columns=counts.columns)
    tables = []
    for name, factor in (
        tests.loc[tests["covariate"].isin(model.samples.columns), ["covariate", "factor"]].sort_index().to_numpy()
    ):
        genes = signature_genes[(signature_genes["factor"] == factor) & signature_genes["target"].isin(counts.columns)]
        covariate = get_covariate_column(model.samples, name).reindex(model.views[view].index).dropna()
        known = profiles["sample"].isin(covariate.index).to_numpy()
        states, within = encode_column(profiles["state"][known]), encode_column(covariate[profiles["sample"][known]])
        by_sample, y = model.views[view].loc[covariate.index, genes["target"]], by_state.loc[known, genes["target"]]
        fits = [(by_sample, [], encode_column(covariate)), (y, [], states), (y, [states], within)]
        designs = [design for _, others, tested in fits if (design := build_design_matrix(others, tested)) is not None]
        if genes.empty or len(designs) < len(fits):
            continue
        between, state, rest = (
            run_linear_test(values.to_numpy(), design, tested.shape[1])
            for (values, _, tested), design in zip(fits, designs, strict=True)
        )
        p_covariate, p_state = adjust_p_values(between.p_value), adjust_p_values(state.p_value)
        within_states = rest.share * (1 - state.share)
        verdicts = [(p_state < _SPLIT_FDR) & (state.share > within_states), p_covariate < _SPLIT_FDR]
        ratio = np.log2(np.maximum(between.share, 1e-12) / np.maximum(state.share, 1e-12))
        dependence = np.select(verdicts, ["state-dependent", "state-independent"], "neither")
        columns = [name, factor, view, genes["target"], genes["loading"], between.share, state.share, ratio]
        columns += [within_states, p_covariate, p_state, dependence]
        tables.append(pd.DataFrame(dict(zip(_SPLIT_COLUMNS, columns, strict=True))))
    return tables


def _test_log_ratios(variance: pd.DataFrame) -> pd.DataFrame:
    tests = variance.groupby(_GROUP, sort=False)["log2_ratio"].agg(n="size", effect="mean", error="sem").reset_index()
    tests["statistic"] = tests["effect"] / tests.pop("error")
    tests["p_value"] = 2 * special.stdtr(tests["n"].to_numpy(float) - 1, -tests["statistic"].abs().to_numpy(float))
    return tests.assign(p_adjusted=adjust_p_values(tests["p_value"].to_numpy()))


@dataclass(frozen=True, kw_only=True)
class CellStateAnalysis(Analysis):
    """The programs against the cell states of the atlas."""

    TITLE = "Cell states"
    CAPTIONS: ClassVar = {
        "state_tests": "Whether the mean log ratio of the covariate's variance to the state's differs from zero.",
        "state_enrichment": "State markers in the signatures.",
    }
    METHODS_TEXT = (
        "State markers came from Welch's t-tests on single cells, and each signature gene's variance was partitioned "
        "between covariate and state."
    )
    SETTINGS = ("state",)

    state: str | None = None
    atlas: AtlasSource = ()
    layer: str | None = None
    labels: TableSource | None = None
    label_map: MappingSource | None = None

    def is_requested(self) -> bool:
        """Return whether a column of states was named."""
        return self.state is not None

    def validate(self, design: Design, studies: Studies | None) -> None:
        """Require one study."""
        if studies is None or studies.column:
            raise InputError("Cell states need the cells of one study. Run them on each atlas alone.")

    def run(self, context: AnalysisContext) -> Tables:
        """Run `cell_states`."""
        return prefix_tables(cell_states(context.model, **vars(self)), "state")
