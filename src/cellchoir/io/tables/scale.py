"""Detection of the scale of expression values, robust to a few columns that are not genes."""

from typing import Literal

import numpy as np

from cellchoir.errors import InputError

type Scale = Literal["counts", "linear", "log"]

MAX_LOG = 40  # No count reaches 2^40.
_MIN_MATCHED_GENES = 500
# Without its highest genes, a linear table such as counts per 10,000 can stay under MAX_LOG. But it exceeds 10, and
# from one rank to ten times that rank it falls by a factor of 2 to 12, where logs above 10 fall by at most 1.5.
_MIN_LINEAR_MAXIMUM, _MIN_LINEAR_TAIL_RATIO = 10, 1.8


def detect_scale(values: np.ndarray, name: str, is_matched: np.ndarray | None = None) -> Scale:
    """Classify finite `values`, samples x genes, as counts, linear values or logs.

    `is_matched` marks the genes of the reference or model. If there are enough of them, the others are ignored.
    A few of the highest columns are ignored too, and negative columns if they are few and unmatched.
    """
    is_normalized = _has_constant_total(values)
    if is_matched is not None and is_matched.sum() >= min(_MIN_MATCHED_GENES, len(is_matched) / 2):
        values, is_matched = values[:, is_matched], is_matched[is_matched]
    maxima, is_negative = values.max(axis=0), values.min(axis=0) < 0
    order = np.argsort(-maxima, kind="stable")
    trim_count = min(len(maxima) // 20, max(10, len(maxima) // 1000))
    scale: Scale | None = None
    if is_negative.sum() <= trim_count:
        order = order[~is_negative[order]]
        trimmed = values[:: max(1, len(values) // 50)][:, order[trim_count:]]
        scale = _classify_non_negative(trimmed, maxima[order], trim_count, is_normalized=is_normalized)
        if scale == "log" or not (is_negative & (False if is_matched is None else is_matched)).any():
            return scale
    if maxima[order[0 if scale else trim_count]] > MAX_LOG:
        raise InputError(
            f"{name}: values from {values.min():g} to {values.max():g} are neither counts nor logs. "
            "Supply counts, CPM, TPM or log values, without centring or batch correction."
        )
    return "log"


def _has_constant_total(values: np.ndarray) -> bool:
    totals = values.sum(axis=1)
    totals = totals[totals != 0]
    return any(np.allclose(totals, total, rtol=1e-4) for total in (1, 100, 1e4, 1e6))


def _classify_non_negative(trimmed: np.ndarray, maxima: np.ndarray, trim_count: int, *, is_normalized: bool) -> Scale:
    """Classify values without their `trim_count` highest columns. `maxima` has all columns, in descending order."""
    if (trimmed == trimmed.round()).all():
        return "counts"
    if is_normalized:
        return "linear"
    # Estimated counts are mostly integers. Ones are skipped, since log2(1 + 1) is an integer too.
    large = trimmed[trimmed > 1]
    if 2 * np.count_nonzero(large == large.round()) > large.size:
        return "counts"
    has_linear_tail = maxima[trim_count] >= max(_MIN_LINEAR_MAXIMUM, _MIN_LINEAR_TAIL_RATIO * maxima[10 * trim_count])
    candidates = maxima[[0] if has_linear_tail else [0, trim_count]]
    is_log = (candidates > 1) & (candidates <= min(MAX_LOG, 100 * trimmed[trimmed > 0].mean()))
    return "log" if is_log.any() else "linear"
