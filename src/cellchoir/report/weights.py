"""The report of `cellchoir weights`."""

from functools import partial

from cellchoir.pl import weights as plots
from cellchoir.report.parts import Page, RenderedFigure, Section, Table, render_axes, render_table
from cellchoir.weights.result import CellWeights

_ESTIMATORS = {
    "profiles": "Each type's weight was fitted to the logarithm of its markers' bulk expression, with heavy-tailed "
    "errors. The profiles were denoised by empirical Bayes, so that noise in the reference "
    "does not bias the fit. The fits of single cells say how that weight is spread over the type's cells.",
    "cells": "Each type's weight is the mean of its cells' weights. Its interval includes its distance from a fit of "
    "the mean profiles.",
}


def build_page(result: CellWeights) -> Page:
    """Show the weights, how well they rebuild the bulk, and what they rest on."""
    size, settings = (7, 0.9 + 0.32 * len(result.weights)), result.settings
    by_type = result.weights.join(result.classification["f1"].rename("held-out F1")).reset_index()
    weights: list[RenderedFigure | Table | str] = [
        render_axes(
            lambda ax: plots.type_weights(result, ax=ax),
            "RNA per cell with 90% intervals, relative to the mean cell of the calibration samples. Ticks are single "
            "samples. An open marker with a dotted line is not identified: do not rely on it.",
            size=size,
            data=by_type,
        ),
        render_table(
            by_type.drop(columns=["code", "calibration_span"], errors="ignore"),
            "The weights, and how well a random forest recognises each type's held-out cells.",
        ),
        "The intervals cover the genes, the reference's cells, differences between the bulk samples, and a platform "
        "effect that a type's markers share. They cannot cover an error that all the known fractions share.",
        _build_collapsed_table(result.sample_weights.reset_index(allow_duplicates=True), "Each sample's own weights"),
        _build_collapsed_table(result.fractions.reset_index(allow_duplicates=True), "The known fractions, as used"),
    ]
    rebuilt: list[RenderedFigure | Table] = [
        render_axes(
            lambda ax: plots.reconstitution(result, ax=ax),
            "Violins show all draws of cells, and points each sample's median. A hundred free weights improve the "
            "fitted genes whatever the truth is, so judge by the held-out ones. The star marks the number of genes "
            "that predicted those best and was used.",
            size=(7, 3),
            data=result.reconstitution if result.reconstitution_draws is None else result.reconstitution_draws,
        ),
        _build_collapsed_table(
            result.signature[result.signature["used"]].reset_index()[["gene", "importance"]], "Signature genes"
        ),
    ]
    cells = [
        render_axes(
            lambda ax: plots.cell_weights(result, ax=ax),
            "Each cell's mean weight over its fits, and a diamond for the type's mean. A cell weighs more when it "
            "resembles the bulk, and many get nothing, so read this as fit rather than as a cell's size.",
            size=size,
            data=result.cell_weights.reset_index(),
        ),
        render_axes(
            lambda ax: plots.weight_sensitivity(result, ax=ax),
            "The weights that the fits of single cells give on their own, with more and fewer cells in a draw. They "
            "follow the most expressed genes, and drift when cells are shallow.",
            size=size,
            data=result.sensitivity,
        ),
    ]
    methods = (
        f"Cells and bulk samples were scaled to a million. A random forest chose {settings['n_signature_genes']} "
        f"signature genes. Sets of about {settings['n_drawn']} cells were drawn at the known ratios and weighted by "
        f"non-negative least squares to add up to the bulk, {settings['n_fits']:,} times (Tejima et al. 2024). "
    )
    sections = [Section("Weights", weights), Section("Reconstitution", rebuilt), Section("Single cells", cells)]
    return Page("RNA content of cell types", sections, methods + _ESTIMATORS[settings["estimator"]])


_build_collapsed_table = partial(render_table, max_rows=500, collapsed=True)
