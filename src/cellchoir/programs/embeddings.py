"""How well an embedding of the samples separates known labels, and whether one does better than another."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.programs.silhouette_tests import compare_silhouettes
from cellchoir.stats.multiple_testing import adjust_p_values


def silhouettes(embeddings: pd.DataFrame | Mapping[str, pd.DataFrame], labels: pd.Series) -> pd.DataFrame:
    """Give each sample's silhouette width for its label, from -1 (among other labels) to 1 (among its own).

    Parameters
    ----------
    embeddings
        Samples x coordinates, or several such tables by name. Only samples that all have, with a label, are used.
    labels
        Each sample's group, indexed by sample.

    Returns
    -------
    `embedding`, `sample`, `label` and `silhouette`.

    Examples
    --------
    >>> scores = pd.DataFrame({"x": [0.0, 1.0, 10.0, 11.0]}, index=list("abcd"))
    >>> silhouettes(scores, pd.Series(["p", "p", "q", "q"], index=list("abcd")))["silhouette"].round(1).tolist()
    [0.9, 0.9, 0.9, 0.9]
    """
    from sklearn.metrics import silhouette_samples

    named = embeddings if isinstance(embeddings, Mapping) else {"embedding": embeddings}
    labels = labels.dropna().astype("str")
    for table in named.values():
        labels = labels[labels.index.isin(table.dropna().index)]
    if not 1 < labels.nunique() < len(labels) or any(table.shape[1] == 0 for table in named.values()):
        raise InputError(
            f"Silhouettes need coordinates, and two or more groups with repeats; the {len(labels)} samples with both "
            f"coordinates and a label are in {format_name_list(labels.unique())}. Index the labels by sample name."
        )
    samples = pd.DataFrame({"sample": labels.index, "label": labels.array})
    widths = {
        name: samples.assign(silhouette=silhouette_samples(t.loc[labels.index], labels)) for name, t in named.items()
    }
    return pd.concat(widths, names=["embedding"]).reset_index("embedding").reset_index(drop=True)


def compare_embeddings(
    widths: pd.DataFrame, embeddings: Mapping[str, pd.DataFrame] | None = None, *, donors: pd.Series | None = None
) -> pd.DataFrame:
    """Compare each pair of embeddings within each label, from what `silhouettes` returned.

    Parameters
    ----------
    widths
        The result of `silhouettes`.
    embeddings
        What `silhouettes` was given. The test is then a jackknife. Without them it is the paper's Wilcoxon signed-rank
        test, which treats the widths as independent and rejects several times too often.
    donors
        Each sample's donor, indexed by sample. The jackknife leaves out a donor's samples together.

    Returns
    -------
    `embedding`, `other`, `label`, `n`, `effect` (the mean width in the first less that in the other), `p_value` and
    `p_adjusted`.
    """
    pairs = list(combinations(widths["embedding"].unique(), 2))
    if embeddings is not None and pairs:
        return compare_silhouettes(embeddings, widths, pairs, donors)

    from scipy.stats import wilcoxon

    rows = []
    for label, part in widths.groupby("label"):
        table = part.pivot(index="sample", columns="embedding", values="silhouette")
        for first, other in pairs:
            difference = (table[first] - table[other]).dropna()
            p_value = wilcoxon(difference).pvalue if difference.any() else 1.0
            rows.append((first, other, label, len(difference), difference.mean(), p_value))
    table = pd.DataFrame(rows, columns=["embedding", "other", "label", "n", "effect", "p_value"])
    return table.assign(p_adjusted=adjust_p_values(table["p_value"].to_numpy(dtype=np.float64)))
