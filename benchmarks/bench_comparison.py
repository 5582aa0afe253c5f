"""False positives and power of `compare_weights`, on simulated groups of eight samples and on real bulk."""

from dataclasses import replace

import numpy as np
import pandas as pd

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA

CONTENT = np.array([6.0, 1, 2, 3])
EVEN, FIRST, LAST = np.full(4, 0.25), np.array([0.55, 0.25, 0.1, 0.1]), np.array([0.1, 0.1, 0.25, 0.55])
# Each group's mean composition, how closely samples keep to it, and the simulation's options.
DESIGNS = {
    "one composition": ((EVEN, EVEN), 8, {}),
    "one composition, content varies 10%": ((EVEN, EVEN), 8, {"content_spread": 0.1}),
    "fivefold in composition": ((FIRST, LAST), 1e4, {}),
    "fivefold in composition, content varies 10%": ((FIRST, LAST), 50, {"content_spread": 0.1}),
    "fivefold in composition, fourfold markers, 500 UMIs": ((FIRST, LAST), 50, {"marker_fold": 4, "depth": 500}),
}
N_TISSUES, N_REPEATS, N_SAMPLES = 2, 25, 8
REAL_SETS, N_SPLITS = ("blood_newman", "retina_guo"), 42


def iterate_trials(means, concentration, options, seed, repeat_count=N_REPEATS):
    """Yield null and doubled pairs of folders. Each group has its own half of the cells as its reference."""
    rng, n = np.random.default_rng(seed), N_SAMPLES * repeat_count
    fractions = np.vstack([rng.dirichlet(concentration * mean, n) for mean in means])
    options = {"n_genes": 800, "n_cells": 80, "platform_spread": 0.5, "equal_depth": True, "seed": seed} | options
    baseline, doubled = (
        cc.simulate.simulate_mixtures(content=CONTENT * [1, fold, 1, 1], fractions=fractions, **options)
        for fold in (1, 2)
    )

    def select_rows(data, start):
        selection = slice(start, start + N_SAMPLES)
        return {"bulk": data.bulk[selection], "fractions": data.cell_fractions[selection]}

    a, b = (
        cc.cell_weights(
            baseline.reference[half::2].copy(), *select_rows(baseline, n * half).values(), cell_type="cell_type"
        )
        for half in (0, 1)
    )
    for start in range(0, n, N_SAMPLES):  # New samples reuse the folders' references, which saves growing forests.
        first = replace(a, **select_rows(baseline, start))
        yield *({"a": first, "b": replace(b, **select_rows(data, n + start))} for data in (baseline, doubled)), "type2"


def iterate_splits(directory):
    """Deal real samples into two groups. Halving a type's known fraction in one doubles its RNA per cell."""
    files = (directory / name for name in ("reference.h5ad", "bulk.tsv.gz", "truth.tsv"))
    weights, rng = cc.cell_weights(*files, cell_type="cell_type"), np.random.default_rng(0)
    for cell_type in np.resize(weights.fractions.columns, N_SPLITS):
        halves = np.split(rng.permutation(weights.bulk.index)[: 2 * N_SAMPLES], 2)
        a, b = (
            replace(weights, bulk=weights.bulk.loc[subset], fractions=weights.fractions.loc[subset])
            for subset in halves
        )
        halved = b.fractions.assign(**{cell_type: b.fractions[cell_type] / 2})
        yield {"a": a, "b": b}, {"a": a, "b": replace(b, fractions=halved)}, cell_type


def compare_groups(results, **options):
    groups = pd.concat(pd.DataFrame({"group": name}, index=subset.bulk.index) for name, subset in results.items())
    return cc.compare_weights(results, groups, **options)


def print_summary(name, cases):
    records = []
    for null, doubled, cell_type in cases:
        result, tests = compare_groups(null), compare_groups(doubled, classify=False).tests
        planted = tests[tests[["numerator", "denominator"]].eq(cell_type).any(axis="columns")]
        found = [(planted["p_adjusted"] < level).mean() for level in (0.05, 0.001)]
        false = (result.tests["p_value"] < 0.05).mean(), result.classifier["accuracy"].item()
        records.append([*false, *found, 2 ** planted["effect"].abs().mean()])
    line = "null p < 0.05 {:.1%}, null accuracy {:.0%}; doubling found {:.0%} at 0.05, {:.0%} at 0.001, as {:.2f}-fold"
    print(f"{name}: {line.format(*np.mean(records, axis=0))}", flush=True)


def measure_null_over_tissues():
    """Repeats on one tissue share its errors, so the hardest design's false positives are also counted on ten."""
    name, design = list(DESIGNS.items())[-1]
    trials = (trial for seed in range(10) for trial in iterate_trials(*design, seed, repeat_count=4))
    p_values = pd.concat(compare_groups(null, classify=False).tests["p_value"] for null, _, _ in trials)
    print(f"{name}, ten tissues: null p < 0.05 {(p_values < 0.05).mean():.1%}", flush=True)


def run():
    measure_null_over_tissues()
    for name, design in DESIGNS.items():
        print_summary(name, (case for seed in range(N_TISSUES) for case in iterate_trials(*design, seed)))
    for name in REAL_SETS:
        if (directory := PUBLIC_DATA / "deconv" / name).exists():
            print_summary(name, iterate_splits(directory))
