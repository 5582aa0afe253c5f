"""The weights: the repeated fits against a loop of OSQP solves, planted truth, and heart and blood."""

import numpy as np
import osqp
import pandas as pd
from anndata import read_h5ad
from scipy import sparse

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA, format_verdict, print_ratio, time_call
from cellchoir.weights import cell_fits

SEEDS = range(5)
BLOOD_SETS = ("blood_newman", "pbmc_finotello_6types", "pbmc_sdy67", "immune_mix_nadel_array")
SIMULATIONS = {
    "20:80": {"content": [6, 1], "fractions": [[0.2, 0.8]] * 2},
    "80:20": {"content": [6, 1], "fractions": [[0.8, 0.2]] * 2},
    "80:20, 4-fold markers, 500 UMIs": {
        "content": [6, 1],
        "fractions": [[0.8, 0.2]] * 2,
        "marker_fold": 4,
        "depth": 500,
    },
    "4 types, platform effects": {"n_samples": 4, "platform_spread": 0.5},
    "12 types, 1,000 UMIs": {"content": list(np.geomspace(1, 6, 12)), "n_samples": 4, "n_cells": 60, "depth": 1000},
}


def solve_with_osqp(cpm, bulk, draws, n, **settings):
    """One quadratic program per draw, on values scaled to about 1, where OSQP does best."""
    cpm, bulk = cpm / np.linalg.norm(bulk), bulk / np.linalg.norm(bulk)
    size, found = draws.cells.shape[1], []
    bounds = sparse.identity(size, format="csc"), np.zeros(size), np.full(size, np.inf)
    for cells in draws.cells[:n]:
        solver, x = osqp.OSQP(), cpm[cells]
        solver.setup(sparse.csc_matrix(np.triu(x @ x.T)), -x @ bulk[0], *bounds, verbose=False, **settings)
        found.append(solver.solve(raise_error=False).x)
    return np.array(found)


def time_fits(name, reference, bulk, fractions):
    result = cc.cell_weights(reference, bulk, fractions, cell_type="cell_type")
    genes, counts = result.signature.index[result.signature["used"]], reference[result.cell_weights.index].to_df()
    cpm = 1e6 * counts[genes].to_numpy(dtype=float) / counts.sum(axis="columns").to_numpy()[:, None]
    y = (1e6 * result.bulk[genes].div(result.bulk.sum(axis="columns"), axis="index")).to_numpy()
    types, known = result.weights.index.get_indexer(result.cell_weights["cell_type"]), result.fractions.to_numpy()
    draws = cell_fits.draw_cells(types, known, cell_fits.count_required_rounds(types, known), np.random.default_rng(0))
    ours, found = time_call(lambda: cell_fits.fit_draws(cpm, y, draws), repeats=3)
    n = 200
    peer, peer_weights = time_call(
        lambda: solve_with_osqp(cpm, y, draws, n, eps_abs=1e-6, eps_rel=1e-6, polishing=True), repeats=3
    )
    difference = np.abs(peer_weights - found[:n]).max() / found[:n].max()
    errors, peer_errors = (
        np.linalg.norm(np.einsum("nc,ncg->ng", np.maximum(w, 0), cpm[draws.cells[:n]]) - y, axis=1)
        for w in (found[:n], peer_weights)
    )
    print_ratio(
        f"{name}, {len(found):,} fits on {len(genes)} genes",
        ours=ours,
        peer=peer * len(found) / n,
        peer_name=f"OSQP (scaled up from {n} fits)",
        target=20,
        detail=f"weights differ by up to {difference:.1g} of the largest; "
        f"our error over OSQP's is at most {(errors / peer_errors).max():.9f}",
    )


def score_simulations():
    print("Largest fold error of a ratio of weights: median and worst over seeds; coverage of the 90% intervals")
    for name, options in SIMULATIONS.items():
        scores = {"profiles": [], "cells": []}
        for seed in SEEDS:
            data = cc.simulate.simulate_mixtures(equal_depth=True, seed=seed, **options)
            truth = data.content / (data.cell_fractions.mean() @ data.content)
            for estimator, records in scores.items():
                inputs = data.reference, data.bulk, data.cell_fractions
                table = cc.cell_weights(*inputs, cell_type="cell_type", estimator=estimator).weights
                covered = truth[table.index].between(table["lower"], table["upper"]).mean()
                records.append((np.exp(np.ptp(np.log(table["weight"] / truth))), covered))
        lines = [
            f"{estimator} {np.median(folds):.2f}, {max(folds):.2f}; {np.mean(covered):.0%}"
            for estimator, (folds, covered) in ((key, np.transpose(records)) for key, records in scores.items())
        ]
        print(f"  {name}: {' | '.join(lines)}", flush=True)


def fit_public_set(name, **options):
    directory = PUBLIC_DATA / "deconv" / name
    inputs = directory / "reference.h5ad", directory / "bulk.tsv.gz", directory / "truth.tsv"
    return cc.cell_weights(*inputs, cell_type="cell_type", **options)


def fit_mapped_set(name):
    """Merge the reference's types into the truth's, and keep the types that both have."""
    directory = PUBLIC_DATA / "deconv" / name
    reference = read_h5ad(directory / "reference.h5ad")
    mapping, truth = (pd.read_csv(directory / f"{file}.tsv", sep="\t", index_col=0) for file in ("mapping", "truth"))
    reference.obs["cell_type"] = reference.obs["cell_type"].astype("str").map(mapping["truth_type"])
    truth = truth[mapping["truth_type"].unique()]
    truth = truth.div(truth.sum(axis="columns"), axis="index")
    return cc.cell_weights(reference, directory / "bulk.tsv.gz", truth, cell_type="cell_type")


def score_public_sets():
    seconds, heart = time_call(lambda: fit_public_set("heart_vscrnaseq"))
    r = heart.reconstitution.query("chosen and genes == 'fitted'")["r_weighted"].min()
    met = heart.weights["weight"].idxmax() == "cardiac muscle cell" and r > 0.8
    print(f"heart_vscrnaseq, {seconds:.1f} s; cardiomyocytes weigh most and r > 0.8: {format_verdict(met)}")
    print(heart.weights.round(2).to_string(), *heart.findings(), sep="\n")
    measured = pd.read_csv(PUBLIC_DATA / "deconv/mrna_per_cell/mrna_per_cell.tsv", sep="\t", index_col=0)
    for name in BLOOD_SETS:
        result = fit_mapped_set(name)
        table = result.weights
        content = measured["rna_pg_per_cell"][table.index.str.replace(r"CD\dT", "T", regex=True)].set_axis(table.index)
        content /= result.fractions.mean() @ content
        table = table[["weight", "lower", "upper", "code"]].assign(measured=content)
        covered = content.between(table["lower"], table["upper"])
        print(f"{name}: {covered.sum()} of {len(covered)} intervals cover", table.round(2).to_string(), sep="\n")


def run():
    data = cc.simulate.simulate_mixtures(fractions=[[0.4, 0.3, 0.2, 0.1]], n_cells=300, platform_spread=0.3)
    time_fits("simulated", data.reference, data.bulk, data.cell_fractions)
    if PUBLIC_DATA.is_dir():
        directory = PUBLIC_DATA / "deconv" / "pbmc_finotello_6types"
        bulk = pd.read_csv(directory / "bulk.tsv.gz", sep="\t", index_col=0).T[:1]
        time_fits(directory.name, read_h5ad(directory / "reference.h5ad"), bulk, directory / "truth.tsv")
        score_public_sets()
    score_simulations()
