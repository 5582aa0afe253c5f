"""Detection of numeric columns that describe the genes: by name, or else by their values."""

import logging
import re

import numpy as np
import pandas as pd

from cellchoir.errors import format_name_list
from cellchoir.identifiers.columns import GENE_ID_COLUMN, normalize_column_name
from cellchoir.io.tables.samples import LENGTH_COLUMN

logger = logging.getLogger(__name__)

_ANNOTATION_NAME = re.compile(
    rf"{LENGTH_COLUMN.pattern}|{GENE_ID_COLUMN.pattern}|eff(ective)?length|chr|chrom(osome)?(name)?|seqnames?|strand"
    r"|(gene|tx)?(start|end|stop)(position|bp)?|(percent(age)?)?(gene)?gc(content|percent)?|description|taxid"
    r"|(row|grand)?(total|sum|mean|average)s?|basemean|log2?(fc|foldchange)|lfcse|pval(ue)?|padj|fdr"
    r"|(gene|tx|transcript|exon(ic)?|cds|mean|median|merged|union)+(len(gth)?|size)(bp|kb)?|(n|num)(exons|transcripts)"
    r"|stat|aveexpr|adjpval(ue)?|qval(ue)?|detectionp(val(ue)?)?\d*"
)
_ANNOTATION_HINT = re.compile(
    r"len|size|width|bp$|kb$|gc|exon|transcript|isoform|tss|pos|coord|mapp|score|rank|index|id$|version"
)
_MIN_GENES, _SAMPLED_GENES = 100, 500
# Samples correlate across genes. These thresholds apply to Spearman correlations with the median sample.
_MIN_MEDIAN_CORRELATION, _MIN_RELATIVE_CORRELATION = 0.7, 0.5


def is_annotation_name(name: str) -> bool:
    """Return whether a column of this name describes the genes even if it is numeric."""
    return _ANNOTATION_NAME.fullmatch(normalize_column_name(name)) is not None


def detect_annotation_columns(numbers: pd.DataFrame, is_among_annotations: np.ndarray, name: str) -> np.ndarray:
    """Return a mask of the uncorrelated columns of genes x samples that are positioned or named like annotation.

    Any other uncorrelated column may be a degraded sample, so it is kept with a warning.
    """
    is_outlier = np.zeros(numbers.shape[1], dtype=bool)
    rows = numbers.iloc[:: max(1, len(numbers) // _SAMPLED_GENES)].dropna()
    if len(rows) < _MIN_GENES or numbers.shape[1] < 3:
        return is_outlier
    ranks = rows.rank().to_numpy().T
    is_candidate = is_among_annotations | [
        bool(_ANNOTATION_HINT.search(normalize_column_name(column))) for column in numbers.columns
    ]
    is_variable = np.ptp(ranks, axis=1) > 0  # An empty sample is still a sample.
    is_sample = is_variable & ~is_candidate if np.count_nonzero(is_variable & ~is_candidate) > 1 else is_variable
    if not is_sample.any():
        return is_outlier
    ranks = ranks - ranks.mean(axis=1, keepdims=True)
    median_ranks = np.median(ranks[is_sample], axis=0)
    correlations = ranks @ median_ranks / np.maximum(np.linalg.norm(ranks, axis=1) * np.linalg.norm(median_ranks), 1)
    if (median := np.median(correlations[is_sample])) > _MIN_MEDIAN_CORRELATION:
        is_outlier = (correlations < _MIN_RELATIVE_CORRELATION * median) & is_variable
    if len(outliers := numbers.columns[is_outlier & ~is_candidate]):
        logger.warning("%s: %s is read as a sample, but is unlike the others", name, format_name_list(outliers))
    return np.asarray(is_outlier & is_candidate)
