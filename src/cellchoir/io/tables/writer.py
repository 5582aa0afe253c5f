"""Writing of TSV tables.

Rows are assembled as a matrix of bytes, with each field padded by null bytes, which are then removed. That is several
times faster than `to_csv`, which formats and quotes every field separately.
"""

import re
from contextlib import nullcontext
from itertools import batched, groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from cellchoir.io.tables.float_format import FIELD_WIDTH, format_floats
from cellchoir.stats.threads import map_in_threads

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NEEDS_QUOTES = re.compile(r'[\t\r\n"]')
_BLOCK_BYTES, _BLOCKS_PER_BATCH = 2**21, 16


class _FloatColumns(NamedTuple):
    """Adjacent float columns, shape (n_rows, n_columns)."""

    values: np.ndarray

    @property
    def width(self) -> int:
        return int(FIELD_WIDTH * self.values.shape[1])

    def format_rows(self, rows: slice) -> np.ndarray:
        fields = format_floats(self.values[rows])
        fields[..., -1] = ord("\t")
        return fields.reshape(len(fields), -1)


class _CodedColumn(NamedTuple):
    """Any other column: each distinct value's field, with its tab, and each row's index into those."""

    fields: np.ndarray
    codes: np.ndarray

    @property
    def width(self) -> int:
        return int(self.fields.shape[1])

    def format_rows(self, rows: slice) -> np.ndarray:
        return np.asarray(self.fields.take(self.codes[rows], axis=0))


def write_table(table: pd.DataFrame, path: Path | BinaryIO) -> None:
    """Write a table's columns as TSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    parts: list[_FloatColumns | _CodedColumn] = []
    for is_float, group in groupby(enumerate(table.dtypes), lambda item: item[1].kind == "f"):
        columns = table.iloc[:, [index for index, _ in group]]
        if is_float:
            parts.append(_FloatColumns(columns.to_numpy(dtype=float, na_value=np.nan)))
        else:
            parts += [_encode_column(column) for _, column in columns.items()]
    block_size = 1 + _BLOCK_BYTES // max(1, sum(part.width for part in parts))

    def format_block(start: int) -> bytes:
        matrix = np.hstack([part.format_rows(slice(start, start + block_size)) for part in parts])
        matrix[:, -1] = ord("\n")
        return matrix.tobytes().translate(None, b"\0")

    with path.open("wb") if isinstance(path, Path) else nullcontext(path) as file:
        file.write(("\t".join(map(_format_field, table.columns)) + "\n").encode())
        for starts in batched(range(0, len(table) if parts else 0, block_size), _BLOCKS_PER_BATCH, strict=False):
            file.writelines(map_in_threads(format_block, starts))


def factorize_column(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Factorize as pandas does, but hash each string object once. Long tables refer to the same few many times."""
    if not isinstance(values.array, pd.arrays.StringArray):
        codes, distinct = pd.factorize(values)
        return codes, distinct
    # The bytes of an array of objects are their addresses.
    references, addresses = pd.factorize(np.frombuffer(np.asarray(values.array).tobytes(), np.intp))
    rows = np.empty(len(addresses), dtype=int)
    rows[references] = np.arange(len(references))
    codes, distinct = pd.factorize(values.iloc[rows])
    return codes[references], distinct


def _encode_column(column: pd.Series) -> _CodedColumn:
    if column.dtype == object:  # Factorizing would merge 1, 1.0 and True.
        codes, distinct = np.where(column.isna(), -1, np.arange(len(column))), column
    else:
        codes, distinct = factorize_column(column.astype("str") if column.dtype.kind in "Mm" else column)
    fields = np.array([*(_format_field(value).encode() for value in distinct.tolist()), b""])  # Code -1 is missing.
    return _CodedColumn(
        np.column_stack([fields[:, None].view(np.uint8), np.full(len(fields), ord("\t"), np.uint8)]), codes
    )


def _format_field(value: object) -> str:
    field = f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else str(value)
    return '"' + field.replace('"', '""') + '"' if _NEEDS_QUOTES.search(field) else field
