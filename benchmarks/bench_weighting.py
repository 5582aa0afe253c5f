"""Precision weights beside mofapy2 and MOFA-FLEX: planted scores, held-out profiles, split nuclei, and speed."""

from dataclasses import replace
from functools import partial

import anndata
import numpy as np
import pandas as pd

import cellchoir as cc
from benchmarks import peer_mofaflex
from benchmarks.measure import PUBLIC_DATA, print_ratio, time_call
from benchmarks.peer_mofa import fit_mofa
from cellchoir.factor_model.fit import fit_model
from cellchoir.factor_model.options import FitOptions
from cellchoir.views.view_set import ViewSet

ATLASES = PUBLIC_DATA / "atlas"
PEERS = {"mofapy2": fit_mofa} | ({"MOFA-FLEX": peer_mofaflex.fit_mofaflex} if peer_mofaflex.PYTHON else {})
CELL_THRESHOLDS = (3, 10, 25)


def simulate_profiles(seed, *, n_samples=40, n_views=4, n_genes=1000, n_programs=4):
    """Draw profiles of 3 to 3,000 cells (log-uniform) of 1,500 counts, and their planted scores."""
    rng, shape = np.random.default_rng(seed), (n_views, n_programs, n_genes)
    scores = rng.normal(size=(n_samples, n_programs))
    is_active = rng.random((n_views, n_programs, 1)) < 0.7
    is_active[rng.integers(n_views, size=n_programs), np.arange(n_programs)] = True
    loadings = rng.uniform(0.2, 0.6, shape) * rng.choice([-1, 1], shape) * (rng.random(shape) < 0.1) * is_active
    baseline = rng.normal(0, 1.1, n_genes) + rng.normal(0, 0.15, (n_views, 1, n_genes))
    rates = np.exp(baseline + scores @ loadings + rng.normal(0, 0.15, (n_views, n_samples, n_genes)))
    cells = np.rint(3 * 1000 ** rng.random((n_views, n_samples, 1)))
    counts = rng.poisson(1500 * cells * rates / rates.sum(axis=2, keepdims=True)).reshape(-1, n_genes)
    samples = [f"S{n:03}" for n in range(n_samples)]
    obs = pd.MultiIndex.from_product([[f"type{m}" for m in range(n_views)], samples]).to_frame(
        False, ["cell_type", "sample"]
    )
    obs = obs.assign(n_cells=cells.ravel().astype(int)).rename(index=str)
    return anndata.AnnData(counts, obs), pd.DataFrame(scores, samples)


def align_tables(tables, samples):
    return {name: table.reindex(samples) for name, table in tables.items()}


def compute_score_error(scores, planted):
    """Return the root mean square error of the planted scores, as the fitted ones predict them linearly."""
    design = np.column_stack([np.ones(len(planted)), scores.reindex(planted.index, fill_value=0)])
    return np.sqrt(np.mean((planted - design @ np.linalg.lstsq(design, planted)[0]).to_numpy() ** 2))


def compare_planted_scores(seeds=range(3)):
    errors = []
    for seed in seeds:
        profiles, planted = simulate_profiles(seed)
        model = cc.fit_programs(cc.build_views(profiles), n_factors=4)
        errors.append(("cellchoir", 2, compute_score_error(model.scores, planted)))
        for threshold in CELL_THRESHOLDS:
            data = ViewSet.from_views(cc.build_views(profiles, min_cells=threshold))
            for name, fit_peer in PEERS.items():
                scores = pd.DataFrame(fit_peer(align_tables(data.values, data.samples.index), 4)[0], data.samples.index)
                errors.append((name, threshold, compute_score_error(scores, planted)))
    table = pd.DataFrame(errors, columns=["method", "min_cells", "error"])
    print("RMSE of the planted scores\n", table.pivot_table("error", "method", "min_cells").round(3), flush=True)


def compare_held_out_profiles(cohort, *, n_factors=5, gene_count=400):
    """Hide a fifth of the profiles, and predict those of 25 or more cells from the other profiles of their samples."""
    path = ATLASES / "covid_pbmc_two_cohorts" / f"{cohort}_pseudobulk.h5ad"
    data = ViewSet.from_views(cc.build_views(cc.pseudobulk(path, sample="sample", cell_type="lineage")))
    rng, cells = np.random.default_rng(0), data.preparation["profiles"]["n_cells"]
    views = {
        name: view.sample(gene_count, axis=1, random_state=0) for name, view in data.values.items() if len(view) > 9
    }
    hidden = {name: view.sample(frac=0.2, random_state=rng) for name, view in views.items()}
    training = {name: view.drop(hidden[name].index) for name, view in views.items()}
    hidden = {name: view[cells[name][view.index] >= 25] for name, view in hidden.items()}

    def compute_squared_error(scores, loadings, centres):
        predicted = scores @ loadings.T + centres
        return sum(((view - predicted[name].reindex(view.index)) ** 2).sum(axis=None) for name, view in hidden.items())

    means = pd.concat({name: view.mean() for name, view in training.items()})
    samples = data.samples.index
    total = compute_squared_error(pd.DataFrame(0, samples, [0]), pd.DataFrame(0, means.index, [0]), means)
    model = fit_model(replace(data, values=training), FitOptions(n_factors=n_factors))
    errors = {"cellchoir": compute_squared_error(model.scores, model.loadings, model.centres.iloc[:, 0])}
    for threshold in (2, 25):
        kept = {name: view[cells[name][view.index] >= threshold] for name, view in training.items()}
        kept = {name: view if len(view) > 3 else training[name] for name, view in kept.items()}
        centres = pd.concat({name: view.mean() for name, view in kept.items()})
        for name, fit_peer in PEERS.items():
            scores, loadings = fit_peer(align_tables(kept, samples), n_factors)
            fit = pd.DataFrame(scores, samples), pd.DataFrame(loadings, centres.index)
            errors[f"{name} from {threshold} cells"] = compute_squared_error(*fit, centres)
    print(
        f"{cohort}, R2 of held-out profiles:",
        {k: round(float(1 - e / total), 3) for k, e in errors.items()},
        flush=True,
    )


def compare_halves_of_nuclei(seeds=range(6)):
    """Print the mean squared canonical correlation of four factors from disjoint nuclei, given log library sizes."""
    atlas = anndata.read_h5ad(ATLASES / "velmeshev2019_asd_glia" / "cells.h5ad")
    for weighting, min_cells in (("counts", 2), ("none", 10)):
        agreements, top_shares = [], []
        for seed in seeds:
            is_first = np.random.default_rng(seed).random(atlas.n_obs) < 0.5
            halves = [
                cc.build_views(atlas[rows], weighting=weighting, min_cells=min_cells) for rows in (is_first, ~is_first)
            ]
            models = [cc.fit_programs(views, n_factors=4, weighting=weighting) for views in halves]
            samples = models[0].scores.index.intersection(models[1].scores.index)
            depth = np.log(sum(model.preparation["profiles"]["library_size"] for model in models).unstack("view"))
            design = (depth - depth.mean()).reindex(samples).fillna(0).assign(intercept=1.0).to_numpy()
            scores = [model.scores.loc[samples].to_numpy() for model in models]
            first, second = (np.linalg.qr(z - design @ np.linalg.lstsq(design, z)[0]).Q for z in scores)
            agreements.append(np.mean(np.linalg.svdvals(first.T @ second) ** 2))
            top_shares += [(z**2 / (z**2).sum(axis=0)).max() for z in scores]
        print(
            f"halves, weighting {weighting}: {np.round(agreements, 2)}; largest share of a sample {max(top_shares):.2f}"
        )


def compare_speed():
    profiles, planted = simulate_profiles(0, n_samples=120, n_views=7, n_genes=2000, n_programs=10)
    views = cc.build_views(profiles, variable_genes="all", remove_background=False)
    tables = align_tables(ViewSet.from_views(views).values, planted.index)
    ours = time_call(partial(cc.fit_programs, views, n_factors=10), repeats=5)[0]
    peer = time_call(partial(fit_mofa, tables, 10), repeats=2)[0]
    print_ratio("weighted fit, 120 x 7 x 2,000, 10 factors", ours=ours, peer=peer, peer_name="mofapy2", target=30)


def run():
    compare_speed()
    compare_planted_scores()
    if ATLASES.is_dir():
        compare_halves_of_nuclei()
        compare_held_out_profiles("cohort1")
        compare_held_out_profiles("cohort2")
