"""Small tables with labelled rows: sample metadata, fractions and gene lengths."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import count

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.columns import (
    GENE_ID_COLUMN,
    PLACEHOLDER_COLUMN,
    SAMPLE_ID_COLUMN,
    is_id_column_name,
    normalize_column_name,
    require_unique_labels,
)
from cellchoir.identifiers.samples import match_samples
from cellchoir.identifiers.sources import describe_source
from cellchoir.identifiers.text import MISSING_VALUES, format_label, format_labels, normalize_label
from cellchoir.io.tables.exons import compute_union_lengths, find_exons
from cellchoir.io.tables.header import find_table
from cellchoir.io.tables.numbers import is_number, parse_numbers
from cellchoir.io.tables.sheet import FilePath, open_sheet

type TableSource = FilePath | pd.DataFrame

logger = logging.getLogger(__name__)

TOTAL_ROW = re.compile(r"(grand ?)?(totals?|sum):?", re.IGNORECASE)
LENGTH_COLUMN = re.compile(r"(gene|feature|transcript|exonic)?(length|width)(bp)?")
_INFINITIES = {"Inf": np.inf, "inf": np.inf, "-Inf": -np.inf, "-inf": -np.inf}
_R_INTEGER_NA = -(2**31)  # What a missing integer becomes when R's memory is exported unconverted.
_GENOTYPE = re.compile(r"(?:([a-z])[/|]?\1 ?)+")


def read_sample_table(
    source: TableSource, *, known: Collection[str] | None = None, dropped: list[Exclusion] | None = None
) -> pd.DataFrame:
    """Read a table with a row per sample, such as metadata or fractions.

    Parameters
    ----------
    source
        A path, or a DataFrame indexed by sample.
    known
        The expected sample names. They identify the column of sample names, or show that the table is transposed.
    dropped
        A list that receives the record of a row of units or totals. Without one, such a row is logged as a warning.

    Returns
    -------
    A new table indexed by the names as strings. Columns of numbers are numeric (`12.5%` is 0.125), and the others
    are strings. Empty fields and `NA` are missing.
    """
    known = set(format_labels(() if known is None else known))
    table, name, delimiter = read_text_table(source, "the sample table", dropped=dropped)
    index = _find_id_column(table, SAMPLE_ID_COLUMN)
    match_count = len(match_samples(known, format_labels(table.iloc[:, index])))
    is_counter = _is_row_counter(table, index)
    if known and (not match_count or is_counter):
        match_counts = [_count_matches(known, column) for _, column in table.items()]
        if not match_count and len(match_samples(known, table.columns[1:])) > max(match_counts):
            table = _set_index(table, 0, name, known, dropped).T.rename_axis(columns=None).reset_index(names="")
            index, match_count = 0, 1
            require_unique_labels(table.columns, "row", name)
        elif max(match_counts) > match_count:
            index, match_count = int(np.argmax(match_counts)), max(match_counts)
        elif match_count and not isinstance(source, pd.DataFrame):
            _reject_rival_column(table, match_counts, name)
    column = table.columns[index]
    if column and not is_id_column_name(column):
        is_sample = normalize_label(column) in map(normalize_label, known)
        if is_sample or (not isinstance(source, pd.DataFrame) and _is_header_data(table, index)):
            raise InputError(f"{name}: the first row ({format_name_list(table.columns)}) holds a sample. Add a header.")
        if not match_count and all(is_number(f) and not f.isdecimal() for f in format_labels(table[column])):
            raise InputError(f"{name}: the first column, {column!r}, is numbers. Start with a column called 'sample'.")
    table = _set_index(table, index, name, known, dropped)
    require_unique_labels(table.index, "sample", name)
    return infer_column_types(table, name, delimiter)


def read_gene_lengths(source: TableSource | pd.Series) -> pd.Series:
    """Read lengths by gene from a column named `length`, or the only one. Exons are merged, duplicates averaged."""
    table, name, delimiter = read_text_table(source, "the gene lengths")
    if table.shape[1] == 2 and is_number(table.columns[1]) and not isinstance(source, pd.DataFrame | pd.Series):
        table = pd.DataFrame([table.columns, *table.to_numpy()], columns=["gene", "length"])
    table = _set_index(table, _find_id_column(table, GENE_ID_COLUMN), name, (), None)
    if (exons := find_exons(table)) is not None:
        return compute_union_lengths(exons)
    columns = [column for column in table if LENGTH_COLUMN.fullmatch(normalize_column_name(column))][:1] or list(table)
    if len(columns) != 1:
        raise InputError(f"{name}: has no column 'length'. Found: {format_name_list(columns)}. Rename the lengths.")
    fields = table[columns[0]].astype(object).map(format_label)
    fields = fields[~fields.isin(MISSING_VALUES)]
    lengths = pd.Series(parse_numbers(fields, name, delimiter=delimiter, is_uniform=True), fields.index, name="length")
    if len(invalid := fields[~lengths.between(0, np.inf, inclusive="neither")]):
        raise InputError(f"{name}: the length of {invalid.index[0]!r} is {invalid.iloc[0]!r}. Give a positive number.")
    return lengths.groupby(level=0, sort=False).mean()


def read_text_table(
    source: TableSource | pd.Series, role: str, *, dropped: list[Exclusion] | None = None
) -> tuple[pd.DataFrame, str, str]:
    """Return an unparsed table with the row names among its columns, its name for messages, and its delimiter."""
    name, delimiter = describe_source(source, role), "\t"
    if isinstance(source, pd.DataFrame | pd.Series):
        table = pd.DataFrame(source).set_axis(format_labels(pd.DataFrame(source).columns), axis="columns")
        index_name = format_label(source.index.name)
        table.insert(0, "" if index_name in table else index_name, format_labels(source.index), allow_duplicates=True)
        table = table.reset_index(drop=True)
    else:
        sheet = open_sheet(source)
        parsed, delimiter = find_table(sheet.iterate_rows(), name), sheet.delimiter
        columns = [column or (f"column {index + 1}" if index else "") for index, column in enumerate(parsed.header)]
        rows = parsed.rows
        if rows and not rows[0][0] and not any(map(is_number, rows[0])):
            units, rows = " ".join(filter(None, rows[0])), rows[1:]
            _record_exclusion(
                Exclusion("row", units, "", "has no name, so was taken for units", "annotation"), name, dropped
            )
        table = pd.DataFrame(rows, columns=columns, dtype=object)
        table = table.loc[:, table.ne("").any().to_numpy() | np.array(parsed.header, dtype=bool)]
    if table.empty or table.shape[1] < 2:
        raise InputError(f"{name}: has no data below its header ({format_name_list(table.columns)}). Check the file.")
    require_unique_labels(table.columns, "column", name)
    return table, name, delimiter


def infer_column_types(table: pd.DataFrame, name: str, delimiter: str) -> pd.DataFrame:
    """Convert each string column that holds only numbers, and mark the missing values of the others."""
    columns, numeric = dict(table.items()), {}
    for key, column in table.select_dtypes(["object", "str"]).items():
        fields = format_labels(column)
        present = set(fields) - MISSING_VALUES
        words = sorted(field for field in present if not is_number(field))
        # A leading zero marks a code, such as donor 007.
        is_numeric = not words or (set(words) <= _INFINITIES.keys() and len(words) < len(present))
        if is_numeric and not any(re.fullmatch(r"0\d+", field) for field in present):
            numeric[key] = fields
            continue
        if 0 < len(words) <= len(present) / 4:
            logger.warning("%s: column %r is read as text because of %s", name, key, format_name_list(words))
        if variants := find_spelling_variants(field for field in fields if field in present):
            spellings = format_name_list(variants), format_name_list(variants.values())
            logger.warning("%s: in column %r, %s is read as %s", name, key, *spellings)
        present.add("-")  # Among words, a dash is a value: the opposite of "+".
        columns[key] = pd.array([variants.get(field, field) if field in present else None for field in fields], "str")
    numbers = parse_numbers(list(numeric.values()), name, delimiter=delimiter)
    for key, values in zip(numeric, numbers, strict=True):
        for row in np.flatnonzero(np.isnan(values)):
            values[row] = _INFINITIES.get(numeric[key][row], np.nan)
        columns[key] = np.where(values == _R_INTEGER_NA, np.nan, values)
    return pd.DataFrame(columns, index=table.index)


def find_spelling_variants(values: Iterable[str]) -> dict[str, str]:
    """Map each value that differs only in case or spacing from a more frequent one to that one, except genotypes.

    Examples
    --------
    >>> find_spelling_variants(["Old", "old", "old", "young", "AA", "Aa", "aa"])
    {'Old': 'old'}
    """
    most_frequent: dict[str, str] = {}
    return {
        value: most_frequent[key]
        for value, _ in Counter(values).most_common()
        if not _GENOTYPE.fullmatch(key := normalize_label(value)) and most_frequent.setdefault(key, value) != value
    }


def build_non_numeric_error(column: pd.Series, name: str) -> InputError:
    """Build the error for a column that should be numeric, quoting its non-numeric values first."""
    values = sorted(format_labels(column.dropna().unique()), key=is_number)
    return InputError(f"{name}: column {column.name!r} holds {format_name_list(values)}. Give numbers only.")


def is_row_numbers(fields: Collection[str]) -> bool:
    """Return whether `fields` count up from 0 or 1, like the default row names of pandas and R."""
    return any(all(field == str(number) for field, number in zip(fields, count(start))) for start in (0, 1))


def _find_id_column(table: pd.DataFrame, pattern: re.Pattern[str]) -> int:
    """Return 0, unless the first column does not hold identifiers and another one, named like `pattern`, does."""
    first = table.columns[0]
    is_counter = _is_row_counter(table, 0)
    if is_counter or (first and not (is_id_column_name(first) and table[first].is_unique)):
        for index, (key, column) in enumerate(table.items()):
            is_named = pattern.fullmatch(normalize_column_name(key)) or (is_counter and is_id_column_name(key))
            if is_named and column.is_unique:
                return index
    return 0


def _is_row_counter(table: pd.DataFrame, index: int) -> bool:
    return bool(PLACEHOLDER_COLUMN.fullmatch(table.columns[index])) and is_row_numbers(table.iloc[:, index])


def _count_matches(known: Collection[str], column: pd.Series) -> int:
    values = set(format_labels(column))
    is_measurement = values.isdisjoint(known) and any(is_number(value) and "." in value for value in values)
    return 0 if is_measurement else len(match_samples(known, values))


def _reject_rival_column(table: pd.DataFrame, match_counts: list[int], name: str) -> None:
    """Reject a table whose row numbers match the sample names no better than a column that orders them otherwise."""
    for (key, column), match_count in zip(table.items(), match_counts, strict=True):
        if match_count == match_counts[0] and column.is_unique and not is_row_numbers(format_labels(column)):
            raise InputError(
                f"{name}: both the row numbers and column {key!r} match the sample names. "
                "Call the column of sample names 'sample'."
            )


def _set_index(
    table: pd.DataFrame, index: int, name: str, known: Collection[str], dropped: list[Exclusion] | None
) -> pd.DataFrame:
    column = table.columns[index]
    labels = pd.Index(format_labels(table[column]), dtype="str", name=column or None)
    if "" in labels:
        fields = filter(None, format_labels(table.iloc[list(labels).index("")]))
        raise InputError(f"{name}: the row with {format_name_list(fields)} has no name. Remove it.")
    table = table.drop(columns=[column, ""], errors="ignore").set_axis(labels)
    if len(labels) > 1 and TOTAL_ROW.fullmatch(labels[-1]) and labels[-1] not in known:
        _record_exclusion(Exclusion("row", labels[-1], "", "is a total", "summary"), name, dropped)
        return table.iloc[:-1]
    return table


def _record_exclusion(exclusion: Exclusion, name: str, dropped: list[Exclusion] | None) -> None:
    if dropped is None:
        logger.warning("%s: excluded the row %r, which %s", name, exclusion.name, exclusion.reason)
    else:
        dropped.append(exclusion)


def _is_header_data(table: pd.DataFrame, index: int) -> bool:
    """Return whether the header is a data row: its name follows the samples' pattern, or its values the columns'."""
    others = table.drop(columns=table.columns[index])
    is_numbered = len({re.sub(r"\d+", "0", name) for name in [table.columns[index], *table.iloc[:, index]]}) == 1
    # Integers are plausible column names: those of clusters.
    return is_numbered or all(
        "." in key if is_number(key) else key in column.tolist() for key, column in others.items()
    )
