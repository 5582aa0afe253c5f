"""The results of `map_bulk` and `map_spatial`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.io import read_elem

from cellchoir.design.associations import AssociationTables
from cellchoir.design.contrasts import COMBINED, CONTRAST_COLUMNS, format_contrast_name
from cellchoir.design.specification import Design
from cellchoir.design.summary import (
    describe_confounding,
    describe_contrasts,
    describe_test_notes,
    describe_unmatched_samples,
)
from cellchoir.errors import InputError, format_name_list
from cellchoir.mapping.signatures import Signatures
from cellchoir.results.base import Result
from cellchoir.results.conversion import ConvertibleResult
from cellchoir.stats.multiple_testing import MAX_FDR

_MIN_STUDY_SIZE = 6
_MAX_SUMMARY_LINES = 10
_MIN_REPORTED_POOL_SIZE = 1.5
_SATURATED_AREA = 0.9
_EXCLUSION_WARNINGS = {
    "cell type": "Cell types with signatures but no proportions",
    "signature": "Signatures with too few genes to score in some data",
    "test": "Comparisons that could not be tested everywhere",
    "sample": "Excluded samples",
}


class PartialScores(NamedTuple):
    """The scores of one study or slide, its row of the `studies` or `slides` table, and its exclusions."""

    scores: pd.DataFrame
    summary: dict[str, object]
    dropped: pd.DataFrame


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class BulkMapping(ConvertibleResult):
    """Program scores of bulk samples.

    Attributes
    ----------
    scores
        Samples x signatures: `Factor1` for a whole program and `Factor1:<cell type>` for a cell type's part. A score
        is relative to the sample's study, and missing where the study has too few of the genes.
    tests
        A row per `study` (or "combined"), `signature` and comparison. `effect` is Hedges' g of `level` against
        `baseline`, or the partial correlation with a number, with its 95% interval from `lower` to `upper`. `auroc` is
        the probability that a sample of `level` scores above one of `baseline`, and `heterogeneity` is I squared.
        `p_adjusted` is Benjamini-Hochberg within each study. `confounded_with` names the columns that could account
        for the effect, and `p_specificity` compares the signature with matched random ones.
    signatures
        By signature: its `factor`, `cell_type` (empty for a whole program) and `n_genes`.
    samples, sample_studies
        Each sample's columns, and its study.
    studies
        By study: `n_samples`, the `scale` found, the `n_genes` used, the `n_signature_genes` among them, and a
        sentence on the `overlap`.
    design_tables
        If terms were tested: their `coefficients`, the `screen` of every sample column, and the `confounders`.
    silhouettes, silhouette_tests
        With `fractions`: each sample's silhouette width for each program and for the composition, and their tests.
    """

    KIND: ClassVar[str] = "bulk"

    scores: pd.DataFrame
    tests: pd.DataFrame
    signatures: pd.DataFrame
    samples: pd.DataFrame
    sample_studies: pd.Series
    studies: pd.DataFrame
    design_tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    silhouettes: pd.DataFrame | None = None
    silhouette_tests: pd.DataFrame | None = None

    @property
    def leading_tests(self) -> pd.DataFrame:
        """The combined tests, and a study's own where no other study has that test."""
        tests = self.tests
        is_single_study = ~tests.duplicated(["signature", *CONTRAST_COLUMNS], keep=False)
        return tests[is_single_study | (tests["study"] == COMBINED)]

    def findings(self) -> list[str]:
        """Summarize the scores, the tests and the exclusions."""
        study_count, program_count = len(self.studies), self.signatures["factor"].nunique()
        tests = self.leading_tests
        is_whole = tests["signature"].map(self.signatures["cell_type"]) == ""
        small_studies = self.studies.index[self.studies["n_samples"] < _MIN_STUDY_SIZE]
        lines = [
            f"Scored {program_count:,} program{'s' * (program_count > 1)} in {len(self.scores):,} samples of "
            f"{f'{study_count} studies' if study_count > 1 else 'one study'}. Scores are relative within a study.",
            *describe_contrasts(tests[is_whole], "Whole programs", limit=3),
            *describe_contrasts(tests[~is_whole], "Cell-type signatures"),
        ]
        within = self.tests[self.tests["study"] != COMBINED]
        if len(within) < len(self.tests):
            # A random-effects test of few studies has little power, so the studies' own results are counted too.
            passed = within[within.filter(["p_adjusted", "p_specificity"]).max(axis="columns") < MAX_FDR]
            counts = passed.groupby([passed["effect"] > 0, "signature", *CONTRAST_COLUMNS], sort=False)["study"]
            best = passed.assign(count=counts.transform("size")).sort_values(
                ["count", "p_value"], ascending=[False, True]
            )
            lines += [
                f"Within studies, {test['signature']} passes the tests of {format_contrast_name(test)} in "
                f"{test['count']} of {study_count}, with a {'positive' if test['effect'] > 0 else 'negative'} effect. "
                f"{describe_confounding(test)}".strip()
                for _, test in best.head(1).iterrows()
            ]
        if self.silhouette_tests is not None:
            is_better = self.silhouette_tests.eval(f"effect > 0 and p_adjusted < {MAX_FDR}")
            by_program = is_better.groupby([self.silhouette_tests[key] for key in ("embedding", "covariate")]).all()
            better = by_program[by_program].index.unique("embedding")
            subject = f"the scores of {format_name_list(better)}" if len(better) else "no program's scores"
            lines.append(f"Pooled over studies, {subject} separate the groups better than composition does.")
        return _append_warnings(lines, self, self.studies, {"Studies too small to standardize genes": small_studies})

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        labelled = {name: getattr(self, name) for name in ("scores", "signatures", "sample_studies", "studies")}
        tables = {name: table.reset_index(allow_duplicates=True) for name, table in labelled.items()}
        optional = {"silhouettes": self.silhouettes, "silhouette_tests": self.silhouette_tests}
        tables |= {"tests": self.tests} | {name: table for name, table in optional.items() if table is not None}
        return tables | self.design_tables | super().tables()


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SpatialMapping(Result):
    """Signature scores in tissue slides.

    Attributes
    ----------
    scores
        (slide, spot) x signatures, such as `Factor1:B:positive`. Missing where the cell type has too low a proportion.
    positions, proportions
        The same spots' `x` and `y`, and their cell-type proportions, as given or as estimated.
    areas
        A row per `slide` and `signature`: the `n_spots` scored, the `n_active` among them, their ratio
        `relative_area`, and the `mean_score`. If any comparison is `confounded`, also `downsampled_area`: the
        relative area at the lowest median depth of the slides, which `tests` then uses.
    tests
        A row per `signature` and comparison. `effect` is the relative area in `level` less that in `baseline`, or its
        correlation with a number, with its 95% interval from `lower` to `upper`. `confounded_with` and
        `p_specificity` are as in `BulkMapping`.
    confounded
        The comparisons in which the slides also differ in depth (p < 0.05).
    views
        What `spatial_views` gives for these slides and proportions.
    signatures
        By signature: its `factor`, `cell_type` (empty for one of whole spots), `direction` and `n_genes`.
    slides, metadata
        By slide: its `sample`, `n_spots`, their `median_counts` and `spacing`, the `n_genes` detected, the
        `n_signature_genes` among them, a sentence on the `overlap`, the `aspect` (the length of a unit of y in units
        of x) and the median `pool_size` of spots behind a score; and the user's columns.
    images, image_transforms
        By slide: its tissue image, and the 3 x 3 affine map from a pixel's column and row to x and y.
    notes
        Sentences on the deconvolution.
    design_tables
        If terms were tested: their `coefficients`, the `screen` of every sample column, and the `confounders`.
    """

    KIND: ClassVar[str] = "spatial"
    STORE: ClassVar[str] = "scores.h5ad"

    scores: pd.DataFrame
    positions: pd.DataFrame
    proportions: pd.DataFrame | None
    areas: pd.DataFrame
    tests: pd.DataFrame
    confounded: list[str]
    views: dict[str, pd.DataFrame]
    signatures: pd.DataFrame
    slides: pd.DataFrame
    metadata: pd.DataFrame
    images: dict[str, np.ndarray] = field(default_factory=dict)
    image_transforms: dict[str, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    design_tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def relative_areas(self) -> pd.DataFrame:
        """Slides x signatures: the active fraction of the scored spots."""
        return pivot_relative_areas(self.areas)

    def to_anndata(self) -> AnnData:
        """Return spots x signatures, with `slide`, `spot` and `sample` in `obs`, and `obsm["spatial"]`."""
        obs = self.scores.index.to_frame(index=False).astype("str")
        obs = obs.join(self.slides["sample"], on="slide")
        names = obs["slide"] + ":" + obs["spot"]
        occurrence = names.groupby(names).cumcount()
        obs.index = pd.Index(names.where(occurrence == 0, names + "-" + occurrence.astype("str")))
        positions = {"spatial": self.positions.to_numpy(copy=True)}
        return AnnData(self.scores.to_numpy(copy=True), obs, self.signatures.copy(), obsm=positions)

    def findings(self) -> list[str]:
        """Summarize the active areas, the tests and the exclusions."""
        slide_count, signature_count, areas = len(self.slides), len(self.signatures), self.relative_areas
        lines = [
            f"Scored {signature_count:,} signature{'s' * (signature_count > 1)} in {len(self.scores):,} spots of "
            f"{slide_count:,} slide{'s' * (slide_count > 1)}."
            + " Scores are relative to all of these spots."
            * self.settings["scale_genes"],
            *describe_contrasts(self.tests, "Active areas", limit=3),
        ]
        if self.confounded:
            lines.append(
                f"Sequencing depth differs too ({format_name_list(self.confounded)}), "
                + (
                    "so the tests use slides downsampled to a common depth."
                    if "downsampled_area" in self.areas
                    else "and a program is detected in more spots of a deeper slide."
                )
            )
        if self.tests.empty and len(means := areas.mean().dropna()):
            largest = ", ".join(f"{name} {mean:.0%}" for name, mean in means.nlargest(3).items())
            lines.append(f"Largest active areas: {largest}.")
        if not self.settings["scale_genes"] and (saturated_count := (areas.min() > _SATURATED_AREA).sum()):
            lines.append(
                f"Active in nearly every scored spot: {saturated_count:,} signatures. Highly expressed genes "
                "cause this; scale_genes (--scale-genes) compares each gene with its own mean."
            )
        if (pool_size := np.max(self.slides.get("pool_size", 1))) >= _MIN_REPORTED_POOL_SIZE:
            lines.append(
                f"Spots under min_depth were pooled with their neighbours, up to a median of {pool_size:.0f} spots."
            )
        lines += [" ".join(self.notes)] * bool(self.notes)
        unscored = {"Signatures whose cell type never reaches min_proportion": areas.columns[areas.isna().all()]}
        return _append_warnings(lines, self, self.slides, unscored)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        labelled = {"slides": self.slides} | {f"view_{name}": view for name, view in self.views.items()}
        if self.settings["reference"]:
            labelled["proportions"] = self.proportions
        tables = {name: table.reset_index(allow_duplicates=True) for name, table in labelled.items()}
        return {"areas": self.areas, "tests": self.tests} | tables | self.design_tables | super().tables()

    def write_files(self, folder: Path) -> None:
        """Write the scores as the matrix of `scores.h5ad`, all else into its `uns`, and the tables."""
        self.to_anndata().write_h5ad(folder / self.STORE)
        super().write_files(folder)

    def _get_stored_fields(self) -> dict[str, Any]:
        return {name: value for name, value in super()._get_stored_fields().items() if name != "scores"}

    @classmethod
    def _read_fields(cls, file: h5py.File) -> dict[str, Any]:
        fields = super()._read_fields(file)
        scores = pd.DataFrame(read_elem(file["X"]), fields["positions"].index, fields["signatures"].index.rename(None))
        return fields | {"scores": scores}


def pivot_relative_areas(areas: pd.DataFrame) -> pd.DataFrame:
    """Pivot the relative areas into slides x signatures."""
    wide = areas.pivot(index="slide", columns="signature", values="relative_area")
    return wide.loc[areas["slide"].unique(), areas["signature"].unique()].rename_axis(columns=None)


def build_settings(design: Design, signatures: Signatures) -> dict[str, Any]:
    """Return the settings that both results record."""
    settings = design.options.to_settings() | {"donor": design.donor_name}
    return settings | vars(signatures.options) | signatures.maps.to_settings()


def require_tested_terms(tests: pd.DataFrame, design: Design, explanation: str) -> None:
    """Raise an `InputError` that ends in `explanation` if a term of `design` has no row in `tests`."""
    if untested := [name for name in design.term_names if name not in set(tests["covariate"])]:
        raise InputError(f"Covariate {format_name_list(untested)} cannot be tested {explanation}")


def collect_design_tables(tables: AssociationTables) -> dict[str, pd.DataFrame]:
    """Return the tables beside the tests, by file name. Their `factor` column names the signature."""
    if tables.associations.empty:
        return {}
    return {"coefficients": tables.coefficients, "screen": tables.screen, "confounders": tables.confounders}


def _append_warnings(
    lines: list[str], result: BulkMapping | SpatialMapping, parts: pd.DataFrame, other: Mapping[str, Collection[str]]
) -> list[str]:
    """End a summary with the unmatched samples, the lowest gene overlap in `parts`, and a line of omitted names."""
    names_by_kind = result.dropped.groupby("kind", observed=True)["name"].unique()
    names_by_warning = {**other, **{text: names_by_kind.get(kind, []) for kind, text in _EXCLUSION_WARNINGS.items()}}
    omissions = [f"{text}: {format_name_list(names)}." for text, names in names_by_warning.items() if len(names)]
    warnings = [
        *describe_unmatched_samples(result.dropped),
        parts.loc[parts["n_signature_genes"].idxmin(), "overlap"],
        " ".join([*describe_test_notes(result.tests), *omissions]),
    ]
    warnings = list(filter(None, warnings))
    last = _MAX_SUMMARY_LINES - len(warnings) - 1
    return [*lines[:last], *filter(None, [" ".join(lines[last:])]), *warnings]
