"""The result of `deconvolve`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import h5py
import pandas as pd
from anndata import AnnData
from anndata.io import read_elem

from cellchoir.deconvolution.cohort_effects import CohortEffects
from cellchoir.deconvolution.diagnostics import list_collinear_pairs
from cellchoir.design.significance import select_significant
from cellchoir.design.summary import describe_associations, describe_test_notes, describe_unmatched_samples
from cellchoir.errors import InputError, format_name_list
from cellchoir.results.conversion import ConvertibleResult
from cellchoir.results.store import open_hdf5

_EXPRESSION = "expression.h5ad"
_NOTABLE_UNEXPLAINED, _MIN_CELLS, _MAX_SCORE_SD = 0.2, 10, 0.7
_MAX_FINDINGS = 10
CONTENT_ADVICE = (
    "For cell fractions, give known fractions (--known-fractions), weights (--weights) or RNA per cell "
    "(--content TABLE, or --content equal)."
)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Deconvolution(ConvertibleResult):
    """The composition of bulk samples.

    Attributes
    ----------
    cell_fractions, rna_fractions
        Samples x cell types: each type's share of the cells, and of the RNA, of the reference's types. Rows sum to 1.
        `cell_fractions` is None if nothing informed RNA content. `fractions` is the first that exists.
    intervals, sum_intervals
        `sample`, `cell_type`, and the `lower` and `upper` ends of the 90% confidence interval of `fractions`; empty for
        a method that has none. And the same for the summed `fraction` of collinear `cell_types`, if there are any.
    diagnostics
        By sample: whether it is `flagged` because the reference does not fit; the `misfit` of its markers; the
        `correlation` of its logs with the fitted mixture's; the share of its RNA that is `unexplained` and the leading
        `unexplained_genes`; `shared_rna`, its share on genes that the reference has; the method's own columns; the
        `content_source`; and the pairs of types that are `too_alike` to separate.
    content
        By cell type: the relative RNA `content` per cell that was used, and the reference's `n_cells`.
    content_source
        A phrase that ends "RNA content was ...".
    type_pairs
        Each `cell_type` and `other`, their `n_separating_genes`, and whether they are `too_alike`.
    expression, expression_tests
        Each type's expression in each sample, and with covariates its tests within each type.
    cohort_effects
        What `choir` learnt from the cohort, for scoring later samples alike.
    scores, score_sd
        With programs, samples x factors: the scores on the model's scale, and their standard deviations.
    samples
        With covariates, their values by sample.
    tests
        With covariates, a row for each and each `name`: a cell type if `kind` is "composition", a factor if it is
        "state". `state_could_explain` marks a type whose markers do not change together. The other columns are those of
        `associate`.
    coefficients, screen, confounders
        With covariates: effects with confidence intervals, each response against every sample column, and the tests
        adjusted for each possible confounder.
    silhouettes, silhouette_tests
        With programs, each sample's silhouette width for each `covariate` of groups, by composition and by state;
        and the comparison of the two within each group.
    notes
        What the method has to say, and how many genes were shared.
    """

    KIND: ClassVar[str] = "deconvolution"

    cell_fractions: pd.DataFrame | None
    rna_fractions: pd.DataFrame
    intervals: pd.DataFrame
    diagnostics: pd.DataFrame
    content: pd.DataFrame
    content_source: str
    type_pairs: pd.DataFrame
    notes: list[str]
    sum_intervals: pd.DataFrame | None = None
    cohort_effects: CohortEffects | None = None
    expression: AnnData | None = None
    expression_tests: pd.DataFrame | None = None
    scores: pd.DataFrame | None = None
    score_sd: pd.DataFrame | None = None
    samples: pd.DataFrame | None = None
    tests: pd.DataFrame | None = None
    coefficients: pd.DataFrame | None = None
    screen: pd.DataFrame | None = None
    confounders: pd.DataFrame | None = None
    silhouettes: pd.DataFrame | None = None
    silhouette_tests: pd.DataFrame | None = None

    @property
    def fractions(self) -> pd.DataFrame:
        """The cell fractions, or the RNA fractions if there are none."""
        return self.rna_fractions if self.cell_fractions is None else self.cell_fractions

    @property
    def MATRIX(self) -> str:  # type: ignore[override]  # noqa: N802
        """The field that `to_anndata` takes as `X`."""
        return "rna_fractions" if self.cell_fractions is None else "cell_fractions"

    def get_cohort_effects(self) -> CohortEffects:
        """Return `cohort_effects`, or raise `InputError` if the result has none."""
        if self.cohort_effects is None:
            raise InputError("That result has no cohort effects. Give one of method 'choir' without per_sample.")
        return self.cohort_effects

    def findings(self) -> list[str]:
        """Say whether the reference fits, which types are most common, where content came from, and what to doubt."""
        n_samples, n_types = self.fractions.shape
        common = ", ".join(f"{name} {mean:.0%}" for name, mean in self.fractions.mean().nlargest(4).items())
        unit, content = "cells", f"RNA content was {self.content_source}."
        if self.cell_fractions is None:
            unit, content = "RNA", f"These are RNA fractions, not cell fractions: {content} {CONTENT_ADVICE}"
        headline = (
            f"Estimated {n_types} cell type{'s' * (n_types > 1)} in {n_samples:,} sample{'s' * (n_samples > 1)} with "
            f"{self.settings['method']}. Most common, as a mean share of {unit}: {common}."
        )
        flagged, unexplained = self._describe_flagged_samples(), self._describe_unexplained_rna()
        lines = [*flagged, headline, content, *describe_unmatched_samples(self.dropped), *self._summarize_tests()]
        lines += [*unexplained, *self._list_cautions(), *self._summarize_scores(), *self.notes]
        return [*lines[: _MAX_FINDINGS - 1], " ".join(lines[_MAX_FINDINGS - 1 :])][: len(lines)]

    @property
    def _is_flagged(self) -> pd.Series:
        return self.diagnostics.get("flagged", pd.Series(False, self.diagnostics.index))  # Format 1 has no such column.

    def _describe_flagged_samples(self) -> list[str]:
        if (flagged := self.diagnostics[self._is_flagged]).empty:
            return []
        return [
            f"The reference does not fit {len(flagged):,} of {len(self.diagnostics):,} samples "
            f"({format_name_list(flagged.index, 3)}), so their fractions and intervals are unreliable. It may be of "
            f"another tissue, or lack a major cell type such as tumour cells: {_describe_worst_sample(flagged)}."
        ]

    def _describe_unexplained_rna(self) -> list[str]:
        rows = self.diagnostics[(self.diagnostics["unexplained"] > _NOTABLE_UNEXPLAINED) & ~self._is_flagged]
        if rows.empty:
            return []
        return [
            f"The reference cannot explain over {_NOTABLE_UNEXPLAINED:.0%} of the RNA of {len(rows):,} "
            f"{'further ' * bool(self._is_flagged.any())}sample{'s' * (len(rows) > 1)}: "
            f"{_describe_worst_sample(rows)}. It may lack a cell type; fractions are of the types that it has."
        ]

    def _list_cautions(self) -> list[str]:
        dropped = self.dropped.groupby("kind")["name"].agg(list)
        groups = [] if self.sum_intervals is None else self.sum_intervals["cell_types"].unique()
        cautions = (
            (list_collinear_pairs(self.type_pairs), "Too alike to separate, so rely on their sum"),
            (groups, "Collinear, so sum_intervals.tsv has intervals of their sums"),
            (self.content.index[self.content["n_cells"] < _MIN_CELLS], f"Under {_MIN_CELLS} reference cells"),
            (dropped.get("cell type", []), "Cell types left out"),
            (dropped.get("sample", []), "Samples left out"),
            (dropped.get("known fractions", []), "Known fractions not used"),
        )
        sentences = [f"{remark}: {format_name_list(names)}." for names, remark in cautions if len(names)]
        sentences += [f"{reason.capitalize()}." for reason in self.dropped.query("code == 'calibration'")["reason"]]
        return [" ".join(sentences)] if sentences else []

    def _summarize_scores(self) -> list[str]:
        if self.score_sd is None or self.score_sd.columns.empty:
            return []
        n_factors = self.score_sd.shape[1]
        line = f"The scores of {n_factors} program{'s' * (n_factors > 1)} were fitted together with the fractions."
        if len(uncertain := self.score_sd.columns[self.score_sd.median() > _MAX_SCORE_SD]):
            line += f" The bulk says little of {format_name_list(uncertain)} (standard deviation over {_MAX_SCORE_SD})."
        return [line]

    def _summarize_tests(self) -> list[str]:
        if self.tests is None:
            return []
        lines = []
        for kind, tests in self.tests.groupby("kind"):
            subject = "RNA composition" if kind == "composition" and self.cell_fractions is None else str(kind)
            lines += describe_associations(tests, subject, name_column="name")
            significant = select_significant(tests)
            if len(names := significant.loc[significant.get("state_could_explain", []), "name"].unique()):
                lines[-1] += f" A change of cell state could explain {format_name_list(names)}: the markers disagree."
                lines[-1] += " Programs (--programs) can tell the two apart." * (self.scores is None)
        for covariate, widths in [] if self.silhouettes is None else self.silhouettes.groupby("covariate"):
            means = widths.groupby("embedding")["silhouette"].mean()
            lines.append(
                f"The groups of {covariate!r} have a mean silhouette width of {means['state']:.2f} by state and "
                f"{means['composition']:.2f} by composition."
            )
        return lines + describe_test_notes(self.tests)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        labelled = ("cell_fractions", "rna_fractions", "diagnostics", "content", "scores", "score_sd")
        long = ("intervals", "sum_intervals", "type_pairs", "tests", "coefficients", "screen", "confounders")
        tables = {
            name: table.reset_index(allow_duplicates=True) if name in labelled else table
            for name in (*labelled, *long, "expression_tests", "silhouettes", "silhouette_tests")
            if (table := getattr(self, name)) is not None
        }
        if self.cohort_effects is not None:
            tables["gene_effects"] = self.cohort_effects.genes.rename_axis("gene").reset_index()
        return tables | super().tables()

    def write_files(self, directory: Path) -> None:
        """Write the store, the tables and any expression into an existing directory."""
        super().write_files(directory)
        if self.expression is not None:
            self.expression.copy().write_h5ad(directory / _EXPRESSION)  # Writing turns text into categories in place.

    @classmethod
    def read_files(cls, directory: Path) -> Self:
        """Undo `write_files`."""
        result = super().read_files(directory)
        if not (directory / _EXPRESSION).exists():
            return result
        with open_hdf5(directory / _EXPRESSION) as file:
            expression: Any = read_elem(file)
        return replace(result, expression=expression)

    def _get_stored_fields(self) -> dict[str, Any]:
        fields = {name: value for name, value in super()._get_stored_fields().items() if name != "expression"}
        return fields | {"cohort_effects": self.cohort_effects and self.cohort_effects.to_fields()}

    @classmethod
    def _read_fields(cls, file: h5py.File) -> dict[str, Any]:
        fields = super()._read_fields(file)
        effects = fields.get("cohort_effects")
        return fields | {"cohort_effects": effects and CohortEffects.from_fields(effects)}


def _describe_worst_sample(diagnostics: pd.DataFrame) -> str:
    worst = diagnostics.loc[diagnostics["unexplained"].idxmax()]
    genes = f", led by {worst['unexplained_genes']}" if worst["unexplained_genes"] else ""
    return f"{worst['unexplained']:.0%} of the RNA of {worst.name!r} is unexplained{genes}"
