"""Marker genes: each group of pseudobulk profiles against all the others."""

import numpy as np

from cellchoir.stats.count_summaries import CountHistogram, WeightedCounts
from cellchoir.stats.negative_binomial import build_one_way_model
from cellchoir.stats.quasi_likelihood import fit_summaries
from cellchoir.stats.threads import map_in_threads
from cellchoir.stats.tmm import compute_tmm_factors

_TREND_GENE_COUNT = 300


def run_marker_tests(
    counts: np.ndarray, groups: np.ndarray, *, min_fold_change: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Test each group against the rest, pooled, by a quasi-likelihood F-test on TMM-normalised counts.

    Each group has a two-group model of its own, with its own dispersion trend. The counts are summarised once for all
    of them, so a further group costs the same however many profiles there are.

    Parameters
    ----------
    counts
        Raw counts, (n_profiles, n_genes). Profiles without any count are ignored.
    groups
        Each profile's group, (n_profiles,), as codes from 0 to n_groups - 1.
    min_fold_change
        A gene whose mean rate in a group is under this multiple of the rest's is not tested there, and has p = 1.
        About 300 such genes are fitted all the same, so that the trends cover every abundance.

    Returns
    -------
    log2_fold_change, p_value
        Both (n_groups, n_genes); a positive change is higher in the group. Where there is nothing to compare (a group
        with no profile, a single group, or under three profiles in all), the change is 0 and p is 1.
    """
    shape = int(groups.max(initial=-1)) + 1, counts.shape[1]
    log2_fold_change, p_value = np.zeros(shape), np.ones(shape)
    totals = counts.sum(axis=1, dtype=np.float64)
    if not totals.all():
        counts, groups, totals = counts[totals > 0], groups[totals > 0], totals[totals > 0]
    present = np.unique(groups)
    if len(present) < 2 or len(counts) < 3:
        return log2_fold_change, p_value

    library_sizes = totals * compute_tmm_factors(counts)
    histogram = CountHistogram.from_samples(counts)
    parts = {
        group: WeightedCounts.from_samples(counts[groups == group], library_sizes[groups == group]).compress_rows()
        for group in present
    }

    rate_sums = (groups == np.arange(shape[0])[:, None]) / library_sizes @ counts
    total_rates, sizes = rate_sums.sum(axis=0), np.bincount(groups)
    is_trend_gene = np.zeros(shape[1], dtype=bool)
    is_trend_gene[np.argsort(total_rates, kind="stable")[:: max(shape[1] // _TREND_GENE_COUNT, 1)]] = True

    def test_group(group: int) -> None:
        rest_rates = (total_rates - rate_sums[group]) / (len(groups) - sizes[group])
        genes = np.flatnonzero(is_trend_gene | (rate_sums[group] / sizes[group] >= min_fold_change * rest_rates))
        rest = WeightedCounts.stack([part.select_genes(genes) for other, part in parts.items() if other != group])
        model = build_one_way_model([parts[group].select_genes(genes), rest])
        summary = (
            histogram if len(genes) == shape[1] else CountHistogram(histogram.levels, histogram.frequencies[genes])
        )
        result = fit_summaries(model, model.design.matrix, summary).test(np.array([1.0, -1.0]))
        log2_fold_change[group, genes], p_value[group, genes] = result.log2_fold_change, result.p_value

    map_in_threads(test_group, parts)
    return log2_fold_change, p_value
