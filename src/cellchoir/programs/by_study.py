"""A joint model seen from each study: which factors are shared, and what each study finds alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.design.associations import compute_associations, select_testable
from cellchoir.design.columns import Columns
from cellchoir.design.levels import OrdinalLevels, ReferenceLevels
from cellchoir.design.options import DesignOptions, SurvivalColumns
from cellchoir.design.specification import Design
from cellchoir.errors import InputError, join_words
from cellchoir.exclusions import Exclusion, concat_exclusions
from cellchoir.factor_model.factorisation import fit_factors
from cellchoir.factor_model.model import FactorModel, name_factors, tabulate_variance
from cellchoir.factor_model.options import FitOptions
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import select_options
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables, prefix_tables
from cellchoir.programs.association import build_model_design
from cellchoir.results.base import TableResult
from cellchoir.stats.correlation import compute_correlation

# The separate fits are only compared with the joint one, so their scores need less precision.
_TOL = 0.03
# A factor is active in a study if it explains this much of a view there, and this share of what it does at best.
_MIN_VARIANCE, _MIN_SHARE_OF_BEST = 0.01, 0.2


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class StudyComparison(TableResult):
    """The joint fit beside each study's own.

    Attributes
    ----------
    factors
        A row per factor and study: its mean `variance` over that study's views, whether it is `active` there, and its
        `scope` ("shared" if active in several studies, or else "specific"); then the closest `own_factor` of the
        study's own fit, the `correlation` of their scores, and that factor's `own_variance`.
    totals
        A row per study and view: the total variance explained by the `joint` fit and by the study's `own`.
    associations
        The tests of `associate` within each `study`, for the factors of each `fit`: "joint" or "own".
    dropped
        The tests that a study could not run.
    """

    KIND: ClassVar[str] = "studies"

    factors: pd.DataFrame
    totals: pd.DataFrame
    associations: pd.DataFrame


def compare_studies(
    model: FactorModel,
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
    seed: int = 0,
) -> StudyComparison:
    """Fit each study of a joint model alone, with as many factors, and compare. Options are as for `associate`."""
    options = select_options(DesignOptions, locals() | {"covariate": covariates})
    if model.settings["study"] is None:
        raise InputError("The model has one study. Give several atlases, or set study, to compare studies.")
    return _compare_with_separate_fits(model, build_model_design(model, options, metadata=metadata), seed)


def _compare_with_separate_fits(model: FactorModel, design: Design, seed: int) -> StudyComparison:
    design = design.drop_adjuster(model.settings["study"])
    data, rng, sparse = model.get_training_data(), np.random.default_rng(seed), model.has_sparse_loadings
    factors, totals, tests, dropped = [], [], [], list[Exclusion]()
    for study, samples in model.studies.groupby(model.studies).groups.items():
        rank = min(max(model.scores.shape[1], 1), len(samples) - 1)
        FitOptions(n_factors=rank).validate_sample_count(len(samples))
        own = fit_factors(data.select_rows((model.studies == study).to_numpy()), rank, rng=rng, sparse=sparse, tol=_TOL)
        own_scores = pd.DataFrame(own.scores, samples, name_factors(rank))
        views = [name for name, view in model.views.items() if view.index.isin(samples).any()]
        own_variance, own_total, _ = tabulate_variance(own.sums_of_squares, pd.Index([study]), list(model.views))
        joint, variance = model.scores.loc[samples], model.study_variance.loc[study].loc[views]
        r = np.abs(compute_correlation(joint.to_numpy().T[:, None], own.scores.T))
        closest = own_scores.columns[r.argmax(axis=1)]
        columns = {
            "factor": joint.columns,
            "study": study,
            "variance": variance[joint.columns].mean().to_numpy(),
            "active": variance[joint.columns].max().to_numpy() >= _MIN_VARIANCE,
            "scope": "",
            "own_factor": closest,
            "correlation": r.max(axis=1),
            "own_variance": own_variance.loc[views].mean()[closest].to_numpy(),
        }
        factors.append(pd.DataFrame(columns))
        totals.append(pd.DataFrame({"study": study, "joint": variance["total"], "own": own_total[views]}))
        testable, untested = select_testable(design, samples, where=study)
        dropped += untested
        for fit, scores in (("joint", joint), ("own", own_scores)):
            tests.append(compute_associations(scores, testable).assign(study=study, fit=fit))

    table = pd.concat(factors).sort_index(kind="stable").reset_index(drop=True)
    table["active"] &= table["variance"] >= _MIN_SHARE_OF_BEST * table.groupby("factor")["variance"].transform("max")
    is_shared = table.groupby("factor")["active"].transform("sum") > 1
    return StudyComparison(
        factors=table.assign(scope=pd.array(np.where(is_shared, "shared", "specific"), "str")),
        totals=pd.concat(totals).reset_index(),
        associations=pd.concat(tests).set_index(["study", "fit"]).reset_index(),
        dropped=concat_exclusions(dropped),
    )


@dataclass(frozen=True, kw_only=True)
class StudyAnalysis(Analysis):
    """`compare_studies`, for a model of several studies."""

    TITLE = "Studies"
    CAPTIONS: ClassVar[Mapping[str, str]] = {
        "study_factors": "Each factor beside the closest one of each study's own fit.",
        "study_totals": "Variance explained by the joint fit and by each study's own.",
        "study_associations": "Associations within each study.",
    }

    def run(self, context: AnalysisContext) -> Tables:
        """Fit each study alone, and compare."""
        if context.model.settings["study"] is None:
            return {}
        return prefix_tables(_compare_with_separate_fits(context.model, context.design, context.seed), "study")

    @classmethod
    def summarize(cls, model: FactorModel) -> Iterator[str]:
        """Name the shared and the study-specific factors."""
        if (table := model.analyses["study_factors"]).empty:
            return
        active = table[table["active"]]
        shared = active.loc[active["scope"] == "shared", "factor"].unique()
        specific = active[active["scope"] == "specific"].groupby("study")["factor"].agg(join_words)
        sentences = [f"Shared between studies: {join_words(shared) if len(shared) else 'no factor'}."]
        yield " ".join(sentences + [f"Only in {study}: {factors}." for study, factors in specific.items()])
