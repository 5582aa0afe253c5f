"""V-scRNAseq: time to convergence and accuracy, always on samples that did not calibrate the weights."""

import numpy as np
import pandas as pd

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA, format_verdict, time_call

SIMULATIONS = {
    "4 types": {},
    "4 types, platform effects": {"platform_spread": 0.6},
    "4 types, 4-fold markers, 500 UMIs": {"marker_fold": 4, "depth": 500},
}
REAL_SETS = ("blood_newman", "pbmc_finotello_6types", "cellbench_90cell", "retina_guo", "pancreas_baron_sim")
MAX_SAMPLES = 24


def score_held_out(reference, bulk, truth, is_calibration):
    """Calibrate on some samples, and return a row per other sample and type, the diagnostics and seconds a sample."""
    weights = cc.cell_weights(reference, bulk[is_calibration], truth[is_calibration], cell_type="cell_type")
    others = bulk[~is_calibration]
    seconds, result = time_call(
        lambda: cc.deconvolve(reference, others, cell_type="cell_type", method="vscrnaseq", weights=weights)
    )
    truth = truth[weights.weights.index]
    table = result.intervals.set_index(["sample", "cell_type"])
    table["estimate"], table["truth"] = result.cell_fractions.stack(), truth.div(truth.sum(axis=1), axis=0).stack()
    table["trivial"] = weights.fractions.mean()[table.index.get_level_values("cell_type")].to_numpy()
    return table, result.diagnostics, seconds / len(others)


def print_summary(name, runs):
    tables, diagnostics, seconds = zip(*runs, strict=True)
    table, diagnostics = pd.concat(tables), pd.concat(diagnostics)
    rmse, trivial = (np.sqrt(((table[column] - table["truth"]) ** 2).mean()) for column in ("estimate", "trivial"))
    met = max(seconds) <= 5 and diagnostics["r_hat"].max() < 1.1
    print(
        f"{name}: RMSE {rmse:.3f} (baseline {trivial:.3f}), intervals cover "
        f"{table['truth'].between(table['lower'], table['upper']).mean():.0%}; {max(seconds):.2f} s a sample, R-hat "
        f"up to {diagnostics['r_hat'].max():.3f}, ESS from {diagnostics['ess'].min():.0f} (target 5 s: "
        f"{format_verdict(met)})",
        flush=True,
    )
    return table


def run():
    dominant = np.where(np.eye(4), 0.95, 0.05 / 3)
    fractions = np.vstack([np.full((2, 4), 0.25), np.random.default_rng(0).dirichlet(np.ones(4), 8), dominant])
    for name, options in SIMULATIONS.items():
        data = cc.simulate.simulate_mixtures(fractions=fractions, equal_depth=True, **options)
        table = print_summary(
            name, [score_held_out(data.reference, data.bulk, data.cell_fractions, np.arange(len(fractions)) < 2)]
        )
        found = table.loc[table["truth"] > 0.94, "estimate"]
        print(
            f"  each type planted at 95%: {found.round(3).tolist()} "
            f"({format_verdict((found - 0.95).abs().max() < 0.03)})"
        )
    for name in REAL_SETS if PUBLIC_DATA.is_dir() else ():
        directory = PUBLIC_DATA / "deconv" / name
        bulk = pd.read_csv(directory / "bulk.tsv.gz", sep="\t", index_col=0).T
        bulk = bulk[:: -(-len(bulk) // MAX_SAMPLES)]
        truth = pd.read_csv(directory / "truth.tsv", sep="\t", index_col=0).loc[bulk.index]
        halves = truth.groupby(list(truth), sort=False).ngroup().to_numpy() % 2  # Replicates stay together.
        print_summary(
            name, [score_held_out(directory / "reference.h5ad", bulk, truth, halves == half) for half in (0, 1)]
        )
