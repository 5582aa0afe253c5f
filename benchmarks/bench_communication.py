"""Cell-cell communication: false positives under four nulls, and time."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from anndata import read_h5ad

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA, time_call

DATA = PUBLIC_DATA / "atlas"
COLUMNS = {"sample": "sample", "cell_type": "cell_type"}
REPEATS = 6


def collect_ligand_tests(model):
    return model.analyses["communication"].drop_duplicates(["factor", "sender", "ligand"])


def report_rate(description, models):
    tests = [collect_ligand_tests(model) for model in models]
    p_values = pd.concat(tests)["p_value"]
    discovery_count = sum((table["p_adjusted"] < 0.05).any() for table in tests)
    print(
        f"{description}: {(p_values < 0.05).mean():.1%} of {len(p_values):,} p-values under 0.05 and "
        f"{(p_values < 0.001).mean():.2%} under 0.001; {discovery_count} of {len(tests)} runs with a discovery",
        flush=True,
    )


def shuffle_scores(model, profiles, pairs, seed):
    order = np.random.default_rng(seed).permutation(len(model.scores))
    shuffled = replace(model, scores=model.scores.iloc[order].set_axis(model.scores.index))
    return cc.analyze_programs(shuffled, profiles, ligand_receptor=pairs)


def force_noise_factors(seed):
    atlas = cc.simulate.simulate_atlas(n_samples=16, n_genes=500, n_programs=1, effect=0, seed=seed).atlas
    return cc.find_programs(atlas, n_factors=3, ligand_receptor=pair_with_top_gene(atlas, atlas.var_names), **COLUMNS)


def pair_with_top_gene(atlas, ligands):
    return pd.DataFrame({"ligand": ligands, "receptor": atlas.var_names[atlas.X.sum(axis=0).argmax()]})


def simulate_null_ligands(seed, *, has_shallow_group):
    """Ligands with a donor effect and no program. The samples of a shallow group keep a fifth of their cells."""
    truth, rng = cc.simulate.simulate_atlas(n_genes=500, samples_per_donor=2, seed=seed), np.random.default_rng(seed)
    atlas = truth.atlas
    ligands = atlas.var_names[-100:]
    donors, counts = pd.factorize(atlas.obs["donor"])[0], atlas.X.toarray()
    rates = rng.lognormal(-2, 1, 100) * rng.lognormal(0, 0.5, (donors.max() + 1, 100))[donors]
    counts[:, -100:] = rng.poisson(rates * counts.sum(axis=1, keepdims=True) / 2000)
    atlas.X = counts
    if has_shallow_group:
        is_high = truth.scores.iloc[:, 0].reindex(atlas.obs["sample"]).to_numpy() > 0
        atlas = atlas[~(is_high & (rng.random(len(is_high)) > 0.2))].copy()
    return cc.find_programs(atlas, ligand_receptor=pair_with_top_gene(atlas, ligands), **COLUMNS)


def run():
    seeds = range(REPEATS)
    report_rate("Simulated, donor effects", (simulate_null_ligands(s, has_shallow_group=False) for s in seeds))
    report_rate("Simulated, cell numbers follow", (simulate_null_ligands(s, has_shallow_group=True) for s in seeds))
    report_rate("Simulated, 3 factors forced on noise", map(force_noise_factors, seeds))
    if not DATA.is_dir():
        return
    atlas, pairs = (
        read_h5ad(DATA / "kang2018_ifnb" / "cells_16samples.h5ad"),
        DATA / "ligand_receptor" / "consensus.tsv",
    )
    model, profiles = cc.find_programs(atlas, **COLUMNS), cc.pseudobulk(atlas, **COLUMNS)
    report_rate("Kang, samples shuffled", (shuffle_scores(model, profiles, pairs, seed) for seed in range(40)))
    seconds = [time_call(partial(cc.analyze_programs, model, profiles, ligand_receptor=t))[0] for t in (None, pairs)]
    print(f"Kang, 4,624 pairs: {seconds[1] - seconds[0]:.2g} s more than the other analyses")
