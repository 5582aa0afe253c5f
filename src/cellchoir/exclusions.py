"""The record of what an analysis excluded: a fixed `code` for programs, and a `reason` for people."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import pandas as pd

type ExclusionCode = Literal[
    "alone_in_batch",
    "ambient_rna",
    "annotation",
    "artefact",
    "calibration",
    "constant",
    "duplicate",
    "excluded_by_user",
    "imputed",
    "invalid_value",
    "low_depth",
    "low_expression",
    "missing_values",
    "no_counts",
    "no_metadata",
    "no_profiles",
    "not_a_gene",
    "not_identified",
    "not_measured",
    "not_shared",
    "not_testable",
    "not_variable",
    "other",
    "outlier",
    "outside_tissue",
    "paired_by_case",
    "replaced",
    "subsampled",
    "summary",
    "too_few_cells",
    "too_few_genes",
    "too_few_samples",
    "training_sample",
    "unlabelled",
    "unmatched",
    "varies_within_sample",
]


class Exclusion(NamedTuple):
    """One row of `dropped.tsv`. `view` is empty if the exclusion applies to all views."""

    kind: str
    name: str
    view: str
    reason: str
    code: ExclusionCode


def tabulate_exclusions(
    kind: str, names: Iterable[str], reason: str, code: ExclusionCode, *, view: str = ""
) -> pd.DataFrame:
    """Tabulate `names` that were all excluded for one `reason`."""
    return pd.DataFrame({"kind": kind, "name": pd.array(names, "str"), "view": view, "reason": reason, "code": code})


def concat_exclusions(*parts: Iterable[Exclusion] | pd.DataFrame) -> pd.DataFrame:
    """Concatenate lists of records and exclusion tables."""
    tables = [
        part if isinstance(part, pd.DataFrame) else pd.DataFrame(part, columns=Exclusion._fields) for part in parts
    ]
    tables.insert(0, pd.DataFrame(columns=Exclusion._fields))
    return pd.concat([table.astype("str") for table in tables], ignore_index=True)
