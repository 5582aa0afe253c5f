"""Differential expression by cell type, and its agreement with the loadings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.pseudobulk import load_profiles
from cellchoir.aggregation.studies import Studies, align_studies
from cellchoir.design.columns import Columns
from cellchoir.design.hypotheses import Hypothesis
from cellchoir.design.levels import MAX_LEVELS, OrdinalLevels, ReferenceLevels
from cellchoir.design.matrices import build_design_matrix
from cellchoir.design.metadata import join_metadata
from cellchoir.design.options import DesignOptions, SurvivalColumns
from cellchoir.design.specification import Design
from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion, concat_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.io.single_cell.atlas import AtlasSource
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters, select_options
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.progress import track_step
from cellchoir.stats.correlation import compute_correlation
from cellchoir.stats.gene_filter import select_expressed_genes
from cellchoir.stats.multiple_testing import MAX_FDR, adjust_p_values
from cellchoir.stats.quasi_likelihood import QuasiLikelihoodTest, fit_quasi_likelihood
from cellchoir.stats.tmm import compute_tmm_factors

CONTRAST = ["view", "covariate", "contrast"]
_COLUMNS = [*CONTRAST, "gene", "log2_fold_change", "log_cpm", "statistic", "p_value", "p_adjusted", "n", "design"]
_EDGER_MIN_PROP = 0.7
# The test has no precision weights, so it does not take the smallest profiles of a weighted fit.
_MIN_CELLS = 10


@dataclass(frozen=True, kw_only=True)
class DifferentialAnalysis(Analysis):
    """Differential expression for the design of the fit."""

    TITLE = "Differential expression"
    CAPTIONS: ClassVar = {
        "differential": "The most significant genes.",
        "differential_agreement": "Correlation of fold changes with loadings.",
    }
    METHODS_TEXT = (
        "Differential expression was tested by quasi-likelihood F-tests (Lund et al. 2012), with donors as replicates."
    )
    SETTINGS = ("differential",)

    differential: bool = False
    min_cells: int | None = None

    def is_requested(self) -> bool:
        """Return `differential`."""
        return self.differential

    def validate(self, design: Design, studies: Studies | None) -> None:
        """Require a term to test."""
        if not design.options.has_terms:
            raise InputError("Differential expression needs groups to compare. Name a covariate (--covariate).")

    def run(self, context: AnalysisContext) -> Tables:
        """Test the genes, and correlate their fold changes with the loadings."""
        assert context.studies is not None
        min_cells = max(context.model.settings["min_cells"], _MIN_CELLS) if self.min_cells is None else self.min_cells
        table, dropped = run_differential_tests(context.studies, context.design, min_cells=min_cells)
        agreement = loading_agreement(context.model, table)
        return {"differential": table, "differential_agreement": agreement, "dropped": concat_exclusions(dropped)}


@document_parameters
def differential_expression(
    profiles: AtlasSource,
    covariates: Columns = (),
    *,
    donor: str | None = None,
    batch: str | None = None,
    adjust: Columns = (),
    formula: str | None = None,
    reference_level: ReferenceLevels | None = None,
    ordinal: OrdinalLevels | None = None,
    categorical: Columns = (),
    survival: SurvivalColumns | None = None,
    metadata: TableSource | None = None,
    min_cells: int = 25,
    min_count: float = 10,
) -> pd.DataFrame:
    """Test every gene in every cell type, for each term of the design, by a quasi-likelihood F-test.

    Donors are the replicates: a donor's samples in one group are summed. If most donors are in several groups, the
    model has a term for each donor. Groups are compared in pairs, a number or trend per unit, and a spline by all its
    coefficients together. For `survival`, genes are tested against the donors' log-rank scores.

    Parameters
    ----------
    profiles
        What `pseudobulk` returns.
    covariates
        Sample columns to test.
    batch
        A column that enters the model as groups. It is refused if confounded with a covariate.
    min_cells, min_count
        The fewest cells in a profile, and the count that a gene must reach in a group's worth of samples.

    Returns
    -------
    A row per cell type (`view`), `contrast` and `gene`. For "b vs a", a positive `log2_fold_change` is higher in b.
    `p_adjusted` is Benjamini-Hochberg within a cell type and contrast. `attrs["dropped"]` lists what was not tested.
    """
    options, data = select_options(DesignOptions, locals() | {"covariate": covariates}), load_profiles(profiles)
    design = Design.from_samples(join_metadata(data.samples, metadata)[0], options, batch=batch, dropped=data.dropped)
    studies = align_studies({"": data}, study=None)
    table, dropped = run_differential_tests(studies, design, min_cells=min_cells, min_count=min_count)
    if table.empty:
        reasons = "; ".join(concat_exclusions(dropped)["reason"].unique()[-3:]) or "no covariate was named"
        raise InputError(f"Nothing could be tested: {reasons}. Lower min_cells, or adjust for less.")
    table.attrs["dropped"] = tuple(dropped)
    return table


def run_differential_tests(
    studies: Studies, design: Design, *, min_cells: int, min_count: float = 10
) -> tuple[pd.DataFrame, list[Exclusion]]:
    """Run the tests of `differential_expression` on checked input; also list what could not be tested."""
    for term in design.terms:
        if term.kind == "groups" and (level_count := len(term.variables[0].levels)) > MAX_LEVELS:
            raise InputError(
                f"Covariate {term.name!r} has {level_count} groups, and differential expression compares at most "
                f"{MAX_LEVELS}. Merge groups, or leave it out."
            )
    by_type: dict[str, list[tuple[Profiles, np.ndarray]]] = {}
    tables, dropped = list[pd.DataFrame](), list[Exclusion]()
    for profiles in studies.profiles.values():
        rows_by_type, small_profiles = profiles.select_rows_by_type(min_cells)
        dropped += [record._replace(kind="differential profile") for record in small_profiles]
        for view, rows in rows_by_type.items():
            by_type.setdefault(view, []).append((profiles, rows))
    with track_step("Testing differential expression", total=len(by_type)) as advance:
        for view, parts in by_type.items():
            counts = _read_counts(view, [part for part in parts if len(part[1])] or parts)
            for term in design.terms:
                try:
                    hypothesis = design.build_hypothesis(term, counts.index)
                    tables += [table.assign(view=view) for table in _test_term(counts, hypothesis, min_count)]
                except InputError as error:
                    dropped.append(Exclusion("differential test", term.name, view, str(error), "not_testable"))
            advance(1)
    return pd.concat([pd.DataFrame(), *tables], ignore_index=True).reindex(columns=_COLUMNS), dropped


def _read_counts(view: str, parts: list[tuple[Profiles, np.ndarray]]) -> pd.DataFrame:
    """Return one cell type's counts, samples x the genes that all studies measured."""
    tables = []
    for profiles, rows in parts:
        is_measured = profiles.get_measured_genes(view)
        labels = profiles.obs["sample"].iloc[rows], profiles.genes.index[is_measured]
        tables.append(pd.DataFrame(profiles.get_counts(rows, is_measured), *labels, copy=False))
    return pd.concat(tables, join="inner")


def _test_term(counts: pd.DataFrame, hypothesis: Hypothesis, min_count: float) -> Iterator[pd.DataFrame]:
    replicates, matrix, adjusted_for = _build_replicates(hypothesis)
    summed = _build_indicators(replicates) @ counts.loc[hypothesis.samples].to_numpy(dtype=float)
    groups = hypothesis.groups
    group_size = None if groups is None else groups.groupby(replicates).first().value_counts().min()
    is_kept = select_expressed_genes(summed, min_count=min_count, min_prop=_EDGER_MIN_PROP, group_size=group_size)
    if not is_kept.any():
        raise InputError(f"no gene reaches {min_count:g} counts in enough samples")
    summed = summed[:, is_kept]
    fit = fit_quasi_likelihood(summed, matrix, library_sizes=summed.sum(axis=1) * compute_tmm_factors(summed))

    nuisance_count, results = matrix.shape[1] - hypothesis.tested_count, {}
    if any(variable.kind == "spline" for variable in hypothesis.term.variables):
        f_statistic, p_value = fit.test_submodel(fit.design[:, :nuisance_count])
        results["any change"] = QuasiLikelihoodTest(np.full(len(p_value), np.nan), f_statistic, p_value, fit.log_cpm)
    else:
        unit = "per log-rank score" if hypothesis.term.kind == "survival" else "per unit"
        for level, baseline, weights in hypothesis.contrasts:
            results[f"{level} vs {baseline}" if baseline else level or unit] = fit.test(
                np.pad(weights, (nuisance_count, 0))
            )
    for contrast, result in results.items():
        columns = {
            "covariate": hypothesis.name,
            "contrast": contrast,
            "gene": counts.columns[is_kept],
            "log2_fold_change": result.log2_fold_change,
            "log_cpm": result.log_cpm,
            "statistic": result.f_statistic,
            "p_value": result.p_value,
            "p_adjusted": adjust_p_values(result.p_value),
            "n": len(matrix),
            "design": " + ".join([hypothesis.name, *adjusted_for]),
        }
        yield pd.DataFrame(columns).sort_values("p_value", kind="stable")


def _build_replicates(hypothesis: Hypothesis) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return the replicate that each sample is summed into, the replicates' design matrix, and its other terms."""
    if hypothesis.donors is None:
        return np.arange(len(hypothesis.samples)), hypothesis.matrix, hypothesis.adjusted_for
    donors, variables = pd.factorize(hypothesis.donors)[0], hypothesis.term.variables
    keys = np.column_stack([donors, *(variable.values[hypothesis.rows] for variable in variables)])
    unique_keys, replicates = np.unique(keys, axis=0, return_inverse=True)
    replicate_donors = unique_keys[:, 0].astype(int)

    def build_matrix(replicates: np.ndarray, *donor_terms: np.ndarray) -> np.ndarray | None:
        means = _build_indicators(replicates) @ hypothesis.matrix / np.bincount(replicates)[:, None]
        nuisance, tested = np.hsplit(means, [-hypothesis.tested_count])
        return build_design_matrix([*donor_terms, nuisance], tested)

    # With few repeated donors, donor terms would discard all the others.
    if (np.bincount(replicate_donors) > 1).mean() >= 0.5:
        matrix = build_matrix(replicates, np.eye(donors.max() + 1)[replicate_donors, 1:])
        if matrix is not None:
            return replicates, matrix, (str(hypothesis.donors.name), *hypothesis.adjusted_for)
    # Ignoring a donor in two groups is conservative. A number such as age at each visit barely changes within a
    # donor, and the visits would count as independent, so there each donor is one replicate.
    if any(variable.kind not in ("groups", "trend") for variable in variables):
        replicates = donors
    if (matrix := build_matrix(replicates)) is None:
        raise InputError("too few samples with enough cells to separate it from the other terms")
    return replicates, matrix, hypothesis.adjusted_for


def _build_indicators(groups: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))


def loading_agreement(model: FactorModel, differential: pd.DataFrame) -> pd.DataFrame:
    """Correlate each factor's loadings with each contrast's log fold changes, over the genes that both have.

    Returns
    -------
    `factor`, `view`, `covariate`, `contrast`, `n_genes`, `n_significant` (of all tested, at a 5% false discovery rate)
    and Pearson's `correlation`.
    """
    rows = []
    for (view, covariate, contrast), tests in differential.groupby(CONTRAST, sort=False):
        if view not in model.cell_types:
            continue
        changes = tests.set_index("gene")["log2_fold_change"].dropna()
        loadings, changes = model.loadings.loc[view].align(changes, "inner", axis=0)
        if len(changes) > 2:
            counts = len(changes), (tests["p_adjusted"] < MAX_FDR).sum()
            correlations = zip(loadings, compute_correlation(loadings.to_numpy().T, changes.to_numpy()), strict=True)
            rows += [(factor, view, covariate, contrast, *counts, r) for factor, r in correlations]
    return pd.DataFrame(rows, columns=["factor", *CONTRAST, "n_genes", "n_significant", "correlation"])
