"""Bulk samples on a reference's genes, checked for deconvolution."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.genes import match_genes, merge_gene_annotations
from cellchoir.identifiers.maps import NO_MAPS, NameMaps
from cellchoir.identifiers.sources import ensure_list
from cellchoir.io.tables.bulk import BulkSource, read_bulk
from cellchoir.io.tables.mappings import MappingSource
from cellchoir.io.tables.samples import TableSource, read_gene_lengths
from cellchoir.io.tables.sheet import FilePath


@dataclass(frozen=True, eq=False)
class AlignedBulk:
    """Bulk samples on the genes that they share with a reference.

    Attributes
    ----------
    values
        Samples x shared genes, under the reference's names and in its order; not negative, not logged, not rescaled.
        Every sample has some expression.
    totals
        Each sample's sum over all of its genes, shared or not.
    is_counts
        Whether the values are counts, as opposed to CPM, TPM or the like.
    lengths
        By shared gene, missing where unknown; None if neither the user nor the file gave any.
    overlap
        One sentence on how many genes are shared.
    reference_genes
        The reference's genes, with the bulk's symbols if they have none of their own.
    """

    values: pd.DataFrame
    totals: pd.Series
    is_counts: bool
    lengths: pd.Series | None
    overlap: str
    dropped: list[Exclusion]
    reference_genes: pd.DataFrame | None = None


def align_bulk(
    source: BulkSource | Sequence[FilePath],
    genes: pd.DataFrame,
    *,
    maps: NameMaps = NO_MAPS,
    gene_lengths: TableSource | pd.Series | None = None,
    transcripts: MappingSource | None = None,
) -> AlignedBulk:
    """Read a bulk and match it by label to `genes`, which is `Reference.genes` or `get_unique_genes(cells)`.

    Raises
    ------
    InputError
        If the values are logs or negative, too few genes are shared, or no sample expresses the shared ones.
    """
    bulk = read_bulk(source, transcripts=transcripts, known_genes=genes, maps=maps)
    first, *others = ensure_list(source)
    name = str(first) if isinstance(first, str | os.PathLike) and not others else "the bulk data"
    if bulk.scale == "log":
        lowest, highest = bulk.values.min(axis=None), bulk.values.max(axis=None)
        found = "has negative values" if lowest < 0 else "looks like log values"
        raise InputError(
            f"{name} {found} (from {lowest:.3g} to {highest:.3g}, in {format_name_list(bulk.values.index, 3)}). "
            "Cell types add up only on a linear scale: supply counts, CPM or TPM, not log values."
        )
    match = match_genes(genes, bulk.genes, maps=maps, names=("the reference", "the bulk"))
    values = match.translate(bulk.values)
    is_empty = ~values.to_numpy().any(axis=1)
    if is_empty.all():
        raise InputError(f"{name}: every gene shared with the reference ({format_name_list(values.columns)}) is zero.")
    empty = [Exclusion("sample", s, "", "is zero in every shared gene", "no_counts") for s in values.index[is_empty]]

    lengths = None
    if gene_lengths is not None:
        lengths, names = read_gene_lengths(gene_lengths), ("the reference", "the gene lengths")
        # The bulk's identifiers become an annotation of the reference, so the lengths may use either kind.
        bulk_ids = match.pairs.index.to_series().groupby(match.pairs).first()
        pairs = match_genes(genes.assign(gene_ids=bulk_ids), lengths.index, maps=maps, names=names).pairs
        lengths = lengths.groupby(pairs).mean()
    elif "length" in bulk.genes and bulk.scale == "counts":  # A file of TPM may list the lengths that it divided by.
        lengths = bulk.genes["length"].groupby(match.pairs).mean()
    return AlignedBulk(
        values=values[~is_empty].rename_axis(index="sample", columns=None),
        totals=bulk.values.sum(axis="columns", skipna=False)[~is_empty].rename_axis("sample"),
        is_counts=bulk.scale == "counts",
        lengths=None if lengths is None else lengths.where(lengths > 0, np.nan).reindex(values.columns),
        overlap=match.summary,
        dropped=[*bulk.dropped, *empty, *match.dropped],
        reference_genes=merge_gene_annotations(genes, bulk.genes, match),
    )
