"""The report of `cellchoir map-bulk`."""

from collections.abc import Mapping
from functools import partial

import pandas as pd

from cellchoir.mapping.result import BulkMapping
from cellchoir.pl.bulk import (
    bulk_effects,
    bulk_scores,
    bulk_silhouettes,
    select_effects,
    select_signatures,
    split_comparisons,
)
from cellchoir.pl.style import MAX_NAMED_SAMPLES
from cellchoir.report.parts import Page, RenderedFigure, Section, Table, render_axes, render_table
from cellchoir.stats.multiple_testing import MAX_FDR

_MAX_COMPARISONS = 3
_CAPTIONS = {
    "coefficients": "Coefficients, with 95% confidence intervals.",
    "screen": "Each signature against every sample column.",
    "confounders": "Each effect, adjusted for each column that is related to its covariate.",
}
_METHODS = (
    "Programs were mapped to bulk data after Ramirez Flores et al. (2023). "
    "Counts, CPM and TPM were filtered for expressed genes, normalised by TMM and logged; log values were used as they "
    "are. Each gene was centred and scaled within its study. A score is the mean of these values, weighted by the "
    "signature's signed loadings, as a z-score against all gene permutations. "
)


def build_page(result: BulkMapping) -> Page:
    """Show the whole programs, the cell types of the leading ones, all tests, and the studies."""
    factors = pd.Index(result.signatures.loc[result.signatures["cell_type"] != "", "factor"].unique())
    p_values = result.leading_tests.groupby("signature")["p_value"].min().reindex(factors).sort_values(kind="stable")
    # The first program explains most of the atlas, so it is shown whatever its tests say.
    shown = factors[factors.isin([*factors[:1], *p_values.index[:1]])]
    sections = [_build_program_section(result, None)] if (result.signatures["cell_type"] == "").any() else []
    sections += [_build_program_section(result, factor) for factor in shown]
    if len(result.tests):
        sections.append(Section("Tests", render_tests(result.tests, result.design_tables)))
    if result.silhouettes is not None and result.silhouette_tests is not None:
        caption = "Silhouette widths of the samples in their groups, pooled over studies. Higher is better separated."
        figure = render_axes(partial(bulk_silhouettes, result), caption, size=(8, 3.5), data=result.silhouettes)
        table = render_table(result.silhouette_tests, "Each program's widths against those of the composition.")
        sections.append(Section("Programs against composition", [figure, table]))
    studies = render_table(result.studies.reset_index(), "Sample count, scale and gene overlap by study.")
    methods = _METHODS + describe_test_methods(result.tests, "Scores")
    return Page("Programs in bulk data", [*sections, Section("Studies", [studies])], methods)


def render_tests(tests: pd.DataFrame, design_tables: Mapping[str, pd.DataFrame]) -> list[Table]:
    """Render the tests by increasing p-value, and the non-empty tables that accompany them."""
    leading = tests.sort_values("p_value", kind="stable").dropna(axis="columns", how="all")
    if "p_specificity" in leading:
        leading.insert(leading.columns.get_loc("p_adjusted") + 1, "p_specificity", leading.pop("p_specificity"))
    tables = [render_table(leading, "The tests of tests.tsv, by increasing p-value.")] if len(tests) else []
    others = {name: table for name, table in design_tables.items() if len(table)}
    return tables + [render_table(table, _CAPTIONS[name], collapsed=True) for name, table in others.items()]


def describe_test_methods(tests: pd.DataFrame, subject: str) -> str:
    """Name the tests that were run on the `subject`, and describe the specificity test."""
    if tests.empty:
        return ""
    text = f"{subject} were tested as follows: {', '.join(tests['test'].unique())}; with Benjamini-Hochberg adjustment."
    specificity = (
        " Specificity is a permutation test of the signature's t-statistic against up to 999 random signatures of the "
        "same size, weights and expression levels."
    )
    return text + specificity * ("p_specificity" in tests)


def list_tested_columns(tests: pd.DataFrame, samples: pd.DataFrame) -> list[str]:
    """Return the sample columns that are tested terms by themselves."""
    return [name for name in tests["covariate"].unique() if name in samples]


def _build_program_section(result: BulkMapping, factor: str | None) -> Section:
    rows, by = select_signatures(result, factor), next(iter(list_tested_columns(result.tests, result.samples)), None)
    caption = "Each column is a sample. Red is above the other samples of its study, and blue below."
    if factor is not None:
        caption += (
            " A cell type's row scores that type's genes in the whole tissue, so it also moves with the type's "
            "abundance, and with other types that use the same genes."
        )
    row_count = (
        result.signatures["cell_type"] == "" if factor is None else result.signatures["factor"] == factor
    ).sum()
    caption += f" These are the leading {len(rows)} of {row_count:,} signatures." * int(len(rows) < row_count)
    has_long_labels = len(result.scores) <= MAX_NAMED_SAMPLES or len(result.studies) > 1
    height = 1.3 + 1.8 * has_long_labels + 0.22 * len(rows)
    parts: list[RenderedFigure | Table] = [
        render_axes(partial(bulk_scores, result, factor, by=by), caption, size=(9, height), data=result.scores[rows])
    ]
    comparisons = split_comparisons(result.tests[result.tests["signature"].isin(rows)])
    comparisons.sort(key=lambda pair: pair[1]["p_value"].min())
    for name, tests in comparisons[: 1 if factor else _MAX_COMPARISONS]:
        effects = select_effects(tests, rows)
        study_count = effects["study"].nunique()
        size = 8, 0.9 + max(len(rows) * (0.15 + 0.08 * study_count), 0.2 * study_count)
        caption = f"Effects with 95% confidence intervals. Filled markers pass an FDR of {MAX_FDR:.0%}"
        caption += " and the specificity test." if "p_specificity" in tests else "."
        draw = partial(bulk_effects, result, factor, comparison=name)
        parts.append(render_axes(draw, caption, size=size, data=effects))
    return Section("Whole programs" if factor is None else f"{factor} by cell type", parts)
