import struct
import zipfile

import openpyxl
import pytest

from cellchoir.errors import InputError
from cellchoir.io.tables import workbook
from cellchoir.io.tables.bulk import read_bulk

ROWS = [["gene", "S1"], ["ACTB", 5], ["CD3E", 7]]
ODS_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
)


def write_xlsx(path, cell, value):
    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    book.active[cell].value, book.active[cell].number_format = value, "0.0"
    book.save(path)
    return path


def write_ods(path, last_row):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    rows = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in ROWS)
    empty = '<table:table-cell table:number-columns-repeated="90"/>'
    rows += f'<table:table-row table:number-rows-repeated="1000000">{empty}</table:table-row>'
    rows += f"<table:table-row>{empty}{cell('x')}</table:table-row>" * last_row
    table = f'<office:spreadsheet><table:table table:name="a">{rows}</table:table></office:spreadsheet>'
    content = f"<office:document-content {ODS_NAMESPACES}><office:body>{table}</office:body></office:document-content>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", content)
    return path


def test_formatted_empty_cells_do_not_count(tmp_path):
    for path in (write_xlsx(tmp_path / "a.xlsx", "XFD1048576", None), write_ods(tmp_path / "a.ods", last_row=False)):
        assert read_bulk(path).values.to_dict("index") == {"S1": {"ACTB": 5, "CD3E": 7}}


def test_a_stray_cell_is_rejected_before_the_sheet_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "CalamineWorkbook", None)
    with zipfile.ZipFile(tmp_path / "a.xlsb", "w") as archive:  # A row header, then a cell with a float.
        records = struct.pack("<BBI", 0, 4, 999_999) + struct.pack("<BBIId", 5, 16, 27, 0, 1.0)
        archive.writestr("xl/worksheets/sheet1.bin", b"\x91\x01\x00" + records)
    for path, extent in (
        (write_xlsx(tmp_path / "a.xlsx", "CQ1048576", "x"), "7 values, but extends to row 1,048,576 and column 95"),
        (write_xlsx(tmp_path / "b.xlsx", "AB900000", 1), "row 900,000 and column 28"),
        (write_ods(tmp_path / "a.ods", last_row=True), "row 1,000,004 and column 91"),
        (tmp_path / "a.xlsb", "row 1,000,000 and column 28"),
    ):
        with pytest.raises(InputError, match=extent):
            read_bulk(path)


@pytest.mark.parametrize("limit", ["MAX_CELLS", "MAX_UNCOMPRESSED_BYTES"])
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(workbook, limit, 5)
    with pytest.raises(InputError, match="over the limit of 5"):
        read_bulk(write_xlsx(tmp_path / "a.xlsx", "B3", 7))
