"""The assembly of tables of tests from arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd


def build_table(parts: Iterable[Mapping[str, Any]], dtypes: Mapping[str, Any]) -> pd.DataFrame:
    """Stack parts that hold an array or a scalar per column. A column that a part lacks is empty or NaN there."""
    columns: dict[str, list[np.ndarray]] = {name: [] for name in dtypes}
    for part in parts:
        row_count = max(len(value) for value in part.values() if np.ndim(value))
        for name, dtype in dtypes.items():
            value = np.asarray(part.get(name, "" if dtype == "str" else np.nan), object if dtype == "str" else dtype)
            columns[name].append(np.broadcast_to(value, row_count))
    return pd.DataFrame(
        {
            name: pd.Series(np.concatenate(arrays or [np.empty(0)]), dtype=dtypes[name])
            for name, arrays in columns.items()
        }
    )
