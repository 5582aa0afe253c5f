"""Decoding of CSV, TSV, gzip and Excel files into rows of fields."""

import csv
import gzip
import io
import os
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pandas as pd
from python_calamine import CalamineError

from cellchoir.errors import InputError
from cellchoir.io.tables.truncation import check_complete
from cellchoir.io.tables.workbook import WORKBOOK_SUFFIXES, convert_workbook

type FilePath = str | os.PathLike[str]

MAX_BYTES = 2**30
COMMENT_PREFIXES = ("#", "!", "```", "sep=")  # "!" starts the notes of a GEO table; "sep=" is a hint for Excel.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")  # What spreadsheets and R write.
_READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, csv.Error, pd.errors.ParserError, CalamineError)


@dataclass(frozen=True)
class Sheet:
    """Delimited text, held in memory so that its first rows can be inspected before the rest is parsed."""

    name: str
    data: bytes
    encoding: str
    delimiter: str

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that is not empty: its number, counted from 1, and its cleaned fields."""
        reader = csv.reader(_decode_text(self.data, self.encoding), delimiter=self.delimiter, skipinitialspace=True)
        with wrap_read_errors(self.name):
            start = 1
            for number, fields in enumerate(reader, 1):
                newline_count = reader.line_num - start
                delimiter_count = "".join(fields).count(self.delimiter)
                if newline_count and (delimiter_count > newline_count or fields[-1].endswith("\n")):
                    raise InputError(f"{self.name}: unterminated quoted field at line {start}. Remove the quote.")
                if any(fields := [clean_field(field) for field in fields]):
                    yield number, fields
                start = reader.line_num + 1

    def parse_frame(self, after_line: int, width: int, **options: object) -> pd.DataFrame:
        """Parse the lines below `after_line` with pandas' C reader, into columns labelled by position."""
        options |= {"skiprows": after_line, "names": range(width), "skipinitialspace": True, "keep_default_na": False}
        with wrap_read_errors(self.name):
            return pd.read_csv(_decode_text(self.data, self.encoding), sep=self.delimiter, **options)


def open_sheet(path: FilePath, *, delimiter: str | None = None) -> Sheet:
    """Open a text table, or the one table of a workbook. `delimiter` is for formats with ragged rows, such as GMT."""
    # These take 0.2 s to import, which work on tables in memory should not pay.
    import chardet
    import clevercsv

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Cannot read a table from a {type(path).__name__}. Give a path or a DataFrame.")
    name, suffix = str(path), Path(path).suffix.lower()
    with wrap_read_errors(name, clevercsv.Error):
        if suffix in WORKBOOK_SUFFIXES:
            with wrap_read_errors(name, BadZipFile, ParseError):
                return Sheet(name, convert_workbook(name).encode(), "utf-8", "\t")
        with (gzip.open if suffix == ".gz" else open)(path, "rb") as file:
            if Path(path).stat().st_size > MAX_BYTES or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise InputError(f"{name}: over the limit of {MAX_BYTES:,} bytes for a table. Split it by sample.")
        encoding = chardet.detect(data, include_encodings=_ENCODINGS, prefer_superset=True, max_bytes=2**23)["encoding"]
        if encoding is None:
            raise InputError(f"{name}: this is not a text table. Save it as CSV, TSV (plain or .gz) or .xlsx.")
        is_ragged = delimiter is not None
        if delimiter is None:
            # Spaces are what R's write.table separates by; in a .csv or .tsv they belong to the labels.
            allowed = "\t,;" if {".csv", ".tsv"} & set(Path(name.lower()).suffixes) else "\t,; "
            dialect = clevercsv.Sniffer().detect(_read_first_lines(data, encoding), delimiters=list(allowed))
            if dialect is None or not dialect.delimiter:
                raise InputError(f"{name}: found no columns. Separate them by tabs, commas or semicolons.")
            delimiter = dialect.delimiter
        check_complete(name, data, encoding, delimiter, is_ragged=is_ragged)
    return Sheet(name, data, encoding, delimiter)


@contextmanager
def wrap_read_errors(name: str, *other_errors: type[Exception]) -> Iterator[None]:
    """Convert the library errors of a missing or damaged file into an `InputError`."""
    try:
        yield
    except (*_READ_ERRORS, *other_errors) as error:
        cause = str(getattr(error, "strerror", None) or error).strip()
        raise InputError(
            f"{name}: cannot be read ({cause}). Correct the path or the file; save text as UTF-8."
        ) from error


def clean_field(field: str) -> str:
    """Strip a field, normalize its Unicode and remove the apostrophe that escapes a spreadsheet formula."""
    if field.isascii() and "'" not in field:
        return field.strip()
    field = unicodedata.normalize("NFC", field.strip()).replace("\N{NO-BREAK SPACE}", " ")
    return field[1:] if field.startswith(("'=", "'+", "'-", "'@")) else field


def _decode_text(data: bytes, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), encoding)


def _read_first_lines(data: bytes, encoding: str) -> str:
    lines = (line for line in _decode_text(data, encoding) if line.strip() and not line.startswith(COMMENT_PREFIXES))
    return "".join(io.StringIO("".join(islice(lines, 30))).readlines(10_000))
