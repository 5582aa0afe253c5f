"""The report of `cellchoir project`."""

import pandas as pd

from cellchoir.pl import projection as plots
from cellchoir.projection.classification import NEW, REFERENCE, TREE_COUNT
from cellchoir.projection.result import Projection
from cellchoir.report.parts import Page, Part, Section, Table, render_axes, render_table

_MAX_MAPS = 2
_METHODS = {
    "posterior": "Scores are posterior means given the observed features, which are weighted by their noise. ",
    "pinv": "Scores are the product of the observed features with the pseudo-inverse of their loadings "
    "(Ramirez Flores et al. 2023). ",
}
_CAPTIONS = {
    "scores": "Scores",
    "score_sd": "Their standard deviations",
    "view_scores": "Scores from each view alone",
    "diagnostics": "Each sample's fit",
    "view_misfit": "Misfit by view; an empty cell is a missing view, which imputed.tsv predicts",
    "predictions": "Predictions, empty after a platform shift, with the share of trees that voted for each class",
}
_CURVES = {
    NEW: "The new samples against their own labels. A dotted line is what chance gives.",
    REFERENCE: "The reference samples, each predicted by the trees that lacked its donor.",
}


def build_page(result: Projection) -> Page:
    """Show where the new samples lie, whether the model suits them, and their classes."""
    factors = list(result.scores.columns)
    pairs = [factors[max(min(first, len(factors) - 2), 0) :][:2] for first in range(0, len(factors), 2)][:_MAX_MAPS]
    caption = "Filled markers are new samples, with one standard deviation each way; open ones are the reference. "
    caption += "Colour is the known class, or else the predicted one." * (result.classes is not None)
    scores: list[Part] = [
        render_axes(
            lambda ax, pair=pair: plots.projected_samples(result, factors=pair, ax=ax),
            caption if pair is pairs[0] else f"The same for {' and '.join(pair)}.",
            size=(7, 4.2 if len(pair) > 1 else 2.4),
            data=pd.concat({REFERENCE: result.reference_scores, NEW: result.scores}, names=["set"])[pair].reset_index(),
        )
        for pair in pairs
    ]
    scores += _build_collapsed_tables(result, "scores", "score_sd", "view_scores")
    fit: list[Part] = [
        render_axes(
            lambda ax: plots.projection_misfit(result, ax=ax),
            "What the factors leave unexplained, relative to held-out reference samples with as many cells. About 1% "
            "of good samples pass their limit. Wrong labels, low depth, another platform or new biology raise it.",
            size=(7, 3.8),
            data=result.diagnostics.reset_index(),
        ),
        render_table(
            result.cohorts.reset_index(),
            "The residual that each cohort's samples share, as a variance over that of the noise. In a shifted cohort "
            "all scores may be offset by more than their standard deviations.",
        ),
        *_build_collapsed_tables(result, "diagnostics", "view_misfit"),
    ]
    sections = [Section("Scores", scores), Section("Does the model suit these samples?", fit)]
    methods = (
        "New samples passed through the model's stored normalisation"
        + (", and each feature was centred on its cohort's mean. " if result.settings["centre"] else " and centres. ")
        + _METHODS[result.settings["method"]]
        + "Standard deviations and the limits of misfit were calibrated by refitting without some reference samples."
    )
    if result.performance is not None:
        sections.append(Section("Classification", _build_classification_section(result, result.performance)))
        methods += (
            f" A random forest of {TREE_COUNT} trees learnt {result.settings['classify']} from the reference's scores. "
            "Each tree set a fifth of the donors aside and drew from the rest with equal chances for the classes."
        )
    return Page("New samples on the programs", sections, methods)


def _build_classification_section(result: Projection, performance: pd.DataFrame) -> list[Part]:
    assert result.probabilities is not None
    assert result.classes is not None
    evaluated = set(performance.dropna(subset="auprc")["set"])
    curves = [
        render_axes(
            lambda ax, name=name: plots.precision_recall(result, reference=name == REFERENCE, ax=ax),
            caption,
            size=(6, max(3, 0.22 * (performance["class"].nunique() + 1))),
            data=result.probabilities.loc[name].join(result.classes.loc[name].rename("known class")).reset_index(),
        )
        for name, caption in _CURVES.items()
        if name in evaluated
    ]
    return [
        *curves,
        render_table(
            performance,
            "Each class against the rest, with 95% intervals from resampling donors. Training samples are left out "
            "of the new set, and samples without a predicted class are left out of recall.",
        ),
        *_build_collapsed_tables(result, "predictions"),
    ]


def _build_collapsed_tables(result: Projection, *names: str) -> list[Table]:
    tables = {name: getattr(result, name).reset_index(allow_duplicates=True) for name in names}
    return [render_table(table, _CAPTIONS[name], max_rows=500, collapsed=True) for name, table in tables.items()]
