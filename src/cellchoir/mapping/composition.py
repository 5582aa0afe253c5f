"""The comparison of signature scores with cell-type composition, by silhouette width."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.deconvolution.result import Deconvolution
from cellchoir.design.columns import is_numeric
from cellchoir.design.composition import compute_centred_log_ratios
from cellchoir.design.specification import Design
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.labels import translate_labels
from cellchoir.identifiers.samples import match_samples
from cellchoir.identifiers.sources import describe_source, ensure_list
from cellchoir.io.tables.samples import TableSource, read_sample_table
from cellchoir.programs.embeddings import silhouettes
from cellchoir.programs.silhouette_tests import compare_silhouettes
from cellchoir.stats.multiple_testing import adjust_p_values

type FractionSources = Deconvolution | TableSource | Sequence[Deconvolution | TableSource]

COMPOSITION = "composition"
_PSEUDOCOUNT = 1e-3
_MAX_TOTAL = 1.05
_FIT_STATISTICS = ["P-value", "Correlation", "RMSE"]  # CIBERSORTx appends these columns to its fractions.


class SilhouetteTables(NamedTuple):
    """Each sample's silhouette widths, their tests, and the samples and cell types that were omitted."""

    widths: pd.DataFrame
    tests: pd.DataFrame
    dropped: pd.DataFrame


def compare_with_composition(
    scores: pd.DataFrame, signatures: pd.DataFrame, studies: pd.Series, fractions: FractionSources, design: Design
) -> SilhouetteTables:
    """Compare each program's cell-type scores with centred log-ratios, pooled over studies, for each grouping.

    This is Figure 5E of Ramirez Flores et al. (2023). Scores are standardized over all the samples that have fractions.
    """
    if not (groupings := [column for column in design.covariates if not is_numeric(column)]):
        raise InputError("fractions are compared with the scores on groups of samples. Set a categorical covariate.")
    composition, dropped = _read_fractions(ensure_list(fractions), studies)
    typed = signatures[signatures["cell_type"] != ""]
    programs = typed.groupby("factor", sort=False).groups if len(typed) else {"signatures": signatures.index}
    scores = scores.loc[composition.index].dropna(axis="columns")
    scores = (scores - scores.mean()) / scores.std().clip(lower=1e-12)
    embeddings = {str(name): scores[scores.columns.intersection(columns)] for name, columns in programs.items()}
    embeddings = {name: table for name, table in embeddings.items() if table.size}
    if not embeddings or COMPOSITION in embeddings:
        raise InputError(f"fractions need a signature that all studies score, and no program named {COMPOSITION!r}.")
    pairs = [(name, COMPOSITION) for name in embeddings]
    embeddings[COMPOSITION] = compute_centred_log_ratios(composition, prior=_PSEUDOCOUNT)
    widths, tests = {}, {}
    for column in groupings:
        table = widths[column.name] = silhouettes(embeddings, column)
        tests[column.name] = compare_silhouettes(embeddings, table, pairs, design.donors)
    width_table, test_table = (
        pd.concat(t, names=["covariate"]).reset_index(0).reset_index(drop=True) for t in (widths, tests)
    )
    return SilhouetteTables(
        width_table, test_table.assign(p_adjusted=adjust_p_values(test_table["p_value"].to_numpy())), dropped
    )


def _read_fractions(
    sources: Sequence[Deconvolution | TableSource], studies: pd.Series
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return samples x the cell types that all sources have. A source per study may omit `study:` from names."""
    tables: list[pd.DataFrame] = []
    prefixes = [f"{name}:" for name in studies.unique()] if len(sources) == studies.nunique() else [""] * len(sources)
    for number, (source, prefix) in enumerate(zip(sources, prefixes, strict=True), 1):
        name, names = describe_source(source, f"fractions {number}"), studies.index.str.removeprefix(prefix)
        if isinstance(source, Deconvolution) or (isinstance(source, str | os.PathLike) and Path(source).is_dir()):
            table = Deconvolution.open(source).fractions
        else:
            table = read_sample_table(source, known=names).select_dtypes("number")
            table = table.drop(columns=_FIT_STATISTICS, errors="ignore")
        samples = dict(zip(names, studies.index, strict=True))
        if not (matches := match_samples(samples, table.index)):
            raise InputError(f"{name} ({format_name_list(table.index)}) shares no sample with the bulk data.")
        table = table.loc[list(matches)].rename(index=lambda row: samples[matches[row]]).dropna()  # noqa: B023
        totals = table.sum(axis="columns")
        if (table < -1e-6).any(axis=None) or (totals > _MAX_TOTAL * np.where(totals.median() > 10, 100, 1)).any():
            raise InputError(f"{name} must hold only fractions or percentages. Found: {format_name_list(table, 12)}.")
        tables.append(table.rename(columns=translate_labels(table.columns, tables[0].columns if tables else ())))
    joined = pd.concat(tables)
    if len(repeated := joined.index[joined.index.duplicated()]):
        raise InputError(f"Several tables of fractions have the samples {format_name_list(repeated)}. Give each once.")
    shared = joined.dropna(axis="columns").clip(lower=0)
    if shared.shape[1] < 2:
        raise InputError(f"The fractions share fewer than two cell types. Found: {format_name_list(joined, 12)}.")
    shared = shared.div(shared.sum(axis="columns"), axis="index").dropna()
    dropped = concat_exclusions(
        tabulate_exclusions("fraction row", studies.index.difference(shared.index), "has no fractions", "unmatched"),
        tabulate_exclusions(
            "fraction column", joined.columns.difference(shared.columns), "not in all tables", "not_shared"
        ),
    )
    return shared.loc[studies.index.intersection(shared.index)], dropped
