"""Cell-cell communication: the ligands that change with each factor, and the cell types that can receive them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.aggregation.studies import Studies, collect_genes
from cellchoir.design.selection import run_test
from cellchoir.design.significance import select_significant
from cellchoir.design.specification import Design
from cellchoir.design.summary import is_plain_finding
from cellchoir.design.terms import Term, Variable
from cellchoir.errors import InputError, join_words
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.io.tables.ligand_receptor import read_ligand_receptor_pairs
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.programs.diagnostics import DiagnosticAnalysis
from cellchoir.programs.signatures import NEGATIVE, POSITIVE, label_factor_directions
from cellchoir.stats.multiple_testing import MAX_FDR, adjust_p_values
from cellchoir.views.ligand_receptor import ExpressedPairs, find_expressed_pairs, match_subunits

_COLUMNS = ["factor", "sender", "receiver", "ligand", "receptor", "score", "p_adjusted", "p_value", "loading"]
_DETAIL_COLUMNS = ["high_in", "ligand_cpm", "receptor_cpm", "n_samples"]
_TEST_COLUMNS = {"factor": "str", "sender": "str", "ligand_gene": "str", "n_samples": "int64"}
_TEST_COLUMNS |= dict.fromkeys(["loading", "effect", "p_value"], "float64")
_MAX_ROWS_PER_FACTOR = 5000
_MIN_SAMPLES = 5
_HALF_WEIGHT_CPM = 30  # About one transcript in a cell. A protein that no type expresses above it counts for less.


def run_ligand_tests(model: FactorModel, expressed: ExpressedPairs, design: Design) -> pd.DataFrame:
    """Regress each ligand in each sender on each factor's scores, with the donors and adjusters of `design`.

    `effect` is the absolute slope per standard deviation of the scores, times its partial R squared. That deviation
    is over the tested samples: a factor may hardly vary in the only study that has the ligand.
    """
    ligands = expressed.proteins[expressed.proteins["protein"].isin(expressed.pairs["ligand"])]
    scores, tables = model.scores.reindex(design.samples.index), [pd.DataFrame(columns=list(_TEST_COLUMNS))]
    terms = {name: Term(name, (Variable.from_column(scores[name]),)) for name in scores}
    for sender, genes in ligands.groupby("cell_type", sort=False)["gene"]:
        for values in _split_by_missing_samples(expressed.values[sender][genes.unique()]):
            for factor, term in terms.items():
                with suppress(InputError):  # The slope is not estimable on this sender's samples.
                    hypothesis = design.build_hypothesis(term, values.index)
                    fit = run_test(values, hypothesis).fit
                    r_squared = fit.f_statistic / (fit.f_statistic + fit.df)
                    effect = np.abs(fit.estimates[0]) * scores.loc[hypothesis.samples, factor].std() * r_squared
                    labels = {"factor": factor, "sender": sender, "ligand_gene": values.columns}
                    results = {"loading": fit.estimates[0], "effect": effect, "p_value": fit.p_value}
                    tables.append(pd.DataFrame(labels | results | {"n_samples": len(hypothesis.samples)}))
    tests = pd.concat(tables, ignore_index=True).astype(_TEST_COLUMNS).dropna(subset="p_value")
    return tests.assign(p_adjusted=adjust_p_values(tests["p_value"].to_numpy()))


def rank_interactions(model: FactorModel, expressed: ExpressedPairs, tests: pd.DataFrame) -> Tables:
    """Score each factor's interactions from the ligand `tests`, and keep the strongest.

    score = effect * (1 - p_adjusted) * sqrt(ligand share * receptor share) * (1 + receiver response) / 2. A share is
    CPM / (the highest cell type's CPM + 30), and the response is variance explained relative to the highest type's.
    """
    interactions = expressed.list_interactions()
    highest_cpm = expressed.proteins.groupby("protein")["cpm"].max() + _HALF_WEIGHT_CPM
    shares = [interactions[f"{role}_cpm"] / interactions[role].map(highest_cpm) for role in ("ligand", "receptor")]
    interactions = interactions.assign(weight=np.sqrt(shares[0] * shares[1]))
    variance, directions = model.variance.loc[model.cell_types], label_factor_directions(model, None)
    responses = (variance / variance.max()).fillna(0)
    tables, dropped = [], []
    for factor in model.scores:
        rows = interactions.merge(tests[tests["factor"] == factor], on=["sender", "ligand_gene"])
        response = rows["receiver"].map(responses[factor])
        score = rows["effect"] * (1 - rows["p_adjusted"]) * rows["weight"] * (1 + response) / 2
        high_in = np.where(rows["loading"] > 0, directions.loc[factor, POSITIVE], directions.loc[factor, NEGATIVE])
        tables.append(rows.assign(score=score.astype(float), high_in=high_in).nlargest(_MAX_ROWS_PER_FACTOR, "score"))
        if (excess := len(rows) - _MAX_ROWS_PER_FACTOR) > 0:
            reason = f"not among the {_MAX_ROWS_PER_FACTOR:,} strongest of {factor}"
            dropped.append(tabulate_exclusions("interactions", [f"{excess:,} interactions"], reason, "subsampled"))
    untested = pd.Index(interactions["sender"].unique()).difference(tests["sender"].unique())
    reason = "has too few samples or donors to test its ligands"
    dropped.append(tabulate_exclusions("sender", untested, reason, "not_testable"))
    table = pd.concat(tables).sort_values("score", ascending=False, kind="stable", ignore_index=True)
    return {"communication": table[_COLUMNS + _DETAIL_COLUMNS], "dropped": concat_exclusions(*dropped)}


def select_top_interactions(rows: pd.DataFrame, *, n_pairs: int = 20, n_edges: int = 20) -> pd.DataFrame:
    """Lay out a dot plot of one factor's `rows` of the communication table.

    Keep the significant rows of the `n_pairs` strongest pairs, with at most two receptors per ligand, in `n_edges`
    combinations of sender and receiver. `y` numbers the pairs and `x` the combinations. `signed_score` is negative
    if the ligand falls with the factor.
    """
    rows, pair, edge = select_significant(rows).sort_index(), ["ligand", "receptor"], ["sender", "receiver"]
    pairs = rows.drop_duplicates(pair).groupby("ligand").head(2).head(n_pairs)[pair]
    rows = rows.merge(pairs.assign(y=range(len(pairs))))
    # Each pair's strongest edge comes first, so that no row of the plot is empty.
    edges = pd.concat([rows.drop_duplicates("y")[edge], rows[edge]]).drop_duplicates().head(n_edges).sort_values(edge)
    rows = rows.merge(edges.assign(x=range(len(edges))))
    return rows.assign(y=pd.factorize(rows["y"], sort=True)[0], signed_score=rows["score"] * np.sign(rows["loading"]))


def _split_by_missing_samples(values: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield complete tables of the genes that vary and have the same samples. A study may not express a gene."""
    values = values.loc[:, (values.count() >= _MIN_SAMPLES) & (values.std() > 0)]
    patterns, indices = np.unique(values.notna().to_numpy(), axis=1, return_inverse=True)
    for index, is_present in enumerate(patterns.T):
        yield values.loc[is_present, indices == index]


@dataclass(frozen=True, kw_only=True)
class CommunicationAnalysis(Analysis):
    """Ligand-receptor interactions that change with each factor."""

    TITLE = "Cell-cell communication"
    CAPTIONS: ClassVar = {
        "communication": "Ligands that change with the factor in a sender, and receivers that express their receptor."
    }
    METHODS_TEXT = (
        "For cell-cell communication, the pseudobulk expression of each ligand in each cell type was regressed on each "
        "factor across samples, with the donors and adjustments of the other tests. Receivers had to express every "
        "subunit of the receptor."
    )

    ligand_receptor: TableSource | None = None
    ligand_receptor_view: bool = False
    gene_map: MappingSource | None = None

    def is_requested(self) -> bool:
        """Return whether a ligand-receptor table was given, or is needed."""
        return self.ligand_receptor is not None or self.ligand_receptor_view

    def validate(self, design: Design, studies: Studies | None) -> None:
        """Check that the pairs can be read, and that they name genes of the atlas."""
        if self.ligand_receptor is None:
            raise InputError("ligand_receptor_view needs a table of pairs as ligand_receptor (--ligand-receptor).")
        if studies is None:
            raise InputError("ligand_receptor needs profiles. Give those that the views were built from.")
        pairs, maps = read_ligand_receptor_pairs(self.ligand_receptor), read_name_maps(gene_map=self.gene_map)
        match_subunits(pairs, collect_genes(studies.profiles), maps)

    def run(self, context: AnalysisContext) -> Tables:
        """Test the ligands and rank the interactions."""
        model = context.model
        if "normalisation" not in model.preparation:
            raise InputError("ligand_receptor needs a model whose views were built from counts, not an imported one.")
        if context.studies is None or self.ligand_receptor is None or model.scores.columns.empty:
            return {}
        pairs, maps = read_ligand_receptor_pairs(self.ligand_receptor), read_name_maps(gene_map=self.gene_map)
        expressed = find_expressed_pairs(pairs, context.studies, model.preparation, maps)
        tables = rank_interactions(model, expressed, run_ligand_tests(model, expressed, context.design))
        return tables | {"dropped": concat_exclusions(expressed.dropped, tables["dropped"])}

    @classmethod
    def summarize(cls, model: FactorModel) -> Iterator[str]:
        """Count the significant ligands, and name the strongest interaction of a factor that can be interpreted."""
        table = model.analyses["communication"]
        if table.empty:
            yield "Cell-cell communication: no pair has both its ligand and its receptor expressed."
        elif (significant := select_significant(table)).empty:
            yield f"Cell-cell communication: no ligand changes with a factor (FDR {MAX_FDR:.0%})."
        else:
            count, top = significant["ligand"].nunique(), _select_interpretable(model, significant).sort_index()
            line = f"Cell-cell communication: {count:,} ligand{'s change' if count > 1 else ' changes'} with a factor"
            if top.empty:
                yield f"{line}, but each such factor has a warning."
            else:
                yield f"{line}; for {top['factor'].iloc[0]}, the strongest is {_describe_interaction(top.iloc[0])}."

    @classmethod
    def describe_factor(cls, model: FactorModel, factor: str) -> str:
        """Name the factor's three strongest significant ligands."""
        table = select_significant(model.analyses["communication"]).sort_index()
        top = table[table["factor"] == factor].drop_duplicates("ligand").head(3)
        return f"Ligands: {join_words(list(top['ligand'] + ' from ' + top['sender']))}." if len(top) else ""


def _select_interpretable(model: FactorModel, rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the factors that have an unconfounded association or, if there are none, those without a warning."""
    if (tests := model.analyses.get("associations")) is not None:
        significant = select_significant(tests)
        if (is_associated := rows["factor"].isin(significant.loc[is_plain_finding(significant), "factor"])).any():
            return rows[is_associated]
    flagged = DiagnosticAnalysis.flag_factors(model) if DiagnosticAnalysis.has_run(model) else {}
    return rows[~rows["factor"].isin(list(flagged))]


def _describe_interaction(row: pd.Series) -> str:
    return f"{row['ligand']} from {row['sender']} to {row['receptor']} on {row['receiver']}"
