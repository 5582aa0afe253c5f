"""The report of `cellchoir benchmark`."""

from cellchoir.deconvolution.benchmark.result import Benchmark
from cellchoir.deconvolution.method import METHODS
from cellchoir.pl import benchmark as plots
from cellchoir.report.parts import Page, Section, render_axes, render_figure, render_table

_TITLES = {"rmse": "RMSE", "correlation": "r", "type_correlation": "mean r by type"}
_TITLES |= {"n_samples": "scored", "n_failed": "failed"}
_SCORING = (
    "Estimates and truth were scaled to sum to 1 over the cell types that both have. The trivial baseline predicts "
    "each sample by the mean truth of the other donors' samples, which no method is given."
)


def build_page(result: Benchmark) -> Page:
    """Rank the methods, then show where each goes wrong."""
    metrics = result.metrics.drop(columns=["median_rmse", "median_correlation", "reason"])
    metrics = metrics.rename(columns=_TITLES).round(3).reset_index()
    errors = render_axes(
        lambda ax: plots.method_errors(result, ax=ax),
        "Shorter is better. Each point is one sample, and the dashed line is the trivial baseline.",
        size=(8, 0.8 + 0.35 * len(metrics)),
        data=metrics,
    )
    caption = (
        "r is over all samples and types, so it mostly rewards telling common types from rare ones; r by type is "
        "across samples. Coverage is the share of true fractions inside the 90% intervals, where a method has them."
    )
    sections = [Section("Ranking", [errors, render_table(metrics, caption)])]
    if len(result.estimates):
        sections += _build_detail_sections(result)
    descriptions = [METHODS[name].description for name in result.settings["method"]]
    return Page("Benchmark of deconvolution methods", sections, " ".join([_SCORING, *descriptions]))


def _build_detail_sections(result: Benchmark) -> list[Section]:
    n_types, n_methods = result.by_type["cell_type"].nunique(), result.by_type["method"].nunique()
    size = (8, 1.2 + 0.28 * n_types)
    by_type = [
        render_axes(
            lambda ax: plots.method_types(result, ax=ax),
            "Each type's error; dark is best.",
            size=size,
            data=result.by_type,
        )
    ]
    if result.by_type["correlation"].notna().any():
        caption = "Correlation with the truth across samples. It matters most if you will compare groups of samples."
        by_type.append(
            render_axes(
                lambda ax: plots.method_types(result, metric="correlation", ax=ax),
                caption,
                size=size,
                data=result.by_type,
            )
        )
    scatter = render_figure(
        lambda figure: plots.methods_against_truth(result, figure=figure),
        "Each point is one cell type in one sample. Points on the line are right.",
        size=(8, 0.3 + 0.05 * n_types + 2.6 * -(-n_methods // plots.PANELS_PER_ROW)),
        data=result.estimates,
    )
    figures = render_table(result.by_type.round(3), "All figures by cell type", collapsed=True)
    return [Section("Cell types", [*by_type, figures]), Section("Estimates against truth", [scatter])]
