"""The variables of a design, and the terms that are tested."""

from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from cellchoir.design.columns import is_numeric
from cellchoir.design.roles import is_batch_name

# "codes" is a quantity whose values look like the codes of groups.
type TermKind = Literal["groups", "trend", "quantity", "codes", "spline", "interaction", "survival"]

_MAX_CODE, _MIN_SAMPLES_PER_CODE = 10, 2


class Contrast(NamedTuple):
    """A linear combination of a term's columns: `level` less `baseline`. Both are empty for a slope."""

    level: str
    baseline: str
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Variable:
    """A column, or a function of columns, on all samples of the design.

    Attributes
    ----------
    values
        (sample_count, width), NaN where missing. For groups and trends, the index of each sample's level.
    columns
        The sample columns that it is computed from.
    keeps_reference
        Whether the reference level has an indicator too, as in an interaction whose main effect is not in the formula.
    """

    name: str
    kind: TermKind
    values: np.ndarray
    columns: frozenset[str]
    levels: tuple[str, ...] = ()
    keeps_reference: bool = False

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        """Encode a numeric or categorical column. An ordered categorical of three or more levels is a trend."""
        name = str(column.name)
        if is_numeric(column):
            kind: TermKind = "codes" if has_integer_codes(column, consecutive=False) else "quantity"
            return cls(name, kind, column.to_numpy(dtype=float)[:, None], frozenset([name]))
        codes, levels = column.array.codes, tuple(column.array.categories)
        kind = "trend" if column.array.ordered and len(levels) > 2 else "groups"
        return cls(name, kind, np.where(codes < 0, np.nan, codes)[:, None], frozenset([name]), levels)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Return the design columns on complete `rows`. Groups have an indicator for each level but the first."""
        if self.kind != "groups":
            return np.asarray(self.values[rows])
        codes = np.unique(self.values[rows])
        return np.asarray(self.values[rows] == codes[0 if self.keeps_reference else 1 :], dtype=float)

    def list_contrasts(self, rows: np.ndarray, *, pairwise: bool) -> list[Contrast]:
        """List the contrasts of the columns of `encode`: all pairs of levels, or else each against the reference."""
        if self.kind != "groups":
            weights = np.eye(self.values.shape[1])
            return [Contrast(f"basis {n}" * (len(weights) > 1), "", row) for n, row in enumerate(weights, start=1)]
        levels = [self.levels[int(code)] for code in np.unique(self.values[rows])]
        weights = np.eye(len(levels))
        if self.keeps_reference:
            return [Contrast(level, "", row) for level, row in zip(levels, weights, strict=True)]
        pairs = combinations(range(len(levels)), 2) if pairwise else ((0, b) for b in range(1, len(levels)))
        return [Contrast(levels[b], levels[a], (weights[b] - weights[a])[1:]) for a, b in pairs]


@dataclass(frozen=True, eq=False)
class Term:
    """A product of `variables`, tested beside the products in `nuisance` and the design's adjusters.

    Attributes
    ----------
    event
        For survival, the event indicator; the one variable is then the time.
    condition
        For a main effect inside the full model of an interaction, where it is evaluated, such as "day = 0".
    """

    name: str
    variables: tuple[Variable, ...]
    nuisance: tuple[tuple[Variable, ...], ...] = ()
    event: Variable | None = None
    condition: str = ""

    @property
    def kind(self) -> TermKind:
        """The kind of its variable, or else "interaction" or "survival"."""
        if self.event is not None:
            return "survival"
        return "interaction" if len(self.variables) > 1 else self.variables[0].kind

    @property
    def columns(self) -> frozenset[str]:
        """The sample columns of the tested variables."""
        return frozenset().union(*(variable.columns for variable in (*self.variables, self.event) if variable))


def format_contrast(name: str, level: str, baseline: str) -> str:
    """Name a contrast of the term `name`.

    Examples
    --------
    >>> format_contrast("condition", "severe", "mild"), format_contrast("age", "", "")
    ('condition: severe vs mild', 'age')
    """
    return name + f": {level}" * bool(level) + f" vs {baseline}" * bool(baseline)


def has_integer_codes(column: pd.Series, *, consecutive: bool = True) -> bool:
    """Return whether a numeric column holds batch numbers, or three or more repeated integers from 0 to 10.

    With `consecutive`, those integers must also start at 0 or 1 and have no gap, which few quantities do.
    """
    values = column.dropna().to_numpy(dtype=float)
    codes = np.unique(values)
    if not 3 <= len(codes) <= len(values) / _MIN_SAMPLES_PER_CODE or (codes != np.floor(codes)).any():
        return False
    is_small = codes[0] >= 0 and codes[-1] <= _MAX_CODE
    is_consecutive = codes[0] <= 1 and (np.diff(codes) == 1).all()
    return is_batch_name(column.name) or bool(is_small and (is_consecutive or not consecutive))
