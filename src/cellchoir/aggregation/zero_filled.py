"""Genes that an outer join filled with zeros, told from genes that are truly not expressed.

A zero is unexplained if the gene has no count in any cell type of a sample that should have many. A join leaves such
zeros for a whole set of genes in exactly the same samples. A gene that is switched off does so alone or in a small set,
and its samples follow a biological column.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from cellchoir.aggregation.profiles import Profiles
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.columns import normalize_column_name
from cellchoir.identifiers.genes import match_gene_pattern
from cellchoir.io.single_cell.measured import MeasuredGenes

_SOURCE_COLUMN = re.compile(
    r".*(batch|site|study|dataset|cohort|source|file|chemistry|platform|technology|assay|cent(er|re)|panel).*|lab|run"
)
_SEX_GENE = re.compile(
    r"XIST|TSIX|RPS4Y[12]|DDX3Y|EIF1AY|EIF2S3Y|KDM5D|UTY|USP9Y|ZFY(-AS1)?|PRKY|TMSB4Y|NLGN4Y|TXLNGY|TTTY\w+|LINC00278"
    r"|PCDH11Y|TBL1Y|ENSG00000(229807|129824|067048|198692|012817|183878|114374|067646)",
    re.IGNORECASE,
)
_MIN_EXPECTED_COUNT = 20  # In a sample, for a zero to be unexplained.
_MIN_GROUP_COUNT = 8  # In all samples of a joined source, for its other zeros to count as filled too.
_MIN_RELATIVE_RATE = 0.25  # Of a gene's rate in a sample, over its usual rate.
_MIN_GENES, _MIN_GENES_AGAINST_BIOLOGY = 10, 100
_MIN_SINGLE_SAMPLE_GENES, _MIN_SINGLE_SAMPLE_SHARE = 5, 0.005
_MIN_ALIASES, _MIN_ALIAS_SHARE, _MAX_ALIAS_DISTANCE = 3, 0.7, 0.25
_MAX_CONDITIONS = 10
_BATCH_SAMPLES = 128


def mark_zero_filled_genes(
    profiles: Profiles, expected_rates: pd.DataFrame | None = None, *, source_column: str | None = None
) -> Profiles:
    """Mark zero-filled genes as not measured in their samples, and record them in `dropped`.

    Parameters
    ----------
    expected_rates
        Genes x cell types: a gene's usual share of a type's counts, or NaN if it is unknown or can be off. Each sample
        is then judged alone. By default the samples that have the gene give its rate.
    source_column
        A column of samples that is known to name the sources that were joined.
    """
    sample_indices = profiles.samples.index.get_indexer(profiles.obs["sample"])
    type_indices, cell_types = pd.factorize(profiles.obs["cell_type"], sort=True)
    depths = np.zeros((len(profiles.samples), len(cell_types)), dtype=np.float32)
    np.add.at(depths, (sample_indices, type_indices), profiles.library_sizes)
    is_detected = profiles.counts.find_nonzero_by_group(sample_indices, len(depths))
    is_zero = ~is_detected
    if not profiles.measured_genes.is_complete:
        is_zero &= profiles.measured_genes.merge_rows(sample_indices).to_dense()
    is_zero[:, match_gene_pattern(profiles.genes, _SEX_GENE)] = False
    if expected_rates is None:
        sums, columns = profiles.sum_by_type().to_numpy(), _classify_columns(profiles, source_column)
        is_filled = _find_filled_groups(is_zero, is_detected, depths, sums, columns)
    else:
        rates = expected_rates.reindex(index=profiles.genes.index, columns=cell_types).fillna(0).to_numpy(np.float32).T
        is_unknown = profiles.genes.index.isin(expected_rates.index[expected_rates.isna().all(axis="columns")])
        rows = zip(is_zero, depths, strict=True)
        is_filled = np.array([_find_filled_in_sample(*row, rates, is_unknown) for row in rows])
    if not is_filled.any():
        return profiles
    reason = (
        "has only zeros in samples that should have many counts, as after an outer join, so is not measured in them"
    )
    records = tabulate_exclusions("gene", profiles.genes.index[is_filled.any(axis=0)], reason, "not_measured")
    filled = MeasuredGenes.from_dense(~is_filled).select_rows(sample_indices)
    measured, dropped = profiles.measured_genes.intersect_masks(filled), concat_exclusions(profiles.dropped, records)
    return replace(profiles, measured_genes=measured, dropped=dropped)


def _multiply_mask(weights: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute `weights @ mask` without converting the whole mask to floats."""
    batches = (slice(start, start + _BATCH_SAMPLES) for start in range(0, len(mask), _BATCH_SAMPLES))
    return np.asarray(sum(weights[:, rows] @ mask[rows].astype(np.float32) for rows in batches))


def _find_filled_in_sample(
    is_zero: np.ndarray, depths: np.ndarray, rates: np.ndarray, is_unknown: np.ndarray
) -> np.ndarray:
    """Estimate the share of filled genes from the abundant ones, and mark each zero that is more likely filled."""
    expected = depths @ rates
    is_informative = _MIN_RELATIVE_RATE * expected >= _MIN_EXPECTED_COUNT
    filled_count = (is_zero & is_informative).sum()
    if filled_count < max(_MIN_SINGLE_SAMPLE_GENES, _MIN_SINGLE_SAMPLE_SHARE * is_informative.sum()):
        return np.zeros_like(is_zero)
    share = filled_count / is_informative.sum()
    return np.asarray(is_zero & ((share > (1 - share) * np.exp(-expected)) | is_unknown))


def _classify_columns(profiles: Profiles, source_column: str | None) -> list[tuple[np.ndarray, bool]]:
    """Return the codes of each column that groups the samples, and whether it names a source, not a condition."""
    columns = []
    for name, column in profiles.samples.items():
        codes, levels = pd.factorize(column, use_na_sentinel=False)
        is_source = name == source_column or _SOURCE_COLUMN.fullmatch(normalize_column_name(name)) is not None
        if name == source_column or len(levels) <= min(len(column) / 2, np.inf if is_source else _MAX_CONDITIONS):
            columns.append((codes, is_source))
    return columns


def _find_filled_groups(
    is_zero: np.ndarray,
    is_detected: np.ndarray,
    depths: np.ndarray,
    sums: np.ndarray,
    columns: list[tuple[np.ndarray, bool]],
) -> np.ndarray:
    """Return samples x genes, True where a gene is zero throughout a group of samples that lacks a set of genes.

    is_zero, is_detected: samples x genes. depths: samples x types. sums: types x genes.
    """
    rates = sums / np.maximum(_multiply_mask(depths.T, is_detected), 1)
    is_abundant = sums.sum(axis=0) >= _MIN_EXPECTED_COUNT * np.maximum(is_detected.sum(axis=0), 1)
    mean_expected = (_multiply_mask(depths.T, is_zero) * rates).sum(axis=0) / np.maximum(is_zero.sum(axis=0), 1)
    gene_sets = _group_by_pattern(is_zero, np.flatnonzero(is_abundant & (mean_expected >= _MIN_EXPECTED_COUNT)))
    is_filled = np.zeros(is_zero.shape, dtype=bool)
    for pattern, genes in gene_sets.items():
        samples = np.frombuffer(pattern, dtype=bool)
        kinds = {is_source for codes, is_source in columns if not np.isin(codes[~samples], codes[samples]).any()}
        if samples.sum() == 1:  # Natural outliers, such as immunoglobulin clones, are more common in one sample.
            threshold = max(3 * _MIN_GENES, 2 * _MIN_SINGLE_SAMPLE_SHARE * is_abundant.sum())
        else:
            threshold = _MIN_GENES if len(kinds) != 1 else 1 if True in kinds else _MIN_GENES_AGAINST_BIOLOGY
        partners = gene_sets.get((~samples).tobytes(), [])
        if len(genes) >= threshold or _are_aliases(rates[:, genes], rates[:, partners], depths.sum(axis=0)):
            relative_depths = depths[samples].sum(axis=0) / np.maximum(depths[~samples].sum(axis=0), 1)
            is_expected = relative_depths @ sums >= _MIN_GROUP_COUNT
            is_filled[np.ix_(samples, is_zero[samples].all(axis=0) & is_expected)] = True
    return is_filled


def _group_by_pattern(is_zero: np.ndarray, genes: np.ndarray) -> dict[bytes, list[int]]:
    groups: dict[bytes, list[int]] = {}
    for gene, pattern in zip(genes.tolist(), np.ascontiguousarray(is_zero[:, genes].T), strict=True):
        groups.setdefault(pattern.tobytes(), []).append(gene)
    return groups


def _are_aliases(rates: np.ndarray, partner_rates: np.ndarray, type_depths: np.ndarray) -> bool:
    """Whether most genes have a partner with the same rates, as when two sources name the same genes differently."""
    if min(rates.shape[1], partner_rates.shape[1]) < _MIN_ALIASES:
        return False
    logs, partner_logs = (
        np.log(values * type_depths[:, None] + _MIN_EXPECTED_COUNT) for values in (rates, partner_rates)
    )
    distances = np.sqrt([((partner_logs.T - gene) ** 2).mean(axis=1) for gene in logs.T])
    nearest = distances.min(axis=int(rates.shape[1] <= partner_rates.shape[1]))
    return bool(np.mean(nearest < _MAX_ALIAS_DISTANCE) >= _MIN_ALIAS_SHARE)
