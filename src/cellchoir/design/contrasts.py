"""Signed contrasts of scores between samples: within each study, and combined across studies."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.design.associations import (
    COEFFICIENT_COLUMNS,
    AssociationTables,
    list_coefficients,
    list_unreplicated_samples,
)
from cellchoir.design.confounders import (
    CONFOUNDER_COLUMNS,
    CONFOUNDING_COLUMNS,
    adjust_for_related_columns,
    split_complete_blocks,
    summarize_adjustments,
)
from cellchoir.design.hypotheses import Hypothesis
from cellchoir.design.levels import MAX_LEVELS
from cellchoir.design.selection import TestResult, run_test
from cellchoir.design.specification import Design
from cellchoir.design.tables import build_table
from cellchoir.design.terms import Term, format_contrast
from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion
from cellchoir.stats.linear_model import run_linear_test
from cellchoir.stats.meta_analysis import combine_random_effects
from cellchoir.stats.multiple_testing import SIGNIFICANCE_LEVEL, adjust_p_values
from cellchoir.stats.ranks import compute_average_ranks

COMBINED = "combined"
CONTRAST_COLUMNS = ["covariate", "level", "baseline"]
_COLUMNS: dict[str, Any] = dict.fromkeys(("study", "signature", *CONTRAST_COLUMNS, "test"), "str") | {"n": int}
_COLUMNS |= dict.fromkeys(("effect", "p_value", "p_adjusted", "lower", "upper", "auroc", "heterogeneity"), float)
_COLUMNS |= CONFOUNDING_COLUMNS | {"term_kind": "str", "normal_scores": bool}
# For the combined effects. Correlations are held as Fisher's z until the end.
_WORKING_COLUMNS = {"error": float, "is_correlation": bool}
_MIN_RESIDUAL_DF = 2
_MAX_T = 100
_TAILS = np.array([[0.025], [0.975]])


def analyze_contrasts(
    values: pd.DataFrame, design: Design, studies: pd.Series, *, standardize: bool
) -> AssociationTables:
    """Test each column of samples x signatures in each study, where it is not missing, and combine the studies.

    Groups are compared in pairs, and `effect` is `level` less `baseline`: Hedges' g if `standardize`, or else the
    difference of means. For a slope or a trend it is the partial correlation, and for survival the log hazard ratio
    per standard deviation. `lower` and `upper` are the 95% interval of the test that gave `p_value`. A spline, or an
    interaction of several columns, has a row for its joint test, with no `level` and no interval.
    """
    for term in design.terms:
        if term.kind == "groups" and len(term.variables[0].levels) > MAX_LEVELS:
            raise InputError(
                f"Covariate {term.name!r} has {len(term.variables[0].levels)} values, too many to compare in pairs. "
                f"Merge them into at most {MAX_LEVELS} groups."
            )
    tests, coefficients, confounders, dropped = [], [], [], []
    blocks = [(str(study), block) for study, part in values.groupby(studies) for block in split_complete_blocks(part)]
    for term in design.terms:
        for study, block in blocks:
            if (tested := _test_block(block, term, design)) is None:
                dropped += _list_untested(term, None, study)
                continue
            hypothesis, result = tested
            dropped += _list_untested(term, hypothesis, study) + list_unreplicated_samples(hypothesis, study)
            adjustments = adjust_for_related_columns(block, hypothesis, design)
            shared = {"study": study, "signature": block.columns, "covariate": term.name, "term_kind": term.kind}
            shared |= {"test": result.names, "n": len(hypothesis.samples), "normal_scores": result.is_transformed}
            for index, effects in _iterate_effects(hypothesis, result, standardize=standardize):
                confounding, parts = summarize_adjustments(adjustments, effects["p_value"], index)
                tests.append(shared | effects | confounding)
                confounders += [tests[-1] | {"factor": block.columns} | part for part in parts]
            coefficients += [shared | part for part in list_coefficients(block, hypothesis, result.fit, design)]

    table = _append_combined_effects(build_table(tests, _COLUMNS | _WORKING_COLUMNS))
    scaled = ["effect", "lower", "upper"]
    table[scaled] = table[scaled].mask(table["is_correlation"], np.tanh(table[scaled]), axis="index")
    return AssociationTables(
        _adjust_within_studies(table[list(_COLUMNS)]),
        _adjust_within_studies(build_table(coefficients, {"study": "str"} | COEFFICIENT_COLUMNS)),
        build_table(confounders, {"study": "str"} | CONFOUNDER_COLUMNS),
        list(dict.fromkeys(dropped)),
        values,
        design,
    )


def format_contrast_name(test: Any) -> str:
    """Name a row of tests, or anything else that has its `covariate`, `level` and `baseline`."""
    return format_contrast(test["covariate"], test["level"], test["baseline"])


def _test_block(values: pd.DataFrame, term: Term, design: Design) -> tuple[Hypothesis, TestResult] | None:
    try:
        hypothesis = design.build_hypothesis(term, values.index)
        has_replicates = len(hypothesis.matrix) - hypothesis.matrix.shape[1] >= _MIN_RESIDUAL_DF
        return (hypothesis, run_test(values, hypothesis)) if has_replicates else None
    except InputError:
        return None


def _list_untested(term: Term, hypothesis: Hypothesis | None, study: str) -> list[Exclusion]:
    names = [term.name] * (hypothesis is None)
    if term.kind == "groups":
        tested = [] if hypothesis is None else [contrast[:2] for contrast in hypothesis.contrasts]
        levels = term.variables[0].levels
        pairs = [(level, baseline) for index, baseline in enumerate(levels) for level in levels[index + 1 :]]
        names = [format_contrast(term.name, *pair) for pair in pairs if pair not in tested]
    reason = "too few independent samples, or confounded, for some or all signatures"
    return [Exclusion("test", name, study, reason, "not_testable") for name in names]


def _iterate_effects(
    hypothesis: Hypothesis, result: TestResult, *, standardize: bool
) -> Iterator[tuple[int | None, dict[str, Any]]]:
    """Yield the index of each contrast, or None for the joint test, with its columns of the table."""
    fit, term, groups = result.fit, hypothesis.term, hypothesis.groups
    if term.kind == "spline" or (term.kind == "interaction" and hypothesis.tested_count > 1):
        yield None, {"effect": np.sqrt(fit.share), "p_value": fit.p_value, "is_correlation": False}
    if any(variable.kind == "spline" for variable in term.variables):
        return  # The coefficients of a basis mean nothing one by one.
    is_difference = term.kind != "survival" and all(variable.kind == "groups" for variable in term.variables)
    spread = _compute_residual_spread(result.y, hypothesis.matrix) if is_difference else result.y.std(axis=0, ddof=1)
    limits, p_values = np.array(fit.confidence_limits), fit.contrast_p_values
    for index, (level, baseline, _) in enumerate(hypothesis.contrasts):
        effect, error, df = fit.estimates[index], fit.standard_errors[index], fit.contrast_df[index]
        bounds, is_correlation = limits[:, index], not is_difference and term.kind != "survival"
        if term.kind == "survival":
            effect, error, bounds = effect * spread, error * spread, bounds * spread
        elif is_correlation or standardize:
            # Inverting the noncentral t makes the interval exclude 0 exactly when the t-test does.
            t_statistic = effect / error
            clipped = t_statistic.clip(-_MAX_T, _MAX_T)
            bounds = special.nctdtrinc(df, 1 - _TAILS, clipped) * np.maximum(np.abs(t_statistic) / _MAX_T, 1)
            if is_correlation:
                effect, bounds = np.arcsinh(t_statistic / df**0.5), np.arcsinh(bounds / df**0.5)
                error = np.maximum(df - 1, 1) ** -0.5
            else:
                residual_df = len(hypothesis.matrix) - hypothesis.matrix.shape[1]
                effect, bounds = effect / spread * (1 - 3 / (4 * residual_df - 1)), bounds * error / spread
                # The test's degrees of freedom, since many samples of few donors tell little about the spread.
                error = np.sqrt((error / spread) ** 2 + effect**2 / (2 * df))
        columns = {"level": level, "baseline": baseline, "effect": effect, "error": error, "p_value": p_values[index]}
        columns |= {"lower": bounds[0], "upper": bounds[1], "is_correlation": is_correlation}
        if groups is not None:
            is_compared = groups.isin([level, baseline]).to_numpy()
            auroc = _compute_auroc(result.observed[is_compared], (groups == level).to_numpy()[is_compared])
            columns |= {"auroc": auroc, "n": is_compared.sum()}
        yield index, columns


def _compute_residual_spread(y: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the residual standard deviation of least squares, which includes the variance between donors."""
    error = run_linear_test(y, matrix, 1).standard_errors[0]
    return np.asarray(error * abs(np.linalg.qr(matrix, mode="r")[-1, -1]))


def _compute_auroc(y: np.ndarray, is_high: np.ndarray) -> np.ndarray:
    return np.asarray((compute_average_ranks(y)[is_high].mean(axis=0) - (is_high.sum() + 1) / 2) / (~is_high).sum())


def _adjust_within_studies(table: pd.DataFrame) -> pd.DataFrame:
    adjusted = table.groupby("study")["p_value"].transform(lambda p_values: adjust_p_values(p_values.to_numpy()))
    return table.assign(p_adjusted=adjusted)


def _append_combined_effects(tests: pd.DataFrame) -> pd.DataFrame:
    """Follow the rows of each contrast with one for each signature that several studies tested."""
    tables = []
    for _, contrast in tests.groupby(CONTRAST_COLUMNS, sort=False):
        tables.append(contrast)
        if len(repeated := contrast[contrast.duplicated("signature", keep=False)]):
            tables.append(_combine_studies(repeated))
    return pd.concat(tables, ignore_index=True) if tables else tests


def _combine_studies(tests: pd.DataFrame) -> pd.DataFrame:
    rows, signatures = pd.factorize(tests["signature"])
    columns = pd.factorize(tests["study"])[0]

    def spread_column(name: str) -> np.ndarray:
        wide = np.full((len(signatures), columns.max() + 1), np.nan)
        wide[rows, columns] = tests[name]
        return wide

    def combine_p_values(is_used: np.ndarray) -> np.ndarray:
        """Apply Fisher's method to each signature's rows."""
        statistic = -2 * np.bincount(rows, is_used * np.log(tests["p_value"].clip(1e-300)))
        return np.asarray(special.chdtrc(2 * np.bincount(rows, is_used), statistic))

    if tests["error"].notna().all():
        combined = combine_random_effects(spread_column("effect"), spread_column("error"))._asdict()
    else:  # Joint tests have no direction.
        effects = np.nanmean(spread_column("effect"), axis=1)
        combined = {"effect": effects, "p_value": combine_p_values(np.ones(len(tests), dtype=bool))}
    # A combined effect is confounded unless the studies without a confounder show it by themselves.
    is_clean = (tests["confounded_with"] == "").to_numpy()
    is_confounded = ~(combine_p_values(is_clean) < SIGNIFICANCE_LEVEL) & (combined["p_value"] < SIGNIFICANCE_LEVEL)
    confounded = tests[~is_clean].drop_duplicates("signature").set_index("signature")[list(CONFOUNDING_COLUMNS)]
    confounded = confounded.reindex(signatures[is_confounded]).reindex(signatures)
    part = tests.iloc[0].drop(["effect", "lower", "upper", "auroc"]).to_dict() | combined
    part |= {name: column.fillna("") if column.dtype == "str" else column for name, column in confounded.items()}
    part |= {"study": COMBINED, "signature": signatures, "n": np.bincount(rows, tests["n"])}
    part |= {"test": "random effects" if "lower" in combined else "fisher"}
    part["normal_scores"] = np.bincount(rows, tests["normal_scores"]) > 0
    return build_table([part], _COLUMNS | _WORKING_COLUMNS)
