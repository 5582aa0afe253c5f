"""Whether the rows of a file are cells or pseudobulk profiles, and which column counts a profile's cells."""

import re
from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd

from cellchoir.identifiers.columns import normalize_column_name

CELL_COUNT_COLUMN = "n_cells"

# As in decoupler (psbulk_cells, psbulk_n_cells), scanpy (n_obs_aggregated), scuttle (ncells) and dreamlet (cell.count).
_CELL_COUNT_NAME = re.compile(
    r"(psbulk|pseudobulk|pb)?((n|num|number|total|sum)(of)?)?(cells|nuclei|obsaggregated)"
    r"|(cell|nuclei)s?(counts?|num|number|sum)|(n|num)(cell|obs)"
)
# A bare "count" is what pandas calls a group's size, and "num_sum" or "n_sum" a summed column of group sizes.
_QUALITY_METRIC_NAME = re.compile(
    r".count|count[^s]|counts.|gene|feature|umi|read|detected|(?<!^n)(?<!^num)sum|lib|depth|mt|mito|ribo|ercc"
)
_MIN_ROWS_PER_VALUE = 4
_MIN_COUNTS_PER_CELL = 100
_MIN_LOG_SD = 0.15
_MIN_CORRELATION = 0.6
_SLOPE_RANGE = (0.6, 1.4)
_MIN_ROWS_TO_REGRESS = 8
_MIN_GRID_SHARE = 0.5
_PREVIEW_ROWS = 2_000
_MAX_LABELS = 50_000
_MAX_TYPE_ROWS = 100

type TotalSampler = Callable[[], tuple[np.ndarray, np.ndarray]]  # Returns the indices of some rows, and their totals.


def standardize_cell_counts(obs: pd.DataFrame, sample_totals: TotalSampler) -> pd.DataFrame:
    """Return `obs` with the column `n_cells` if and only if its rows are profiles with a column of cell counts.

    A column that is named like a cell count is one, unless it annotates single cells with the size of their sample or
    cluster. A column of any other name is one if the labels identify each row and the rows' totals are proportional to
    it.
    """
    sample_totals = cache(sample_totals)
    names = sorted(obs.columns, key=lambda name: name != CELL_COUNT_COLUMN)
    named = [name for name in names if _CELL_COUNT_NAME.fullmatch(normalize_column_name(name))]
    has_unique_labels = _has_unique_labels(obs)
    if CELL_COUNT_COLUMN in named and has_unique_labels:
        return obs
    candidates = (
        name
        for name in named
        if (values := _get_whole_numbers(obs[name])) is not None
        and (has_unique_labels or not _is_group_size(values, sample_totals))
    )
    unnamed = (
        name
        for name in (names if has_unique_labels else [])
        if not _QUALITY_METRIC_NAME.search(normalize_column_name(name))
        and (values := _get_whole_numbers(obs[name])) is not None
        and _is_proportional(values, *sample_totals())
    )
    column = next(candidates, None) or next(unnamed, None)
    if column == CELL_COUNT_COLUMN or (column is None and CELL_COUNT_COLUMN not in obs):
        return obs
    return obs.rename(columns={CELL_COUNT_COLUMN: f"{CELL_COUNT_COLUMN}_original", column: CELL_COUNT_COLUMN})


def has_row_per_sample(obs: pd.DataFrame, cell_types: pd.Categorical) -> bool:
    """Whether a column of labels forms a mostly filled grid with `cell_types`, with no combination in two rows."""
    for _, column in obs.select_dtypes(exclude=["number", "bool"]).items():
        pairs = pd.DataFrame({"label": column.array, "cell_type": cell_types})
        if not pairs.head(_PREVIEW_ROWS).duplicated().any() and not pairs.duplicated().any():
            label_count = column.nunique()
            if label_count < len(obs) >= _MIN_GRID_SHARE * label_count * len(cell_types.categories):
                return True
    return False


def _has_unique_labels(obs: pd.DataFrame) -> bool:
    """Whether the columns of repeated labels, such as sample and cell type, together identify each row."""
    # Single cells repeat their labels within the first rows, so most atlases need no look at the others.
    labels = obs.loc[:, [dtype.kind not in "iuf" for dtype in obs.dtypes]]
    if labels.columns.empty or labels.head(_PREVIEW_ROWS).duplicated().any():
        return False
    is_repeated = [column.head(_MAX_LABELS + 1).duplicated().any() for _, column in labels.items()]
    # A column without repeats holds barcodes, unless the table is so short that it may have one row per cell type.
    return len(obs) <= _MAX_TYPE_ROWS or (any(is_repeated) and not labels.loc[:, is_repeated].duplicated().any())


def _get_whole_numbers(column: pd.Series) -> np.ndarray | None:
    values = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    is_count = np.isfinite(values) & (values >= 0) & (values == np.floor(values))
    return np.asarray(values) if column.dtype.kind != "b" and is_count.all() else None


def _is_group_size(values: np.ndarray, sample_totals: TotalSampler) -> bool:
    """Whether `values` describes groups of rows, and not the rows themselves."""
    sizes, frequencies = np.unique(np.maximum(values, 1), return_counts=True)
    if len(values) < _MIN_ROWS_PER_VALUE * len(sizes) or sizes.max() == 1:
        return False
    if len(sizes) > 1 and not (frequencies % sizes).any():
        return True
    rows, totals = sample_totals()
    if np.log(np.maximum(values[rows], 1)).std() < _MIN_LOG_SD:  # Too constant for a regression.
        return bool(np.median(totals / np.maximum(values[rows], 1)) < _MIN_COUNTS_PER_CELL)
    return not _is_proportional(values, rows, totals, min_ratio=1)


def _is_proportional(
    values: np.ndarray, rows: np.ndarray, totals: np.ndarray, min_ratio: float = _MIN_COUNTS_PER_CELL
) -> bool:
    is_used = (values[rows] > 0) & (totals > 0)
    x, y = np.log(values[rows][is_used]), np.log(totals[is_used])
    if len(x) < _MIN_ROWS_TO_REGRESS or min(x.std(), y.std()) < _MIN_LOG_SD:
        return False
    correlation = np.corrcoef(x, y)[0, 1]
    is_linear = correlation > _MIN_CORRELATION and _SLOPE_RANGE[0] < correlation * y.std() / x.std() < _SLOPE_RANGE[1]
    return bool(is_linear and np.median(y - x) >= np.log(min_ratio))
