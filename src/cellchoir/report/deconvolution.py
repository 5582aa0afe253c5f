"""The report of `cellchoir deconvolve`."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cellchoir import pl
from cellchoir.deconvolution.diagnostics import MIN_SEPARATING_GENES
from cellchoir.deconvolution.method import METHODS
from cellchoir.deconvolution.result import CONTENT_ADVICE, Deconvolution
from cellchoir.pl import fractions as plots
from cellchoir.report.parts import Page, Part, Section, render_axes, render_figure, render_table

_N_PANELS = 4
_COHORT = " The samples were then refitted with the gene effects and the bias per cell type that their cohort shares."
_JOINT = (
    " Each profile moved with the sample's factor scores, which had a standard normal prior and were fitted together "
    "with the fractions."
)


def build_page(result: Deconvolution) -> Page:
    """Show the fractions, their uncertainty, the content that links cells to RNA, and the fit."""
    n_samples, n_types = result.fractions.shape
    size = (8 + 1.2 * (n_types > 16), 4 if n_samples > 3 else 3.2)
    title, unit = ("RNA fractions", "RNA") if result.cell_fractions is None else ("Cell fractions", "cells")
    fractions: list[Part] = [
        render_axes(
            lambda ax: plots.stacked_fractions(result, ax=ax),
            f"Each sample's {unit}, as shares of the types that the reference has. The legend is in the order of the "
            "stack.",
            size=size,
            data=result.fractions,
        ),
        render_table(result.fractions.round(4).reset_index(allow_duplicates=True), title, collapsed=True),
    ]
    if len(result.intervals):
        intervals = render_axes(
            lambda ax: plots.fraction_intervals(result, ax=ax),
            f"{title} with 90% confidence intervals, each type's samples in rising order (of many samples, evenly "
            "spaced ones). Much of the error is shared by all samples, so differences are more precise than levels.",
            size=(8, 0.8 + n_types * (0.3 if n_samples < 4 or n_types > 12 else 0.6)),
            data=result.intervals,
        )
        fractions.insert(1, intervals)
    if result.sum_intervals is not None:
        caption = "The sums of collinear types, with 90% confidence intervals"
        fractions.append(render_table(result.sum_intervals.round(4), caption, collapsed=True))
    state = _render_scores(result)
    parts: dict[str, Sequence[Part]] = {title: fractions, "State": state, "Groups": _render_group_tests(result)}
    parts |= {"RNA content": _render_content(result, size), "Diagnostics": _render_diagnostics(result)}
    sections = [Section(title, content) for title, content in parts.items() if content]
    description = METHODS[result.settings["method"]].description + _COHORT * (result.cohort_effects is not None)
    return Page("Deconvolution", sections, description + _JOINT * bool(state))


def _render_content(result: Deconvolution, size: tuple[float, float]) -> list[Part]:
    text = (
        "A type's share of the RNA is its share of the cells times its RNA per cell. RNA content was "
        f"{result.content_source}."
    )
    if result.cell_fractions is None:
        return [f"{text} {CONTENT_ADVICE}"]
    summary = result.content.assign(cells=result.cell_fractions.mean(), rna=result.rna_fractions.mean())
    titles = ["RNA per cell", "reference cells", "mean share of cells", "mean share of RNA"]
    return [
        text,
        render_table(summary.set_axis(titles, axis="columns").round(4).reset_index(), "Content is relative."),
        render_axes(
            lambda ax: plots.stacked_fractions(result, rna=True, ax=ax),
            "The same samples as shares of RNA, which is what most other tools report.",
            size=size,
            data=result.rna_fractions,
        ),
    ]


def _render_diagnostics(result: Deconvolution) -> list[Part]:
    n_samples, n_types = result.fractions.shape
    worst_first = result.diagnostics.drop(columns=["content_source", "too_alike"]).sort_values("correlation")
    fit: list[Part] = [
        render_axes(
            lambda ax: plots.fit_diagnostics(result, ax=ax),
            "Each point is a sample; lower right is best. Unexplained RNA estimates the share of types that the "
            "reference lacks, and tends to be too low. The reference does not fit a flagged sample.",
            size=(8, 3),
            data=worst_first,
        ),
        render_table(worst_first.reset_index(), "Diagnostics, worst fit first", collapsed=n_samples > 12),
    ]
    if n_types > 1:
        caption = (
            "The most similar types, by the number of genes that clearly differ twofold. With fewer than "
            f"{MIN_SEPARATING_GENES}, rely only on the pair's sum."
        )
        fit.append(render_table(result.type_pairs.head(max(5, result.type_pairs["too_alike"].sum())), caption))
    return fit


def _render_scores(result: Deconvolution) -> list[Part]:
    if result.scores is None or result.score_sd is None or result.scores.columns.empty:
        return []
    values = result.scores.join(result.score_sd.add_suffix(" sd")).round(3).reset_index()
    return [
        render_axes(
            lambda ax: plots.score_intervals(result, ax=ax),
            "Each factor's scores in rising order, give or take one standard deviation. Zero is the model's mean "
            "sample. A standard deviation near 1 means that the bulk says little of that factor.",
            size=(8, 0.9 + 0.5 * result.scores.shape[1]),
            data=values,
        ),
        render_table(values, "Scores and their standard deviations", collapsed=True),
    ]


def _render_group_tests(result: Deconvolution) -> list[Part]:
    if result.tests is None:
        return []
    parts: list[Part] = [
        "Composition is tested as log ratios to the types that do not change, so one type's expansion is not reported "
        "as a loss of all others. "
        + (
            "Without programs, a change of state that moves marker genes also shows as a change of composition."
            if result.scores is None
            else "State is tested as factor scores. The p-values of each are adjusted apart."
        )
    ]
    tests = result.tests.sort_values("p_value", kind="stable")
    for (covariate, kind), own in tests.groupby(["covariate", "kind"]):
        if result.samples is None or covariate not in result.samples:  # An interaction has no one column to draw.
            continue
        caption = f"The clearest differences in {kind} with {covariate}."
        values = (result.fractions if kind == "composition" else result.scores)[own["name"].head(_N_PANELS)]  # type: ignore[index]
        draw = partial(_draw_top_tests, result, own.head(_N_PANELS))
        parts.append(
            render_figure(draw, caption, size=(9, 2.9), data=pd.concat([result.samples[covariate], values], axis=1))
        )
    shown = ["kind", "name", "covariate", "test", "n", "effect", "high_in", "p_value", "p_adjusted"]
    shown += tests.columns.intersection(["confounded_with", "state_could_explain"]).tolist()
    caption = "The effect is the share of variance that groups explain, or the correlation with a number."
    parts.append(render_table(tests[shown], caption))
    if result.silhouettes is not None and result.silhouette_tests is not None:
        for covariate, widths in result.silhouettes.groupby("covariate"):
            caption = (
                f"How well composition and state each set the groups of {covariate} apart: 1 is fully, 0 not at all."
            )
            parts.append(render_axes(partial(_draw_silhouettes, widths), caption, size=(8, 3.8), data=widths))
        caption = "The effect is the mean silhouette width by composition less that by state."
        parts.append(render_table(result.silhouette_tests.drop(columns=["embedding", "other"]), caption))
    return parts


def _draw_top_tests(result: Deconvolution, tests: pd.DataFrame, figure: Figure) -> None:
    for index, (kind, name, covariate) in enumerate(tests[["kind", "name", "covariate"]].to_numpy(), 1):
        plots.group_values(result, name, covariate, state=kind == "state", ax=figure.add_subplot(1, _N_PANELS, index))


def _draw_silhouettes(widths: pd.DataFrame, ax: Axes) -> None:
    pl.silhouettes(widths, ax=ax)
