"""Gene set enrichment in each factor's loadings and signatures."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.aggregation.studies import Studies
from cellchoir.design.significance import select_significant
from cellchoir.design.specification import Design
from cellchoir.errors import join_words
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.genes import match_genes
from cellchoir.io.tables.gene_sets import read_gene_sets
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.options import document_parameters
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.programs.scoring import GeneSets, build_weight_matrix, match_gene_sets
from cellchoir.programs.signatures import NEGATIVE, POSITIVE, SIGNATURE, label_factor_directions, signatures
from cellchoir.stats.multiple_testing import adjust_p_values
from cellchoir.stats.overlap import compute_overlap_tests
from cellchoir.stats.weighted_mean import compute_permutation_p_values, compute_weighted_mean_scores

MIN_SET_SIZE = 5


@document_parameters
def enrich(model: FactorModel, gene_sets: GeneSets, *, gene_map: MappingSource | None = None) -> pd.DataFrame:
    """Score each gene set in each factor's loadings, by cell type.

    Parameters
    ----------
    model
        A fitted model.
    gene_sets
        GMT files or tables of `source`, `target` and `weight`. A set needs five genes in a view to be tested there.

    Returns
    -------
    `factor`, `view`, `gene_set`, `score` (the normalised weighted mean; positive if the set rises with the factor),
    `p_value`, `p_adjusted` (Benjamini-Hochberg over the table), `n_genes`, and `high_in`: the group in which it is up.
    """
    return _compute_enrichment(model, _match_sets(model, read_gene_sets(gene_sets), gene_map))


def _compute_enrichment(model: FactorModel, sets: pd.DataFrame) -> pd.DataFrame:
    tables = []
    for view, weights in _iterate_view_weights(model, sets):
        x, w = model.loadings.loc[view].to_numpy().T, weights.to_numpy()
        scores = compute_weighted_mean_scores(x, w)
        columns = {
            "score": scores,
            "p_value": compute_permutation_p_values(scores, x, w),
            "n_genes": (w != 0).sum(axis=0),
        }
        tables.append(
            _build_long_table(pd.DataFrame({"factor": model.scores.columns, "view": view}), weights.columns, columns)
        )
    table = _concat_and_adjust(tables, ["factor", "view", "gene_set", "score", "p_value", "p_adjusted", "n_genes"])
    ends = label_factor_directions(model, None).reindex(table["factor"])
    return table.assign(high_in=np.where(table["score"] >= 0, ends[POSITIVE], ends[NEGATIVE]))


def overrepresent(
    model: FactorModel, gene_sets: GeneSets, *, min_loading: float = 0.1, gene_map: MappingSource | None = None
) -> pd.DataFrame:
    """Test whether each signature holds more of each gene set than chance, among the genes of its view.

    The arguments are those of `enrich` and `signatures`. Of a weighted set, the genes of positive weight count.

    Returns
    -------
    `factor`, `view`, `direction`, `high_in`, `gene_set`, `n_genes`, `overlap`, `expected`, and the hypergeometric
    `p_value` with its `p_adjusted`.
    """
    sets = _match_sets(model, read_gene_sets(gene_sets), gene_map)
    return compute_overrepresentation(model, signatures(model, min_loading=min_loading), sets[sets["weight"] > 0])


def compute_overrepresentation(model: FactorModel, signature_table: pd.DataFrame, sets: pd.DataFrame) -> pd.DataFrame:
    """Run the tests of `overrepresent` on sets of the model's genes. Sets with a `view` are tested only there."""
    tables = []
    for view, weights in _iterate_view_weights(model, sets):
        own = signature_table[signature_table["view"] == view]
        members, in_set = build_weight_matrix(own, weights.index) != 0, weights.to_numpy() != 0
        labels = own.drop_duplicates("source").set_index("source").loc[members.columns, [*SIGNATURE, "high_in"]]
        columns = {"n_genes": in_set.sum(axis=0)} | compute_overlap_tests(members.to_numpy(), in_set)._asdict()
        tables.append(_build_long_table(labels, weights.columns, columns))
    return _concat_and_adjust(
        tables, [*SIGNATURE, "high_in", "gene_set", "n_genes", "overlap", "expected", "p_value", "p_adjusted"]
    )


def select_top_gene_sets(tests: pd.DataFrame, factor: str, *, n_sets: int = 12) -> pd.DataFrame:
    """Return gene sets x views: the scores of a factor's most significant sets, from what `enrich` returned."""
    own = tests[tests["factor"] == factor]
    table = own.pivot(index="gene_set", columns="view", values="score")
    table = table.loc[own.groupby("gene_set")["p_value"].min().nsmallest(n_sets).index]
    return table.loc[table.mean(axis="columns").sort_values(ascending=False).index]


def _match_sets(model: FactorModel, sets: pd.DataFrame, gene_map: MappingSource | None) -> pd.DataFrame:
    return match_gene_sets(sets, model.genes, gene_map=gene_map, name="the model")


def _iterate_view_weights(model: FactorModel, sets: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    for view in model.cell_types:
        own = sets[sets["view"] == view] if "view" in sets else sets
        own = own[own["target"].isin(model.views[view].columns) & (own["weight"] != 0)]
        large = own[own.groupby("source")["source"].transform("size") >= MIN_SET_SIZE]
        yield view, build_weight_matrix(large, model.views[view].columns)


def _build_long_table(labels: pd.DataFrame, gene_sets: pd.Index, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Make a row for each pair of a row of `labels` and a gene set, from arrays of labels x sets."""
    table = labels.merge(pd.DataFrame({"gene_set": gene_sets}), how="cross")
    shape = len(labels), len(gene_sets)
    return table.assign(**{name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()})


def _concat_and_adjust(tables: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    table = pd.concat([pd.DataFrame(), *tables], ignore_index=True).reindex(columns=columns)
    table["p_adjusted"] = adjust_p_values(table["p_value"].to_numpy())
    return table.sort_values("p_value", kind="stable", ignore_index=True)


@dataclass(frozen=True, kw_only=True)
class EnrichmentAnalysis(Analysis):
    """Gene sets in the loadings and in the signatures."""

    TITLE = "Gene sets"
    CAPTIONS: ClassVar = {
        "enrichment": "Gene sets in the loadings of all factors, most significant first.",
        "overrepresentation": "Gene sets in the signatures (hypergeometric test).",
    }
    METHODS_TEXT = (
        "Gene sets were scored by their normalised weighted mean in the loadings, against all permutations of the "
        "genes, and by hypergeometric tests in the signatures."
    )

    gene_sets: GeneSets | None = None
    gene_map: MappingSource | None = None

    @cached_property
    def _parsed_gene_sets(self) -> pd.DataFrame:
        return read_gene_sets(self.gene_sets)

    def is_requested(self) -> bool:
        """Return whether gene sets were given."""
        return self.gene_sets is not None

    def validate(self, design: Design, studies: Studies | None) -> None:
        """Check that the gene sets can be read."""
        _ = self._parsed_gene_sets

    def run(self, context: AnalysisContext) -> Tables:
        """Run both tests, and record the sets that have too few genes in a view."""
        model, sets = context.model, self._parsed_gene_sets
        matched = _match_sets(model, sets, self.gene_map)
        enrichment = _compute_enrichment(model, matched)
        names, tested = pd.Index(sets["source"].unique()), enrichment.groupby("view")["gene_set"].unique()
        reason = f"fewer than {MIN_SET_SIZE} of its genes are in the view"
        untested = [
            tabulate_exclusions("gene set", names.difference(tested.get(view, [])), reason, "too_few_genes", view=view)
            for view in model.cell_types
            if model.scores.shape[1]
        ]
        overlaps = compute_overrepresentation(model, signatures(model), matched[matched["weight"] > 0])
        maps, targets = read_name_maps(gene_map=self.gene_map), pd.Index(sets["target"].unique())
        match = match_genes(model.genes, targets, maps=maps, names=("the model", "the gene sets"), min_shared=0)
        dropped = concat_exclusions(match.tabulate_warnings(), *untested)
        return {"enrichment": enrichment, "overrepresentation": overlaps, "dropped": dropped}

    @classmethod
    def describe_factor(cls, model: FactorModel, factor: str) -> str:
        """Name the two most significant gene sets."""
        tests = select_significant(model.analyses["enrichment"])
        top = tests[tests["factor"] == factor].drop_duplicates("gene_set").head(2)
        names = [f"{row.gene_set} ({'up' if row.score > 0 else 'down'} in {row.view})" for row in top.itertuples()]
        return f"Gene sets: {join_words(names)}." if names else ""
