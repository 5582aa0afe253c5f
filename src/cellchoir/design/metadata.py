"""Sample metadata: extracted from a table of cells, or joined from a table of samples."""

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.samples import match_samples
from cellchoir.io.tables.samples import TableSource, read_sample_table

_PREVIEW_ROW_COUNT = 2_000


def extract_sample_columns(obs: pd.DataFrame, samples: pd.Categorical) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns with one value per sample, a row per sample, and the names of the others.

    A value that is missing in some of a sample's cells is taken from its other cells.

    Examples
    --------
    >>> obs = pd.DataFrame({"age": [50, 50, 61], "umis": [900, 1200, 800]})
    >>> table, varying = extract_sample_columns(obs, pd.Categorical(["a", "a", "b"]))
    >>> table.to_dict(), varying
    ({'age': {'a': 50, 'b': 61}}, ['umis'])
    """
    kept, varying = {}, []
    for name, column in obs.reset_index(drop=True).items():
        # Most columns describe cells, and the first rows show it.
        values = _reduce_to_samples(column[:_PREVIEW_ROW_COUNT], samples[:_PREVIEW_ROW_COUNT])
        if values is not None and len(column) > _PREVIEW_ROW_COUNT:
            values = _reduce_to_samples(column, samples)
        if values is None:
            varying.append(str(name))
        else:
            kept[str(name)] = values
    return pd.DataFrame(kept, index=pd.Index(samples.categories, name="sample")), varying


def _reduce_to_samples(column: pd.Series, samples: pd.Categorical) -> pd.Series | None:
    if column.dtype.kind not in "biuf" and not isinstance(column.dtype, pd.CategoricalDtype):
        column = column.convert_dtypes() if column.dtype == object else column
        column = column if column.dtype.kind in "biuf" else column.astype("str").astype("category")
    codes, distinct = pd.factorize(column)
    known = (codes >= 0) & (samples.codes >= 0)
    by_sample = np.full(len(samples.categories), -1)
    by_sample[samples.codes[known]] = codes[known]
    if (by_sample[samples.codes[known]] != codes[known]).any():
        return None
    values = pd.Series(distinct).reindex(by_sample).set_axis(samples.categories)
    if values.dtype == object:  # True and False with gaps.
        values = values.astype("boolean")
    return values.cat.remove_unused_categories() if values.dtype == "category" else values


def join_metadata(samples: pd.DataFrame, metadata: TableSource | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Add a table's columns to the samples, by name, over columns of the same name. Also list what is unused."""
    if metadata is None:
        return samples, concat_exclusions()
    table, unmatched_rows = read_table_by_sample(metadata, samples.index, role="The metadata")
    replaced = samples.columns.intersection(table.columns)
    dropped = concat_exclusions(
        tabulate_exclusions("metadata row", unmatched_rows, "not a sample of the data", "unmatched"),
        tabulate_exclusions(
            "metadata row",
            samples.index.difference(table.index, sort=False),
            "missing, so its values are too",
            "no_metadata",
        ),
        tabulate_exclusions("column", replaced, "replaced by the metadata's column of that name", "replaced"),
    )
    return samples.drop(columns=replaced).join(table), dropped


def read_table_by_sample(source: TableSource, samples: pd.Index, *, role: str) -> tuple[pd.DataFrame, pd.Index]:
    """Read a table with a row per sample and match it by name; return its known rows, and the other rows' names."""
    table = read_sample_table(source, known=samples)
    matched = match_samples(samples, table.index)
    if not matched:
        raise InputError(
            f"{role} ({format_name_list(table.index)}) shares no sample with the data ({format_name_list(samples)}). "
            "Put the samples' names in its first column."
        )
    known = table.loc[list(matched)].rename(index=matched).rename_axis(index=samples.name)
    return known, table.index.difference(list(matched), sort=False)
