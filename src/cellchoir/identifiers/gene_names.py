"""The names of each gene in an input: its id, the parts of a compound id, and its annotation columns."""

import re
from dataclasses import dataclass

import pandas as pd

from cellchoir.identifiers.columns import GENE_ID_COLUMN, normalize_column_name
from cellchoir.identifiers.text import MISSING_VALUES, format_labels

type Names = dict[str, str]  # From a gene's id to one of its names.

# Only these ids have versions: the ".1" of AL627309.1 is part of its name.
_VERSIONED_ID = re.compile(r"(ENS[A-Z]*\d+|[NX][MR]_\d+)\.\d+(_\d+)?(_PAR_Y)?", re.IGNORECASE)
_ENSEMBL_ID = r"ENS[A-Z]*\d+(?:\.\d+)?(?:_PAR_Y)?"
_COMPOUND_ID = re.compile(
    rf"([^|]*)\|([^|]*).*|(.+) \((\w+(?:\.\d+)?)\)"
    rf"|({_ENSEMBL_ID})[-_:; ]+(?!PAR_Y|\d+$)(.+)|(.+?)[-_:; ]+({_ENSEMBL_ID})"
)
_NON_ENTREZ_COLUMN = re.compile(r"(hgnc|mgi|probe|row)(ids?)?")  # Their integers would be mistaken for Entrez ids.
_SYMBOL_COLUMN = re.compile(r"(gene|hgnc|mgi|hugo)?symbols?|(feature|(external)?gene(short)?)names?")
# Large gene families and common markers. Several percent of any list of vertebrate symbols match.
_COMMON_SYMBOL = re.compile(
    r"(M?RP[LS]|CD|ZNF|ZFP|TMEM|CCDC|IL|CCL|CXCL|KRT|IFIT?|RAB|USP|EIF|S100A|NDUF[A-Z]+|PSM[A-Z])\d+[A-Z]?"
    r"|(SLC|COL)\d+A\d+|MT-\w+|HLA-\w+|ACTB|GAPDH|B2M|MALAT1|TP53|PTPRC|LYZ",
    re.IGNORECASE,
)
_SAMPLED_GENES = 3000


@dataclass(frozen=True)
class GeneNames:
    """The distinct `ids`, and their further names by column.

    `declared` holds the ids themselves, under the key "", and the columns that are named like identifiers.
    `inferred` holds the other columns whose values could be identifiers.
    """

    ids: list[str]
    declared: dict[str, Names]
    inferred: dict[str, Names]


def collect_gene_names(genes: pd.DataFrame | pd.Index) -> GeneNames:
    """Collect the names of `genes`, which are ids or an annotation table indexed by them."""
    table = genes if isinstance(genes, pd.DataFrame) else pd.DataFrame(index=genes)
    ids = format_labels(table.index)
    declared, inferred = _split_name_columns(table)
    if not (declared or inferred) or any(gene != str(index) for index, gene in enumerate(ids)):
        declared = {"": ids} | declared
    elif not declared:  # The ids are row numbers, which are not identifiers.
        declared, inferred = inferred, {}

    def index_by_id(columns: dict[str, list[str]]) -> dict[str, Names]:
        pairs = {key: zip(ids, map(strip_version, map(str.strip, columns[key])), strict=True) for key in columns}
        return {
            key: {gene: name for gene, name in pairs[key] if not key or name not in MISSING_VALUES} for key in pairs
        }

    return GeneNames(list(dict.fromkeys(ids)), index_by_id(declared), index_by_id(inferred))


def find_symbols(genes: pd.DataFrame) -> list[str] | None:
    """Return the genes' symbols, or None if the table has none besides its ids. Unknown symbols are empty.

    A column that is named like symbols has precedence, unless the ids or another column have twice as many
    well-known symbols: `gene_name` may hold full names, and `Description` symbols.
    """
    declared, inferred = _split_name_columns(genes)
    columns = declared | inferred
    counts = {key: count_common_symbols(names) for key, names in columns.items()}
    id_count = count_common_symbols(format_labels(genes.index))
    named = [key for key in columns if _SYMBOL_COLUMN.fullmatch(normalize_column_name(key))]
    best = max(counts, key=counts.__getitem__, default="")
    threshold = max(id_count, counts.get(best, 0)) / 2
    key = next((key for key in named if counts[key] >= threshold), best if id_count < threshold else None)
    return None if key is None else ["" if name in MISSING_VALUES else name for name in columns[key]]


def count_common_symbols(names: list[str]) -> int:
    """Count the distinct well-known gene symbols in a regular subsample of `names`."""
    return len(set(filter(_COMMON_SYMBOL.fullmatch, names[:: max(1, len(names) // _SAMPLED_GENES)])))


def strip_version(name: str) -> str:
    """Remove the version from an Ensembl or RefSeq id."""
    return match[1] if "." in name and (match := _VERSIONED_ID.fullmatch(name)) else name


def _split_name_columns(genes: pd.DataFrame) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the columns that hold identifiers by their name, and those that may by their values."""
    declared, inferred = {}, {}
    for name, column in genes.items():
        if GENE_ID_COLUMN.fullmatch(key := normalize_column_name(name)):
            if not _NON_ENTREZ_COLUMN.fullmatch(key):
                declared[str(name)] = format_labels(column)
        elif column.dtype.kind == "O" and _are_identifiers(column):
            inferred[str(name) or "an unnamed column"] = format_labels(column)
    return declared | _split_compound_ids(format_labels(genes.index)), inferred


def _are_identifiers(column: pd.Series) -> bool:
    """Return whether the values are mostly distinct single words with a letter, unlike a biotype or a position."""
    values = format_labels(column.iloc[:: max(1, len(column) // _SAMPLED_GENES)])
    values = [value.strip() for value in values if value not in MISSING_VALUES]
    words = {value for value in values if " " not in value and value.lower() != value.upper()}
    return 2 * len(words) > len(values)


def _split_compound_ids(ids: list[str]) -> dict[str, list[str]]:
    """Split ids such as `TP53|7157`, `TP53 (7157)` and `ENSG00000141510_TP53`, if most ids are of such a form."""
    sampled = ids[:: max(1, len(ids) // 100)]
    if 2 * len(list(filter(_COMPOUND_ID.fullmatch, sampled))) <= len(sampled):
        return {}
    matches = map(_COMPOUND_ID.fullmatch, ids)
    parts = [[part for part in match.groups() if part is not None] if match else ["", ""] for match in matches]
    return {f"part {index + 1} of the id": [pair[index] for pair in parts] for index in (0, 1)}
