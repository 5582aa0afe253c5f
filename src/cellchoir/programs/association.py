"""Associations of factors and of cell-type composition with covariates."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import numpy as np
import pandas as pd

from cellchoir.design.associations import NOT_TESTED, analyze_associations
from cellchoir.design.columns import Columns
from cellchoir.design.composition import PSEUDO_FRACTION, analyze_composition
from cellchoir.design.levels import OrdinalLevels, ReferenceLevels
from cellchoir.design.metadata import join_metadata
from cellchoir.design.options import DesignOptions, SurvivalColumns
from cellchoir.design.selection import TEST_DESCRIPTIONS
from cellchoir.design.significance import select_significant
from cellchoir.design.specification import Design
from cellchoir.design.summary import describe_associations, describe_test_notes, describe_unmatched_samples
from cellchoir.errors import InputError, format_name_list, join_words
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters, select_options
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.stats.multiple_testing import MAX_FDR

logger = logging.getLogger(__name__)

type AssociationTable = Literal["associations", "coefficients", "confounders", "screen"]

# The log ratio of a rarer type mostly reflects the sample's number of cells.
_MIN_MEAN_CELLS = 2


@document_parameters
def associate(
    model: FactorModel | pd.DataFrame,
    covariates: Columns = (),
    *,
    donor: str | None = None,
    adjust: Columns = (),
    formula: str | None = None,
    reference_level: ReferenceLevels | None = None,
    ordinal: OrdinalLevels | None = None,
    categorical: Columns = (),
    survival: SurvivalColumns | None = None,
    metadata: TableSource | None = None,
    composition: bool = False,
    table: AssociationTable = "associations",
) -> pd.DataFrame:
    """Test each factor against each covariate or term of a formula, and screen for confounders.

    Independent groups get a Kruskal-Wallis test, unless they are very small. Other independent samples get a linear
    model, samples that share donors a mixed model, and survival Cox regression; there, scores with outliers are
    replaced by normal scores. A sample with a missing value is left out of that test.

    Parameters
    ----------
    model
        A fitted model, or any samples x columns table together with `metadata`.
    covariates
        Sample-level columns to test, each alone.
    adjust
        Columns to adjust every test for. What the model's fit removed (batch, study, `regress_out`) is always included.
    composition
        Test cell-type composition: the model's cell counts, or the table as counts or fractions.
    table
        The table to return: the tests of whole terms; their "coefficients" with confidence intervals; the tests
        adjusted for each of the possible "confounders"; or the "screen" of the factors against every sample column.

    Returns
    -------
    By default a row per factor and term. `statistic` is H or F, t for a number or a trend, or z for survival. `effect`
    is the share of variance explained, the partial correlation, or the log hazard ratio per standard deviation.
    `p_adjusted` is Benjamini-Hochberg over the whole table. `high_in` and `low_in` say where the scores are highest and
    lowest, `donor` which column was used, and `confounded_with` which columns could account for the association.

    Raises
    ------
    InputError
        If a column is missing, has nothing to compare, or is confounded with what it is adjusted for.

    Examples
    --------
    >>> samples = pd.DataFrame({"dose": ["low", "mid", "high"] * 3}, index=list("abcdefghi"))
    >>> scores = pd.DataFrame({"Factor1": [0.1, 1.2, 1.9, -0.2, 0.8, 2.3, 0.3, 1.1, 1.7]}, samples.index)
    >>> tests = associate(scores, ordinal={"dose": ["low", "mid", "high"]}, metadata=samples, table="coefficients")
    >>> tests[["term", "estimate", "lower", "upper"]].round(2).to_numpy().tolist()
    [['dose', 0.95, 0.72, 1.18]]
    """
    options = select_options(DesignOptions, locals() | {"covariate": covariates})
    if table not in (names := get_args(AssociationTable.__value__)):
        raise InputError(f"table is {table!r}; expected one of {format_name_list(names)}.")
    if isinstance(model, pd.DataFrame):
        values = _validate_table(model)
        samples, unmatched = join_metadata(values[[]], metadata)
        design = Design.from_samples(samples, options)
    else:
        values = select_cell_counts(model)[0] if composition else model.scores
        samples, unmatched = join_metadata(model.samples, metadata)
        design = _build_design(model, samples, options)
    if not composition:
        tables = analyze_associations(values, design)
    elif values.max(axis=None) <= 1:
        tables = analyze_composition(values, design, pseudocount=PSEUDO_FRACTION)
    else:
        tables = analyze_composition(values, design)
    for line in describe_unmatched_samples(unmatched) + describe_test_notes(tables.associations):
        logger.warning(line)
    return getattr(tables, table)


def _validate_table(table: pd.DataFrame) -> pd.DataFrame:
    table = table.set_axis(table.index.astype("str"))
    if text := [name for name, dtype in table.dtypes.items() if dtype.kind not in "biuf"]:
        raise InputError(f"The table to test has columns that are not numeric: {format_name_list(text)}.")
    if not table.index.is_unique:
        repeated = table.index[table.index.duplicated()].unique()
        raise InputError(f"The table to test repeats the sample names {format_name_list(repeated)}.")
    return table


def build_model_design(model: FactorModel, options: DesignOptions, *, metadata: TableSource | None = None) -> Design:
    """Build the design of a model's samples, adjusted for what its fit removed."""
    return _build_design(model, join_metadata(model.samples, metadata)[0], options)


def _build_design(model: FactorModel, samples: pd.DataFrame, options: DesignOptions) -> Design:
    removed = {name: model.settings.get(name) for name in ("batch", "study", "regress_out")}
    design = Design.from_samples(samples, options, dropped=model.dropped, **removed)
    if "profiles" not in model.preparation:
        return design
    totals = model.preparation["profiles"][["library_size", "n_cells"]].groupby(level="sample").sum()
    logs = np.log1p(totals.reindex(model.samples.index))
    # Centred within studies, as the scores are. Equal totals must tie.
    return design.add_measurements((logs - logs.groupby(model.studies).transform("mean")).round(9))


def select_cell_counts(model: FactorModel) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the counts (samples x types) that can be compared between samples, and the exclusions of rare types."""
    if "cell_counts" not in model.preparation:
        raise InputError("The model has no cell counts, so composition cannot be tested. Pass them as a table.")
    # Only types that every study has, since a label that a study does not use is not a lack of cells.
    counts = model.preparation["cell_counts"].loc[model.scores.index].dropna(axis="columns")
    rare, reason = counts.columns[counts.mean() < _MIN_MEAN_CELLS], f"under {_MIN_MEAN_CELLS} cells a sample"
    return counts.drop(columns=rare), tabulate_exclusions("composition test", rare, reason, "too_few_cells")


def covariate_variance(model: FactorModel, associations: pd.DataFrame, *, max_fdr: float = MAX_FDR) -> pd.DataFrame:
    """Give the share of each view's variance that a covariate's factors explain together.

    Returns
    -------
    A row per covariate and view: `factors` (those with `p_adjusted` under `max_fdr`) and `variance`, in 0..1.
    """
    found = associations[associations["p_adjusted"] < max_fdr]
    rows = []
    for name in associations["covariate"].unique():
        factors = list(found.loc[found["covariate"] == name, "factor"])
        for view in model.views:
            if len(factors) > 1:
                share = model.compute_variance_explained(view, factors)
            else:  # The fit has stored each factor's own share.
                share = model.variance.at[view, factors[0]] if factors else 0
            rows.append((name, view, ", ".join(factors), share))
    table = pd.DataFrame(rows, columns=["covariate", "view", "factors", "variance"]).astype({"variance": float})
    return table.sort_values("covariate", kind="stable", ignore_index=True)


@dataclass(frozen=True, kw_only=True)
class AssociationAnalysis(Analysis):
    """The tests of each factor against each covariate."""

    TITLE = "Covariates"
    CAPTIONS: ClassVar = {
        "associations": "Each factor against each covariate.",
        "coefficients": "Each contrast and slope in units of the score, with its 95% confidence interval.",
        "confounders": "Each association adjusted for each sample column that is related to its covariate.",
        "screen": "Each factor against every sample column, the library size and the cell number.",
        "covariate_variance": "The share of each view's variance that a covariate's factors explain together.",
    }

    def run(self, context: AnalysisContext) -> Tables:
        """Test the scores."""
        tables = analyze_associations(context.model.scores, context.design)
        return {name: getattr(tables, name) for name in get_args(AssociationTable.__value__)} | {
            "covariate_variance": covariate_variance(context.model, tables.associations),
            "dropped": concat_exclusions(tables.dropped),
        }

    @classmethod
    def describe_methods(cls, model: FactorModel) -> str:
        """Name the tests that were used."""
        tests = model.analyses["associations"].loc[lambda table: table["test"] != NOT_TESTED]
        if tests.empty:
            return ""
        methods = join_words([TEST_DESCRIPTIONS[name] for name in tests["test"].unique()])
        formula, adjusted = model.settings.get("formula"), max(tests["adjusted_for"].fillna(""), key=len)
        if formula:
            adjusted = ", ".join([*model.settings["adjust"], f"the other terms of {formula} (type II tests)"])
        sentences = [
            f"Scores were tested against {', '.join(tests['covariate'].unique())} by {methods}"
            f"{f', adjusted for {adjusted}' if adjusted else ''}, with Benjamini-Hochberg correction over all tests."
        ]
        if "normal_scores" in tests and tests["normal_scores"].any():
            sentences.append("Scores with outliers or heavy tails had a rank-based inverse normal transformation.")
        if "confounders" in model.analyses:
            sentences.append("Each test was repeated with adjustment for each sample column related to its covariate.")
        return " ".join(sentences)


@dataclass(frozen=True, kw_only=True)
class CompositionAnalysis(Analysis):
    """Differential abundance of the cell types."""

    TITLE = "Composition"
    CAPTIONS: ClassVar = {
        "composition_tests": "Each cell type's log ratio to the types that do not change, against each covariate.",
        "composition_coefficients": "The change in the natural log of that ratio, with its 95% confidence interval.",
    }

    def run(self, context: AnalysisContext) -> Tables:
        """Test the cell counts, if the model has them."""
        if "cell_counts" not in context.model.preparation:
            return {}
        counts, dropped = select_cell_counts(context.model)
        tables, names = analyze_composition(counts, context.design), {"factor": "cell_type"}
        return {
            "composition_tests": tables.associations.rename(columns=names),
            "composition_coefficients": tables.coefficients.rename(columns=names),
            "dropped": dropped,
        }

    @classmethod
    def summarize(cls, model: FactorModel) -> Iterator[str]:
        """Name the most significant changes."""
        tests = select_significant(model.analyses["composition_tests"])
        if lines := describe_associations(tests, "composition", name_column="cell_type"):
            yield " ".join(lines)

    @classmethod
    def describe_methods(cls, model: FactorModel) -> str:
        """Describe the log ratios, if any were tested."""
        if not len(model.analyses.get("composition_coefficients", ())):
            return ""
        return "Cell counts were tested likewise, as log ratios to the geometric mean of the unchanged cell types."
