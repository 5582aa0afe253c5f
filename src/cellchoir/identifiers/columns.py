"""Column names: recognition of identifier columns, and validation."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from cellchoir.errors import InputError, format_name_list

_QUALIFIERS = "id|identifier|name|stable|external|official|version|ref|row|short"
_GENE_WORDS = "gene|symbol|ensembl|ensg|entrez|hgnc|mgi|ncbi|hugo|feature|probe|transcript|tx|target|tracking"
_SAMPLE_WORDS = "sample|mixture|barcode|library"
_NOT_ALONE = "(?!(stable|external|official|ref|short|target)s?$)"  # These are also plausible sample names.
GENE_ID_COLUMN = re.compile(f"{_NOT_ALONE}(({_GENE_WORDS}|{_QUALIFIERS})s?)+")
SAMPLE_ID_COLUMN = re.compile(f"({_SAMPLE_WORDS})s?({_QUALIFIERS})?")
# What read.csv, readr, data.table and pandas call a column of row names that had no name.
PLACEHOLDER_COLUMN = re.compile(r"X(\.\d+)?|\.\.\.\d+|[XV]1|Unnamed: \d+(\.\d+)?|index|level_0|rn|")
_ID_COLUMN = re.compile(
    f"{_NOT_ALONE}(({_GENE_WORDS}|{_SAMPLE_WORDS}|{_QUALIFIERS}|donor|patient|subject|source|unnamed0)s?)+"
)


def normalize_column_name(name: object) -> str:
    """Reduce a column name to lower-case letters and digits, so that `Gene ID` equals `gene_id`."""
    return re.sub(r"[\W_]", "", str(name).casefold())


def is_id_column_name(name: str) -> bool:
    """Return whether `name` is a common name for an identifier column, such as `gene_id` or `Sample`."""
    return _ID_COLUMN.fullmatch(normalize_column_name(name)) is not None


def require_column(columns: Iterable[object], column: str, *, option: str, where: str) -> None:
    """Reject an `option` that names no column of the table described by `where`, and suggest the closest name."""
    names = [str(name) for name in columns]
    if column in names:
        return
    names_by_key = {name.casefold(): name for name in names}
    closest = get_close_matches(str(column).casefold(), names_by_key, n=1)
    hint = f" Did you mean {names_by_key[closest[0]]!r}?" if closest else ""
    raise InputError(
        f"{where} has no column {column!r}.{hint} Found: {format_name_list(names, 30)}. Set {option} to one of these."
    )


def require_unique_labels(labels: Iterable[str], kind: str, name: str) -> None:
    """Reject duplicate `labels`. `kind` says what they label, and `name` is their source."""
    seen = set()
    for label in labels:
        if label in seen:
            raise InputError(f"{name}: the {kind} {label!r} appears more than once. Give each {kind} a unique name.")
        seen.add(label)
