"""Plots of program scores in bulk studies."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cellchoir.design.columns import get_sample_column, is_numeric
from cellchoir.design.contrasts import COMBINED, CONTRAST_COLUMNS, format_contrast_name
from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.columns import require_column
from cellchoir.mapping.composition import COMPOSITION
from cellchoir.mapping.result import BulkMapping
from cellchoir.pl import style
from cellchoir.pl.layout import fit_new_figure
from cellchoir.stats.multiple_testing import MAX_FDR

_MAX_ROWS, _MAX_MARKS = 40, 60
_MAX_EMBEDDINGS = 12
_MEASURES = {"groups": "Hedges' g", "survival": "Log hazard ratio per SD", "interaction": "Standardized effect"}


@fit_new_figure
def bulk_scores(
    result: BulkMapping, factor: str | None = None, *, by: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a heatmap of one program's cell types, or of the whole programs, with the samples in groups of `by`."""
    scores = result.scores[select_signatures(result, factor)]
    ax = style.ensure_axes(ax, (8, 2 + 0.25 * scores.shape[1]))
    groups, within = result.sample_studies.to_frame("study"), scores.iloc[:, 0]
    column = None if by is None else get_sample_column(result.samples, by, option="by")
    if column is not None and is_numeric(column):
        within = column
    elif column is not None:
        groups["level"] = column.astype("str").fillna("unknown")
        groups = groups if len(result.studies) > 1 else groups[["level"]]
    order = groups.assign(within=within).sort_values([*groups, "within"]).index
    # Clip outliers, which would compress the colour scale.
    limit = np.nanquantile(np.abs(scores), 0.99)
    is_named = len(order) <= style.MAX_NAMED_SAMPLES
    shown = scores.loc[order].clip(-limit, limit).T
    style.draw_heatmap(shown, ax, label="Score", signed=True, name_columns=is_named)
    sizes = groups.loc[order].groupby(list(groups), sort=False).size()
    names = sizes.index.to_frame().apply(style.escape_labels, width=17).agg(", ".join, axis="columns")
    ends = sizes.cumsum().to_numpy() - 0.5
    ax.vlines(ends[:-1], -0.5, len(shown) - 0.5, color="black", linewidth=1)
    if not is_named:
        ax.set_xlabel(f"{len(order):,} samples, by {style.escape_label(within.name)}")
    if len(sizes) > 1:
        # A horizontal label needs its length, and a vertical one a line height.
        fractions = sizes.to_numpy() / len(order)
        is_horizontal = (names.str.len() < 65 * fractions).all()
        labels, top_axis = names.where(is_horizontal | (fractions > 0.025), ""), ax.secondary_xaxis("top")
        top_axis.set_xticks(ends - sizes.to_numpy() / 2, labels, rotation=0 if is_horizontal else 90)
        top_axis.tick_params(length=0)
        top_axis.spines[:].set_visible(False)
    return ax


@fit_new_figure
def bulk_effects(
    result: BulkMapping, factor: str | None = None, *, comparison: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each study's effect and the combined one, with 95% intervals, for a program or for the whole programs.

    `comparison` is a name such as "condition: disease vs healthy", or a numeric covariate; by default the first.
    Of more than 60 effects, only the combined ones are drawn. A filled marker passes the FDR and the specificity test.
    """
    tests = dict(split_comparisons(result.tests))
    comparison = comparison or next(iter(tests), "")
    if comparison not in tests:
        raise InputError(f"No test of {comparison!r}. Found: {format_name_list(tests)}. Map with a covariate.")
    rows = select_signatures(result, factor)
    ax, effects = style.ensure_axes(ax, (7, 1.2 + 0.35 * len(rows))), select_effects(tests[comparison], rows)
    studies, colour = effects["study"].unique(), style.assign_colours(result.studies.index) | {COMBINED: "0.3"}
    ax.axvline(0, color=style.GREY, linewidth=1)
    handles, labels = [], style.escape_labels(studies, 32)
    for index, (study, offset) in enumerate(zip(studies, np.linspace(-0.5, 0.5, len(studies) + 2)[1:], strict=False)):
        part = effects[effects["study"] == study]
        y = rows.get_indexer(part["signature"]) + offset
        is_significant = (part.filter(["p_adjusted", "p_specificity"]).max(axis="columns") < MAX_FDR).to_numpy()
        ax.hlines(y, part["lower"], part["upper"], color=colour[study], linewidth=2 if study == COMBINED else 1)
        plot = partial(ax.plot, marker=style.MARKERS[index % len(style.MARKERS)], color=colour[study], ls="", ms=5)
        plot(part["effect"][~is_significant], y[~is_significant], markerfacecolor="white")
        handles += plot(part["effect"][is_significant], y[is_significant])
    ax.set_yticks(range(len(rows)), style.escape_labels(rows))
    first = tests[comparison].iloc[0]
    measure = _MEASURES.get(first.get("term_kind", "groups" if first["level"] else "quantity"), "Partial correlation")
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{measure}, {style.escape_label(comparison, 60)}")
    if len(result.studies) > 1:
        ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


@fit_new_figure
def bulk_silhouettes(result: BulkMapping, *, by: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw box plots of the silhouette widths of the composition and the best programs, for each group of `by`.

    `by` is a categorical covariate of a result with `fractions`; by default the first.
    """
    if result.silhouettes is None:
        raise InputError("The result has no silhouettes. Map with fractions (--fractions) and a categorical covariate.")
    covariates = result.silhouettes["covariate"].unique()
    require_column(covariates, by := by or covariates[0], option="by", where="The table of silhouettes")
    widths = result.silhouettes[result.silhouettes["covariate"] == by].groupby(["label", "embedding"])["silhouette"]
    means = widths.mean().groupby("embedding").mean().drop(COMPOSITION)
    names = [COMPOSITION, *means.nlargest(_MAX_EMBEDDINGS).index]
    ax, colours, handles = style.ensure_axes(ax, (7, 3.5)), style.assign_colours(widths.size().index.levels[0]), {}
    for index, (label, colour) in enumerate(colours.items()):
        positions = np.arange(len(names)) + 0.8 * ((index + 0.5) / len(colours) - 0.5)
        values = [widths.get_group((label, name)) for name in names]
        boxes = ax.boxplot(
            values,
            positions=positions,
            widths=0.7 / len(colours),
            patch_artist=True,
            boxprops={"facecolor": colour},
            medianprops={"color": "black"},
            flierprops={"markersize": 2},
        )
        handles[label] = boxes["boxes"][0]
    ax.axhline(0, color=style.GREY, linewidth=1, zorder=0)
    style.set_category_ticks(names, ax)
    style.add_side_legend(handles, by, ax)
    ax.set_ylabel("Silhouette width")
    return ax


def select_effects(tests: pd.DataFrame, signatures: pd.Index) -> pd.DataFrame:
    """Keep one comparison's tests of some signatures; of too many, each signature's combined or only test."""
    rows = tests[tests["signature"].isin(signatures)]
    is_leading = (rows["study"] == COMBINED) | ~rows.duplicated("signature", keep=False)
    return rows if len(rows) <= _MAX_MARKS else rows[is_leading]


def split_comparisons(tests: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Split a table of tests by what is compared."""
    return [(format_contrast_name(rows.iloc[0]), rows) for _, rows in tests.groupby(CONTRAST_COLUMNS, sort=False)]


def select_signatures(result: BulkMapping, factor: str | None) -> pd.Index:
    """Choose a program's signatures, or the whole programs; of many, those with the smallest p-values."""
    table = result.signatures
    names = table.index[table["cell_type"] == "" if factor is None else table["factor"] == factor]
    if names.empty:
        raise InputError(f"There is no program {factor!r}. Found: {format_name_list(table['factor'].unique())}.")
    p_values = result.leading_tests.groupby("signature")["p_value"].min().reindex(names).sort_values(kind="stable")
    return names[names.isin(p_values.index[:_MAX_ROWS])]
