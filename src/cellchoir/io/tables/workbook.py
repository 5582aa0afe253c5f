"""Conversion of a spreadsheet workbook to delimited text."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from typing import IO
from xml.etree.ElementTree import iterparse

from python_calamine import CalamineWorkbook, SheetVisibleEnum

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.text import format_label

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
MAX_CELLS = 30_000_000
MAX_UNCOMPRESSED_BYTES = 2**30
# A range above the first limit must be filled to the second. Otherwise it comes from a stray cell.
_MAX_SPARSE_CELLS, _MIN_FILLED_FRACTION = 2_000_000, 0.05
_XLSX_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*+(?<!/)>(?!</)')
_XLSB_ROW_RECORD, _XLSB_VALUE_RECORDS = 0, range(2, 12)

type _Extent = tuple[int, int, int]  # The last row and column with a value, counted from 1, and the number of values.


def convert_workbook(path: str) -> str:
    """Return the workbook's only table as tab-separated text."""
    if zipfile.is_zipfile(path):  # The one other format, .xls, has at most 65,536 x 256 cells.
        _check_archive(path)
    with CalamineWorkbook.from_path(path) as book:
        visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in visible]
    tables = [sheet for sheet in sheets if sheet.width > 1]  # A sheet of notes has one column.
    if len(tables) != 1:
        names = format_name_list(sheet.name for sheet in tables)
        raise InputError(f"{path}: needs one sheet with a table; found: {names}. Save that sheet as its own file.")
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(map(format_label, row) for row in tables[0].iter_rows())
    return text.getvalue()


def _check_archive(path: str) -> None:
    """Reject an oversized sheet before calamine allocates its whole range, empty cells included."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise InputError(f"{path}: over the limit of {MAX_UNCOMPRESSED_BYTES:,} bytes unpacked. Save it as TSV.")
        for member in archive.namelist():
            if member == "content.xml":
                measure = _measure_ods
            elif re.fullmatch(r"xl/worksheets/[^/]+", member):
                measure = _measure_xlsb if member.endswith(".bin") else _measure_xlsx
            else:
                continue
            with archive.open(member) as file:
                for row_count, column_count, value_count in measure(file):
                    cell_count = row_count * column_count
                    if cell_count > max(_MAX_SPARSE_CELLS, value_count / _MIN_FILLED_FRACTION):
                        raise InputError(
                            f"{path}: a sheet has only {value_count:,} values, but extends to row {row_count:,} and "
                            f"column {column_count:,}. Delete the stray cells outside the table, or save it as TSV."
                        )
                    if cell_count > MAX_CELLS:
                        raise InputError(f"{path}: over the limit of {MAX_CELLS:,} cells per sheet. Save it as TSV.")


def _measure_xlsx(file: IO[bytes]) -> Iterator[_Extent]:
    # The declared dimension will not do: it includes cells that are formatted but empty.
    last_row, last_column, value_count, remainder = 0, 0, 0, b""
    while block := file.read(2**22):
        complete, _, remainder = (remainder + block).rpartition(b"row>")
        if cells := _XLSX_CELL.findall(complete):
            columns, rows = (set(references) for references in zip(*cells, strict=True))
            last_row, value_count = max(last_row, *map(int, rows)), value_count + len(cells)
            letters = max(columns, key=lambda letters: (len(letters), letters))
            last_column = max(last_column, sum((code - 64) * 26**i for i, code in enumerate(reversed(letters))))
    yield last_row, last_column, value_count


def _measure_xlsb(file: IO[bytes]) -> Iterator[_Extent]:
    row = last_row = last_column = value_count = 0
    stream = io.BytesIO(file.read())
    while (record_type := _read_varint(stream)) is not None:
        index = int.from_bytes(stream.read(_read_varint(stream) or 0)[:4], "little") + 1
        if record_type == _XLSB_ROW_RECORD:
            row = index
        elif record_type in _XLSB_VALUE_RECORDS:
            last_row, last_column, value_count = max(last_row, row), max(last_column, index), value_count + 1
    yield last_row, last_column, value_count


def _read_varint(stream: IO[bytes]) -> int | None:
    value = 0
    for shift in range(0, 28, 7):
        if not (byte := stream.read(1)):
            return None
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            break
    return value


def _measure_ods(file: IO[bytes]) -> Iterator[_Extent]:
    row = column = last_row = last_column = value_count = row_value_count = 0
    for _, element in iterparse(file):
        tag = element.tag.rpartition("}")[2]
        attributes = {key.rpartition("}")[2]: value for key, value in element.attrib.items()}
        if tag in {"table-cell", "covered-table-cell"}:
            repeat_count = int(attributes.get("number-columns-repeated", 1))
            column += repeat_count
            if "value-type" in attributes:
                last_column, row_value_count = max(last_column, column), row_value_count + repeat_count
        elif tag == "table-row":
            repeat_count = int(attributes.get("number-rows-repeated", 1))
            row += repeat_count
            last_row, value_count = row if row_value_count else last_row, value_count + row_value_count * repeat_count
            column = row_value_count = 0
            element.clear()
        elif tag == "table":
            yield last_row, last_column, value_count
            row = last_row = last_column = value_count = 0
