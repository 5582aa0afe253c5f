"""Expression of ligands and receptors by cell type, and the view of ligand-receptor scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cellchoir.aggregation.studies import Studies
from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.genes import match_genes
from cellchoir.identifiers.maps import NameMaps
from cellchoir.views.expression import iterate_expressed_views
from cellchoir.views.kinds import LIGAND_RECEPTOR
from cellchoir.views.view_set import ViewSet

MIN_CELLS = 10  # The scores have no precision weights, so smaller profiles would dominate their variance.
_MIN_SAMPLES = 4


@dataclass(frozen=True)
class ExpressedPairs:
    """The pairs whose ligand and receptor are each expressed in some cell type.

    Attributes
    ----------
    pairs
        `ligand` and `receptor`.
    proteins
        A row per `cell_type` and `protein` that it expresses, with all subunits. `gene` is the least expressed
        subunit, which represents the protein, and `cpm` its mean counts per million.
    values
        By cell type, samples x subunit genes, on the scale of its view.
    """

    pairs: pd.DataFrame
    proteins: pd.DataFrame
    values: dict[str, pd.DataFrame]
    dropped: pd.DataFrame

    def list_interactions(self) -> pd.DataFrame:
        """List each `sender`, `receiver`, `ligand` and `receptor`, with `<role>_gene` and `<role>_cpm`."""
        table = self.pairs
        for role, cell_role in (("ligand", "sender"), ("receptor", "receiver")):
            names = {"cell_type": cell_role, "protein": role, "gene": f"{role}_gene", "cpm": f"{role}_cpm"}
            table = table.merge(self.proteins.rename(columns=names), on=role)
        return table


def match_subunits(pairs: pd.DataFrame, genes: pd.DataFrame, maps: NameMaps) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row per `protein` and subunit `gene`, missing if the atlas lacks it; and the record of the match."""
    proteins = pd.unique(pairs.to_numpy().ravel()).tolist()
    names = pd.Index([*proteins, *(subunit for protein in proteins for subunit in protein.split("_"))]).unique()
    match = match_genes(genes, names, maps=maps, names=("the atlas", "the ligand-receptor table"), min_shared=1)
    ids = match.pairs.to_dict()
    # An underscore can also be part of a gene's name.
    rows = [(name, ids.get(part)) for name in proteins for part in ([name] if name in ids else name.split("_"))]
    return pd.DataFrame(rows, columns=["protein", "gene"], dtype="str"), match.tabulate_warnings()


def find_expressed_pairs(
    pairs: pd.DataFrame, studies: Studies, preparation: Mapping[str, pd.DataFrame], maps: NameMaps
) -> ExpressedPairs:
    """Look up `pairs` among all expressed genes of each view's cell type, not only the highly variable ones."""
    subunits, warnings = match_subunits(pairs, preparation["genes"], maps)
    values, tables = {}, []
    for cell_type, expressed in iterate_expressed_views(studies, preparation):
        if expressed.index.empty:
            raise InputError(f"The profiles have no sample of view {cell_type!r}. Give those that built the views.")
        # A study that lacks the source's markers cannot detect ambient RNA, so one study's evidence applies to all.
        is_ambient = preparation["background"].loc[cell_type].eq(1).any(axis="columns")
        genes = expressed.columns.intersection(subunits["gene"].dropna()).difference(
            is_ambient.index[is_ambient], False
        )
        values[cell_type] = expressed[genes]
        prior_cpm = preparation["normalisation"].loc[cell_type, "prior_cpm"]
        by_study = studies.samples[studies.column].astype("str") if studies.column else None
        priors = prior_cpm.iloc[0] if by_study is None else by_study[expressed.index].map(prior_cpm)
        cpm = subunits["gene"].map(np.exp(values[cell_type]).sub(priors, axis="index").mean())
        table = subunits.assign(cell_type=cell_type, cpm=cpm).sort_values("cpm", na_position="first", kind="stable")
        tables.append(table.drop_duplicates("protein").loc[lambda rows: rows["cpm"] > 0])
    proteins = pd.concat(tables, ignore_index=True)

    names = pairs["ligand"] + " -> " + pairs["receptor"]
    is_unmatched = pairs.isin(set(subunits.loc[subunits["gene"].isna(), "protein"])).any(axis="columns")
    is_expressed = pairs.isin(set(proteins["protein"])).all(axis="columns")
    reason = "no cell type expresses every subunit of its ligand, or of its receptor"
    dropped = concat_exclusions(
        warnings,
        tabulate_exclusions("ligand-receptor pair", names[is_unmatched], "a subunit is not in the atlas", "unmatched"),
        tabulate_exclusions("ligand-receptor pair", names[~is_unmatched & ~is_expressed], reason, "low_expression"),
    )
    return ExpressedPairs(pairs[is_expressed], proteins, values, dropped)


def add_ligand_receptor_view(views: ViewSet, studies: Studies, pairs: pd.DataFrame, maps: NameMaps) -> ViewSet:
    """Add a view of ligand-receptor scores, whose features `preparation["ligand_receptor"]` defines.

    A gene of a cell type enters only its most variable interaction. Repeating it for every partner would make its
    noise look like a factor.
    """
    if LIGAND_RECEPTOR in views.values:
        raise InputError(f"Two views are named {LIGAND_RECEPTOR!r}. Give yours another name.")
    expressed = find_expressed_pairs(pairs, studies, views.preparation, maps)
    cell_counts = views.preparation["cell_counts"]
    values = {name: select_large_profiles(table, cell_counts[name]) for name, table in expressed.values.items()}
    spreads = pd.concat({name: table.std().where(table.count() >= _MIN_SAMPLES) for name, table in values.items()})
    interactions = expressed.list_interactions()
    ligands, receptors = (
        pd.MultiIndex.from_frame(interactions[keys])
        for keys in (["sender", "ligand_gene"], ["receiver", "receptor_gene"])
    )
    variances = spreads.reindex(ligands).to_numpy() ** 2 + spreads.reindex(receptors).to_numpy() ** 2
    order = np.argsort(-variances, kind="stable")[: np.count_nonzero(variances > 0)]
    used, selected = set[tuple[str, str]](), []
    for row, ligand, receptor in zip(order, ligands[order], receptors[order], strict=True):
        if ligand not in used and receptor not in used:
            used |= {ligand, receptor}
            selected.append(row)
    features = interactions.iloc[selected].drop(columns=["ligand_cpm", "receptor_cpm"])
    names = (
        features["sender"] + " -> " + features["receiver"] + ": " + features["ligand"] + " -> " + features["receptor"]
    )
    features = features.set_axis(pd.Index(names, name="feature"))
    scores = compute_interaction_scores(values, features)
    scores = scores.loc[:, (scores.count() >= _MIN_SAMPLES) & (scores.std() > 0)].dropna(how="all")
    if scores.empty:
        raise InputError(
            f"No ligand-receptor pair is expressed in {_MIN_SAMPLES} samples with {MIN_CELLS} cells of both types. "
            "Check the table's species, or leave out ligand_receptor_view (--ligand-receptor-view)."
        )
    return replace(
        views,
        values=views.values | {LIGAND_RECEPTOR: scores.rename_axis("sample")},
        kinds=views.kinds | {LIGAND_RECEPTOR: LIGAND_RECEPTOR},
        preparation=views.preparation | {"ligand_receptor": features.loc[scores.columns]},
    )


def select_large_profiles(values: pd.DataFrame, cell_counts: pd.Series) -> pd.DataFrame:
    """Keep the samples of `values` that have at least `MIN_CELLS` cells, or an unknown number."""
    return values[~(cell_counts.reindex(values.index) < MIN_CELLS)]


def compute_interaction_scores(values: Mapping[str, pd.DataFrame], features: pd.DataFrame) -> pd.DataFrame:
    """Average the log expression of each feature's ligand and receptor; NaN where a sample lacks either.

    `values` holds samples x genes by cell type.
    """
    if not values:
        return pd.DataFrame(columns=features.index, dtype=float)
    table = pd.concat(values, axis="columns")
    ligands, receptors = (
        table.reindex(columns=pd.MultiIndex.from_frame(features[keys])).to_numpy()
        for keys in (["sender", "ligand_gene"], ["receiver", "receptor_gene"])
    )
    return pd.DataFrame((ligands + receptors) / 2, table.index, features.index)
