"""The report of `cellchoir compare-weights`."""

from cellchoir.pl import comparison as plots
from cellchoir.report.parts import Page, Part, Section, render_axes, render_figure, render_table
from cellchoir.weights.comparison.classifier import N_FOLDS, N_TRIALS
from cellchoir.weights.comparison.result import WeightComparison

_METHODS = {
    "samples": "Each bulk sample's weights were fitted to one pooled reference and one set of markers per organ, with "
    "a correction for each gene and without the groups. Log ratios were compared by Welch's test, with added variance "
    "for the markers' disagreement and for differences in composition. The classifier used the pairs of types that "
    "differed among its training samples.",
    "cell-pairs": "The ratios of all pairs of cells were compared by the Mann-Whitney test, and 100 of each group's "
    "were drawn for the classifier, from the pairs of types with p < 0.01 (Tejima et al. 2024).",
}


def build_page(result: WeightComparison) -> Page:
    """Show the ratios, their tests and the classifier."""
    n_pairs, n_groups = len(plots.rank_pairs(result)), len(result.settings["groups"])
    n_panels = min(n_pairs, plots.MAX_PANELS)
    ratios: list[Part] = [
        "Weights are relative, so only the ratio of two types can be compared between groups. When one type's RNA "
        "content changes, all of its ratios move together.",
        render_axes(
            lambda ax: plots.ratio_heatmap(result, ax=ax),
            "Each group's median ratio, coloured by how it differs from the other groups'. The pairs with the lowest "
            "p-values come first. Stars mark an adjusted p under 0.05, 0.01 and 0.001 between any two groups.",
            size=(6 + 0.55 * n_groups, 1.2 + max(0.24 * min(n_pairs, plots.MAX_ROWS), 1.2)),
            data=result.ratios,
        ),
        render_figure(
            lambda figure: plots.ratios_by_group(result, figure=figure),
            "Each point is a replicate, and the bar is its group's median.",
            size=(max(2.7, 0.3 * n_groups) * min(n_panels, 3), 3 * -(-n_panels // 3)),
            data=result.ratios,
        ),
        render_table(
            result.tests.sort_values("p_value", kind="stable"),
            "The effect is the log2 change in the ratio from the baseline to the group, with its 90% interval.",
        ),
    ]
    sections = [Section("Ratios of weights", ratios)]
    methods = _METHODS[result.settings["replicates"]] + " P-values were adjusted by the Benjamini-Hochberg method."
    if len(result.classifier):
        sections.append(Section("Classifier", _build_classifier_parts(result)))
        methods += (
            f" LightGBM was scored by {N_FOLDS}-fold cross-validation, and tuned inside each training set by up to "
            f"{N_TRIALS} trials of Optuna."
        )
    return Page("RNA content between groups", sections, methods)


def _build_classifier_parts(result: WeightComparison) -> list[Part]:
    parts: list[Part] = [
        render_table(
            result.classifier,
            "Scores on held-out replicates. Chance is the accuracy of always naming the largest group, which the "
            "classifier does when no ratio differs among its training replicates.",
        )
    ]
    for model, subset in result.importances.groupby("model", sort=False):
        if n_used := int((subset["gain"] > 0).sum()):
            parts.append(_build_importance_figure(result, model, n_used))
    return [*parts, render_table(result.predictions, "Each replicate's predicted group", collapsed=True)]


def _build_importance_figure(result: WeightComparison, model: str, n_pairs: int) -> Part:
    return render_axes(
        lambda ax: plots.ratio_importances(result, model=model, ax=ax),
        f"The ratios that the classifier of {model} relies on. Of several that move together, one may do.",
        size=(7, 0.8 + 0.25 * min(n_pairs, plots.MAX_BARS)),
        data=result.importances[result.importances["model"] == model],
    )
