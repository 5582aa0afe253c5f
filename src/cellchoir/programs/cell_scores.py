"""Program scores of single cells, to show on the user's own embedding."""

import numpy as np
import pandas as pd

from cellchoir.aggregation.cell_statistics import iterate_log_blocks
from cellchoir.errors import InputError, format_name_list
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.genes import match_genes
from cellchoir.identifiers.labels import translate_labels
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters, select_options


@document_parameters
def score_cells(
    model: FactorModel,
    atlas: AtlasSource,
    *,
    cell_type: str | None = None,
    layer: str | None = None,
    labels: TableSource | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
) -> pd.DataFrame:
    """Score each cell for each factor, with the loadings of its own type.

    The score is the sum of the loadings times ln(1 + counts per 10,000), as a z-score among the cells of that type.
    It shows where a program lies; cells are not replicates, so test differences on the samples' scores.

    Parameters
    ----------
    model
        A fitted model.
    atlas
        Single cells with raw counts, which are streamed.
    cell_type
        The column of cell types; by default the model's.

    Returns
    -------
    Cells x factors, indexed like `obs`, so that `adata.obs.join(scores)` works. Types without a view are NaN.
    """
    maps = read_name_maps(gene_map=gene_map, label_map=label_map)
    with select_options(AtlasOptions, locals()).open(atlas) as cells:
        types = cells.get_labels(cell_type or model.settings.get("cell_type", "cell_type"), option="cell_type")
        names = translate_labels(types.categories, model.cell_types, maps=maps)
        views = np.append(pd.Index(model.cell_types).get_indexer(list(names.values())), -1)[types.codes]
        if (views < 0).all():
            raise InputError(
                f"None of the atlas's cell types ({format_name_list(names)}) is among the model's "
                f"({format_name_list(model.cell_types)}). Give label_map."
            )
        match = match_genes(model.genes, cells.var, maps=maps, names=("the model", cells.name))
        genes = cells.var.index.astype("str").map(match.pairs)
        weights = [model.loadings.loc[view].reindex(genes).fillna(0).to_numpy() for view in model.cell_types]
        scores = np.zeros((len(views), model.scores.shape[1]))
        for rows, columns, logs in iterate_log_blocks(cells, "Scoring cells"):
            by_cell = logs.tocsr()
            for view in np.unique(views[rows][views[rows] >= 0]):
                own = np.flatnonzero(views[rows] == view)
                scores[rows][own] += by_cell[own] @ weights[view][columns]
    table = pd.DataFrame(scores, cells.obs.index.copy(), model.scores.columns)
    by_type = table.groupby(views)
    table = (table - by_type.transform("mean")) / by_type.transform("std").where(lambda sd: sd > 0, 1)
    table[views < 0] = np.nan
    return table
