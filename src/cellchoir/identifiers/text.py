"""Labels as strings: formatting, normalization and missing values."""

import unicodedata
from collections.abc import Iterable

import pandas as pd

_SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!"}
MISSING_VALUES = frozenset(
    {"", "-", ".", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "<NA>", *_SPREADSHEET_ERRORS}
)


def normalize_label(label: object) -> str:
    """Return a comparison key that ignores letter case, Unicode form and whitespace runs."""
    return " ".join(unicodedata.normalize("NFKC", format_label(label)).casefold().split())


def format_label(value: object) -> str:
    """Format a value as a spreadsheet shows it: the Entrez id 7157.0 is "7157", and a missing value is empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if pd.isna(value) is True else str(value)


def format_labels(labels: Iterable[object]) -> list[str]:
    """Apply `format_label` to each label."""
    values = labels.tolist() if isinstance(labels, pd.Index | pd.Series) else labels  # pandas iterates slowly.
    return [value if type(value) is str else format_label(value) for value in values]


def build_unambiguous_lookup(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Build a dict from (key, value) pairs, omitting keys that have several distinct values."""
    lookup: dict[str, str] = {}
    for key in {key for key, value in pairs if lookup.setdefault(key, value) != value}:
        del lookup[key]
    return lookup
