"""Vectorized formatting of floats as `%.9g`, into fixed-width fields in which null bytes are padding.

A field is four 64-bit words. It has a slot for every character that some number needs, and unused slots stay null:

    word 0: sign, "0.000", digit 0, point     words 1 and 2: digits 1 to 8, each with a point     word 3: exponent
"""

from functools import cache
from typing import NamedTuple

import numpy as np

FIELD_WIDTH = 32
_DIGIT_COUNT, _MIN_FIXED_EXPONENT = 9, -4
_MAX_EXPONENT = 330


class _Tables(NamedTuple):
    """Lookup tables. A layout is a pair of an exponent and a number of significant digits."""

    digits: np.ndarray  # (10_000,): the word of each four-digit group.
    trailing_zeros: np.ndarray  # (10_000,)
    masks: np.ndarray  # (layouts, 4): the digit slots in use.
    literals: np.ndarray  # (layouts, 4): the prefix, the point and the exponent.
    half_powers: np.ndarray  # (2, exponents): two factors that scale a value to nine digits without overflow.


def format_floats(values: np.ndarray) -> np.ndarray:
    """Return bytes of shape (*values.shape, FIELD_WIDTH). The field of NaN is empty, and every last byte is null."""
    tables, flat = _build_tables(), values.ravel()
    is_regular = np.isfinite(flat) & (flat != 0)
    magnitudes = np.where(is_regular, np.abs(flat), 1)
    exponents = np.floor(np.log10(magnitudes)).astype(np.intp) + _MAX_EXPONENT
    mantissas = np.rint(magnitudes * tables.half_powers[0][exponents] * tables.half_powers[1][exponents])
    is_carried = mantissas >= 10**_DIGIT_COUNT
    exponents += is_carried
    mantissas[is_carried] = 10 ** (_DIGIT_COUNT - 1)
    leading, low = np.divmod(mantissas.astype(np.uint32) * is_regular, np.uint32(10_000))
    first, high = np.divmod(leading, np.uint32(10_000))
    zero_count = tables.trailing_zeros[low] + (low == 0) * tables.trailing_zeros[high]
    layouts = exponents * _DIGIT_COUNT + (_DIGIT_COUNT - 1 - zero_count)

    words = tables.masks.take(layouts, axis=0)
    words[:, 0] &= tables.digits[first]
    words[:, 1] &= tables.digits[high]
    words[:, 2] &= tables.digits[low]
    words |= tables.literals.take(layouts, axis=0)
    fields = words.view(np.uint8)
    fields[:, 0] = np.signbit(flat).view(np.uint8) * ord("-")
    fields[np.isinf(flat), 4:7] = list(b"inf")
    fields[np.isnan(flat)] = 0
    return np.reshape(fields, (*values.shape, FIELD_WIDTH))


@cache
def _build_tables() -> _Tables:
    groups = np.arange(10_000)[:, None] // [1000, 100, 10, 1] % 10
    digits = np.zeros((len(groups), 8), np.uint8)
    digits[:, ::2] = groups + ord("0")
    trailing_zeros = (groups[:, ::-1].cumsum(axis=1) == 0).sum(axis=1)

    exponents, positions = np.arange(-_MAX_EXPONENT, _MAX_EXPONENT), np.arange(_DIGIT_COUNT)
    is_fixed = (exponents >= _MIN_FIXED_EXPONENT) & (exponents < _DIGIT_COUNT)
    # Axes: exponent, position of the last significant digit, position of a digit.
    point, last = np.where(is_fixed, exponents, 0)[:, None, None], positions[:, None]
    masks, literals = np.zeros((2, len(exponents), _DIGIT_COUNT, FIELD_WIDTH), np.uint8)
    masks[..., 6:24:2] = 0xFF * (positions <= np.maximum(last, point))
    literals[..., 7:24:2] = ord(".") * ((positions == point) & (last > point))
    for row, exponent in enumerate(exponents.tolist()):
        if not is_fixed[row]:
            text = b"e%+03d" % exponent
            literals[row, :, 24 : 24 + len(text)] = list(text)
        elif exponent < 0:
            literals[row, :, 1 : 2 - exponent] = list(b"0.000"[: 1 - exponent])
    shifts = _DIGIT_COUNT - 1 - exponents
    first_shifts = shifts.clip(-300, 300)
    return _Tables(
        digits.view(np.uint64).ravel(),
        trailing_zeros,
        masks.view(np.uint64).reshape(-1, 4),
        literals.view(np.uint64).reshape(-1, 4),
        10.0 ** np.array([first_shifts, shifts - first_shifts]),
    )
