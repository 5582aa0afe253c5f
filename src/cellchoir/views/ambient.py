"""Ambient RNA: its level in each cell type, the genes that it could account for, and the factors that follow it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from cellchoir.identifiers.genes import get_gene_symbols
from cellchoir.stats.correlation import compute_correlation

# A source's contamination is at most its share of the atlas's RNA, within these bounds. The lower one allows for
# fragile cell types, which release more RNA than their captured cells hold.
_MAX_CONTAMINATION_RANGE = (0.01, 0.1)
# Ambient RNA and captured cells differ in composition, so a gene is ambient up to this multiple of the estimate.
_TOLERANCE = 3
_SPECIFIC_GENE_COUNT = 10
# A factor's leading genes are compared with its most negative ones, and in disproportion with equally abundant ones.
_LEADING_GENE_COUNT, _MIN_ASYMMETRY, _MAX_DISPROPORTION = 20, 1.5, 0.8
_MIN_ENRICHMENT_CORRELATION = 0.45
_MAX_LOADING_CV, _MAX_SPREAD = 0.6, 0.4


def estimate_contamination(sums: pd.DataFrame) -> pd.DataFrame:
    """Estimate the share of each cell type's counts (rows) that is RNA of each other type (columns).

    `sums` holds total counts, cell types x genes, with NaN for not measured. For a gene that only the source expresses,
    the ratio of rates, target over source, equals the contamination, and no gene has a lower ratio. The estimate is the
    median ratio of the ten genes whose upper confidence bound on it is lowest. Without such specific genes it is 0.
    """
    counts, totals = sums.to_numpy(), sums.sum(axis="columns").to_numpy()
    limits, rates = np.clip(totals / totals.sum(), *_MAX_CONTAMINATION_RANGE), counts / np.maximum(totals, 1)[:, None]
    upper_counts = np.nan_to_num(counts + 2 * np.sqrt(counts + 1) + 2, nan=np.inf)
    lower_rates = np.nan_to_num(counts - 2 * np.sqrt(counts)) / np.maximum(totals, 1)[:, None]
    contamination = np.zeros((len(sums), len(sums)))
    for source, limit in enumerate(limits):
        genes = np.flatnonzero(lower_rates[source] > 0)
        if not len(genes):
            continue
        bounds = upper_counts.take(genes, axis=1) / lower_rates[source, genes]
        count = min(_SPECIFIC_GENE_COUNT, len(genes))
        specific = genes[np.argpartition(bounds, count - 1, axis=1)[:, :count]]
        ratios = np.take_along_axis(rates, specific, axis=1) / rates[source, specific]
        # Erythrocytes have only two or three specific genes. Several just over the limit count too.
        has_evidence = (ratios <= limit).any(axis=1) | ((ratios <= 1.75 * limit).sum(axis=1) >= 5)
        contamination[has_evidence, source] = np.minimum(np.median(ratios[has_evidence], axis=1), limit)
    np.fill_diagonal(contamination, 0)
    return pd.DataFrame(contamination, sums.index, sums.index)


def find_ambient_genes(sums: pd.DataFrame, contamination: pd.Series) -> pd.Series:
    """Map each gene whose counts in one cell type could be ambient RNA to its main source.

    `contamination` is that type's row of `estimate_contamination`. The limit allows for Poisson noise.
    """
    totals, observed = np.maximum(np.nansum(sums.to_numpy(), axis=1), 1), sums.loc[contamination.name].to_numpy()
    scales = contamination.to_numpy() * np.nansum(observed) / totals
    expected = np.nan_to_num(sums.to_numpy()) * scales[:, None]
    largest = expected.max(axis=0)
    is_ambient = observed < _TOLERANCE * largest + 2 * np.sqrt(_TOLERANCE * largest)
    return pd.Series(sums.index[expected[:, is_ambient].argmax(axis=0)], sums.columns[is_ambient], dtype="str")


def find_ambient_factors(loadings: pd.DataFrame, preparation: Mapping[str, pd.DataFrame]) -> pd.Series:
    """For each factor, list its leading genes if they have the signature of ambient RNA, or else give "".

    Ambient RNA only adds counts, and has one composition in all cell types. A factor is flagged if its loadings
    follow each gene's abundance in the whole atlas over that in the view, or if the genes that it raises most are
    several times more abundant there. It is flagged too if it raises the same genes in all views, lowers none as much,
    and those genes keep their proportions across views. That needs no source in the atlas.
    """
    flags = pd.Series("", loadings.columns, dtype="str", name="ambient_genes")
    if "tmm_reference" not in preparation:
        return flags
    reference = preparation["tmm_reference"].mean(axis="columns")
    reference = reference[reference.index.isin(loadings.index.unique("view"), level="view")]
    view_codes, views = reference.index.get_level_values("view").factorize()
    gene_codes, genes = reference.index.get_level_values("gene").factorize()
    if len(views) < 2:
        return flags
    rates = np.zeros((len(genes), len(views)))
    rates[gene_codes, view_codes] = reference
    rates /= rates.sum(axis=0)
    rna_totals = preparation["profiles"]["library_size"].groupby("view").sum()[views].to_numpy()
    loadings = loadings[loadings.index.isin(views, level="view")]
    rows, columns = (
        names.get_indexer(loadings.index.get_level_values(level)) for names, level in ((genes, 1), (views, 0))
    )
    loadings, rows, columns = loadings[rows >= 0], rows[rows >= 0], columns[rows >= 0]
    enrichment = (rates @ rna_totals / rna_totals.sum())[rows] / np.maximum(rates[rows, columns], 1e-12)
    is_enriched = enrichment > _TOLERANCE
    shared = np.flatnonzero(np.bincount(rows, minlength=len(genes)) >= max(2, len(views) / 2))
    # A gene that a cell type does not express is at half of the detection limit there.
    log_rates = np.log(np.maximum(rates[shared], rates.min(axis=0, where=rates > 0, initial=1) / 2))
    is_control = ~np.isin(shared, rows[is_enriched])  # Markers would inflate the spread of the controls.
    by_view, count = np.full(rates.shape, np.nan), min(_LEADING_GENE_COUNT * len(views), len(rows) // 20 + 1)
    for factor, w in zip(loadings, loadings.to_numpy().T, strict=True):
        by_view[rows, columns] = w
        leading = _find_additive_genes(by_view[shared], log_rates, is_control)
        top, bottom = _select_extremes(w, count)
        r = compute_correlation(w, enrichment)
        is_proportional = abs(r) > _MIN_ENRICHMENT_CORRELATION
        top = top if (r > 0 if is_proportional else w[top].sum() >= -w[bottom].sum()) else bottom
        has_source = is_proportional or is_enriched[top].mean() > 0.5
        if len(found := pd.unique(rows[top]) if has_source else shared[leading]):
            flags[factor] = ", ".join(get_gene_symbols(preparation["genes"].loc[genes[found[:5]]]))
    return flags


def _select_extremes(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `count` highest and of the `count` lowest values, each most extreme first."""
    top, bottom = (np.argpartition(signed, count - 1)[:count] for signed in (-values, values))
    return top[np.argsort(-values[top])], bottom[np.argsort(values[bottom])]


def _find_additive_genes(loadings: np.ndarray, log_rates: np.ndarray, is_control: np.ndarray) -> np.ndarray:
    """Return the indices of the leading genes if one profile added to every view would move them so, or none.

    `loadings` and `log_rates` are (n_genes, n_views), and the former is NaN where a view lacks a gene.
    """
    if len(loadings) < 4 * _LEADING_GENE_COUNT:
        return np.zeros(0, dtype=int)
    ordered, last = np.sort(loadings, axis=1), np.isfinite(loadings).sum(axis=1) - 1
    medians = np.take_along_axis(ordered, np.column_stack([last // 2, (last + 1) // 2]), axis=1).mean(axis=1)
    bottom, top = sorted(_select_extremes(medians, _LEADING_GENE_COUNT), key=lambda genes: abs(medians[genes].sum()))
    is_one_sided = abs(medians[top].sum()) > _MIN_ASYMMETRY * abs(medians[bottom].sum())
    is_uniform = np.nanstd(loadings[top]) < _MAX_LOADING_CV * abs(np.nanmean(loadings[top]))
    return top if is_one_sided and is_uniform and _has_fixed_proportions(log_rates, top, is_control) else top[:0]


def _has_fixed_proportions(log_rates: np.ndarray, genes: np.ndarray, is_control: np.ndarray) -> bool:
    """Whether `genes` differ less between views than equally abundant controls. log_rates: (n_genes, n_views)."""
    levels, candidates = log_rates.mean(axis=1), np.setdiff1d(np.flatnonzero(is_control), genes)
    if not len(candidates):
        return False
    candidates = candidates[np.argsort(levels[candidates])]
    neighbours = levels[candidates].searchsorted(levels[genes])[:, None] + np.arange(-5, 5)
    controls = np.unique(candidates[neighbours.clip(0, len(candidates) - 1)])
    spreads = []
    for values in (log_rates[genes], log_rates[controls]):
        residuals = values - values.mean(axis=1, keepdims=True)
        spreads.append(np.sqrt(np.mean((residuals - np.median(residuals, axis=0)) ** 2)))
    return bool(spreads[0] < min(_MAX_DISPROPORTION * spreads[1], _MAX_SPREAD))
