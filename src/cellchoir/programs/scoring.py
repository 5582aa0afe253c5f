"""Scores of gene signatures in any expression data."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.genes import match_genes
from cellchoir.io.tables.bulk import BulkSource, read_bulk
from cellchoir.io.tables.gene_sets import read_gene_sets
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters
from cellchoir.stats.weighted_mean import compute_weighted_mean_scores

type GeneSets = TableSource | Sequence[TableSource]


@document_parameters
def score_signatures(
    expression: BulkSource, signatures: GeneSets, *, gene_map: MappingSource | None = None
) -> pd.DataFrame:
    """Score each observation for each signature, as a z-score against all permutations of the genes.

    This is the normalised weighted mean, exact and without sampling. Genes are correlated, so the scores rank
    observations well, but a difference between groups must be tested across samples.

    Parameters
    ----------
    expression
        Observations x genes, as a DataFrame or an AnnData, dense or sparse; or a file of genes x samples. The values
        are used as they are, so normalise and log counts first.
    signatures
        A table of `source`, `target` and optionally `weight`, or GMT files.

    Returns
    -------
    Observations x sources. A source with no gene in the data is NaN, with a warning.

    Examples
    --------
    >>> expression = pd.DataFrame([[3.0, 2.0, 0.0, 0.0]], ["spot"], ["ISG15", "MX1", "CD3E", "LYZ"])
    >>> sets = pd.DataFrame({"source": "interferon", "target": ["ISG15", "MX1"], "weight": 1.0})
    >>> score_signatures(expression, sets).round(2).to_dict()
    {'interferon': {'spot': 1.67}}
    """
    sets = read_gene_sets(signatures)
    matrix, observations, genes = _read_expression(expression, pd.Index(sets["target"].unique()))
    if not np.isfinite((matrix.data if sparse.issparse(matrix) else matrix).sum()):
        raise InputError("The expression has missing or infinite values. Remove those genes, or fill them in.")
    weights = build_weight_matrix(match_gene_sets(sets, genes, gene_map=gene_map, name="the expression"), genes.index)
    scores = pd.DataFrame(compute_weighted_mean_scores(matrix, weights.to_numpy()), observations, weights.columns)
    sources = pd.Index(sets["source"].unique())
    if len(absent := sources.difference(weights.columns)):
        warnings.warn(
            f"No gene of {format_name_list(absent)} is in the expression, so their scores are NaN.", stacklevel=2
        )
    return scores.reindex(columns=sources)


def match_gene_sets(
    sets: pd.DataFrame, genes: pd.DataFrame, *, gene_map: MappingSource | None, name: str
) -> pd.DataFrame:
    """Keep the rows of gene sets whose target is among `genes` (a table indexed by id), renamed to that id."""
    targets = pd.Index(sets["target"].unique())
    # Sets and data may each be a small subset, so only an overlap near zero indicates incompatible identifiers.
    min_shared = max(1, min(len(targets), len(genes)) // 100)
    maps = read_name_maps(gene_map=gene_map)
    match = match_genes(genes, targets, maps=maps, names=(name, "the gene sets"), min_shared=min_shared)
    matched = sets.assign(target=sets["target"].map(match.pairs)).dropna(subset="target")
    return matched.drop_duplicates(["source", "target"])


def build_weight_matrix(sets: pd.DataFrame, genes: pd.Index) -> pd.DataFrame:
    """Pivot gene sets into genes x sources, zero outside a set. Sources with none of these genes are omitted."""
    unique_genes = genes.unique()
    rows = unique_genes.get_indexer(sets["target"])
    columns, sources = pd.factorize(sets["source"][rows >= 0])
    weights = np.zeros((len(unique_genes), len(sources)))
    weights[rows[rows >= 0], columns] = sets["weight"][rows >= 0]
    return pd.DataFrame(weights[unique_genes.get_indexer(genes)], genes, sources, copy=False)


def _read_expression(expression: BulkSource, known_genes: pd.Index) -> tuple[Any, pd.Index, pd.DataFrame]:
    """Return the values, the observations' names and the table of genes."""
    if isinstance(expression, AnnData):
        matrix = expression.to_memory().X if expression.isbacked else expression.X
        return matrix, expression.obs_names.copy(), pd.DataFrame(expression.var)
    if isinstance(expression, pd.DataFrame) and all(dtype.kind in "biuf" for dtype in expression.dtypes.unique()):
        is_sparse = all(
            isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in expression.dtypes.unique()
        )
        matrix = expression.sparse.to_coo() if is_sparse else expression.to_numpy(dtype=float, na_value=np.nan)
        return matrix, expression.index.copy(), pd.DataFrame(index=expression.columns.astype("str"))
    bulk = read_bulk(expression, known_genes=known_genes)
    return bulk.values.to_numpy(), bulk.values.index, bulk.genes
