"""Whether one embedding of the samples separates groups better than another: a jackknife test of silhouette widths."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.stats.multiple_testing import adjust_p_values
from cellchoir.stats.silhouettes import compute_jackknife_silhouettes

_MAX_BLOCKS = 100


def compare_silhouettes(
    embeddings: Mapping[str, pd.DataFrame],
    widths: pd.DataFrame,
    pairs: Iterable[tuple[str, str]],
    donors: pd.Series | None,
) -> pd.DataFrame:
    """Test each label's mean difference in width, for each of `pairs`. `widths` is the result of `silhouettes`.

    A width depends on all other samples, so the standard error comes from recomputing all widths with each donor left
    out. Above `_MAX_BLOCKS` donors, they are left out in blocks that are stratified by label.
    """
    samples = widths.drop_duplicates("sample").sort_values(["label", "sample"])
    groups, labels = pd.factorize(samples["label"])
    blocks = pd.factorize(samples["sample"] if donors is None else donors.loc[samples["sample"]])[0] % _MAX_BLOCKS
    replicates = {
        name: compute_jackknife_silhouettes(table.loc[samples["sample"]].to_numpy(dtype=float), groups, blocks)
        for name, table in embeddings.items()
    }
    means = widths.pivot_table("silhouette", "label", "embedding").loc[labels]
    degrees_of_freedom = pd.Series(blocks).groupby(groups).nunique().to_numpy() - 1
    tables = []
    for first, other in pairs:
        effects = (means[first] - means[other]).to_numpy()
        errors = np.sqrt(blocks.max() * (replicates[first] - replicates[other]).var(axis=0))
        p_values = 2 * special.stdtr(degrees_of_freedom, -np.abs(effects) / np.maximum(errors, 1e-12))
        columns = {"embedding": first, "other": other, "label": labels, "n": np.bincount(groups)}
        tables.append(pd.DataFrame(columns | {"effect": effects, "p_value": p_values}))
    table = pd.concat(tables, ignore_index=True)
    return table.assign(p_adjusted=adjust_p_values(table["p_value"].to_numpy()))
