"""The charts of the analyses of a factor model, by the name of the table that they show. The table has rows."""

from collections.abc import Callable, Iterator

import pandas as pd

from cellchoir.factor_model.model import FactorModel
from cellchoir.programs.communication import select_top_interactions
from cellchoir.programs.enrichment import select_top_gene_sets
from cellchoir.report.charts import build_heatmap, build_point_chart
from cellchoir.report.parts import Part

_MAX_POINTS, _MAX_FOREST_ROWS, _MAX_PAIRS = 1500, 30, 15
_INTERVAL = ("lower", "upper")


def _chart_coefficients(rows: pd.DataFrame) -> Iterator[Part]:
    caption = "Coefficients of the study design, with 95% confidence intervals."
    yield build_point_chart(rows.head(_MAX_FOREST_ROWS), caption, x="estimate", y="term", interval=_INTERVAL, rule=0)


def _chart_enrichment(rows: pd.DataFrame) -> Iterator[Part]:
    scores = select_top_gene_sets(rows, rows["factor"].iloc[0])
    caption = "The most significant gene sets. Red sets rise with the score, and blue ones fall."
    yield build_heatmap(scores, caption, label="enrichment score", scale="signed")


def _chart_communication(rows: pd.DataFrame) -> Iterator[Part]:
    rows = select_top_interactions(rows, n_pairs=_MAX_PAIRS, n_edges=2 * _MAX_PAIRS)
    if rows.empty:
        yield "No ligand changes significantly with this factor."
        return
    x, y = "sender → receiver", "ligand → receptor"
    labels = {x: rows["sender"] + " → " + rows["receiver"], y: rows["ligand"] + " → " + rows["receptor"]}
    points = pd.DataFrame(labels | {"signed score": rows["signed_score"], "p_adjusted": rows["p_adjusted"]})
    levels = {name: labels[name].groupby(rows[axis]).first().tolist() for name, axis in ((x, "x"), (y, "y"))}
    caption = "The strongest significant ligand-receptor pairs. Red ligands rise with the score, and blue ones fall."
    yield build_point_chart(points, caption, x=x, y=y, colour="signed score", levels=levels, is_signed=True)


def _chart_screen(model: FactorModel, table: pd.DataFrame) -> Iterator[Part]:
    shares = table.pivot_table("r_squared", "column", "factor", sort=False)
    yield build_heatmap(shares, "The share of each factor's variance that each sample column explains.", label="R²")


def _chart_baselines(model: FactorModel, table: pd.DataFrame) -> Iterator[Part]:
    rows = table.assign(target=table["covariate"] + " (" + table["metric"] + ")")
    caption = "Prediction of each covariate with donors held out, with confidence intervals."
    yield build_point_chart(rows, caption, x="value", y="target", colour="representation", interval=_INTERVAL)


def _chart_stability(model: FactorModel, table: pd.DataFrame) -> Iterator[Part]:
    caption = "Correlation of the loadings between two disjoint halves of the donors, which is near 0 for noise."
    yield build_point_chart(table, caption, x="agreement", y="factor", colour="stable", rule=0)


def _chart_studies(model: FactorModel, table: pd.DataFrame) -> Iterator[Part]:
    percent = 100 * table.pivot_table("variance", "study", "factor", sort=False)
    caption = "Mean variance explained in each study. A factor that is bright in several rows is shared."
    yield build_heatmap(percent, caption, label="variance (%)")


def _chart_fold_changes(model: FactorModel, agreement: pd.DataFrame) -> Iterator[Part]:
    keys = [agreement[key] for key in ("factor", "covariate", "contrast")]
    factor, covariate, contrast = agreement["correlation"].abs().groupby(keys).mean().idxmax()
    tests = model.analyses["differential"]
    rows = tests.loc[
        (tests["covariate"] == covariate) & (tests["contrast"] == contrast), ["view", "gene", "log2_fold_change"]
    ]
    rows = rows.join(model.loadings[factor].rename("loading"), on=["view", "gene"], how="inner")
    rows = rows.iloc[:: -(-len(rows) // _MAX_POINTS)]
    caption = f"Loadings of {factor}, fitted without labels, against {contrast}, for {len(rows):,} genes across views."
    yield build_point_chart(rows, caption, x="log2_fold_change", y="loading", colour="view", rule=0)


def _chart_states(model: FactorModel, table: pd.DataFrame) -> Iterator[Part]:
    rows = table.assign(program=table["factor"] + ", " + table["covariate"])
    caption = "Mean log2 ratio over signature genes. Above zero, the covariate explains more than the cell state."
    yield build_point_chart(rows, caption, x="effect", y="view", colour="program", rule=0)


def _chart_silhouettes(model: FactorModel, _: pd.DataFrame) -> Iterator[Part]:
    for covariate, rows in list(model.analyses["silhouettes"].groupby("covariate", sort=False))[:3]:
        caption = f"How well each method's factors cluster the samples by {covariate}: 1 is perfectly, 0 not at all."
        yield build_point_chart(rows, caption, x="label", y="silhouette", colour="embedding")


# Shown for the selected factor, from its rows.
FACTOR_CHARTS: dict[str, Callable[[pd.DataFrame], Iterator[Part]]] = {
    "coefficients": _chart_coefficients,
    "enrichment": _chart_enrichment,
    "communication": _chart_communication,
}
# Shown in the analysis's own section.
ANALYSIS_CHARTS: dict[str, Callable[[FactorModel, pd.DataFrame], Iterator[Part]]] = {
    "screen": _chart_screen,
    "baselines": _chart_baselines,
    "stability_factors": _chart_stability,
    "study_factors": _chart_studies,
    "differential_agreement": _chart_fold_changes,
    "state_tests": _chart_states,
    "silhouette_tests": _chart_silhouettes,
}
