"""Gene filters and corrections: spike-ins, artefacts, length bias, and outliers between platforms."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from cellchoir.exclusions import Exclusion, ExclusionCode
from cellchoir.identifiers.genes import match_gene_pattern
from cellchoir.stats.correlation import compute_correlation

type GeneRule = tuple[np.ndarray, str, ExclusionCode]  # The mask of excluded genes, the reason and its code.

# ERCC1 and its like are real genes. The three others collect reads of ribosomal RNA in mouse data.
_ARTEFACT = re.compile(r"(?i:ERCC[-_.]?\d{5})|Rn45s|Akap5|Lrrc17")
_TARGET_CORRELATION, _OUTLIER_SDS = 0.9, 3
_MIN_LENGTHS = 50


def is_artefact(genes: pd.DataFrame) -> np.ndarray:
    """Mark spike-ins and the paper's three artefacts, by id or by a column of names.

    Examples
    --------
    >>> is_artefact(pd.DataFrame(index=["ERCC-00002", "ERCC1", "Rn45s"])).tolist()
    [True, False, True]
    """
    return match_gene_pattern(genes, _ARTEFACT)


def filter_genes(genes: pd.Index, rules: Iterable[GeneRule]) -> tuple[np.ndarray, list[Exclusion]]:
    """Return the mask of the genes that no rule excludes, and the first reason for each of the others."""
    is_kept, dropped = np.ones(len(genes), dtype=bool), []
    for is_excluded, reason, code in rules:
        dropped += [Exclusion("gene", gene, "", reason, code) for gene in genes[is_kept & is_excluded].tolist()]
        is_kept &= ~is_excluded
    return is_kept, dropped


def fit_length_factors(bulk: np.ndarray, expected: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the power of each gene's length by which the bulk exceeds the reference's prediction.

    bulk, expected: (n_samples, n_genes). lengths: (n_genes,), NaN where unknown. The power is fitted: about 1 for read
    counts against UMIs, -1 for TPM against full-length reads, and 0 for the same protocol.
    """
    observed, predicted = (bulk / bulk.sum(axis=1, keepdims=True)).mean(axis=0), expected.mean(axis=0)
    is_used = (observed > 0) & (predicted > 0) & np.isfinite(lengths)
    if np.count_nonzero(is_used) < _MIN_LENGTHS:
        return np.ones(len(lengths))
    logs = np.nan_to_num(np.log(lengths) - np.log(lengths[is_used]).mean())
    slope = np.linalg.lstsq(logs[is_used, None], np.log(observed[is_used] / predicted[is_used]))[0]
    return np.asarray(np.exp(np.clip(slope, -1, 1) * logs))


def find_platform_outliers(profiles: np.ndarray, bulk: np.ndarray) -> np.ndarray:
    """Mark genes on which a bulk and its cell types disagree most, until the rest correlate above 0.9.

    profiles: (n_types, n_genes), the types in the bulk. bulk: (n_genes,). For a pure sample this is the paper's line
    through the origin. A mixture gets a free amount of each type, or the markers of large cells would be outliers.
    """
    from scipy.optimize import nnls

    kept = np.arange(len(bulk))
    while True:
        x, y = profiles[:, kept], bulk[kept]
        fitted = nnls(x.T, y)[0] @ x
        residuals = y - fitted
        is_outlier = np.abs(residuals - residuals.mean()) > _OUTLIER_SDS * residuals.std()
        if compute_correlation(fitted, y) > _TARGET_CORRELATION or not is_outlier.any():
            return ~np.isin(np.arange(len(bulk)), kept)
        kept = kept[~is_outlier]
