"""Two-column tables: gene maps, label maps and transcript tables."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from cellchoir.errors import InputError
from cellchoir.identifiers.columns import is_id_column_name, normalize_column_name
from cellchoir.identifiers.maps import LabelPair, NameMaps, build_mapping
from cellchoir.identifiers.sources import describe_source
from cellchoir.identifiers.text import format_labels
from cellchoir.io.tables.header import find_table
from cellchoir.io.tables.samples import TableSource, is_row_numbers
from cellchoir.io.tables.sheet import open_sheet

type MappingSource = TableSource | pd.Series | Mapping[str, str]

_STUDY = "study"
_MAPPING_COLUMN = re.compile(
    r"(from|to|target|old|new|original|reference|truth|shared|ours|theirs|cell|type|label|id|name)+"
)


def read_name_maps(*, gene_map: MappingSource | None = None, label_map: MappingSource | None = None) -> NameMaps:
    """Read the `gene_map` and `label_map` options. A label map may have a `study` column."""
    return NameMaps(
        None if gene_map is None else tuple(read_pairs(gene_map)),
        None if label_map is None else tuple(_read_rows(label_map, has_studies=True)),
        describe_source(label_map, "the label map"),
    )


def read_pairs(source: MappingSource) -> list[tuple[str, str]]:
    """Read the first two columns of a table, with or without a header. Incomplete rows are skipped."""
    return [row[:2] for row in _read_rows(source, has_studies=False)]


def read_transcript_table(source: MappingSource) -> pd.DataFrame:
    """Read a table whose first two columns pair transcripts and genes. Further columns annotate the genes."""
    header, rows = _read_fields(source)
    table = pd.DataFrame([row for row in rows if len(row) > 1 and all(row[:2])], dtype="str")
    if table.empty:
        raise InputError(
            f"{describe_source(source, 'the transcript table')}: holds no pair of names. Give two columns."
        )
    names = header if any(map(is_id_column_name, header)) else [f"column {i + 1}" for i in range(table.shape[1])]
    return table.set_axis(names, axis="columns")


def read_mapping(source: MappingSource) -> dict[str, str]:
    """Read a two-column table, with or without a header, as a dict from its first column to its second."""
    return build_mapping(read_pairs(source), describe_source(source, "the mapping"))


def _is_mapping_column(key: str) -> bool:
    return is_id_column_name(key) or _MAPPING_COLUMN.fullmatch(key) is not None


def _read_fields(source: MappingSource) -> tuple[list[str], list[list[str]]]:
    """Return the header, empty if there is none, and the rows."""
    records: Sequence[Sequence[object]]
    if isinstance(source, Mapping | pd.Series):
        header, records = [], list(source.items())
    elif isinstance(source, pd.DataFrame):
        frame = source if source.shape[1] > 1 else source.reset_index()
        header, records = format_labels(frame.columns), frame.to_numpy(dtype=object).tolist()
    else:
        table = find_table(open_sheet(source).iterate_rows(), str(source))
        keys = list(map(normalize_column_name, table.header))
        # A header that is read as a pair is harmless, so only unmistakable column names are skipped.
        has_header = all(map(_is_mapping_column, keys[:2])) or (_STUDY in keys and len(keys) > 2)
        header, records = (table.header, table.rows) if has_header else ([], [table.header, *table.rows])
    rows = [[field.strip() for field in format_labels(record)] for record in records]
    # R's write.csv and pandas' to_csv put row numbers first, under an empty name.
    body = rows if header else rows[1:]
    if len(body) > 0 and len(body[0]) > 2 and not (header or rows[0])[0] and is_row_numbers([row[0] for row in body]):
        return (header or rows[0])[1:], [row[1:] for row in body]
    return header, rows


def _read_rows(source: MappingSource, *, has_studies: bool) -> list[LabelPair]:
    header, rows = _read_fields(source)
    keys = list(map(normalize_column_name, header))
    studies: list[str | None] = [None] * len(rows)
    if has_studies and _STUDY in keys and len(keys) > 2:
        studies = [row.pop(keys.index(_STUDY)) for row in rows]
    if [key for key in keys if key != _STUDY][:2] in (["to", "from"], ["new", "old"]):
        rows = [row[1::-1] for row in rows]
    pairs = [LabelPair(r[0], r[1], study) for r, study in zip(rows, studies, strict=True) if len(r) > 1 and all(r[:2])]
    if not pairs and not isinstance(source, Mapping):
        raise InputError(f"{describe_source(source, 'the mapping')}: holds no pair of names. Give two columns.")
    return pairs
