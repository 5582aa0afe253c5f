"""Each cell type's whole transcriptome in one sample, and its correlation with real profiles."""

import numpy as np
import pandas as pd
from anndata import AnnData

from cellchoir.aggregation.cell_statistics import compute_mean_cpm, find_reference_indices
from cellchoir.aggregation.reference import Reference, build_reference
from cellchoir.identifiers.genes import match_genes
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource, Cells
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.stats.correlation import compute_correlation

GAMMAS = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1e3, 1e4, 1e5)


def compute_conditional_means(
    y: np.ndarray, x: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return E[X | y] with negatives set to 0, and the noise gamma with which it rebuilds y best.

        X_kg = mu_kg + x_k sigma2_kg (y_g - sum_j x_j mu_jg) / (gamma^2 + sum_j x_j^2 sigma2_jg)

    y: (n_genes,). x: (n_types,). means, variances: (n_types, n_genes).
    """
    covariances, spread = x[:, None] * variances * (y - x @ means), x**2 @ variances

    def compute_mean(gamma: float) -> np.ndarray:
        return np.asarray(np.maximum(means + covariances / (gamma**2 + spread), 0))

    gamma = min(GAMMAS, key=lambda gamma: float(np.linalg.norm(y - x @ compute_mean(gamma))))
    return compute_mean(gamma), gamma


def correlate_expression(expression: AnnData, profiles: pd.DataFrame) -> pd.DataFrame:
    """Correlate each row of `expression` with each of `profiles`, whose genes are among its own and named alike."""
    genes, real = expression.var_names.get_indexer(profiles.columns), profiles.to_numpy(dtype=float)
    values = [compute_correlation(row[genes].astype(float), real) for row in np.asarray(expression.X)]
    return pd.DataFrame(values, index=expression.obs_names.copy(), columns=profiles.index.copy())


def compute_real_profiles(
    cells: Cells, reference: Reference, genes: pd.Index, *, cell_type: str, donor: str | None = None
) -> pd.DataFrame:
    """Scale each cell to a million over `genes` and average by type, as the paper does for its figure 6."""
    indices = find_reference_indices(cells, reference, cell_type=cell_type, donor=donor)
    means = compute_mean_cpm(cells, indices, reference.genes.index.get_indexer(genes))
    return pd.DataFrame(means, reference.cell_types, genes)


def correlate_profiles(
    expression: AnnData,
    reference: AtlasSource,
    *,
    cell_type: str,
    layer: str | None = None,
    labels: TableSource | None = None,
    gene_map: MappingSource | None = None,
) -> pd.DataFrame:
    """Compare virtual transcriptomes with the cell types of any atlas, such as that of another organ.

    Parameters
    ----------
    expression
        The `expression` of a result of `deconvolve` with method "vscrnaseq".
    reference, cell_type, layer, labels, gene_map
        As in `deconvolve`.

    Returns
    -------
    The rows of `expression` x the atlas's cell types: Pearson's r, over the shared genes, with the mean of the cells'
    counts per million.
    """
    with AtlasOptions(layer=layer, labels=labels).open(reference) as cells:
        summed, maps = build_reference(cells, cell_type=cell_type), read_name_maps(gene_map=gene_map)
        match = match_genes(expression.var_names, summed.genes, maps=maps, names=("the result", "the atlas"))
        profiles = compute_real_profiles(cells, summed, match.pairs.index, cell_type=cell_type)
    return correlate_expression(expression, match.translate(profiles))
