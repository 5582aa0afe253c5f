"""Removal of batch effects and other nuisance variables from the views, and their stored effects on new samples."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from cellchoir.design.columns import Columns, get_sample_column, is_numeric, normalize_column_names, to_categorical
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.labels import match_labels
from cellchoir.stats.block_design import BlockDesign
from cellchoir.stats.linear_model import find_independent_columns
from cellchoir.views.view_set import ViewSet

_BLOCK_SIZE = 256


def remove_nuisance(
    views: ViewSet,
    *,
    batch: str | None,
    regress_out: Columns = (),
    study: str | None = None,
    working: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]] | None = None,
) -> tuple[ViewSet, pd.DataFrame | None]:
    """Subtract the joint least-squares effect of `batch` and `regress_out`, within studies, from every feature.

    No covariate is protected, since that would write its groups into the data and inflate false positives. The tests
    adjust for these columns instead. For a view in `working`, the effects are estimated from its (values, weights).

    Returns
    -------
    The views, with the effects of `regress_out` in `preparation`; and the batch effects, (view, feature) x batches.
    """
    columns = _get_columns(views.samples, batch, regress_out, views.dropped)
    if not columns:
        return views, None
    terms = _build_terms(columns)
    design = _encode_terms(views.samples, terms)
    studies = np.zeros(len(design)) if study is None else pd.factorize(views.samples[study])[0]
    study_indicators = pd.get_dummies(pd.Series(studies, design.index), dtype=float)
    is_level, exclude = terms["level"].to_numpy() != "", partial(tabulate_exclusions, code="alone_in_batch")
    names, values, effects, dropped = " and ".join(map(repr, columns)), {}, {}, [views.dropped]
    for name, table in views.values.items():
        # Removing the mean of a level with one sample would replace that sample by the average.
        indicators = design.loc[table.index].to_numpy()[:, is_level]
        is_alone = indicators[:, indicators.sum(axis=0) == 1].any(axis=1)
        samples = table.index[~is_alone]
        x, groups = design.loc[samples].to_numpy(), study_indicators.loc[samples].to_numpy()
        if not len(samples) or np.linalg.matrix_rank(np.hstack([groups, x])) >= len(samples):
            dropped.append(exclude("view", [name], f"too few samples to estimate the effect of {names}"))
            continue
        dropped.append(exclude("profile", table.index[is_alone], f"alone in its level of {names}", view=name))
        inputs = [part.loc[samples].to_numpy() for part in (working or {}).get(name, (table, table.notna()))]
        coefficients = _estimate_effects(inputs[0], inputs[1], x, groups[:, groups.any(axis=0)])
        for column in terms.loc[is_level, "column"].unique():  # A level's effect is relative to the mean sample.
            rows = (terms["column"] == column).to_numpy()
            coefficients[rows] -= x[:, rows].mean(axis=0) @ coefficients[rows]
        values[name] = table.loc[samples] - x @ coefficients
        coefficients[is_level & ~x.any(axis=0)] = np.nan
        effects[name] = pd.DataFrame(coefficients.T, table.columns, terms.index)
    if not values:
        raise InputError(
            f"No view has enough samples to estimate the effect of {names}: no two samples share a level, or there "
            "are as many terms as samples. Set batch and regress_out to fewer columns, or to coarser groups."
        )
    has_view = views.samples.index.isin([sample for table in values.values() for sample in table.index])
    dropped.append(exclude("sample", views.samples.index[~has_view], f"alone in its level of {names} in every view"))
    stacked, is_batch = pd.concat(effects, names=["view", "feature"]), (terms["column"] == batch).to_numpy()
    preparation = views.preparation
    if not is_batch.all():
        preparation = preparation | {"nuisance_terms": terms[~is_batch], "nuisance_effects": stacked.loc[:, ~is_batch]}
    views = replace(views, values=values, samples=views.samples[has_view], preparation=preparation)
    batch_effects = stacked.loc[:, is_batch].set_axis(list(terms.loc[is_batch, "level"]), axis="columns")
    return replace(views, dropped=concat_exclusions(*dropped)), None if batch is None else batch_effects


def build_nuisance_design(samples: pd.DataFrame, batch: str | None, regress_out: Columns = ()) -> np.ndarray:
    """Encode the nuisance columns as (n_samples, q), of full rank together with an intercept, which is not included."""
    if not (columns := _get_columns(samples, batch, regress_out, None)):
        return np.zeros((len(samples), 0))
    design = np.column_stack([np.ones(len(samples)), _encode_terms(samples, _build_terms(columns))])
    return np.asarray(design[:, find_independent_columns(design)][:, 1:])


def encode_new_samples(
    samples: pd.DataFrame, preparation: Mapping[str, pd.DataFrame]
) -> tuple[pd.DataFrame, list[str]]:
    """Encode new samples as samples x the stored terms of `regress_out`, and warn of the values that are unknown.

    A sample with an unknown value gets zeros, which is the effect on the average fitted sample.
    """
    if (terms := preparation.get("nuisance_terms")) is None:
        return samples[[]], []
    design, notes = _encode_terms(samples.reindex(columns=terms["column"].unique()), terms), []
    for column, rows in terms.groupby("column", sort=False):
        is_unknown = design[rows.index].isna().any(axis="columns")
        if (rows["level"] != "").all():
            is_unknown |= ~design[rows.index].any(axis="columns")
        if is_unknown.any():
            notes.append(
                f"{is_unknown.sum()} of {len(samples)} samples have no known value of {column!r}, so its effect was "
                "not regressed out of them. Supply it with metadata (--metadata)."
            )
    return design.fillna(0), notes


def _get_columns(
    samples: pd.DataFrame, batch: str | None, regress_out: Columns, dropped: pd.DataFrame | None
) -> dict[str, pd.Series]:
    if batch is not None and not isinstance(batch, str):
        raise InputError(f"batch is {batch!r}, but it takes one column. Use regress_out (--regress-out) for several.")
    options = dict.fromkeys(normalize_column_names(regress_out), "regress_out") | ({batch: "batch"} if batch else {})
    columns = {}
    for name, option in options.items():
        column = get_sample_column(samples, name, option=option, dropped=dropped)
        if len(missing := column.index[column.isna()]):
            raise InputError(f"{option}: column {name!r} has no value for {format_name_list(missing)}. Give each one.")
        columns[name] = to_categorical(column) if option == "batch" else column
    return columns


def _build_terms(columns: dict[str, pd.Series]) -> pd.DataFrame:
    """Tabulate one term per level of a categorical column, and one standardised term (level "") per numeric one."""
    rows = []
    for name, column in columns.items():
        if is_numeric(column):
            rows.append((name, "", column.mean(), column.std(ddof=0) or 1.0))
        else:
            rows += [(name, level, 0.0, 1.0) for level in column.cat.categories]
    names = pd.Index([f"{name}={level}" if level else name for name, level, *_ in rows], name="term")
    return pd.DataFrame(rows, names, ["column", "level", "mean", "scale"])


def _encode_terms(samples: pd.DataFrame, terms: pd.DataFrame) -> pd.DataFrame:
    parts = []
    for name, rows in terms.groupby("column", sort=False):
        column = samples[name] if name in samples else samples.index.to_series()
        if (rows["level"] == "").all():
            numbers = pd.to_numeric(column.astype(object), errors="coerce").replace([np.inf, -np.inf], np.nan)
            parts.append((numbers.to_numpy(dtype=float)[:, None] - rows["mean"].item()) / rows["scale"].item())
        else:
            labels = to_categorical(column)
            levels = labels.astype("str").map(match_labels(rows["level"], labels.cat.categories))
            parts.append(np.column_stack([levels == level for level in rows["level"]]))
    return pd.DataFrame(np.hstack(parts, dtype=float), samples.index, terms.index)


def _estimate_effects(values: np.ndarray, weights: np.ndarray, x: np.ndarray, studies: np.ndarray) -> np.ndarray:
    """Regress `values` (N, D) on `x` (N, q) and the indicators `studies`, with per-entry `weights`; shape (q, D).

    Collinear terms get the solution of minimum norm, so the batches of one study are centred on that study.
    """
    design = np.hstack([studies, x])
    blocked = BlockDesign.from_matrix(design[:, find_independent_columns(design)])
    within_studies = x - studies @ (studies.T @ x / studies.sum(axis=0)[:, None])
    to_terms = np.linalg.pinv(within_studies, rtol=1e-9) @ blocked.matrix * (np.abs(within_studies).max() > 1e-9)
    coefficients = np.empty((x.shape[1], values.shape[1]))
    for start in range(0, values.shape[1], _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        y = np.nan_to_num(values[:, block])
        w = np.where(np.isnan(values[:, block]), 0.0, np.nan_to_num(weights[:, block]))
        w /= np.maximum(w.sum(axis=0), 1e-300)
        y -= (w * y).sum(axis=0)
        coefficients[:, block] = to_terms @ blocked.solve(w, blocked.matrix.T @ (w * y), ridge=1e-12)
    return coefficients
