"""Selection of one cell type's expressed genes and highly variable genes."""

from functools import partial

import numpy as np

from cellchoir.stats.gene_filter import select_expressed_genes
from cellchoir.stats.library_sizes import GeneRates, compute_squared_cv
from cellchoir.stats.variable_genes import GeneMoments, compute_normalised_variance, estimate_biological_variance
from cellchoir.views.normalisation import Normalisation
from cellchoir.views.options import ViewOptions

# By default a gene needs 10 CPM in a quarter of the profiles, as a count within one of these ranges.
_MIN_CPM, _MIN_SHARE_OF_SAMPLES = 10, 0.25
_WEIGHTED_COUNT_RANGE, _UNWEIGHTED_COUNT_RANGE = (3, 100), (10, 100)
# Without weights the count is lowered only if few genes pass: (fewer genes than this, the lower count).
_SHALLOW_STEPS = ((300, 5.0), (100, 3.0))
_MIN_NORMALISED_VARIANCE = 1.5


def filter_genes(counts: np.ndarray, options: ViewOptions) -> tuple[np.ndarray, float]:
    """Mark the expressed genes of `counts` (samples x genes); also return the threshold at the median depth."""
    if options.min_count is not None:
        return select_expressed_genes(counts, min_count=options.min_count), options.min_count
    # filterByExpr requires ten samples, which in a small study removes every gene that only one group expresses.
    sample_count = max(2, _MIN_SHARE_OF_SAMPLES * len(counts))
    thresholds = counts.sum(axis=1) * (_MIN_CPM / 1e6)
    if options.is_count_aware:
        # Each profile has its own threshold: in a shallow one, a single count would pass any CPM cutoff.
        thresholds = np.clip(np.rint(thresholds), *_WEIGHTED_COUNT_RANGE).astype(counts.dtype)
        passing_count = (counts >= thresholds[:, None]).sum(axis=0, dtype=np.int32)
        return passing_count >= sample_count, float(np.median(thresholds))
    select_genes = partial(select_expressed_genes, counts, min_prop=1, group_size=sample_count)
    min_count = float(np.clip(np.rint(np.median(thresholds)), *_UNWEIGHTED_COUNT_RANGE))
    is_expressed = select_genes(min_count=min_count)
    for min_gene_count, lower_count in _SHALLOW_STEPS:
        if is_expressed.sum() < min(min_gene_count, counts.any(axis=0).sum() / 2):
            min_count, is_expressed = lower_count, select_genes(min_count=lower_count)
    return is_expressed, min_count


def score_variable_genes(
    counts: np.ndarray, library_sizes: np.ndarray, normalisation: Normalisation, options: ViewOptions
) -> np.ndarray:
    """Score each gene by the method `options.variable_genes`. A gene is variable if its score is positive."""
    if normalisation.dispersions is None:
        # The variance trends pass through the origin, so a count of zero must map to 0.
        log_cpm = normalisation.transform(counts, library_sizes) - np.log(normalisation.prior_cpm)
        moments = GeneMoments.from_values(log_cpm)
    else:
        # The moments of the same log values, by the delta method from the counts. The plain variance of the logs is
        # dominated by the shallowest profiles. One dispersion for all genes makes equally abundant genes comparable.
        rates, dispersion = normalisation.rates, np.median(normalisation.dispersions)
        squared_cv, _ = compute_squared_cv(counts, library_sizes, GeneRates(rates, np.full(len(rates), dispersion)))
        levels = rates * 1e6 / normalisation.prior_cpm
        variances = np.log1p(squared_cv * (levels / (1 + levels)) ** 2)
        expressing_counts = (counts > 0).sum(axis=0, dtype=np.int32)
        moments = GeneMoments(
            np.log1p(levels), np.where(variances > 1e-8, variances, 0), expressing_counts, len(counts)
        )
    if options.variable_genes == "scran":
        return estimate_biological_variance(moments)
    if options.variable_genes == "pagoda":
        return np.asarray(compute_normalised_variance(moments) - _MIN_NORMALISED_VARIANCE)
    return moments.variances
