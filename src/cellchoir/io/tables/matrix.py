"""Parsing of a large table into numeric columns and label columns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.columns import PLACEHOLDER_COLUMN, is_id_column_name
from cellchoir.identifiers.genes import is_gene_axis
from cellchoir.identifiers.text import MISSING_VALUES, format_label, format_labels
from cellchoir.io.tables.annotation_columns import is_annotation_name
from cellchoir.io.tables.header import find_table
from cellchoir.io.tables.numbers import detect_decimal_separator, is_number, parse_numbers
from cellchoir.io.tables.samples import is_row_numbers
from cellchoir.io.tables.sheet import COMMENT_PREFIXES, Sheet, clean_field

MAX_LABELS = 500_000
MAX_VALUES = 250_000_000

_NA_VALUES = ("", "NA", "NaN")
_SYMBOL_NAME = re.compile("symbol|name", re.IGNORECASE)
_MIN_COUNTER_ROWS = 8


@dataclass(frozen=True)
class ParsedMatrix:
    """The columns of a table. A column without a name has an empty one.

    Attributes
    ----------
    numbers, labels
        The numeric columns, and the string columns with the row names first.
    dropped
        The rows that hold a non-numeric value.
    is_among_annotations
        For each numeric column, whether an annotation column lies between it and the last numeric column.
    """

    numbers: pd.DataFrame
    labels: pd.DataFrame
    dropped: list[Exclusion]
    is_among_annotations: np.ndarray


def parse_matrix(sheet: Sheet) -> ParsedMatrix:
    """Classify the columns from the first rows, then parse the whole table."""
    first_rows = list(_iterate_first_rows(sheet))
    table = find_table(first_rows, sheet.name)
    if not table.rows:
        raise InputError(f"{sheet.name}: has no data below {format_name_list(table.header)}. Check the file.")
    header, after_line = table.header, table.header_line
    present = [[field for field in column if field not in MISSING_VALUES] for column in zip(*table.rows, strict=True)]
    is_text = [2 * sum(map(is_number, fields)) < len(fields) for fields in present]
    numeric_names = [name for name, text in zip(header[1:], is_text[1:], strict=True) if name and not text]
    if header[0] and numeric_names and all(map(is_number, numeric_names)) and not any(map(is_id_column_name, header)):
        header, after_line = [""] * len(header), after_line - 1  # The first row is data.

    id_index = _find_id_column(header, present, is_text, sheet.name)
    others = [index for index, name in enumerate(header) if index != id_index and (name or (index and present[index]))]
    has_gene_columns = is_gene_axis(header, present[id_index], ())  # If so, GC and IDS are genes too.
    annotations = [
        index
        for index in others
        if is_text[index]
        or (not has_gene_columns and is_annotation_name(header[index]))
        or (header[index] and _is_row_counter(header[index], present[index]))
    ]
    numeric = sorted(set(others) - set(annotations))
    if not numeric:
        raise InputError(f"{sheet.name}: has no numeric column among {format_name_list(header)}. Give genes x samples.")
    check_size((sheet.data.count(b"\n") - after_line, len(numeric)), sheet.name)

    offset = table.column_offset
    width = max(len(header) + offset, *(len(row) for line, row in first_rows if line > after_line))
    numbers, labels, dropped = _parse_body(
        sheet,
        {index + offset: header[index] for index in numeric},
        {id_index + offset: header[id_index]} | {i + offset: header[i] or f"column {i + 1}" for i in annotations},
        [field for index in numeric for field in present[index]][:5000],
        (after_line, width),
    )
    last_annotation = max((index for index in annotations if index < numeric[-1]), default=0)
    return ParsedMatrix(numbers, labels, dropped, np.array(numeric) < last_annotation)


def check_size(shape: tuple[int, ...], name: str) -> None:
    """Reject a matrix beyond the documented limits."""
    row_count, column_count = shape
    if max(shape) > MAX_LABELS or row_count * column_count > MAX_VALUES:
        raise InputError(
            f"{name}: {row_count:,} x {column_count:,} is over the limit of {MAX_LABELS:,} genes or samples "
            f"and {MAX_VALUES:,} values. Split it by sample."
        )


def _iterate_first_rows(sheet: Sheet) -> Iterator[tuple[int, list[str]]]:
    """Yield enough rows to infer the layout: fewer of a wide table, since this parser is slow."""
    row_count = 0
    for line, row in sheet.iterate_rows():
        yield line, row
        row_count += not row[0].startswith(COMMENT_PREFIXES)
        if row_count >= max(_MIN_COUNTER_ROWS + 1, min(200, 20_000 // len(row))):
            return


def _find_id_column(header: list[str], present: list[list[str]], is_text: list[bool], name: str) -> int:
    """Return the index of the column of row names. `present` holds each column's first non-missing fields."""
    candidates = [
        index
        for index, column in enumerate(header)
        if is_id_column_name(column) or (is_text[index] and PLACEHOLDER_COLUMN.fullmatch(column))
    ]
    if PLACEHOLDER_COLUMN.fullmatch(header[0]):
        if is_row_numbers(present[0]):
            return min(candidates, default=is_text.index(True) if any(is_text) else 0)
        # Increasing integers are filtered row numbers or, beside a column of symbols, sorted Entrez ids.
        others = [i for i in candidates if i and not _SYMBOL_NAME.search(header[i])]
        return min(others, default=0) if _is_row_counter(header[0], present[0]) else 0
    if not is_text[0] and not candidates:
        raise InputError(f"{name}: the first column, {header[0]!r}, is numbers. If they are ids, call it 'gene'.")
    return 0 if is_text[0] and not is_annotation_name(header[0]) else min(candidates, default=0)


def _is_row_counter(name: str, fields: list[str]) -> bool:
    """Return whether a column holds the row numbers of an earlier export, possibly filtered since."""
    if not PLACEHOLDER_COLUMN.fullmatch(name) or not all(map(str.isdecimal, fields)) or len(fields) < 3:
        return False
    is_increasing = all(float(left) < float(right) for left, right in pairwise(fields))
    return is_row_numbers(fields) or (is_increasing and len(fields) >= _MIN_COUNTER_ROWS)


def _parse_body(
    sheet: Sheet, numeric: dict[int, str], text: dict[int, str], first_fields: list[str], extent: tuple[int, int]
) -> tuple[pd.DataFrame, pd.DataFrame, list[Exclusion]]:
    """Parse the `numeric` and `text` columns, given as index to name. `extent` is (header line, column count)."""
    invalid_rows: dict[int, str] = {}
    separator = ""
    try:
        separator = detect_decimal_separator(first_fields, sheet.name, delimiter=sheet.delimiter, is_uniform=True)
        dtypes = {index: np.dtype(float if index in numeric else object) for index in range(extent[1])}
        body = sheet.parse_frame(*extent, dtype=dtypes, na_values=dict.fromkeys(numeric, _NA_VALUES), decimal=separator)
        numbers = body[list(numeric)].to_numpy()
    except ValueError:  # Some field is not a plain number.
        body, numbers = _parse_mixed_types(sheet, list(numeric), separator, extent)
        # A row without any number is an annotation, such as the samples' groups, and is recorded as lacking values.
        is_missing, columns = np.isnan(numbers), list(numeric.items())
        is_missing &= ~is_missing.all(axis=1, keepdims=True)
        for column in np.flatnonzero(is_missing.any(axis=0)):
            index, column_name = columns[column]
            for row, field in body[index].reset_index(drop=True)[is_missing[:, column]].items():
                if format_label(field).strip() not in MISSING_VALUES:
                    invalid_rows[row] = f"{field!r} in column {column_name!r} is not a number"
    labels = body[list(text)].fillna("").map(clean_field).astype("str").set_axis(list(text.values()), axis="columns")
    ids = labels.iloc[:, 0]
    dropped = [Exclusion("row", ids.iloc[row], "", reason, "invalid_value") for row, reason in invalid_rows.items()]
    if len(dropped) > len(ids) / 1000:
        raise InputError(f"{sheet.name}: in row {dropped[0].name!r}, {dropped[0].reason}. Correct or empty the cell.")
    is_excluded = (ids.eq("") | ids.str.startswith(COMMENT_PREFIXES)).to_numpy() & np.isnan(numbers).all(axis=1)
    is_excluded[list(invalid_rows)] = True
    values = pd.DataFrame(numbers[~is_excluded] if is_excluded.any() else numbers, None, numeric.values(), copy=False)
    return values, labels.loc[~is_excluded, ~labels.columns.duplicated()], dropped


def _parse_mixed_types(
    sheet: Sheet, numeric: list[int], separator: str, extent: tuple[int, int]
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the table, with strings in each column that holds a non-number, and the values of `numeric` columns."""
    text = dict.fromkeys(set(range(extent[1])).difference(numeric), object)
    body = sheet.parse_frame(*extent, dtype=text, na_values=dict.fromkeys(numeric, _NA_VALUES), low_memory=False)
    mixed = body[numeric].select_dtypes(exclude="number")
    fields = pd.Series(format_labels(pd.unique(mixed.to_numpy(dtype=object).ravel())), dtype="str").str.strip()
    unparsed = fields[pd.to_numeric(fields, errors="coerce").isna()]
    if separator != "." or any(map(is_number, unparsed)):  # The meaning of a separator depends on every field.
        body = sheet.parse_frame(*extent, dtype=object, na_filter=False)
        return body, parse_numbers(body[numeric].to_numpy(), sheet.name, delimiter=sheet.delimiter, is_uniform=True)
    converted = {index: pd.to_numeric(column.astype("str"), errors="coerce") for index, column in mixed.items()}
    return body, np.column_stack([converted.get(index, body[index]).to_numpy(dtype=float) for index in numeric])
