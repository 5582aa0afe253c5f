"""Each factor's genes, by cell type and direction."""

from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.design.significance import select_significant
from cellchoir.errors import InputError
from cellchoir.factor_model.model import FactorModel
from cellchoir.options import document_parameters
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.programs.gene_tests import run_gene_tests

POSITIVE, NEGATIVE = "positive", "negative"
SIGNATURE = ["factor", "view", "direction"]


@document_parameters
def signatures(
    model: FactorModel,
    associations: pd.DataFrame | None = None,
    *,
    min_loading: float = 0.1,
    max_fdr: float | None = None,
) -> pd.DataFrame:
    """List the genes that go up and down with each factor in each cell type.

    Parameters
    ----------
    model
        A fitted model.
    associations
        What `associate` returned, to say which group each signature is high in. By default, the model's own.
    max_fdr
        Select the genes whose test has a lower `p_adjusted`, in place of `min_loading`. The tests are the model's
        `gene_tests`, which cover all expressed genes, or else those of `run_gene_tests`.

    Returns
    -------
    A row per signature and gene, most certain genes first, ready for `score_signatures`: `source` (such as
    `Factor1:B:positive`), `target` (the gene) and `weight` (its absolute loading); then `factor`, `view`, `direction`,
    `high_in`, `symbol`, `loading`, `loading_sd`, `n_views` (cell types in which the gene moves that way) and `scope`
    ("shared" or "specific").
    """
    if not min_loading >= 0:
        raise InputError(f"min_loading is {min_loading}. Give the smallest absolute loading to keep, such as 0.1.")
    if max_fdr is None:
        is_gene = model.loadings.index.isin(model.cell_types, level="view")
        values = model.loadings[is_gene].to_numpy()
        rows, columns = np.nonzero((np.abs(values) >= min_loading) & (values != 0))
        loading, sd = values[rows, columns], model.loading_sd[is_gene].to_numpy()[rows, columns]
        features = model.loadings.index[is_gene][rows]
    else:
        _validate_fdr(max_fdr)
        tests = model.analyses["gene_tests"] if "gene_tests" in model.analyses else run_gene_tests(model)
        tests = tests[tests["p_adjusted"] < max_fdr].set_index(["view", "feature"])
        loading, sd, features = tests["loading"].to_numpy(), tests["standard_error"].to_numpy(), tests.index
        columns = model.scores.columns.get_indexer(tests["factor"])
    # A weakly expressed gene can have a large loading by chance, so genes rank by |loading| - 2 SD.
    order = np.lexsort((2 * sd - np.abs(loading), loading < 0, features.codes[0], columns))
    table = pd.DataFrame(
        {
            "target": features.get_level_values("feature"),
            "weight": np.abs(loading),
            "factor": model.scores.columns[columns],
            "view": features.get_level_values("view"),
            "direction": pd.Index([POSITIVE, NEGATIVE])[(loading < 0) * 1],
            "high_in": pd.Index(_label_directions(model, associations), dtype="str")[2 * columns + (loading < 0)],
            "symbol": model.symbols(features.get_level_values("feature")),
            "loading": loading,
            "loading_sd": sd,
        }
    ).iloc[order]
    table.insert(0, "source", table["factor"] + ":" + table["view"] + ":" + table["direction"])
    table["n_views"] = table.groupby(["factor", "direction", "target"])["view"].transform("size")
    table["scope"] = pd.Index(["specific", "shared"])[(table["n_views"].to_numpy() > 1) * 1]
    return table.reset_index(drop=True)


def _validate_fdr(max_fdr: float | None) -> None:
    if max_fdr is not None and not 0 < max_fdr <= 1:
        raise InputError(f"The signatures' false discovery rate is {max_fdr}. Give a fraction, such as 0.05.")


def signature_sizes(table: pd.DataFrame) -> pd.DataFrame:
    """Count each signature's genes, and how many of them other cell types share, from what `signatures` returned."""
    by_signature = (table["n_views"] > 1).groupby([table[column] for column in (*SIGNATURE, "high_in")], sort=False)
    sizes = by_signature.agg(n_genes="size", n_shared="sum").reset_index()
    return sizes.assign(n_specific=sizes["n_genes"] - sizes["n_shared"])


def signature_overlaps(table: pd.DataFrame) -> pd.DataFrame:
    """Compare each pair of cell types' signatures of one factor and direction, from what `signatures` returned."""
    rows = []
    for (factor, direction), part in table.groupby(["factor", "direction"], sort=False):
        (genes, _), (codes, views) = pd.factorize(part["target"]), pd.factorize(part["view"])
        members = np.zeros((len(views), genes.max() + 1))
        members[codes, genes] = 1
        shared = (members @ members.T).astype(int)
        for a, b in combinations(range(len(views)), 2):
            jaccard = shared[a, b] / (shared[a, a] + shared[b, b] - shared[a, b])
            rows.append((factor, direction, views[a], views[b], shared[a, b], jaccard))
    return pd.DataFrame(rows, columns=["factor", "direction", "view", "other_view", "n_shared", "jaccard"])


def select_top_loadings(model: FactorModel, factor: str, *, n_genes: int = 40) -> pd.DataFrame:
    """Return views x genes: the loadings of each view's most certain features, from positive to negative."""
    values = model.loadings[factor]
    lower_bounds = values.abs() - 2 * model.loading_sd[factor]
    ranks = lower_bounds[lower_bounds > 0].groupby("view").rank(ascending=False, method="first")
    # Round-robin over the views, weighted by the variance that the factor explains in each.
    priority = ranks / (model.variance[factor] + 1e-6).reindex(ranks.index, level="view")
    genes = (priority if len(priority) else -lower_bounds).sort_values().index.unique("feature")[:n_genes]
    table = values[values.index.isin(genes, level="feature")].unstack("feature").reindex(model.variance.index)
    table = table[table.sum().sort_values(ascending=False).index]
    return table.set_axis(model.symbols(table.columns), axis="columns")


def label_factor_directions(model: FactorModel, associations: pd.DataFrame | None) -> pd.DataFrame:
    """Name the groups at each factor's `positive` and `negative` end, by its significant covariates."""
    return pd.DataFrame(
        np.reshape(_label_directions(model, associations), (-1, 2)), model.scores.columns, [POSITIVE, NEGATIVE]
    )


def _label_directions(model: FactorModel, associations: pd.DataFrame | None) -> list[str]:
    """Name the samples at each factor's positive end, then at its negative end."""
    associations = model.analyses.get("associations") if associations is None else associations
    found = None if associations is None else select_significant(associations).loc[lambda rows: rows["high_in"] != ""]
    names = []
    for factor in model.scores:
        for column, end in (("high_in", "high"), ("low_in", "low")):
            own = [] if found is None else found.loc[found["factor"] == factor, ["covariate", column]].to_numpy()
            names.append("; ".join(f"{name}: {level}" for name, level in own) or f"{factor}: {end}")
    return names


@dataclass(frozen=True, kw_only=True)
class SignatureAnalysis(Analysis):
    """The genes of each factor."""

    TITLE = "Signatures"
    CAPTIONS: ClassVar = {
        "signature_sizes": "The number of genes that rise or fall with each factor, by cell type.",
        "signature_overlaps": "Signature genes that pairs of cell types share.",
    }
    SETTINGS = ("signature_fdr",)

    signature_fdr: float | None = None

    def __post_init__(self) -> None:
        _validate_fdr(self.signature_fdr)

    @classmethod
    def describe_methods(cls, model: FactorModel) -> str:
        """State the rule that selected the genes."""
        if fdr := model.settings.get("signature_fdr"):
            return f"Signatures are the genes whose loading is significant at a false discovery rate of {fdr:g}."
        return "Signatures are the genes with an absolute loading of at least 0.1."

    def run(self, context: AnalysisContext) -> Tables:
        """List the signatures, their sizes and their overlaps."""
        genes = signatures(context.model, max_fdr=self.signature_fdr)
        return {
            "signatures": genes,
            "signature_sizes": signature_sizes(genes),
            "signature_overlaps": signature_overlaps(genes),
        }

    @classmethod
    def has_run(cls, model: FactorModel) -> bool:
        """Return whether the model has signatures. An imported model of format 1 has no other table of them."""
        return "signatures" in model.analyses

    @classmethod
    def describe_factor(cls, model: FactorModel, factor: str) -> str:
        """Name the five genes with the largest summed loadings in each direction."""
        genes = model.analyses["signatures"].loc[lambda table: table["factor"] == factor]
        totals = genes["weight"].groupby([genes["direction"] == POSITIVE, genes["symbol"]]).sum()
        return " ".join(
            f"{'Up' if is_up else 'Down'} with it: {', '.join(weights.nlargest(5).index.unique(1))}."
            for is_up, weights in totals.sort_index(ascending=False).groupby(level=0, sort=False)
        )
