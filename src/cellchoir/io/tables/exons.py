"""Gene lengths from a table with a row per exon, as `featureCounts -f` writes."""

import pandas as pd

from cellchoir.identifiers.columns import normalize_column_name

_CHROMOSOME_COLUMNS = ("chr", "chrom", "chromosome", "seqname", "seqnames")


def find_exons(table: pd.DataFrame) -> pd.DataFrame | None:
    """Return `gene`, `chromosome`, `start` and `end` by row, or None unless the rows are intervals of repeated genes.

    `table` is indexed by gene. Its rows are intervals if each length equals end - start + 1.
    """
    columns = {normalize_column_name(name): column.to_numpy() for name, column in table.items()}
    length = columns.get("length", columns.get("width"))
    if table.index.is_unique or length is None or not {"start", "end"} <= columns.keys():
        return None
    start, end, length = (pd.to_numeric(x, errors="coerce") for x in (columns["start"], columns["end"], length))
    if not (end - start + 1 == length).all():
        return None
    chromosome = next((columns[name] for name in _CHROMOSOME_COLUMNS if name in columns), "")
    return pd.DataFrame({"gene": table.index, "chromosome": chromosome, "start": start, "end": end})


def compute_union_lengths(exons: pd.DataFrame) -> pd.Series:
    """Count the bases that each gene's exons cover, overlaps once, as featureCounts does for a whole gene."""
    exons = exons.sort_values("start")
    keys = [exons["gene"], exons["chromosome"]]
    covered_end = exons["end"].groupby(keys, dropna=False).cummax().groupby(keys, dropna=False).shift(fill_value=0)
    new_bases = (exons["end"] - covered_end.clip(lower=exons["start"] - 1)).clip(lower=0)
    return new_bases.groupby(exons["gene"]).sum().astype(float).rename("length")
