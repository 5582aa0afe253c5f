"""Parsing of numbers, with one decimal separator per table. An ambiguous separator is an error."""

import re
import unicodedata

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.text import format_label

_PATTERNS = {
    ".": re.compile(r"[+-]?(([1-9]\d{0,2}([, ']\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)? ?%?"),
    ",": re.compile(r"[+-]?(([1-9]\d{0,2}([. ']\d{3})+|\d+)(,\d+)?)([eE][+-]?\d+)? ?%?"),
}


def is_number(field: str) -> bool:
    """Return whether `field` is a number with either decimal separator."""
    return field.isdecimal() or any(pattern.fullmatch(_normalize_unicode(field)) for pattern in _PATTERNS.values())


def parse_numbers(fields: ArrayLike, name: str, *, delimiter: str = "\t", is_uniform: bool = False) -> np.ndarray:
    """Convert an array of fields to float64, with NaN for non-numeric fields. `12.5%` is 0.125."""
    fields = np.asarray(fields, dtype=object)
    codes, distinct = pd.factorize(fields.ravel(), use_na_sentinel=False)
    texts = [_normalize_unicode(format_label(field).strip()) for field in distinct]
    separator = detect_decimal_separator(texts, name, delimiter=delimiter, is_uniform=is_uniform)
    pattern, translation = _PATTERNS[separator], str.maketrans({**dict.fromkeys(".,' %"), separator: "."})
    numbers = [
        float(text.translate(translation)) / (100 if text.endswith("%") else 1) if pattern.fullmatch(text) else None
        for text in texts
    ]
    return np.asarray(np.array(numbers, dtype=float)[codes].reshape(fields.shape))


def detect_decimal_separator(texts: list[str], name: str, *, delimiter: str, is_uniform: bool) -> str:
    """Return "." or ",". `is_uniform` means that all fields measure one quantity, and so share a number format."""
    separated = [text for text in texts if "." in text or "," in text]
    points, commas = (set(filter(pattern.fullmatch, separated)) for pattern in _PATTERNS.values())
    if points - commas and commas - points:
        examples = format_name_list([min(points - commas), min(commas - points)])
        raise InputError(f"{name}: mixes decimal points and decimal commas ({examples}). Use one of them throughout.")
    if points != commas:
        return "," if commas - points else "."
    # Every number with a separator parses both ways, as 1,234 does. Decimal-comma locales delimit with semicolons.
    has_comma, has_point = (any(separator in text for text in points) for separator in ",.")
    # With a point as thousands separator, the numbers below 1,000 are integers.
    may_group = (is_uniform or delimiter == ";") and any(text.isdecimal() and text.strip("0") for text in texts)
    if (has_comma and delimiter != ";") or (has_point and (has_comma or may_group) and delimiter != ","):
        raise InputError(
            f"{name}: {min(points)!r} could have a decimal separator or a thousands separator. "
            "Save the numbers without thousands separators, or with more decimals."
        )
    return "," if delimiter == ";" and not has_point else "."


def _normalize_unicode(field: str) -> str:
    return field if field.isascii() else unicodedata.normalize("NFKC", field).replace("\N{MINUS SIGN}", "-")
