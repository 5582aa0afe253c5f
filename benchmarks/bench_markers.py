"""Marker tests, each cell type against the rest, beside edgeR."""

from functools import partial

import numpy as np

from benchmarks.measure import print_ratio, time_call
from benchmarks.peer_edger import describe_agreement, is_edger_installed, run_edger_tests, simulate_counts
from cellchoir.stats.markers import run_marker_tests


def run():
    if not is_edger_installed():
        return
    for n_genes, n_samples, n_types in [(12_000, 27, 5), (5_000, 11, 8)]:
        groups = np.tile(np.arange(n_types), n_samples)
        counts = simulate_counts(n_genes, groups)
        seconds, actual = time_call(partial(run_marker_tests, counts, groups), repeats=3)
        designs = [np.column_stack([np.ones(len(groups)), groups == group]) for group in range(n_types)]
        peer_seconds, *expected = run_edger_tests(counts, designs)
        print_ratio(
            f"markers, {n_genes:,} genes x {len(groups)} profiles of {n_types} types",
            ours=seconds,
            peer=peer_seconds,
            peer_name="edgeR",
            target=10,
            detail=describe_agreement(actual, expected, max_fdr=0.01, min_fold_change=1),
        )
