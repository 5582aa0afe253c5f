"""The report of a factor model: a table of factors, quality control, an explorer, and a section for each analysis."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pandas as pd

from cellchoir.design.significance import select_significant
from cellchoir.design.summary import is_plain_finding
from cellchoir.factor_model.model import FactorModel
from cellchoir.programs.registry import collect_factor_warnings, list_completed_analyses
from cellchoir.programs.signatures import select_top_loadings
from cellchoir.report.charts import build_heatmap, build_point_chart, build_score_chart
from cellchoir.report.gene_chart import build_gene_chart
from cellchoir.report.parts import (
    FactorTabs,
    Page,
    Part,
    Section,
    Table,
    count_exclusions,
    render_exclusions,
    render_table,
)
from cellchoir.report.programs_charts import ANALYSIS_CHARTS, FACTOR_CHARTS
from cellchoir.views.methods import describe_view_methods

# The tables whose rows for one factor are shown when it is selected.
_FACTOR_TABLES = {
    "associations": "Table: this factor against each covariate.",
    "confounders": "Table: its associations, adjusted for each related sample column.",
    "gene_tests": "Table: its most significant genes.",
    "enrichment": "Table: its most significant gene sets.",
    "communication": "Table: its strongest ligand-receptor interactions.",
}
_MAX_FACTOR_ROWS, _MAX_ROWS, _MAX_TOP_GENES = 15, 50, 3
_CITATION = "Multicellular factor analysis (Ramirez Flores et al. 2023, eLife 12:e93161) was run with cellchoir."


def build_page(model: FactorModel) -> Page:
    """Lay out the sections that the model has results for."""
    analyses = list_completed_analyses(model)
    sections = [
        Section("Quality control", list(_render_quality_control(model))),
        Section("What was dropped", list(_render_filters(model.dropped))),
    ]
    top_loadings = {factor: select_top_loadings(model, factor) for factor in model.scores}
    if top_loadings:
        sections = [
            Section("Factors", [_render_factors(model, top_loadings)]),
            *sections,
            Section("Explore a factor", list(_render_explorer(model, top_loadings))),
        ]
    sections.append(Section("The fit", list(_render_fit(model))))
    for analysis in analyses:
        tables = {name: table for name in analysis.CAPTIONS if len(table := model.analyses.get(name, ()))}
        parts = [
            chart for name in tables if name in ANALYSIS_CHARTS for chart in ANALYSIS_CHARTS[name](model, tables[name])
        ]
        for index, (name, table) in enumerate(tables.items()):
            rows = _render_top_rows(model, table, name, max_rows=_MAX_ROWS)
            parts.append(replace(rows, caption=analysis.CAPTIONS[name], collapsed=index > 0))
        sections.append(Section(analysis.TITLE, parts))
    methods = [_CITATION, *describe_view_methods(model.settings, model.preparation), *model.describe_methods()]
    methods += filter(None, (analysis.describe_methods(model) for analysis in analyses))
    sections = [section for section in sections if section.parts]
    return Page("Multicellular programs", sections, " ".join(methods), has_exclusions=True)


def _render_top_rows(model: FactorModel, table: pd.DataFrame, name: str, *, max_rows: int) -> Table:
    """Show the most significant rows of the analysis table `name`. A table with a `score` is already ranked."""
    top = table
    if name == "gene_tests":
        # In a large cohort the smallest p-values underflow to 0.
        top = table.loc[(table["loading"] / table["standard_error"]).abs().nlargest(max_rows).index]
        top = top.assign(feature=model.symbols(pd.Index(top["feature"]))).rename(columns={"feature": "gene"})
    elif "p_value" in table and "score" not in table:
        top = table.nsmallest(max_rows, "p_value") if len(table) > max_rows else table.sort_values("p_value")
    return replace(render_table(top, "", max_rows=max_rows), row_count=len(table), source=f"{name}.tsv")


def _render_factors(model: FactorModel, top_loadings: Mapping[str, pd.DataFrame]) -> Table:
    """Show one row per factor."""
    table = pd.DataFrame({"factor": model.scores.columns, "variance (%)": 100 * model.variance.mean()})
    table["cell types"] = [
        ", ".join(f"{view} ({share:.0%})" for view, share in shares.nlargest(3).items() if share >= 0.2 * shares.max())
        for _, shares in model.variance.items()
    ]
    table["top genes"] = list(map(_describe_top_genes, top_loadings.values()))
    if (tests := model.analyses.get("associations")) is not None:
        tests = select_significant(tests)
        labels = tests["covariate"] + tests["p_adjusted"].map(" (adjusted p = {:.1g})".format).astype("str")
        labels = labels.where(is_plain_finding(tests), "not established: " + labels)
        table["associations"] = labels.groupby(tests["factor"]).agg(", ".join)
        if "confounded_with" in tests:
            confounders = tests["confounded_with"].replace("", None).dropna()
            table["confounders"] = confounders.groupby(tests["factor"]).unique().map(", ".join)
    caption = "Click a factor to explore it. Its variance is the mean over the views."
    if (refits := model.analyses.get("stability_factors")) is not None:
        table["stability"] = refits.set_index("factor")["stable"].map({True: "stable", False: "unstable"})
    else:
        table["stability"] = "-"
        caption += " Stability was not assessed; --stability 10 refits halves of the donors."
    flags = pd.Series(collect_factor_warnings(model), dtype=object).map("; ".join)
    return render_table(table.assign(flags=flags), caption)


def _describe_top_genes(loadings: pd.DataFrame) -> str:
    totals = loadings.sum()
    ends = {"up": totals[totals > 0].nlargest(_MAX_TOP_GENES), "down": totals[totals < 0].nsmallest(_MAX_TOP_GENES)}
    return "; ".join(f"{end}: {', '.join(genes.index)}" for end, genes in ends.items() if len(genes))


def _render_quality_control(model: FactorModel) -> Iterator[Part]:
    if (counts := model.preparation.get("cell_counts")) is not None:
        caption = "Cells per sample and cell type. Grey is no cell."
        yield build_heatmap(
            counts.T.rename_axis(index="cell type", columns="sample"), caption, label="cells", scale="log"
        )
    rows = [(name, model.view_kinds[name], *view.shape) for name, view in model.views.items()]
    sizes = pd.DataFrame(rows, columns=["view", "kind", "samples", "features"])
    sizes["variance explained (%)"] = 100 * model.total_variance[sizes["view"]].to_numpy()
    yield render_table(sizes, "The views after filtering, and the variance explained in the fitted samples.")


def _render_filters(dropped: pd.DataFrame) -> Iterator[Part]:
    counts = count_exclusions(dropped)
    if len(counts):
        removed = counts.groupby(["kind", "code"], observed=True, as_index=False)["n"].sum()
        yield render_table(removed, "What each filter removed. A gene or profile counts once for each view and study.")
    yield render_exclusions(counts)


def _render_explorer(model: FactorModel, top_loadings: Mapping[str, pd.DataFrame]) -> Iterator[Part]:
    factors, columns = model.scores.columns, [name for name, column in model.samples.items() if column.nunique() > 1]
    defaults = dict.fromkeys(factors, str([*columns, *factors][0]))
    if (tests := model.analyses.get("associations")) is not None:
        strongest = tests[tests["covariate"].isin(columns)].sort_values("p_value").drop_duplicates("factor")
        defaults |= dict(zip(strongest["factor"], strongest["covariate"], strict=True))
    donor = model.settings.get("donor_used")
    caption = "A point is a sample, and names itself on hover. A bar is a group's median."
    yield build_score_chart(
        model.scores, model.samples, caption, defaults=defaults, donor=donor if donor in columns else None
    )

    tabs: dict[str, list[Part]] = {}
    for factor in factors:
        loadings = top_loadings[factor].rename_axis(index="view", columns="gene")
        caption = "Each view's top genes. Red rises with the score, blue falls, grey is not in the view. Click a gene."
        tabs[factor] = [build_heatmap(loadings, caption, label=f"{factor} loading", scale="signed")]
    for name, table in model.analyses.items():
        if name in FACTOR_CHARTS or name in _FACTOR_TABLES:
            for factor, rows in table.groupby("factor", sort=False, observed=True):
                tabs[factor] += FACTOR_CHARTS[name](rows) if name in FACTOR_CHARTS else ()
                if name in _FACTOR_TABLES:
                    top = _render_top_rows(model, rows.drop(columns="factor"), name, max_rows=_MAX_FACTOR_ROWS)
                    tabs[factor].append(replace(top, caption=_FACTOR_TABLES[name], collapsed=True))
    yield FactorTabs(tabs)
    yield "Type or click a gene to see its loadings, and its expression against the selected factor."
    yield build_gene_chart(model, "Expression (ln CPM) against the score, in each view where the gene was fitted.")


def _render_fit(model: FactorModel) -> Iterator[Part]:
    if model.scores.shape[1]:
        percent = 100 * model.variance.rename_axis(index="view", columns="factor")
        yield build_heatmap(
            percent, "The percent of each view's variance that each factor explains.", label="variance (%)"
        )
        scores = model.scores.sort_values(model.scores.columns[0]).T.rename_axis(index="factor", columns="sample")
        yield build_heatmap(
            scores, "All scores, with the samples ordered by the first factor.", label="score", scale="signed"
        )
    if (evidence := model.factor_evidence) is not None and len(evidence):
        points = evidence.melt(["candidate", "kept"], ["strength", "threshold"], "quantity").astype(
            {"candidate": "str"}
        )
        caption = (
            "Rank selection: components above the noise threshold are kept if halves of the donors reproduce them."
        )
        yield build_point_chart(points, caption, x="candidate", y="value", colour="quantity")
