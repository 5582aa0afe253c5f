"""Detection of text tables that were cut short, as by an interrupted download."""

import csv
import re

from cellchoir.errors import InputError

_CONTEXT_ROWS = 20
_GCT_HEADER = re.compile(rb'\W*#1\.[23]\W*?[\r\n]+"?(\d+)')


def check_complete(name: str, data: bytes, encoding: str, delimiter: str, *, is_ragged: bool) -> None:
    """Reject text that lacks the end that its format declares, or stops inside a row.

    `is_ragged` is true for formats whose rows differ in length, such as GMT.
    """
    if encoding.lower().startswith("utf-16"):
        data, encoding = data.decode(encoding).encode(), "utf-8"
    newline = b"\n" if b"\n" in data[: 2**20] else b"\r"
    cause = _describe_missing_end(data, newline)
    if cause is None and not is_ragged and not data.endswith((b"\n", b"\r")):
        start = len(data)
        for _ in range(_CONTEXT_ROWS):
            start = max(data.rfind(newline, 0, start), 0)
        cause = _describe_partial_row(re.split(r"\r\n?|\n", data[start:].decode(encoding, "replace")), delimiter)
    if cause is not None:
        raise InputError(f"{name}: the file is truncated: {cause}. If not, download or copy it again.")


def _describe_missing_end(data: bytes, newline: bytes) -> str | None:
    if data.endswith(b"\0"):
        return "it ends in null bytes. If an editor added them, remove them"
    if data.lstrip(b'\xef\xbb\xbf"').startswith(b"!") and b"!series_matrix_table_begin" in data:
        if b"!series_matrix_table_end" not in data[-(2**20) :]:
            return "it has no line !series_matrix_table_end. If you removed that line, restore it"
        return None
    if match := _GCT_HEADER.match(data[:1000]):
        row_count = max(data.count(newline) - data.endswith(newline) - 2, 0)
        if row_count < int(match[1]):
            return (
                f"it has {row_count:,} rows, and line 2 declares {int(match[1]):,}. If you removed rows, correct line 2"
            )
    return None


def _describe_partial_row(lines: list[str], delimiter: str) -> str | None:
    """Compare the last line, which has no newline, with those before it. A complete one may lack the newline."""
    *previous, last = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines)
    is_footnote = len(last) == 1 and " " in last[0].strip()
    if len(previous) < 2 or not previous[-1] or not last or is_footnote or last[0].startswith(("#", "!", "```")):
        return None
    # The first line may be a header or a title. Hand-typed tables omit trailing empty fields in any row.
    previous = [row for row in previous[1:] if len(row) > 1]
    expected_count = min(
        (max((i for i, field in enumerate(row, 1) if field), default=0) for row in previous), default=0
    )
    has_open_quote = lines[-1].count('"') % 2 and f'{delimiter}"' in lines[-1]
    is_short = len(last) < expected_count or (len(last) == expected_count and not last[-1] and len(previous) > 10)
    if any(last) and (is_short or has_open_quote):
        return (
            f"its last row ({last[0]!r}) is incomplete and has no newline. If the row is meant to be shorter than "
            "the others, end it with a newline"
        )
    return None
