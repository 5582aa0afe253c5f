"""The rows of a table of tests that count as findings."""

import pandas as pd

from cellchoir.stats.multiple_testing import MAX_FDR


def select_significant(table: pd.DataFrame, max_fdr: float = MAX_FDR) -> pd.DataFrame:
    """Return the rows with `p_adjusted` under `max_fdr`, by increasing `p_value`."""
    return table[table["p_adjusted"] < max_fdr].sort_values("p_value", kind="stable")
