"""The joint test of each term for each response, with its coefficients and confounders."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cellchoir.design.confounders import (
    CONFOUNDER_COLUMNS,
    CONFOUNDING_COLUMNS,
    adjust_for_related_columns,
    screen_columns,
    summarize_adjustments,
)
from cellchoir.design.hypotheses import Hypothesis, UnreplicatedError
from cellchoir.design.rank_tests import list_rank_coefficients, run_rank_test, select_rank_groups
from cellchoir.design.replication import find_unreplicated_studies
from cellchoir.design.selection import UNEQUAL_VARIANCES, TestResult, run_test
from cellchoir.design.specification import Design
from cellchoir.design.tables import build_table
from cellchoir.design.terms import format_contrast
from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion
from cellchoir.stats.linear_model import TermTest
from cellchoir.stats.multiple_testing import adjust_p_values

type ResponseBuilder = Callable[[pd.DataFrame, Hypothesis], pd.DataFrame]

NOT_TESTED = "not tested"
_COLUMNS: dict[str, Any] = {"factor": "str", "covariate": "str", "test": "str", "n": int}
_COLUMNS |= dict.fromkeys(("statistic", "effect", "p_value", "p_adjusted", "df"), float)
_COLUMNS |= dict.fromkeys(("high_in", "low_in", "donor", "adjusted_for"), "str")
_COLUMNS |= CONFOUNDING_COLUMNS | {"unreplicated_in": "str", "term_kind": "str", "normal_scores": bool}
COEFFICIENT_COLUMNS: dict[str, Any] = {"factor": "str", "term": "str"}
COEFFICIENT_COLUMNS |= dict.fromkeys(("estimate", "lower", "upper", "p_value", "p_adjusted"), float)
COEFFICIENT_COLUMNS |= {"standard_error": float, "df": float} | dict.fromkeys(("covariate", "level", "baseline"), "str")


@dataclass(frozen=True, eq=False)
class AssociationTables:
    """The tests of `values` under `design`. `dropped` lists the samples and terms that were not tested."""

    associations: pd.DataFrame
    coefficients: pd.DataFrame
    confounders: pd.DataFrame
    dropped: list[Exclusion]
    values: pd.DataFrame
    design: Design

    @cached_property
    def screen(self) -> pd.DataFrame:
        """Each response against every sample column."""
        return screen_columns(self.values, self.design)


def compute_associations(values: pd.DataFrame, design: Design) -> pd.DataFrame:
    """Return the `associations` of `analyze_associations`."""
    return analyze_associations(values, design).associations


def analyze_associations(
    values: pd.DataFrame, design: Design, *, build_responses: ResponseBuilder | None = None
) -> AssociationTables:
    """Test each column of samples x responses against each term. `build_responses` transforms `values` for a term."""
    if not np.isfinite(values.to_numpy(dtype=float)).all():
        raise InputError("The table to test has missing values or infinities. Remove those samples or columns.")
    tests, coefficients, confounders, dropped = [], list[dict[str, Any]](), [], []
    for term in design.terms if values.shape[1] else ():
        labels = {"factor": values.columns, "covariate": term.name, "term_kind": term.kind}
        try:
            hypothesis = design.build_hypothesis(term, values.index, strict=True)
        except UnreplicatedError:
            tests.append(labels | {"test": NOT_TESTED, "n": 0, "normal_scores": False})
            dropped.append(Exclusion("test", term.name, "", "would rest on a group of one", "not_testable"))
            continue
        responses = values if build_responses is None else build_responses(values, hypothesis)
        test, own_coefficients = run_term_test(responses, hypothesis, design)
        coefficients += own_coefficients
        adjustments = adjust_for_related_columns(responses, hypothesis, design)
        confounding, parts = summarize_adjustments(adjustments, test["p_value"])
        tests.append(labels | test | confounding)
        confounders += [labels | part for part in parts]
        dropped += list_unreplicated_samples(hypothesis)
    return AssociationTables(
        _add_adjusted_p_values(build_table(tests, _COLUMNS)),
        _add_adjusted_p_values(build_table(coefficients, COEFFICIENT_COLUMNS)),
        build_table(confounders, CONFOUNDER_COLUMNS).drop(columns=["level", "baseline"]),
        dropped,
        values,
        design,
    )


def run_term_test(
    responses: pd.DataFrame, hypothesis: Hypothesis, design: Design
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return a term's columns of the associations, and those of each of its coefficients."""
    result = run_test(responses, hypothesis)
    test = _describe_result(hypothesis, result)
    coefficients = list(list_coefficients(responses, hypothesis, result.fit, design))
    if (groups := select_rank_groups(hypothesis, design)) is None:
        return test | {
            "unreplicated_in": find_unreplicated_studies(responses, hypothesis, result.fit, design)
        }, coefficients

    def merge_columns(regression: dict[str, Any], ranks: dict[str, Any]) -> dict[str, Any]:
        """Keep the rank test except where variances are unequal, which makes it liberal too."""
        arrays = {name: value for name, value in regression.items() if isinstance(value, np.ndarray)}
        is_unequal = result.names == UNEQUAL_VARIANCES
        return ranks | {name: np.where(is_unequal, value, ranks.get(name, np.nan)) for name, value in arrays.items()}

    rank_coefficients = list_rank_coefficients(responses, groups, hypothesis)
    merged = list(map(merge_columns, coefficients, rank_coefficients, strict=True))
    return merge_columns(test, run_rank_test(responses, groups)), merged


def select_testable(design: Design, samples: pd.Index, *, where: str) -> tuple[Design, list[Exclusion]]:
    """Keep the terms that can be tested on `samples`, and record the others."""
    kept, dropped, reason = [], [], f"too few groups or donors in {where}"
    for term in design.terms:
        try:
            run_test(
                pd.DataFrame(np.arange(len(samples)), samples), design.build_hypothesis(term, samples, strict=True)
            )
            kept.append(term)
        except InputError:
            dropped.append(Exclusion("test", term.name, "", reason, "not_testable"))
    covariates = [column for column in design.covariates if any(column.name in term.columns for term in kept)]
    return replace(design, terms=kept, covariates=covariates), dropped


def list_coefficients(
    values: pd.DataFrame, hypothesis: Hypothesis, fit: TermTest, design: Design
) -> Iterator[dict[str, Any]]:
    """Yield the rows of each contrast, then those that the term has in the full model of an interaction."""
    fits = [(hypothesis, fit)]
    for term in design.conditional_terms:
        if term.name == hypothesis.name:
            with suppress(InputError):
                conditional = design.build_hypothesis(term, values.index)
                fits.append((conditional, run_test(values, conditional).fit))
    for own, own_fit in fits:
        (lower, upper), p_values = own_fit.confidence_limits, own_fit.contrast_p_values
        df = own_fit.contrast_df if own.survival is None else np.full(p_values.shape, np.nan)
        for index, (level, baseline, _) in enumerate(own.contrasts):
            name = format_contrast(own.name, level, baseline) + f" at {own.term.condition}" * bool(own.term.condition)
            labels = {"factor": values.columns, "term": name, "covariate": own.name, "level": level}
            yield labels | {
                "baseline": baseline,
                "estimate": own_fit.estimates[index],
                "lower": lower[index],
                "upper": upper[index],
                "p_value": p_values[index],
                "standard_error": own_fit.standard_errors[index],
                "df": df[index],
            }


def list_unreplicated_samples(hypothesis: Hypothesis, study: str = "") -> list[Exclusion]:
    """Record the samples that a test left out because their group has no second sample or donor."""
    reason = f"its group in {hypothesis.name!r} has no independent replicate"
    return [
        Exclusion("sample in test", str(name), study, reason, "too_few_samples") for name in hypothesis.unreplicated
    ]


def _add_adjusted_p_values(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(p_adjusted=adjust_p_values(table["p_value"].to_numpy()))


def _describe_result(hypothesis: Hypothesis, result: TestResult) -> dict[str, Any]:
    fit, kind = result.fit, hypothesis.term.kind
    statistic, effect, df = fit.f_statistic, fit.share, fit.df
    if kind in ("quantity", "codes", "trend", "survival"):
        statistic, effect = (np.sign(fit.estimates[0]) * np.sqrt(value) for value in (statistic, effect))
    if kind == "survival":
        effect, df = fit.estimates[0] * result.y.std(axis=0, ddof=1), df * np.nan
    high, low = _name_extremes(hypothesis, fit)
    return {
        "test": result.names,
        "n": len(hypothesis.samples),
        "statistic": statistic,
        "effect": effect,
        "p_value": fit.p_value,
        "df": df,
        "high_in": high,
        "low_in": low,
        "donor": "" if hypothesis.donors is None else hypothesis.donors.name,
        "adjusted_for": ", ".join(hypothesis.adjusted_for),
        "normal_scores": result.is_transformed,
    }


def _name_extremes(hypothesis: Hypothesis, fit: TermTest) -> tuple[Any, Any]:
    """Name the levels with the highest and the lowest responses. An interaction or a spline has none."""
    kind, contrasts = hypothesis.term.kind, hypothesis.contrasts
    if kind in ("interaction", "spline"):
        return "", ""
    if kind == "groups":
        levels = [contrasts[0].baseline, *(contrast.level for contrast in contrasts[: hypothesis.tested_count])]
    elif kind == "trend":
        variable = hypothesis.term.variables[0]
        levels = [variable.levels[int(code)] for code in np.quantile(variable.values[hypothesis.rows], [0, 1])]
    else:
        levels = ["long", "short"] if kind == "survival" else ["low", "high"]
    means = np.vstack([np.zeros(fit.df.shape), fit.estimates[: hypothesis.tested_count]])
    return np.array(levels)[means.argmax(axis=0)], np.array(levels)[means.argmin(axis=0)]
