"""Donors: the column that names them, and which samples are repeated measures."""

import re

import pandas as pd

from cellchoir.design.columns import get_sample_column, is_numeric, to_categorical

_DONOR_WORD = r"(donor|patient|subject|individual|indiv|ind|participant|animal|mouse)"
DONOR_COLUMN = re.compile(rf"{_DONOR_WORD}[ _.-]?(id|name|no|number|code)?", re.IGNORECASE)
_DONOR_VALUE = re.compile(rf"{_DONOR_WORD}[ _.-]?\d+", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r".*[a-z].*\d.*", re.IGNORECASE)
NO_DONOR = "none"


def find_donor_column(table: pd.DataFrame, *, study: str | None = None) -> str | None:
    """Detect the donor column of a table of samples or cells by its name or its values. Some donor must repeat."""
    by_name = [name for name in table if DONOR_COLUMN.fullmatch(str(name))]
    for name in by_name + [name for name, column in table.items() if _has_donor_values(column)]:
        levels = to_categorical(table[name]).cat.categories
        # Two values such as "donor" and "patient", or 0 and 1, more likely name conditions.
        is_plausible = len(levels) > 2 or (len(levels) == 2 and all(map(_NUMBERED_NAME.fullmatch, levels)))
        if is_plausible and not _get_donor_labels(table, name, study).dropna().is_unique:
            return str(name)
    return None


def resolve_donors(
    samples: pd.DataFrame, donor: str | None, *, study: str | None = None, dropped: pd.DataFrame | None = None
) -> pd.Series | None:
    """Return each sample's donor, or None if no donor has several samples. `donor=None` detects the column.

    A sample with a missing donor is its own donor. Donors of different studies are distinct, whatever their names.
    """
    name = find_donor_column(samples, study=study) if donor is None else donor
    if name is None or (name == NO_DONOR and name not in samples):
        return None
    labels = _get_donor_labels(samples, name, study, dropped)
    return None if labels.dropna().is_unique else labels.fillna("sample " + labels.index.to_series())


def _has_donor_values(column: pd.Series) -> bool:
    return not is_numeric(column) and all(_DONOR_VALUE.fullmatch(str(value)) for value in column.dropna().unique())


def _get_donor_labels(
    samples: pd.DataFrame, name: str, study: str | None, dropped: pd.DataFrame | None = None
) -> pd.Series:
    labels = to_categorical(get_sample_column(samples, name, option="donor", dropped=dropped)).astype("str")
    return labels if study is None else (samples[study].astype("str") + ":" + labels).rename(name)
