"""Cell-type composition: log ratios and differential abundance tests."""

import numpy as np
import pandas as pd

from cellchoir.design.associations import AssociationTables, analyze_associations
from cellchoir.design.hypotheses import Hypothesis
from cellchoir.design.selection import run_test
from cellchoir.design.specification import Design
from cellchoir.errors import InputError
from cellchoir.stats.multiple_testing import MAX_FDR, adjust_p_values

_PSEUDOCOUNT = 0.5
# For fractions. No method resolves smaller ones, and the logs of zeros would dominate every ratio.
PSEUDO_FRACTION = 0.005
_MAX_ROUNDS = 4


def compute_centred_log_ratios(amounts: pd.DataFrame, *, prior: float = _PSEUDOCOUNT) -> pd.DataFrame:
    """Turn amounts (samples x types), plus `prior`, into each log less the sample's mean log.

    Examples
    --------
    >>> compute_centred_log_ratios(pd.DataFrame({"B": [1], "T": [13]})).round(3).to_numpy().tolist()
    [[-1.099, 1.099]]
    """
    logs = np.log(amounts + prior)
    return logs.sub(logs.mean(axis="columns"), axis="index")


def compute_composition_tests(
    amounts: pd.DataFrame, design: Design, *, pseudocount: float = _PSEUDOCOUNT
) -> pd.DataFrame:
    """Return the `associations` of `analyze_composition`."""
    return analyze_composition(amounts, design, pseudocount=pseudocount).associations


def analyze_composition(
    amounts: pd.DataFrame, design: Design, *, pseudocount: float = _PSEUDOCOUNT
) -> AssociationTables:
    """Test counts or fractions (samples x types) as log ratios to the types that do not change with the term.

    One type's expansion lowers the share and the centred log ratio of every other type, but not their ratios to each
    other. This assumes that at least half of the types are unchanged.
    """
    if (amounts < 0).any(axis=None):
        raise InputError("The composition has negative values; expected cell counts or fractions.")
    # A type that no sample has would only measure the total.
    ratios = compute_centred_log_ratios(amounts.loc[:, (amounts != 0).any()], prior=pseudocount)
    is_varying = ratios.round(9).nunique().gt(1).any()
    return analyze_associations(
        ratios if is_varying else ratios[[]], design, build_responses=_rebase_on_unchanged_types
    )


def _rebase_on_unchanged_types(logs: pd.DataFrame, hypothesis: Hypothesis) -> pd.DataFrame:
    """Remove the significant types from the reference and test again, until the reference is stable."""
    type_count = logs.shape[1]
    max_removed, is_reference = type_count - max(2, (type_count + 1) // 2), np.ones(type_count, dtype=bool)
    for round_index in range(_MAX_ROUNDS):
        result = run_test(_compute_reference_ratios(logs, is_reference), hypothesis)
        significant = np.flatnonzero(adjust_p_values(result.fit.p_value) < MAX_FDR)
        largest_first = significant[np.argsort(-(result.fit.f_statistic * result.y.var(axis=0))[significant])]
        # In the first round the reference holds the changed types, which can make all the others significant.
        removed = largest_first[: min(max_removed, len(significant) if round_index else (len(significant) + 1) // 2)]
        previous, is_reference = is_reference, ~np.isin(np.arange(type_count), removed)
        if (previous == is_reference).all():
            break
    return _compute_reference_ratios(logs, is_reference)


def _compute_reference_ratios(logs: pd.DataFrame, is_reference: np.ndarray) -> pd.DataFrame:
    """Subtract from each type the mean log of the other reference types."""
    values = logs.to_numpy()
    means = ((values @ is_reference)[:, None] - values * is_reference) / (is_reference.sum() - is_reference)
    return pd.DataFrame((values - means).round(9), logs.index, logs.columns)  # Equal compositions must tie.
