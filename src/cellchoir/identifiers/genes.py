"""Matching of genes between two inputs."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion, concat_exclusions
from cellchoir.identifiers.columns import GENE_ID_COLUMN, normalize_column_name
from cellchoir.identifiers.gene_names import (
    GeneNames,
    Names,
    collect_gene_names,
    count_common_symbols,
    find_symbols,
    strip_version,
)
from cellchoir.identifiers.maps import NO_MAPS, NameMaps
from cellchoir.identifiers.r_names import match_r_names
from cellchoir.identifiers.text import build_unambiguous_lookup, format_labels

logger = logging.getLogger(__name__)

_UNMISTAKABLE_GENE = re.compile(
    r"ENS[A-Z]*[GT]\d{6,}.*|ACTB|GAPDH|B2M|A1BG|A2M|TP53|CD3E|PTPRC|RP[LS]\d+", re.IGNORECASE
)
_MAY_DIFFER_IN_R = re.compile(r"\W|^X?\d")
_BY_ID, _BY_CASE = "by id", "ignoring case"
_MAX_CASE_FRACTION = 0.1  # Up to this, matches by case are spelling variants such as C1ORF112, not another species.


@dataclass(frozen=True)
class GeneMatch:
    """The correspondence between query genes and reference genes.

    Attributes
    ----------
    pairs
        From query id to reference id, in reference order. Several query genes may map to one reference gene.
    n_reference, n_query, n_shared
        The numbers of distinct genes on each side, and of matched reference genes.
    summary
        The overlap and the methods that found it, followed by the `warnings`.
    warnings
        A sentence if symbols were paired by letter case, as between mouse and human.
    dropped
        The unmatched genes of both sides.
    """

    pairs: pd.Series
    n_reference: int
    n_query: int
    n_shared: int
    summary: str
    warnings: list[str]
    dropped: list[Exclusion]

    def translate(self, values: pd.DataFrame, *, summed: bool = True) -> pd.DataFrame:
        """Convert query columns to reference columns, in reference order. Merged genes are summed, or averaged."""
        indices = self.pairs.index.get_indexer(pd.Index(format_labels(values.columns), dtype="str"))
        order = np.argsort(indices, kind="stable")[np.count_nonzero(indices < 0) :]
        columns = pd.Index(self.pairs.array[indices[order]], name=values.columns.name)
        return merge_duplicate_columns(values.iloc[:, order].set_axis(columns, axis="columns"), summed=summed)

    def tabulate_warnings(self) -> pd.DataFrame:
        """Return the `warnings` as records for a result's `dropped`, where `describe_case_pairing` finds them."""
        return concat_exclusions(
            [Exclusion("gene match", "symbols", "", text, "paired_by_case") for text in self.warnings]
        )

    def get_indices(self, query_ids: pd.Index, reference_ids: pd.Index) -> np.ndarray:
        """Return the index in `reference_ids` of each of `query_ids`, or -1 if it has no match there."""
        return np.asarray(reference_ids.get_indexer(pd.Index(format_labels(query_ids), dtype="str").map(self.pairs)))


def match_genes(
    reference: pd.DataFrame | pd.Index,
    query: pd.DataFrame | pd.Index,
    *,
    maps: NameMaps = NO_MAPS,
    names: tuple[str, str],
    min_shared: int | None = None,
    log_warnings: bool = True,
) -> GeneMatch:
    """Match genes by the gene map, then by id, then through annotation columns, then ignoring case.

    Parameters
    ----------
    reference, query
        Gene ids, or a table indexed by them whose columns (`symbol`, `gene_ids`, ...) hold further names.
    maps
        Its gene map applies in either direction.
    names
        The names of the reference and the query in messages.
    min_shared
        Fewer shared genes raise `InputError`. By default 50 or 5% of the shorter list, whichever is more, and at
        most half of that list.
    log_warnings
        Whether to log the match's `warnings`, besides returning them.

    Examples
    --------
    >>> bulk = pd.DataFrame({"symbol": ["Cd3e", "Lyz2"]}, index=["12501", "17105"])
    >>> match_genes(pd.Index(["CD3E", "MS4A1"]), bulk, names=("the atlas", "the bulk")).pairs.to_dict()
    {'12501': 'CD3E'}
    """
    reference_names, query_names = collect_gene_names(reference), collect_gene_names(query)
    reference_ids, query_ids = reference_names.ids, query_names.ids
    matched: dict[str, str] = {}
    shared: set[str] = set()
    method_counts: Counter[str] = Counter()
    for method, matches in _iterate_matches(reference_names, query_names, maps.gene_pairs or (), shared):
        # A less reliable method must not add a second query gene to a reference gene that is already matched.
        taken = () if method == _BY_ID else shared
        new = {gene: target for gene, target in matches.items() if gene not in matched and target not in taken}
        matched |= new
        shared.update(new.values())
        method_counts[method] += len(new)
        if len(matched) == len(query_ids) or (method == _BY_ID and len(shared) == len(reference_ids)):
            break

    min_length = min(len(reference_ids), len(query_ids))
    if min_shared is None:
        min_shared = max(1, min(min_length // 2, max(50, min_length // 20)))
    reference_only = [gene for gene in reference_ids if gene not in shared]
    query_only = [gene for gene in query_ids if gene not in matched]
    if len(shared) < min_shared:
        raise InputError(
            f"Only {len(shared):,} genes are shared by {names[0]} "
            f"({format_name_list(reference_only or reference_ids)}) and {names[1]} "
            f"({format_name_list(query_only or query_ids)}); at least {min_shared:,} are needed. Check that the "
            "species is the same, or give a table that pairs the two kinds of identifier as gene_map (--gene-map)."
        )
    methods = ", ".join(f"{count:,} {method}" for method, count in method_counts.items() if count) or "none"
    overlap = (
        f"Genes shared by {names[0]} ({len(reference_ids):,}) and {names[1]} ({len(query_ids):,}): {len(shared):,} "
        f"(names matched: {methods})."
    )
    warnings = [
        f"{method_counts[_BY_CASE]:,} gene symbols of {names[0]} and {names[1]} were paired by letter case only, as "
        "between mouse and human. That is not orthology: give a table of orthologs as gene_map (--gene-map)."
    ] * (method_counts[_BY_CASE] > _MAX_CASE_FRACTION * len(matched))
    if warnings and log_warnings:
        logger.warning(warnings[0])
    sides = (reference_only, f"has no match in {names[1]}"), (query_only, f"has no match in {names[0]}")
    dropped = [Exclusion("gene", gene, "", reason, "unmatched") for genes, reason in sides for gene in genes]
    pairs = pd.Series(list(matched.values()), pd.Index(list(matched), dtype="str"), dtype="str")
    pairs = pairs.iloc[np.argsort(pd.Index(reference_ids, dtype="str").get_indexer(pd.Index(pairs)), kind="stable")]
    summary = " ".join([overlap, *warnings])
    return GeneMatch(pairs, len(reference_ids), len(query_ids), len(shared), summary, warnings, dropped)


def describe_case_pairing(dropped: pd.DataFrame) -> list[str]:
    """Return the sentences that `GeneMatch.tabulate_warnings` recorded in `dropped`, for a summary."""
    return list(dropped.loc[dropped["code"] == "paired_by_case", "reason"].unique())


def get_gene_symbols(genes: pd.DataFrame) -> pd.Index:
    """Return each gene's symbol from whichever annotation column holds symbols, or its id if it has none."""
    ids = format_labels(genes.index)
    return pd.Index([symbol or gene for symbol, gene in zip(find_symbols(genes) or ids, ids, strict=True)], dtype="str")


def merge_gene_annotations(reference: pd.DataFrame, query: pd.DataFrame, match: GeneMatch) -> pd.DataFrame:
    """Return `reference` with a `symbol` column from the matched `query` genes, if only they have symbols."""
    query_symbols = pd.Series(get_gene_symbols(query), format_labels(query.index))
    symbols = query_symbols.groupby(match.pairs).first().reindex(format_labels(reference.index))
    own_count = count_common_symbols(get_gene_symbols(reference).where(symbols.notna().to_numpy(), "").tolist())
    if count_common_symbols(format_labels(symbols)) <= 2 * own_count:
        return reference
    return reference.assign(symbol=symbols.array)


def is_gene_axis(labels: Collection[str], other_labels: Collection[str], known_genes: Collection[str]) -> bool | None:
    """Return whether `labels` rather than `other_labels` are the genes, or None if the names do not show it."""
    known, *axes = (list(map(str.casefold, format_labels(names))) for names in (known_genes, labels, other_labels))
    expected = set(known)
    matches = ([label for label in axis if label in expected or _UNMISTAKABLE_GENE.fullmatch(label)] for axis in axes)
    # An integer may be an Entrez id or a sample name, so it has little weight.
    score, other_score = (len(genes) - 0.99 * sum(map(str.isdecimal, genes)) for genes in matches)
    return None if abs(score - other_score) < 1 else score > other_score


def merge_duplicate_columns(values: pd.DataFrame, *, summed: bool) -> pd.DataFrame:
    """Sum or average the columns that share a name. A value that is missing in all of them stays missing."""
    if values.columns.is_unique:
        return values
    groups = values.T.groupby(level=0, sort=False)
    return (groups.sum(min_count=1) if summed else groups.mean()).T


def match_gene_pattern(genes: pd.DataFrame, pattern: re.Pattern[str]) -> np.ndarray:
    """Return a mask of the genes for which `pattern` matches the whole id, or a whole name in an annotation column."""
    columns = [column for name, column in genes.items() if GENE_ID_COLUMN.fullmatch(normalize_column_name(name))]
    columns += [genes.index, *filter(None, [find_symbols(genes)])]
    # Several times faster than pandas' `str.fullmatch`.
    masks = [np.fromiter(map(pattern.fullmatch, format_labels(names)), bool) for names in columns]
    return np.asarray(np.any(masks, axis=0))


def _iterate_matches(
    reference_names: GeneNames, query_names: GeneNames, gene_pairs: Sequence[tuple[str, str]], shared: set[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each method, most reliable first, with its matches from query id to reference id.

    The caller updates `shared`, the reference genes matched so far.
    """
    reference, query = reference_names.declared, query_names.declared
    all_reference, all_query = reference | reference_names.inferred, query | query_names.inferred
    lookups = {key: _invert_names(names) for key, names in all_reference.items()}
    if gene_pairs:
        targets = {name.casefold(): gene for lookup in reversed(lookups.values()) for name, gene in lookup.items()}
        query_keys = [(gene, name.casefold()) for names in reversed(all_query.values()) for gene, name in names.items()]
        forward = [(strip_version(old).casefold(), strip_version(new).casefold()) for old, new in gene_pairs]
        directions = []
        for direction in (forward, [pair[::-1] for pair in forward]):
            lookup = build_unambiguous_lookup((old, targets[new]) for old, new in direction if new in targets)
            directions.append({gene: lookup[key] for gene, key in query_keys if key in lookup})
        yield "through the gene map", max(directions, key=len)
    if "" in reference and "" in query:
        # An exact match takes precedence, which distinguishes ids that differ only in version.
        ids, lookup = reference[""], lookups[""]
        pairs = ((gene, gene if gene in ids else lookup.get(name)) for gene, name in query[""].items())
        yield _BY_ID, {gene: target for gene, target in pairs if target is not None}
    declared = list(product(reference, query))
    undeclared = [keys for keys in product(all_reference, all_query) if keys not in declared]

    def match_exactly(keys: tuple[str, str]) -> tuple[str, dict[str, str]]:
        lookup, method = lookups[keys[0]], "through " + " and ".join(dict.fromkeys(filter(None, keys)))
        return method, {gene: lookup[name] for gene, name in all_query[keys[1]].items() if name in lookup}

    def match_by_case(keys: tuple[str, str]) -> tuple[str, dict[str, str]]:
        return _BY_CASE, _match_ignoring_case(all_reference[keys[0]], all_query[keys[1]])

    def count_genes(result: tuple[str, dict[str, str]]) -> int:
        return len(set(result[1].values()))

    yield from map(match_exactly, filter(any, declared))
    # An undeclared column could hold aliases or neighbouring genes, so it is used only as the main source of matches.
    by_case = list(map(match_by_case, declared))
    if undeclared and 2 * len(shared) < min(len(reference_names.ids), len(query_names.ids)):
        keys = max(undeclared, key=lambda keys: count_genes(match_by_case(keys)))
        if count_genes(matches := match_by_case(keys)) > 2 * max(len(shared), *map(count_genes, by_case)):
            yield match_exactly(keys)
            yield matches
    yield from by_case
    unmatched = {key: {g: n for g, n in names.items() if g not in shared} for key, names in reference.items()}
    for reference_key, query_key in declared:
        # In a header, R turns HLA-A into HLA.A and the Entrez id 7157 into X7157.
        lookup, names = _invert_names(unmatched[reference_key]), query[query_key]
        if candidates := list(filter(_MAY_DIFFER_IN_R.search, lookup)):
            originals = match_r_names(candidates, list(filter(_MAY_DIFFER_IN_R.search, names.values())))
            yield "through R's make.names", {gene: lookup[originals[n]] for gene, n in names.items() if n in originals}


def _invert_names(names: Names) -> dict[str, str]:
    return build_unambiguous_lookup(zip(names.values(), names, strict=True))


def _match_ignoring_case(reference: Names, query: Names) -> dict[str, str]:
    reference_keys, query_keys = (list(map(str.casefold, names.values())) for names in (reference, query))
    lookup = build_unambiguous_lookup(zip(reference_keys, reference, strict=True))
    usable = lookup.keys() & build_unambiguous_lookup(zip(query_keys, query.values(), strict=True))
    return {gene: lookup[key] for gene, key in zip(query, query_keys, strict=True) if key in usable}
