"""The signatures to map: signed gene weights by program and cell type, from a model or a table."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.columns import normalize_column_name
from cellchoir.identifiers.genes import get_gene_symbols, match_genes
from cellchoir.identifiers.maps import NameMaps
from cellchoir.identifiers.text import format_label
from cellchoir.io.tables.gene_sets import read_gene_sets
from cellchoir.io.tables.samples import TableSource, read_text_table
from cellchoir.programs.result import ProgramModel
from cellchoir.programs.scoring import build_weight_matrix
from cellchoir.programs.signatures import NEGATIVE, POSITIVE, signatures
from cellchoir.results.run_record import DirectoryPath

type ModelSource = ProgramModel | DirectoryPath | TableSource

# The format of the set names that `signatures` returns.
_SIGNATURE_NAME_PATTERN = rf"^(?P<factor>[^:]+):(?P<cell_type>.+):(?P<direction>{POSITIVE}|{NEGATIVE})$"
_MATCHED, _UNMATCHED = "signature:", "other:"


class GeneAlignment(NamedTuple):
    """A data set's genes, in which those that match the same signature gene are merged."""

    codes: np.ndarray  # The index in `names` of each input gene.
    names: pd.Index  # The signatures' name for each merged gene, or "" if it is in no signature.
    keys: pd.Index  # An identifier of each merged gene that is stable across data sets.
    summary: str

    def summarize_overlap(self, names: pd.Index) -> dict[str, object]:
        """Return the overlap columns of the study and slide tables, for the `names` that were scored."""
        return {"n_genes": len(names), "n_signature_genes": int((names != "").sum()), "overlap": self.summary}


@dataclass(frozen=True, kw_only=True)
class SignatureOptions:
    """The keywords that `map_bulk` and `map_spatial` share."""

    min_loading: float
    min_genes: int


@dataclass(frozen=True, eq=False)
class Signatures:
    """Signatures to map.

    Attributes
    ----------
    weights
        A row per `factor`, `cell_type` (empty for a signature of the whole tissue) and `target`, with its signed
        `weight`.
    genes
        The targets, with their annotation columns.
    cell_type_column
        The column of the atlas that named the cell types.
    """

    weights: pd.DataFrame
    genes: pd.DataFrame
    options: SignatureOptions
    maps: NameMaps
    cell_type_column: str = "cell_type"

    @classmethod
    def from_source(cls, model: ModelSource, options: SignatureOptions, maps: NameMaps) -> Self:
        """Read the signatures of a model, a model directory, a table or a GMT file."""
        if isinstance(model, str | os.PathLike) and not Path(model).is_file():
            model = ProgramModel.open(model)
        if isinstance(model, ProgramModel):
            if model.scores.columns.empty:
                raise InputError(
                    "The model has no factors, so there are no signatures to map. "
                    "Fit it with more samples, or ask for a number of factors with n_factors (--factors)."
                )
            table = signatures(model, min_loading=options.min_loading)
            if table.empty:
                raise InputError(
                    f"No gene of the model has a loading of {options.min_loading:g} or more. "
                    "Lower min_loading (--min-loading)."
                )
            weights = table[["factor", "view", "target", "loading"]]
            weights = weights.rename(columns={"view": "cell_type", "loading": "weight"})
            genes = model.genes.loc[table["target"].unique()]
            return cls(weights, genes, options, maps, model.settings.get("cell_type") or "cell_type")
        if not isinstance(model, str | os.PathLike | pd.DataFrame):
            raise InputError(f"model must be a ProgramModel, a path or a table, not {type(model).__name__}.")
        weights = _read_signature_table(model)
        return cls(weights, pd.DataFrame(index=pd.Index(weights["target"].unique())), options, maps)

    @property
    def cell_types(self) -> list[str]:
        """The cell types that have a signature."""
        return [name for name in self.weights["cell_type"].unique() if name]

    def build_signed_sets(self) -> pd.DataFrame:
        """Return one `source` for each whole program, its cell types' weights summed, and one for each cell type."""
        whole = self.weights.groupby(["factor", "target"], sort=False)["weight"].sum().reset_index()
        return _add_source_names(pd.concat([whole.assign(cell_type=""), self.weights[self.weights["cell_type"] != ""]]))

    def build_directed_sets(self) -> pd.DataFrame:
        """Return one `source` for each program, cell type and `direction`, with absolute weights."""
        weights = self.weights["weight"]
        sets = self.weights.assign(direction=np.where(weights > 0, POSITIVE, NEGATIVE), weight=weights.abs())
        # An unsigned gene set without a cell type gets no direction suffix.
        is_unsigned = (weights > 0).groupby([sets["factor"], sets["cell_type"] == ""]).transform("all")
        sets = _add_source_names(sets)
        is_unsigned &= sets["cell_type"] == ""
        return sets.assign(source=sets["source"].where(is_unsigned, sets["source"] + ":" + sets["direction"]))

    def align_genes(self, genes: pd.DataFrame, name: str) -> GeneAlignment:
        """Match the signatures' genes to `genes`, the annotation table of the data set `name`."""
        # Signatures and data may each be a small subset of the genome, such as a spatial panel.
        min_size = min(len(self.genes), len(genes))
        min_shared = max(min(3, min_size), min_size // 20)
        names = "the signatures", repr(name)
        match = match_genes(self.genes, genes, maps=self.maps, names=names, min_shared=min_shared)
        ids = genes.index.map(format_label)
        # Data sets that use different identifiers still share their symbols; a repeated symbol is not merged.
        symbols = get_gene_symbols(genes).astype("str")
        symbols = symbols.where(~symbols.duplicated(keep=False), ids)
        matched = pd.Series(ids.map(match.pairs), dtype="str")
        codes, keys = pd.factorize((_MATCHED + matched).fillna(pd.Series(_UNMATCHED + symbols)))
        return GeneAlignment(codes, get_signature_names(keys), keys, match.summary)

    def build_weights(self, sets: pd.DataFrame, genes: pd.Index, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return genes x sources for the `sets` with `min_genes` among `genes`, and the exclusions."""
        is_present, min_genes = sets["target"].isin(genes), self.options.min_genes
        gene_counts = (is_present & (sets["weight"] != 0)).groupby(sets["source"], sort=False).sum()
        small_sets = gene_counts.index[gene_counts < max(min_genes, 1)]
        if len(small_sets) == len(gene_counts):
            raise InputError(
                f"No signature has {min_genes} genes that are expressed and vary in {name!r}; the maximum is "
                f"{gene_counts.max()}. Check the gene names, or lower min_genes (--min-genes)."
            )
        absent = sets.loc[~is_present, "target"].unique()
        dropped = concat_exclusions(
            tabulate_exclusions("gene", absent, "in a signature, but absent, unexpressed or constant", "unmatched"),
            tabulate_exclusions("signature", small_sets, f"has under {min_genes} genes in the data", "too_few_genes"),
        )
        return build_weight_matrix(sets[~sets["source"].isin(small_sets)], genes), dropped.assign(view=name)


def get_signature_names(keys: pd.Index) -> pd.Index:
    """Return the signatures' name for each key of a `GeneAlignment`, or "" for a gene in no signature."""
    return keys.str.removeprefix(_MATCHED).where(keys.str.startswith(_MATCHED), "")


def summarize_gene_sets(sets: pd.DataFrame, scored: pd.Index) -> pd.DataFrame:
    """Return a row per source in `scored`: its `factor`, `cell_type`, any `direction`, and `n_genes`."""
    columns = sets.columns.intersection(["factor", "cell_type", "direction"], sort=False)
    by_source = sets[sets["source"].isin(scored)].groupby("source", sort=False)
    return by_source[columns].first().assign(n_genes=by_source.size()).rename_axis("signature")


def _add_source_names(sets: pd.DataFrame) -> pd.DataFrame:
    source = sets["factor"] + (":" + sets["cell_type"]).where(sets["cell_type"] != "", "")
    return sets.assign(source=source).reset_index(drop=True)


def _read_signature_table(source: TableSource) -> pd.DataFrame:
    """Read signatures whose cell types are in a column, or in names such as `Factor1:B:positive`, or nowhere."""
    parts: dict[str, TableSource] = {"": source}
    if isinstance(source, pd.DataFrame) or ".gmt" not in (suffix.lower() for suffix in Path(source).suffixes):
        table = read_text_table(source, "the signatures")[0]
        if column := next((column for column in table if normalize_column_name(column) in ("celltype", "view")), None):
            labels = table[column].astype(object).map(format_label).str.strip()
            groups = table.drop(columns="", errors="ignore").groupby(labels, sort=False)
            parts = {str(label): part for label, part in groups}
    sets = pd.concat([read_gene_sets(part).assign(cell_type=label) for label, part in parts.items()], ignore_index=True)
    name_parts = sets["source"].str.extract(_SIGNATURE_NAME_PATTERN)
    weights = pd.DataFrame(
        {
            "factor": name_parts["factor"].fillna(sets["source"]),
            "cell_type": sets["cell_type"].where(sets["cell_type"] != "", name_parts["cell_type"].fillna("")),
            "target": sets["target"],
            "weight": sets["weight"].mask(name_parts["direction"] == NEGATIVE, -sets["weight"].abs()),
        }
    )
    weights = weights.groupby(["factor", "cell_type", "target"], sort=False)["weight"].sum().reset_index()
    if not weights["weight"].any():
        raise InputError("Every weight of the signatures is zero. Give weights, or leave that column out.")
    return weights[weights["weight"] != 0].reset_index(drop=True)
