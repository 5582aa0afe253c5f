"""A term on its complete samples, as the arrays that a test needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
import pandas as pd

from cellchoir.design.levels import MAX_LEVELS
from cellchoir.design.terms import Contrast, Term, Variable
from cellchoir.errors import InputError
from cellchoir.stats.cox import Survival
from cellchoir.stats.linear_model import find_independent_columns

_MIN_EVENT_COUNT = 3


class UnreplicatedError(InputError):
    """The term can be estimated, but only from a group of one sample or one donor."""


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """That the coefficients of the last `tested_count` columns of `matrix` are zero.

    Attributes
    ----------
    samples, rows
        The tested samples, and their positions in the design's table.
    matrix
        Of full rank: the intercept, the nuisance columns, then the tested columns. For survival, the tested column
        holds the log-rank scores.
    donors
        By sample, if some donor has several of these samples. For survival, a donor's samples are averaged.
    contrasts
        The estimable contrasts of the tested columns.
    unreplicated
        The samples that were left out because they alone, or their donor, form a group.
    """

    term: Term
    samples: pd.Index
    rows: np.ndarray
    matrix: np.ndarray
    tested_count: int
    adjusted_for: tuple[str, ...]
    donors: pd.Series | None
    contrasts: list[Contrast]
    unreplicated: pd.Index
    survival: Survival | None = None

    @property
    def name(self) -> str:
        """The name of the term."""
        return self.term.name

    @property
    def groups(self) -> pd.Series | None:
        """Each sample's level, if the term is one column of groups."""
        if self.term.kind != "groups":
            return None
        variable = self.term.variables[0]
        levels = pd.Categorical.from_codes(variable.values[self.rows, 0].astype(int), list(variable.levels))
        return pd.Series(levels.remove_unused_categories(), self.samples, name=self.name)

    def match_contrasts(self, other: Hypothesis) -> tuple[list[int], list[int]]:
        """Return the indices of the contrasts that both have: in this hypothesis, and in `other`."""
        indices = {contrast[:2]: index for index, contrast in enumerate(other.contrasts)}
        own = [index for index, contrast in enumerate(self.contrasts) if contrast[:2] in indices]
        return own, [indices[self.contrasts[index][:2]] for index in own]


def build_hypothesis(
    term: Term,
    index: pd.Index,
    rows: np.ndarray,
    adjusters: Sequence[Variable],
    donors: pd.Series | None,
    *,
    study: str | None = None,
    strict: bool = False,
) -> Hypothesis:
    """Encode `term` on those of `rows` of `index` that have no missing value. Survival is stratified by `study`.

    Raises
    ------
    InputError
        If no part of the term is estimable on these samples, or with `strict` if some difference of groups is not.
    """
    in_formula = {variable.name for variables in (term.variables, *term.nuisance) for variable in variables}
    nuisance = [*((variable,) for variable in adjusters if variable.name not in in_formula), *term.nuisance]
    used = [variable for variables in (term.variables, *nuisance) for variable in variables]
    values = np.hstack([variable.values[rows] for variable in (*used, term.event) if variable])
    rows = rows[~np.isnan(values).any(axis=1)]
    names = tuple(dict.fromkeys(":".join(variable.name for variable in variables) for variables in nuisance))
    donors = None if donors is None or donors.name == term.name else donors
    units = rows if donors is None else pd.factorize(donors.array[rows])[0]

    if term.event is None:
        is_kept, survival = _find_replicated_rows(term, rows, units, donors), None
        unreplicated, rows, units = rows[~is_kept], rows[is_kept], units[is_kept]
        tested = _multiply_columns(variable.encode(rows) for variable in term.variables)
        if len(term.variables) == 1 and term.kind != "groups" and len(rows):
            tested = tested - tested.mean(axis=0)
    else:
        # A donor's later samples exist only because the donor survived, so only those of the longest follow-up count.
        time = pd.Series(term.variables[0].values[rows, 0])
        is_kept = (time == time.groupby(units).transform("max")).to_numpy()
        unreplicated, rows, units = rows[:0], rows[is_kept], units[is_kept]
        strata = next((variable.values[rows, 0] for variable in adjusters if variable.name == study), 0 * rows)
        survival = _build_survival(term, term.event.values[rows, 0], rows, units, strata)
        tested = survival.compute_log_rank_scores()[pd.factorize(units)[0], None]

    blocks = [_multiply_columns(variable.encode(rows) for variable in variables) for variables in nuisance]
    matrix = np.column_stack([np.ones(len(rows)), *blocks, tested])
    is_independent = find_independent_columns(matrix)
    is_estimable = is_independent[matrix.shape[1] - tested.shape[1] :]
    is_complete = is_estimable.all() or not strict or term.kind != "groups"
    if not is_estimable.any() or not is_complete or is_independent.sum() >= len(rows):
        cause = f" once adjusted for {', '.join(names)}: they determine it" if names else ""
        raise InputError(
            f"Covariate {term.name!r} cannot be tested on its {len(rows)} samples{cause}. "
            "Leave it out, or adjust for less."
        )
    contrasts = _list_estimable_contrasts(term, rows, matrix, is_independent, tested.shape[1])
    own_donors = None if donors is None or len(np.unique(units)) == len(rows) else donors.iloc[rows]
    arrays = index[rows], rows, matrix[:, is_independent], int(is_estimable.sum())
    return Hypothesis(term, *arrays, names, own_donors, contrasts, index[unreplicated], survival)


def _multiply_columns(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the row-wise Kronecker product."""
    return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), a.shape[1] * b.shape[1]), blocks)


def _find_replicated_rows(term: Term, rows: np.ndarray, units: np.ndarray, donors: pd.Series | None) -> np.ndarray:
    """Mark the rows whose combination of the term's groups has a second donor. Two distinct numbers are groups too."""
    values = [
        variable.values[rows, 0]
        for variable in term.variables
        if variable.kind == "groups" or (variable.kind != "spline" and len(np.unique(variable.values[rows])) == 2)
    ]
    if not values or not len(rows):
        return np.ones(len(rows), dtype=bool)
    cells = reduce(lambda a, b: a * (b.max() + 1) + b, (np.unique(own, return_inverse=True)[1] for own in values))
    units = units if np.ptp(units) else rows  # With one donor in all, the samples are the replicates.
    unit_counts = np.bincount(np.unique(cells * (units.max() + 1) + units) // (units.max() + 1))
    is_replicated = unit_counts[cells] > 1
    if donors is not None and not is_replicated.any():
        raise InputError(
            f"Covariate {term.name!r} is aliased with the donors in {donors.name!r}: no group has a second donor. "
            "Leave it out, or set donor to 'none'."
        )
    is_lost = [len(np.unique(own[is_replicated])) < min(2, len(np.unique(own))) for own in values]
    if any(is_lost) or (len(values) > 1 and not is_replicated.all() and (unit_counts > 1).sum() < 2 ** len(values)):
        raise UnreplicatedError(f"Covariate {term.name!r} has too few groups of two or more independent samples.")
    return np.asarray(is_replicated)


def _build_survival(term: Term, event: np.ndarray, rows: np.ndarray, units: np.ndarray, strata: np.ndarray) -> Survival:
    """Return a row per donor, in order of first appearance."""
    first = np.flatnonzero(~pd.Index(units).duplicated())
    if (event_count := int(event[first].sum())) < _MIN_EVENT_COUNT:
        raise InputError(
            f"Survival in {term.name!r} has {event_count} events, and Cox regression needs {_MIN_EVENT_COUNT} or more."
        )
    return Survival(term.variables[0].values[rows[first], 0], event[first] == 1, strata[first])


def _list_estimable_contrasts(
    term: Term, rows: np.ndarray, matrix: np.ndarray, is_independent: np.ndarray, tested_count: int
) -> list[Contrast]:
    if term.event is not None:
        return [Contrast("", "", np.ones(1))]
    pairwise = len(term.variables) == 1 and tested_count < MAX_LEVELS
    contrasts = [
        Contrast(
            ":".join(filter(None, (part.level for part in parts))),
            ":".join(filter(None, (part.baseline for part in parts))),
            reduce(np.kron, (part.weights for part in parts)),
        )
        for parts in product(*(variable.list_contrasts(rows, pairwise=pairwise) for variable in term.variables))
    ]
    is_kept = is_independent[-tested_count:]
    if is_kept.all():
        return contrasts
    # A contrast is estimable if it gives each dropped column the weight of that column's expansion in the others.
    expansion = np.linalg.lstsq(matrix[:, is_independent], matrix[:, -tested_count:][:, ~is_kept])[0][-is_kept.sum() :]
    return [
        contrast._replace(weights=contrast.weights[is_kept])
        for contrast in contrasts
        if np.allclose(contrast.weights[is_kept] @ expansion, contrast.weights[~is_kept], atol=1e-6)
    ]
