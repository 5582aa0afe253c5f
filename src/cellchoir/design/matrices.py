"""Design matrices from sample-level columns."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cellchoir.design.columns import is_numeric
from cellchoir.errors import InputError
from cellchoir.stats.linear_model import find_independent_columns

# A batch that predicts this much of a covariate takes most of its signal along when it is removed.
MAX_CONFOUNDING = 0.75


def encode_column(column: pd.Series) -> np.ndarray:
    """Encode a column without missing values: a number centred, categories against the first."""
    if is_numeric(column):
        return np.asarray((column - column.mean()).to_numpy(dtype=float)[:, None])
    codes, levels = pd.factorize(column, sort=True)
    return np.asarray(codes[:, None] == np.arange(1, len(levels)), dtype=float)


def build_design_matrix(nuisance: Iterable[np.ndarray], tested: np.ndarray) -> np.ndarray | None:
    """Put an intercept, the nuisance columns that add something, and the tested ones side by side.

    Returns None if the others determine a tested column, or no sample is left to estimate the error.
    """
    design = np.column_stack([np.ones(len(tested)), *nuisance, tested])
    is_new = find_independent_columns(design)
    if not tested.shape[1] or not is_new[-tested.shape[1] :].all() or is_new.sum() >= len(design):
        return None
    return np.asarray(design[:, is_new])


def check_confounding(covariate: pd.Series, groups: pd.Series, *, role: str) -> None:
    """Refuse to test a covariate that the batches or studies, whose means are removed, largely determine."""
    if not (known := covariate.notna() & groups.notna()).any():
        return
    terms = encode_column(covariate[known]), encode_column(groups[known])
    centred = (columns - columns.mean(axis=0) for columns in terms)
    bases = [np.linalg.qr(columns[:, find_independent_columns(columns)]).Q for columns in centred]
    # The squared canonical correlation: how much of the best-predicted contrast lies between the groups.
    share = np.linalg.svd(bases[0].T @ bases[1], compute_uv=False).max(initial=0) ** 2
    if share > MAX_CONFOUNDING:
        raise InputError(
            f"The {role} column {groups.name!r} is confounded with {covariate.name!r}: it accounts for {share:.0%} of "
            f"it, so removing one would remove the other. Leave out {role} (--{role.replace('_', '-')}), or that "
            "covariate."
        )
