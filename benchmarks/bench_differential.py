"""Differential expression, from counts to p-values, beside edgeR."""

from functools import partial

import numpy as np

from benchmarks.measure import print_ratio, time_call
from benchmarks.peer_edger import describe_agreement, is_edger_installed, run_edger_tests, simulate_counts
from cellchoir.stats.quasi_likelihood import fit_quasi_likelihood
from cellchoir.stats.tmm import compute_tmm_factors


def run_last_column_test(counts, design):
    sizes = counts.sum(axis=1) * compute_tmm_factors(counts)
    result = fit_quasi_likelihood(counts, design, library_sizes=sizes).test(np.eye(design.shape[1])[-1])
    return result.log2_fold_change, result.p_value


def run():
    if not is_edger_installed():
        return
    for n_genes, n_samples in [(12_000, 16), (5_000, 54)]:
        samples = np.arange(n_samples)
        condition = samples % 2
        for name, blocks in {"two groups": 0 * samples, "3 batches": samples % 3, "paired": samples // 2}.items():
            counts = simulate_counts(n_genes, condition, blocks=blocks)
            design = np.column_stack([np.ones(n_samples), np.eye(blocks.max() + 1)[blocks, 1:], condition])
            seconds, actual = time_call(partial(run_last_column_test, counts, design), repeats=3)
            peer_seconds, *expected = run_edger_tests(counts, [design])
            print_ratio(
                f"{name}, {n_genes:,} genes x {n_samples} samples",
                ours=seconds,
                peer=peer_seconds,
                peer_name="edgeR",
                target=10,
                detail=describe_agreement(actual, expected, max_fdr=0.05),
            )
