"""The confounder screen: responses against every sample column, and associations adjusted for related columns."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.design.hypotheses import Hypothesis, build_hypothesis
from cellchoir.design.matrices import MAX_CONFOUNDING
from cellchoir.design.roles import ROLES, Role, is_condition_name
from cellchoir.design.selection import CONCLUSIVE_P_VALUE, run_test
from cellchoir.design.specification import Design
from cellchoir.design.tables import build_table
from cellchoir.design.terms import Term, Variable
from cellchoir.errors import InputError
from cellchoir.stats.linear_model import TermTest, compute_orthonormal_basis, run_linear_test
from cellchoir.stats.multiple_testing import SIGNIFICANCE_LEVEL, adjust_p_values

CONFOUNDING_COLUMNS = {"confounded_with": "str", "confounder": "str", "confounder_role": "str", "p_confounded": float}
CONFOUNDER_COLUMNS = dict.fromkeys(("factor", "covariate", "level", "baseline", "column", "role"), "str")
CONFOUNDER_COLUMNS |= {"overlap": "float", "estimate": "float", "p_value": "float", "confounded": "bool"}
_SCREEN_COLUMNS = {"factor": "str", "column": "str", "r_squared": float, "p_adjusted": float, "p_value": float}
_SCREEN_COLUMNS |= {"n": int, "role": "str"}
_MIN_RETAINED_SHARE = 0.5
# Levels that unrelated columns can share.
_GENERIC_LEVEL = re.compile(r".|yes|no|true|false|pos(itive)?|neg(ative)?|present|absent|high|low", re.IGNORECASE)


class Adjustment(NamedTuple):
    """An association adjusted for one further column.

    Attributes
    ----------
    overlap
        The share of the term that the column predicts: their largest squared canonical correlation.
    is_related, is_aliased
        Whether each response (k,) is associated with the column, and whether it is a batch that largely determines the
        term, so that no adjustment can be trusted.
    estimates, contrast_p_values, p_value
        Those of the adjusted test, by the contrasts of the unadjusted one. NaN where they are not estimable.
    unadjusted
        The test without the column.
    """

    column: str
    role: Role
    overlap: float
    is_related: np.ndarray
    is_aliased: bool
    estimates: np.ndarray
    contrast_p_values: np.ndarray
    p_value: np.ndarray
    unadjusted: TermTest

    def find_confounded(self, unadjusted: np.ndarray, contrast: int | None) -> np.ndarray:
        """Mark the associations that this column could account for, given their `unadjusted` p-values.

        An association is lost if it is no longer significant, or if it keeps under half of its estimate and is no
        longer conclusive. The joint test (`contrast` None) is judged by its strongest contrast.
        """
        adjusted = self.p_value if contrast is None else self.contrast_p_values[contrast]
        is_lost, fit = ~(adjusted < SIGNIFICANCE_LEVEL), self.unadjusted
        if len(fit.estimates):
            rows = np.abs(fit.estimates / fit.standard_errors).argmax(axis=0) if contrast is None else contrast
            before, after = (array[rows, np.arange(len(adjusted))] for array in (fit.estimates, self.estimates))
            is_lost |= (after * before < _MIN_RETAINED_SHARE * before**2) & (adjusted > CONCLUSIVE_P_VALUE)
        is_lost &= unadjusted < SIGNIFICANCE_LEVEL
        return np.asarray((is_lost & self.is_related) | self.is_aliased)


def screen_columns(values: pd.DataFrame, design: Design) -> pd.DataFrame:
    """Test each column of samples x responses against every sample column and measurement, without adjustment."""
    parts, index = [], design.samples.index
    for variable, role in design.screened_variables.items():
        for block in split_complete_blocks(values):
            term, rows = Term(variable.name, (variable,)), index.get_indexer(block.index)
            with suppress(InputError):
                hypothesis = replace(build_hypothesis(term, index, rows, [], design.donors), contrasts=[])
                y = block.to_numpy(dtype=float)[block.index.get_indexer(hypothesis.samples)]
                share = run_linear_test(y, hypothesis.matrix, hypothesis.tested_count).share
                p_value = run_test(block, hypothesis).fit.p_value
                columns = {"factor": block.columns, "column": variable.name, "r_squared": share, "p_value": p_value}
                parts.append(columns | {"n": len(y), "role": role})
    table = build_table(parts, _SCREEN_COLUMNS)
    return table.assign(p_adjusted=adjust_p_values(table["p_value"].to_numpy()))


def split_complete_blocks(values: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield the columns that have values in the same rows, on those rows."""
    is_known = values.notna().to_numpy()
    if is_known.all():
        yield from [values] * bool(values.size)
        return
    patterns, pattern_indices = np.unique(is_known.T, axis=0, return_inverse=True)
    for index in pd.unique(pattern_indices):
        if patterns[index].any():
            yield values.loc[patterns[index], pattern_indices == index]


def adjust_for_related_columns(values: pd.DataFrame, hypothesis: Hypothesis, design: Design) -> list[Adjustment]:
    """Repeat the test with each sample column that is associated with the tested term, technical columns first."""
    in_model = {variable.name for variables in hypothesis.term.nuisance for variable in variables}
    in_model |= {*hypothesis.term.columns, *hypothesis.adjusted_for, str(design.donor_name)}
    y = values.to_numpy(dtype=float)[values.index.get_indexer(hypothesis.samples)]
    adjustments, get_fit = [], cache(lambda: run_test(values, hypothesis).fit)
    for variable, role in design.screened_variables.items():
        if variable.name in in_model or _is_nested_in_donors(variable, hypothesis):
            continue
        relation = _measure_relation(y, hypothesis, variable)
        if relation is not None:
            overlap, is_related = relation
            if np.isclose(overlap, 1) and role == "consequence" and _is_restatement(variable, hypothesis):
                is_related[:] = False
            is_aliased = overlap > MAX_CONFOUNDING and role == "technical" and variable.kind == "groups"
            results = _run_adjusted_test(values, hypothesis, design, variable)
            adjustments.append(Adjustment(variable.name, role, overlap, is_related, is_aliased, *results, get_fit()))
    return sorted(adjustments, key=lambda adjustment: (ROLES.index(adjustment.role), -adjustment.overlap))


def summarize_adjustments(
    adjustments: list[Adjustment], unadjusted: np.ndarray, contrast: int | None = None
) -> tuple[dict[str, np.ndarray], list[dict[str, object]]]:
    """Return the `CONFOUNDING_COLUMNS` of the joint test or of one `contrast`, and its rows of the confounder table.

    `unadjusted` (k,) holds the p-values of that test.
    """
    names, leading, roles = np.full((3, len(unadjusted)), "", dtype=object)
    p_confounded, parts = np.full(len(unadjusted), np.nan), []
    for adjustment in adjustments:
        p_value = adjustment.p_value if contrast is None else adjustment.contrast_p_values[contrast]
        is_confounded = adjustment.find_confounded(unadjusted, contrast)
        is_first = is_confounded & (names == "")
        leading[is_first], roles[is_first], p_confounded[is_first] = (
            adjustment.column,
            adjustment.role,
            p_value[is_first],
        )
        names[is_confounded & ~is_first] += ", "
        names[is_confounded] += adjustment.column
        has_estimate = contrast is not None or len(adjustment.estimates) == 1
        part = {"column": adjustment.column, "role": adjustment.role, "overlap": adjustment.overlap}
        estimate = adjustment.estimates[contrast or 0] if has_estimate else np.nan
        parts.append(part | {"estimate": estimate, "p_value": p_value, "confounded": is_confounded})
    return dict(zip(CONFOUNDING_COLUMNS, (names, leading, roles, p_confounded), strict=True)), parts


def _is_restatement(variable: Variable, hypothesis: Hypothesis) -> bool:
    """Return whether a column that determines the term is a copy of it, or a finer classification of the condition."""
    levels = set(hypothesis.term.variables[0].levels)
    is_copy = levels == set(variable.levels) and not all(map(_GENERIC_LEVEL.fullmatch, levels))
    return is_copy or (is_condition_name(variable.name) and is_condition_name(hypothesis.name))


def _is_nested_in_donors(variable: Variable, hypothesis: Hypothesis) -> bool:
    """Return whether no group of `variable` has two donors. Its effects are then part of the model's random error."""
    if variable.kind != "groups" or hypothesis.donors is None:
        return False
    pairs = np.column_stack([variable.values[hypothesis.rows], pd.factorize(hypothesis.donors)[0]])
    groups = np.unique(pairs[~np.isnan(pairs[:, 0])], axis=0)[:, 0]
    return len(np.unique(groups)) == len(groups)


def _measure_relation(y: np.ndarray, hypothesis: Hypothesis, variable: Variable) -> tuple[float, np.ndarray] | None:
    """Return the overlap of `variable` with the term, and which responses follow it; None if the term does not."""
    is_known = ~np.isnan(variable.values[hypothesis.rows, 0])
    if is_known.mean() < 0.5:
        return None
    matrix, q = hypothesis.matrix[is_known], hypothesis.tested_count
    blocks = matrix[:, :-q], matrix[:, -q:], variable.encode(hypothesis.rows[is_known])
    nuisance, *others = (block / np.maximum(np.linalg.norm(block, axis=0), 1e-300) for block in blocks)
    nuisance = compute_orthonormal_basis(nuisance)
    tested, candidate = (compute_orthonormal_basis(block - nuisance @ (nuisance.T @ block)) for block in others)
    df, candidate_df = len(matrix) - nuisance.shape[1], candidate.shape[1]
    if not tested.size or not 0 < candidate_df < df:
        return None
    squares = np.linalg.svd(tested.T @ candidate, compute_uv=False) ** 2
    # Pillai's trace has approximately a beta distribution, and exactly so for a term of one column.
    shape = tested.shape[1] * candidate_df / 2
    trace = min(squares.mean(), 1)
    if special.betaincc(shape, len(squares) * df / 2 - shape, trace) >= SIGNIFICANCE_LEVEL:
        return None
    p_value = run_linear_test(y[is_known], np.hstack([nuisance, candidate]), candidate_df).p_value
    return min(float(squares[0]), 1), (p_value < SIGNIFICANCE_LEVEL) | (squares[0] > MAX_CONFOUNDING)


def _run_adjusted_test(
    values: pd.DataFrame, hypothesis: Hypothesis, design: Design, variable: Variable
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    estimates, p_values = np.full((2, len(hypothesis.contrasts), values.shape[1]), np.nan)
    try:
        adjusted = design.build_hypothesis(hypothesis.term, hypothesis.samples, variable)
        fit = run_test(values, adjusted).fit
    except InputError:
        return estimates, p_values, np.full(values.shape[1], np.nan)
    source, target = adjusted.match_contrasts(hypothesis)
    estimates[target], p_values[target] = fit.estimates[source], fit.contrast_p_values[source]
    return estimates, p_values, fit.p_value
