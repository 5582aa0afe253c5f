"""Gene sets and weighted signatures, as one long table."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.columns import GENE_ID_COLUMN, normalize_column_name
from cellchoir.identifiers.sources import describe_source, ensure_list
from cellchoir.identifiers.text import format_label
from cellchoir.io.tables.numbers import parse_numbers
from cellchoir.io.tables.samples import TableSource, read_text_table
from cellchoir.io.tables.sheet import COMMENT_PREFIXES, FilePath, open_sheet

# The column names that decoupler, PROGENy, DoRothEA, msigdbr and clusterProfiler use, in order of preference.
_COLUMN_NAMES = {
    "source": ("source", "geneset", "set", "pathway", "signature", "term", "gsname", "tf", "celltype"),
    "target": ("target", "genesymbol", "gene", "symbol"),
    "weight": ("weight", "weights", "mor", "loading", "score"),
}


def read_gene_sets(source: TableSource | Sequence[TableSource]) -> pd.DataFrame:
    """Read GMT files, tables or DataFrames into the columns `source` (the set), `target` (the gene) and `weight`.

    Weights are 1 where none are given. A gene that a set lists twice with one weight counts once.
    """
    sources = ensure_list(source)
    if not sources:
        raise InputError("No gene sets were given. Name a GMT file or a table of source, target and weight.")
    tables: list[pd.DataFrame] = []
    for part in sources:
        name = describe_source(part, "the gene sets")
        is_gmt = not isinstance(part, pd.DataFrame) and name.lower().endswith((".gmt", ".gmt.gz", ".gmt.txt"))
        sets = (_read_gmt(name) if is_gmt else _read_long_table(part)).drop_duplicates()
        if sets.empty:
            raise InputError(f"{name}: holds no gene set. In a GMT file, tabs separate name, description and genes.")
        if len(conflicts := sets[sets.duplicated(["source", "target"])]):
            gene_set, gene, _ = conflicts.iloc[0]
            raise InputError(f"{name}: {gene!r} has two weights in {gene_set!r}. Keep one of these rows.")
        if repeated := sorted(set(sets["source"]) & {label for table in tables for label in table["source"].unique()}):
            raise InputError(
                f"{name}: an earlier file also has the sets {format_name_list(repeated)}. Rename or remove them."
            )
        tables.append(sets)
    return pd.concat(tables, ignore_index=True).astype({"source": "str", "target": "str", "weight": float})


def write_gmt(sets: pd.DataFrame, path: FilePath, descriptions: Mapping[str, str] | None = None) -> None:
    """Write a table of `source` and `target` as GMT, which cannot hold weights."""
    lines, clean = [], cache(lambda field: " ".join(str(field).split()))
    for name, genes in sets.groupby("source", sort=False, observed=True)["target"]:
        lines.append("\t".join(map(clean, [name, (descriptions or {}).get(name) or "na", *genes.tolist()])) + "\n")
    Path(path).write_text("".join(lines), encoding="utf-8", newline="\n")


def _read_gmt(name: str) -> pd.DataFrame:
    sets: dict[str, list[str]] = {}
    for line, (set_name, *fields) in open_sheet(name, delimiter="\t").iterate_rows():
        genes = [gene for gene in fields[1:] if gene]
        if not genes and (set_name.startswith(COMMENT_PREFIXES) or not sets or fields):
            continue  # A comment, a title or an empty set.
        if not set_name or not genes or sets.setdefault(set_name, genes) != genes:
            raise InputError(
                f"{name}: line {line} ({set_name!r}) needs a unique name, a description and genes, separated by tabs."
            )
    rows = [(set_name, gene, 1.0) for set_name, genes in sets.items() for gene in genes]
    return pd.DataFrame(rows, columns=list(_COLUMN_NAMES))


def _read_long_table(source: TableSource) -> pd.DataFrame:
    table, name, delimiter = read_text_table(source, "the gene sets")
    columns = {normalize_column_name(column): column for column in table}
    keys = _COLUMN_NAMES | {"target": (*_COLUMN_NAMES["target"], *filter(GENE_ID_COLUMN.fullmatch, columns))}
    selected = {role: next((columns[key] for key in keys[role] if key in columns), None) for role in keys}
    if selected["source"] is None or selected["target"] is None:
        raise InputError(
            f"{name}: needs the columns 'source' (the set) and 'target' (the gene), and may have 'weight'. "
            f"Found: {format_name_list(filter(None, table))}. The name of a GMT file must end in .gmt."
        )
    sets = pd.DataFrame({role: table[selected[role]].astype(object).map(format_label) for role in ("source", "target")})
    sets["weight"] = 1.0 if selected["weight"] is None else table[selected["weight"]]
    if not pd.api.types.is_numeric_dtype(sets["weight"]):
        sets["weight"] = parse_numbers(sets["weight"], name, delimiter=delimiter)
    is_invalid = sets["source"].eq("") | sets["target"].eq("") | ~np.isfinite(sets["weight"].astype(float))
    if is_invalid.any():
        row = format_name_list(table[is_invalid].iloc[0][list(filter(None, selected.values()))])
        raise InputError(f"{name}: the row {row} lacks a set, a gene or a finite weight. Complete or remove it.")
    return sets
