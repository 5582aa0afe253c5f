"""Detection of a table's header row, below any title rows and comments."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_high

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.columns import SAMPLE_ID_COLUMN, is_id_column_name, normalize_column_name
from cellchoir.io.tables.numbers import is_number
from cellchoir.io.tables.sheet import COMMENT_PREFIXES


@dataclass(frozen=True)
class Table:
    """Rows of equal length. In a file without a header, `header` is the first data row."""

    header: list[str]
    rows: list[list[str]]
    header_line: int
    column_offset: int  # The number of empty leading columns that were removed.


def find_table(numbered_rows: Iterable[tuple[int, list[str]]], name: str) -> Table:
    """Split rows into header and data, skipping title rows, comments and empty leading columns."""
    lines, rows = [], list[list[str]]()
    for line, row in numbered_rows:
        # A title row is like "Date:, today". A hash may also start a header ("#gene") or, below it, a name ("#1").
        is_title = not rows and row[0].endswith(":") and not SAMPLE_ID_COLUMN.fullmatch(normalize_column_name(row[0]))
        is_comment = row[0].startswith(COMMENT_PREFIXES) and not (any(row[1:]) and (rows or is_id_column_name(row[0])))
        if not is_title and not is_comment:
            lines.append(line)
            rows.append(row)
    if not rows:
        raise InputError(f"{name}: holds no table. Check that this is the right file.")
    offset = min(next(index for index, field in enumerate(row) if field) for row in rows)
    rows = [row[offset : max(index for index, field in enumerate(row) if field) + 1] for row in rows]
    median_width, width = median_high(map(len, rows[-100:])), max(map(len, rows))
    if width < 2:
        raise InputError(f"{name}: has only one column ({format_name_list(row[0] for row in rows)}). Give two or more.")

    def lacks_index_name(index: int) -> bool:
        """R omits the header field above the row names."""
        row, below = rows[index], [other[-1] for other in rows[index + 1 : index + 50] if len(other) == width]
        if len(row) != width - 1 or median_width < width or not all(row) or is_id_column_name(row[0]) or not below:
            return False
        return width > 2 or is_number(below[0]) or below[0] in below[1:]  # Otherwise it is a title row.

    def is_header(row: list[str]) -> bool:
        # A row of group labels may precede the header. It has no identifier column, and it has duplicates.
        is_named = is_id_column_name(row[0]) or (not row[0] and len(set(row)) == len(row) >= median_width)
        return is_named and len(row) >= max(median_width - 1, 2)

    start = next((i for i, row in enumerate(rows[:100]) if len(row) >= max(median_width, 2) or lacks_index_name(i)), 0)
    start = next((index for index, row in enumerate(rows[: start + 3]) if is_header(row)), start)
    if lacks_index_name(start):
        rows[start] = ["", *rows[start]]
    header, *body = (row + [""] * (width - len(row)) for row in rows[start:])
    return Table(header, body, lines[start], offset)
