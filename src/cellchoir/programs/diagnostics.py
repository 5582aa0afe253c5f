"""Cheap checks of whether a factor is technical: depth, cell number, or one outlying sample."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.design.confounders import screen_columns
from cellchoir.design.options import DesignOptions
from cellchoir.design.significance import select_significant
from cellchoir.factor_model.model import FactorModel
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.programs.association import build_model_design
from cellchoir.stats.correlation import compute_correlation
from cellchoir.stats.ranks import compute_average_ranks
from cellchoir.views.ambient import find_ambient_factors

_MIN_CORRELATION = 0.6
_MAX_P = 0.01
_MIN_TECHNICAL_R_SQUARED = 0.5
_FLAGS = {
    "constant": "explains nothing",
    "depth": "follows depth",
    "cells": "follows cell number",
    "outlier": "rests on one sample",
    "ambient": "follows ambient RNA ({ambient_genes})",
    "technical": "follows {technical_columns}",
}


def diagnose(model: FactorModel) -> pd.DataFrame:
    """Flag the factors that follow sequencing depth, cell number, a technical column, ambient RNA or one sample.

    Depth and cell number are taken from the cell types in which the factor acts. A flag is a reason to look, not a
    verdict: disease can change cell numbers too.

    Returns
    -------
    A row per factor: `depth_correlation` and `cells_correlation` (of ranks or of logs, whichever is stronger),
    `top_sample` with its `top_share` of the scores' variance, the `technical_columns` that explain over half of it,
    the leading `ambient_genes` if it follows those, and `flags` with their fixed `flag_codes`. The last four are empty
    for a clean factor.
    """
    z = model.scores.to_numpy()
    squares = (z - z.mean(axis=0)) ** 2
    table = pd.DataFrame({"factor": model.scores.columns})
    flags = {"constant": squares.sum(axis=0) == 0}
    for code, column in (("depth", "library_size"), ("cells", "n_cells")):
        r = table[f"{code}_correlation"] = _correlate_with_profiles(model, column)
        p_value = special.betainc((len(z) - 2) / 2, 0.5, np.clip(1 - r**2, 0, 1))
        flags[code] = (np.abs(r) > _MIN_CORRELATION) & (p_value < _MAX_P)
    table["top_sample"] = model.scores.index[squares.argmax(axis=0)]
    share = table["top_share"] = squares.max(axis=0) / np.maximum(squares.sum(axis=0), 1e-300)
    # Grubbs' test, since among few samples the farthest has a large share by chance.
    p_outlier = len(z) * special.betainc((len(z) - 2) / 2, 0.5, np.clip(1 - share * len(z) / (len(z) - 1), 0, 1))
    flags["outlier"] = (share > 0.5) & (p_outlier < 0.05)
    table["technical_columns"] = _list_technical_columns(model)
    ambient_genes = find_ambient_factors(model.loadings, model.preparation)
    table["ambient_genes"] = ambient_genes.reindex(model.scores.columns, fill_value="").array
    flags["technical"], flags["ambient"] = (table[["technical_columns", "ambient_genes"]] != "").to_numpy().T
    codes = [", ".join(code for code, is_raised in flags.items() if is_raised[k]) for k in range(z.shape[1])]
    table["flag_codes"] = pd.array(codes, dtype="str")
    texts = [", ".join(_describe_flags(row)) for _, row in table.iterrows()]
    table.insert(table.shape[1] - 1, "flags", pd.array(texts, dtype="str"))
    return table


def _describe_flags(row: pd.Series) -> list[str]:
    return [_FLAGS[code].format_map(row) for code in row["flag_codes"].split(", ") if code]


def _list_technical_columns(model: FactorModel) -> pd.Series:
    screen = model.analyses.get("screen")
    if screen is None:
        screen = screen_columns(model.scores, build_model_design(model, DesignOptions()))
    found = select_significant(screen[(screen["role"] == "technical") & screen["column"].isin(model.samples.columns)])
    names = found[found["r_squared"] > _MIN_TECHNICAL_R_SQUARED].groupby("factor")["column"].agg(" and ".join)
    return names.reindex(model.scores.columns, fill_value="").astype("str").reset_index(drop=True)


@dataclass(frozen=True, kw_only=True)
class DiagnosticAnalysis(Analysis):
    """The flags of `diagnose`."""

    TITLE = "Diagnostics"
    CAPTIONS: ClassVar = {
        "diagnostics": "Does a factor follow depth, cell number or a batch, or rest on one sample? "
        "Disease can change the first two."
    }

    def run(self, context: AnalysisContext) -> Tables:
        """Flag the factors."""
        return {"diagnostics": diagnose(context.model)}

    @classmethod
    def flag_factors(cls, model: FactorModel) -> dict[str, list[str]]:
        """Describe each factor's flags."""
        flagged = model.analyses["diagnostics"].loc[lambda table: table["flags"] != ""]
        if "flag_codes" not in flagged:  # Format 1.
            return {row.factor: [row.flags] for row in flagged.itertuples()}
        return {row["factor"]: _describe_flags(row) for _, row in flagged.iterrows()}


def _correlate_with_profiles(model: FactorModel, column: str) -> np.ndarray:
    if "profiles" not in model.preparation:
        return np.full(model.scores.shape[1], np.nan)
    by_view = np.log1p(model.preparation["profiles"][column]).unstack("view").reindex(model.scores.index)
    by_view = by_view[by_view.columns.intersection(model.cell_types)]
    centred = (by_view - by_view.groupby(model.studies).transform("mean")).fillna(0)
    technical, z = centred.to_numpy() @ model.variance.loc[by_view.columns].to_numpy(), model.scores.to_numpy()
    technical = technical.round(9)  # Equal cell numbers must tie.
    pearson = compute_correlation(z.T, technical.T)
    spearman = compute_correlation(compute_average_ranks(z).T, compute_average_ranks(technical).T)
    return np.where(np.abs(pearson) > np.abs(spearman), pearson, spearman)
