"""Cell fractions from an atlas's own cell counts, for a tissue whose composition was not measured."""

from collections.abc import Mapping

import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.tables.samples import TableSource

_ROUNDING = 1e-9


def atlas_fractions(
    reference: AtlasSource,
    *,
    cell_type: str,
    fixed: Mapping[str | tuple[str, ...], float] | None = None,
    layer: str | None = None,
    labels: TableSource | None = None,
) -> pd.DataFrame:
    """Count an atlas's labelled cells, and correct the types whose share of the tissue is known from elsewhere.

    Dissociation and sorting lose some types more than others. A type whose fraction is too low gets too high a weight.

    Parameters
    ----------
    reference, cell_type, layer, labels
        As in `cell_weights`.
    fixed
        The known fraction of a type, or of a tuple of types together. Types within a tuple, and those that are not
        named, keep their ratios in the atlas.

    Returns
    -------
    One row with a column per cell type, which `cell_weights` takes as the known fractions of all samples.

    Raises
    ------
    InputError
        If `fixed` names a type twice or one that the atlas lacks, or its fractions cannot be part of a whole.

    Examples
    --------
    >>> import cellchoir as cc
    >>> atlas = cc.simulate.simulate_mixtures(content=[1, 1, 1], n_cells=[10, 30, 60], n_genes=200).reference
    >>> cc.atlas_fractions(atlas, cell_type="cell_type", fixed={"type1": 0.4}).round(2).to_dict("records")
    [{'type1': 0.4, 'type2': 0.2, 'type3': 0.4}]
    """
    with AtlasOptions(layer=layer, labels=labels).open(reference) as cells:
        types = pd.Series(cells.get_labels(cell_type, option="cell_type")).astype("str")
        counts = pd.Series(cells.count_cells_per_row()).groupby(types).sum()
    counts = counts[counts > 0]
    if counts.empty:
        raise InputError(f"{cells.name}: no cell has a label in {cell_type!r}. Set cell_type to a column of labels.")
    classes = [(list(key) if isinstance(key, tuple) else [key], share) for key, share in (fixed or {}).items()]
    named = pd.Index([name for names, _ in classes for name in names])
    if len(invalid := named[named.duplicated() | ~named.isin(counts.index)]):
        raise InputError(
            f"fixed names {format_name_list(invalid)}. Name each once, from {format_name_list(counts.index, 30)}."
        )
    shares, other_types = [share for _, share in classes], list(counts.index.difference(named))
    remainder = 1 - sum(shares)
    if not (min(shares, default=0) >= 0 and -_ROUNDING <= remainder <= (1 if other_types else _ROUNDING)):
        raise InputError(
            f"The fractions in fixed add up to {sum(shares):g}. Give fractions from 0 to 1 that add up to "
            f"{'at most ' * bool(other_types)}1."
        )
    parts = [
        share * counts[names] / counts[names].sum() for names, share in [*classes, (other_types, max(remainder, 0))]
    ]
    return pd.concat(parts).sort_index().to_frame("all samples").T.rename_axis(index="sample", columns="cell_type")
