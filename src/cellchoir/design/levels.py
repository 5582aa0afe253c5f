"""The order of a column's levels: the reference level, which is the baseline of every contrast, and ordinal scales."""

import re
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from cellchoir.design.columns import format_level, normalize_column_names
from cellchoir.errors import InputError, format_name_list

type ReferenceLevels = str | Sequence[str] | Mapping[str, str]
type OrdinalLevels = str | Sequence[str] | Mapping[str, Sequence[object]]

MAX_LEVELS = 12
_CONTROL_LEVEL = re.compile(r"control|ctrl|healthy|normal|untreated|baseline|wt|non[ _-].*", re.IGNORECASE)


def parse_reference_levels(value: ReferenceLevels | None) -> dict[str, str]:
    """Parse a mapping from column to level, or one or more strings of the form `COL=LEVEL`."""
    pairs = value if isinstance(value, Mapping) else _parse_assignments(value, "reference_level", "COL=LEVEL")
    return {column: format_level(level) for column, level in pairs.items()}


def parse_ordinal_levels(value: OrdinalLevels | None) -> dict[str, list[str]]:
    """Parse a mapping from column to increasing levels, or one or more strings of the form `COL=LOW,MID,HIGH`."""
    pairs = value if isinstance(value, Mapping) else _parse_assignments(value, "ordinal", "COL=LOW,MID,HIGH")
    parsed = {}
    for column, given in pairs.items():
        levels = parsed[column] = list(map(format_level, given.split(",") if isinstance(given, str) else given))
        if len(set(levels)) < max(len(levels), 2):
            raise InputError(
                f"ordinal gives {column!r} the levels {format_name_list(levels, 20)}; expected two or more, each once."
            )
    return parsed


def apply_ordinal_levels(column: pd.Series, levels: list[str]) -> pd.Series:
    """Order a categorical column by `levels`, which must hold all of its values."""
    if unlisted := [level for level in column.cat.categories if level not in levels]:
        raise InputError(
            f"Column {column.name!r} has the levels {format_name_list(unlisted, 20)}, which ordinal does not list. "
            f"It lists {format_name_list(levels, 20)}."
        )
    return column.cat.set_categories(levels, ordered=True)


def order_levels(levels: Iterable[str], reference: str | None = None, *, column: str = "") -> list[str]:
    """Put the reference level first: `reference`, or else a level named like a control, or else the first given.

    Examples
    --------
    >>> order_levels(["case", "control"]), order_levels(["a", "b", "c"], "c")
    (['control', 'case'], ['c', 'a', 'b'])
    """
    levels = list(levels)
    if reference is not None and reference not in levels:
        raise InputError(
            f"reference_level is {reference!r}, but column {column!r} has the levels {format_name_list(levels, 20)}."
        )
    return sorted(levels, key=lambda level: (level != reference, not _CONTROL_LEVEL.fullmatch(level)))


def _parse_assignments(value: str | Sequence[str] | None, option: str, syntax: str) -> dict[str, str]:
    texts = normalize_column_names(value)
    if invalid := [text for text in texts if not isinstance(text, str) or "=" not in text]:
        raise InputError(f"{option} is {format_name_list(invalid)}; expected {syntax}.")
    pairs = {column.strip(): levels for column, _, levels in (text.partition("=") for text in texts)}
    if len(pairs) < len(texts):
        raise InputError(f"{option} is {format_name_list(texts)}, which names a column twice.")
    return pairs
