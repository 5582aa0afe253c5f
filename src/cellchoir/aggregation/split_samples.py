"""Samples whose cells are in several files: two lanes of one sample, or two cohorts that each have an "S1"."""

import logging
import re

import numpy as np
import pandas as pd

from cellchoir.design.metadata import extract_sample_columns
from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.text import normalize_label
from cellchoir.io.single_cell.atlas import Cells

logger = logging.getLogger(__name__)

# What may differ between the parts of one sample: how they were sequenced, and which kinds of cell they hold.
_TECHNICAL_COLUMN = re.compile(
    r"file|lane|batch|librar|flow.?cell|channel|chip|pool|chemistry|assay|seq|orig.ident|reads|count(?!r|y)"
    r"|(?<![a-z])(path|run|rep|replicate|well|plate|gem|sort|umis?)(?![a-z])"
    r"|cell(?!.?line)|sub.?type|cluster|lineage|compartment|annot",
    re.IGNORECASE,
)


def check_split_samples(cells: Cells, samples: pd.Categorical, groups: np.ndarray, *, cell_type: str) -> None:
    """Refuse to sum a profile over files that describe its sample differently, and warn about other split samples.

    samples, groups: each row's sample, and its profile or -1.
    """
    n_files = len(cells.matrix.parts)
    if n_files == 1:
        return
    groups_by_file = [groups[part.rows] for part in cells.matrix.parts]
    is_shared = np.bincount(np.concatenate([np.unique(part_groups) for part_groups in groups_by_file]) + 1) > 1
    split = samples[is_shared[groups + 1] & (groups >= 0)].unique()
    if not len(split):
        return
    files = np.repeat(np.arange(n_files), [len(part_groups) for part_groups in groups_by_file])
    parts = pd.Series(samples.codes.astype(int) * n_files + files, dtype="Int64").where(samples.notna())
    columns = [name for name in cells.obs if name != cell_type and not _TECHNICAL_COLUMN.search(str(name))]
    by_part, _ = extract_sample_columns(cells.obs[columns], pd.Categorical(parts))
    by_part = by_part.set_axis(samples.categories[by_part.index // n_files]).loc[list(split)]
    for column, values in by_part.items():
        n_values = values.dropna().map(normalize_label).groupby(level=0).nunique()
        if len(conflicts := n_values.index[n_values > 1]):
            raise InputError(
                f"{cells.name}: the files give {format_name_list(conflicts)} different values of {column!r} "
                f"({format_name_list(values[conflicts[0]].dropna().unique())}), so different samples share a name. "
                "Rename them; or, if they are one sample, correct or remove that column."
            )
    logger.warning(
        "Samples that are in several files were summed: %s. If they are different samples, rename them.",
        format_name_list(sorted(split)),
    )
