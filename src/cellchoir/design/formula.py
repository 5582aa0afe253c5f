"""Model formulas in Wilkinson notation. formulaic parses them and evaluates their functions."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS

from cellchoir.design.columns import to_categorical
from cellchoir.design.terms import Term, Variable
from cellchoir.errors import InputError, join_words

type ColumnGetter = Callable[[str], pd.Series]

# A quoted name, or an identifier that is no function, keyword or string.
_COLUMN_NAME = re.compile(r"""`([^`]+)`|Q\(["']([^"']+)["']\)|(?<![\w.'"])([^\W\d][\w.]*+)(?!\s*(?:\(|=[^=]))""")
_QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")
_AS_GROUPS = re.compile(r"(?:C|factor)\(`?([^`(),]+)`?\)")


def parse_formula(
    formula: str, samples: pd.DataFrame, get_column: ColumnGetter, get_groups: ColumnGetter
) -> list[Term]:
    """Return a term for each term of `formula`, adjusted for all others that do not contain it (type II tests).

    A term that others contain is followed by its copy in the full model, which has a `condition`. `get_column` looks a
    column up by its name, and `get_groups` does so as categories.
    """
    factors = [term.factors for term in _parse_terms(formula)]
    variables = {
        factor.expr: _evaluate_factor(factor, samples, get_column, get_groups) for term in factors for factor in term
    }
    keys = [frozenset(factor.expr for factor in term) for term in factors]
    products = [
        tuple(
            replace(variables[factor.expr], keeps_reference=len(key) > 1 and key - {factor.expr} not in keys)
            for factor in term
        )
        for key, term in zip(keys, factors, strict=True)
    ]
    terms = []
    for key, product in zip(keys, products, strict=True):
        others = {other: nuisance for other, nuisance in zip(keys, products, strict=True) if other != key}
        name = ":".join(variable.name for variable in product)
        terms.append(Term(name, product, tuple(nuisance for other, nuisance in others.items() if not key < other)))
        if modifiers := sorted({expression for other in others if key < other for expression in other - key}):
            condition = join_words([_describe_origin(variables[expression]) for expression in modifiers])
            terms.append(Term(name, product, tuple(others.values()), condition=condition))
    return terms


def _parse_terms(formula: str) -> list[Any]:
    if "|" in _QUOTED.sub("", formula):
        raise InputError(
            f"formula is {formula!r}, but it takes fixed effects only. Set donor (--donor) for a random intercept."
        )
    try:
        parsed = Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        raise InputError(
            f"formula {formula!r} cannot be parsed: {str(error).splitlines()[0].rstrip('.')}. Put a column name in "
            "backticks if it has spaces or is a Python keyword."
        ) from error
    if not isinstance(parsed, SimpleFormula):
        raise InputError(f"formula is {formula!r}, but the scores are the response. Give only the part after '~'.")
    if not (terms := [term for term in parsed if term.degree]):
        raise InputError(f"formula is {formula!r}, which has no term to test. Give one such as 'condition + age'.")
    return terms


def _evaluate_factor(
    factor: Any, samples: pd.DataFrame, get_column: ColumnGetter, get_groups: ColumnGetter
) -> Variable:
    expression = factor.expr
    if factor.eval_method.value != "python":
        return Variable.from_column(get_column(expression))
    if match := _AS_GROUPS.fullmatch(expression):
        return Variable.from_column(get_groups(match[1]))
    names = ["".join(groups) for groups in _COLUMN_NAME.findall(expression)]
    known = [name for name in names if name in samples] or names[:1]
    data = pd.DataFrame({name: get_column(name) for name in known}).dropna()
    # Python would read a name from R, such as percent.mt, as an attribute.
    code = _COLUMN_NAME.sub(lambda name: f"`{name[0]}`" if "." in name[0] and name[0] in known else name[0], expression)
    try:
        with np.errstate(all="ignore"):
            matrix = Formula([code if code.endswith(")") else f"{{{code}}}"]).get_model_matrix(
                data, context=_R_FUNCTIONS, ensure_full_rank=False, na_action="ignore"
            )
    except (FormulaicError, ValueError, TypeError) as error:
        raise InputError(f"The formula term {expression!r} cannot be evaluated: {error}") from error
    state = next(iter(matrix.model_spec.encoder_state.values()))[1]
    values = np.asarray(matrix, dtype=float)
    if "categories" in state:
        levels = list(state["categories"])
        groups = pd.Series(pd.Categorical.from_codes(values.argmax(axis=1), levels), data.index, name=expression)
        if (base := getattr(state["contrasts"].contrasts, "base", None)) in levels:
            groups = groups.cat.reorder_categories(sorted(levels, key=lambda level: level != base))
        return replace(Variable.from_column(to_categorical(groups).reindex(samples.index)), columns=frozenset(known))
    if invalid_count := (~np.isfinite(values)).any(axis=1).sum():
        raise InputError(f"The formula term {expression!r} is infinite or undefined for {invalid_count} samples.")
    values = pd.DataFrame(values, data.index).reindex(samples.index).to_numpy()
    return Variable(expression, "spline" if values.shape[1] > 1 else "quantity", values, frozenset(known))


def _describe_origin(variable: Variable) -> str:
    return f"{variable.name} = {variable.levels[0] if variable.levels else 0}"


def _build_natural_spline(x: pd.Series, df: int = 3) -> Any:
    """Return a natural cubic spline basis with `df` columns and no intercept."""
    return TRANSFORMS["cr"](x, df=df, constraints="center")


_R_FUNCTIONS = {"ns": _build_natural_spline, "factor": TRANSFORMS["C"], "sqrt": np.sqrt, "log1p": np.log1p}
