"""Whether a matrix holds counts. Ambient-corrected, fractional counts are told from normalised values."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

MAX_COUNT = 10**12

_INVERSE_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "log-transformed": np.expm1,
    "log2-transformed": lambda values: np.exp2(values) - 1,
    "log10-transformed": lambda values: 10**values - 1,
    "square-root-transformed": np.square,
}
_MAX_LOG_VALUE = 25
_MIN_ROW_VALUES = 5
_MIN_ROWS = 3
_MIN_ROWS_TO_REGRESS = 10
_MAX_CONSTANT_SPREAD = 0.003
_MIN_RETAINED_SHARE = 0.4  # Ambient correction leaves at least this much of a count.
_MIN_DEPTH_LOG_SD = 0.5
_LATTICE_TOLERANCE = 0.02
_RESTORED_LATTICE_TOLERANCE = 0.1  # An inverse transform amplifies the rounding error of a text export.


def describe_invalid_values(values: np.ndarray) -> str | None:
    """Describe the values that no count matrix can hold, or return None if there are none.

    Examples
    --------
    >>> describe_invalid_values(np.array([0.0, -1.5]))
    'negative values (such as -1.5), so it is scaled or centred'
    """
    minimum, maximum = values.min(initial=0), values.max(initial=0)
    if not (np.isfinite(minimum) and np.isfinite(maximum)):
        return "missing or infinite values"
    if minimum < 0:
        return f"negative values (such as {minimum:.4g}), so it is scaled or centred"
    if float(maximum) > MAX_COUNT:
        return f"values past the limit of {MAX_COUNT:.0e} for a count (such as {maximum:.4g})"
    return None


def has_fractions(values: np.ndarray) -> bool:
    """Whether any value is not a whole number."""
    return values.dtype.kind == "f" and bool((values != np.floor(values)).any())


def describe_normalization(matrix: sparse.csr_array, *, is_selected: bool) -> str | None:
    """Describe why rows with fractional values are not counts, or return None if they are.

    SoupX, DecontX and probabilistic read assignment lower or split counts. Their rows keep unequal totals, and a single
    molecule stays at or just below 1 in a cell of any depth. Values with no sign of either counts or normalisation are
    accepted only if the user selected the matrix.
    """
    rows = [row[row > 0].astype(np.float64) for row in np.split(matrix.data, matrix.indptr[1:-1])]
    rows = [row for row in rows if has_fractions(row)]
    if not rows:
        return None
    values = np.concatenate(rows)
    cause = _identify_transform([row for row in rows if len(row) >= _MIN_ROW_VALUES] or rows, is_selected)
    example = values[values != np.floor(values)][0]
    return None if cause is None else f"values that are not whole numbers (such as {example:.7g}) and {cause}"


def _identify_transform(rows: list[np.ndarray], is_selected: bool) -> str | None:
    values = np.concatenate(rows)
    if _has_constant_totals(rows):
        return "the same total in every row, so it is normalised"
    is_lattice = _is_lattice(rows)
    for name, invert in _INVERSE_TRANSFORMS.items():
        if not is_lattice and values.max() < (np.inf if invert is np.square else _MAX_LOG_VALUE):
            restored = [invert(row) for row in rows]
            if _is_lattice(restored, _RESTORED_LATTICE_TOLERANCE) or _has_constant_totals(restored):
                return f"the spacing of {name} counts, so it is normalised or logged"
    if _shrinks_with_depth(rows):
        return "smaller values in deeper rows, so it is normalised or logged"
    if is_lattice:
        low, high = np.quantile([row.min() for row in rows], [0.1, 0.9])
        if low >= _MIN_RETAINED_SHARE and high <= 1:
            return None
        if high / low > 1.05 or high < _MIN_RETAINED_SHARE:
            return f"rows that are counts times a factor ({low:.3g} to {high:.3g}), so it is normalised or averaged"
    # Single molecules pile up just below 1. Among small values only a sharp step counts, as imputed logs fall off too.
    width = 0.15 if values.max() < _MAX_LOG_VALUE else 0.4
    below_one, above_one = (np.mean((values > start) & (values <= start + width)) for start in (1 - width, 1))
    if below_one > max(3 * above_one, 0.02) or np.mean(values == np.floor(values)) > 0.1:
        return None
    if values.max() < _MAX_LOG_VALUE:
        return f"no value above {values.max():.3g}, so it is normalised or logged"
    if is_selected or np.log([row.sum() for row in rows]).std() > _MIN_DEPTH_LOG_SD:
        return None
    return "no sign of whole molecules, so it may be FPKM or the like (if it holds counts, select it with layer)"


def _has_constant_totals(rows: list[np.ndarray]) -> bool:
    low, high = np.quantile([row.sum() for row in rows], [0.2, 0.8])
    return len(rows) >= _MIN_ROWS and bool(high - low < _MAX_CONSTANT_SPREAD * high)


def _is_lattice(rows: list[np.ndarray], tolerance: float = _LATTICE_TOLERANCE) -> bool:
    """Whether in most rows the smallest distinct values are whole multiples of the very smallest."""
    ratios = [distinct[1:6] / distinct[0] for row in rows if len(distinct := np.unique(row)) > 1]
    errors = [np.abs(ratio - np.maximum(np.rint(ratio), 2)).max() for ratio in ratios]
    return bool(errors) and bool(np.median(errors) < tolerance)


def _shrinks_with_depth(rows: list[np.ndarray]) -> bool:
    """Whether a row's low values fall as it detects more genes, which division by the library size causes."""
    x, y = np.log([len(row) for row in rows]), np.log([np.quantile(row, 0.25) for row in rows])
    if len(rows) < _MIN_ROWS_TO_REGRESS or min(x.std(), y.std()) < 0.02:
        return False
    correlation = np.corrcoef(x, y)[0, 1]
    return bool(correlation < -0.5 and correlation * y.std() / x.std() < -0.3)
