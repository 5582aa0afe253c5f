"""The default views beside those of `weighting="none"`: library sizes, gene selection and ambient RNA."""

import numpy as np
import pandas as pd
from anndata import AnnData

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA
from cellchoir.views.ambient import find_ambient_factors

WEIGHTINGS = ("counts", "none")
PUBLIC_ATLASES = {
    "kang2018_ifnb/cells_16samples.h5ad": "cell_type",
    "kuppe2022_mi_toy/pseudobulk.h5ad": "cell_type",
    "velmeshev2019_asd_glia/cells.h5ad": "cell_type",
    "covid_pbmc_two_cohorts/cohort1_pseudobulk.h5ad": "lineage",
    "covid_pbmc_two_cohorts/cohort2_pseudobulk.h5ad": "lineage",
}


def simulate_uneven_profiles(rng, sample_count=30, gene_count=4000):
    """Draw one cell type with 3 to 3,000 cells a profile. Return it, the true sizes and the program genes."""
    cell_counts = np.geomspace(3, 3000, sample_count).round()
    loadings = rng.choice([-0.3, 0, 0.3], (3, gene_count), p=[0.02, 0.96, 0.02])
    noise = rng.normal(size=(sample_count, gene_count)) * np.sqrt(0.15**2 + 0.5 / cell_counts[:, None])
    log_rates = rng.normal(0, 1.6, gene_count) + rng.normal(size=(sample_count, 3)) @ loadings
    rates = np.exp(log_rates + noise - 0.25 / cell_counts[:, None])
    sizes = 1500 * cell_counts / rates.sum(axis=1)
    samples = pd.Index([f"s{index:02}" for index in range(sample_count)])
    obs = pd.DataFrame({"sample": samples, "cell_type": "T", "n_cells": cell_counts.astype(int)}, samples)
    return AnnData(rng.poisson(rates * sizes[:, None]), obs), sizes, np.flatnonzero(loadings.any(axis=0)).astype(str)


def measure_shallow_profiles():
    for weighting in WEIGHTINGS:
        rows = []
        for seed in range(5):
            profiles, sizes, genes = simulate_uneven_profiles(np.random.default_rng(seed))
            view = cc.build_views(profiles, weighting=weighting, min_cells=2)["T"]
            error = np.log(view.obs["library_size"] / sizes).std()
            rows.append((error, np.isin(genes, view.var_names).mean(), view.n_vars / profiles.n_vars))
        text = "SD of log size error {:.3f}; {:.0%} of program genes among {:.0%} of all genes"
        print(f"3 to 3,000 cells, weighting={weighting}: {text.format(*np.mean(rows, axis=0))}", flush=True)


def measure_ambient_removal():
    for type_count, ambient in ((3, 0.3), (4, 0.05), (8, 0.15), (20, 0.05)):
        truth = cc.simulate.simulate_atlas(n_cell_types=type_count, n_cells=30, ambient=ambient)
        views = cc.build_views(truth.atlas)
        remaining, removed = [], []
        for name, view in views.mod.items():
            remaining.append(truth.markers.loc[truth.markers["cell_type"] != name, "gene"].isin(view.var_names).mean())
            records = views.uns["dropped"].loc[lambda table: table["code"] == "ambient_rna"]
            removed.append((~records.loc[records["view"] == name, "name"].isin(truth.markers["gene"])).sum())
        print(
            f"{type_count} types, {ambient:.0%} ambient RNA: up to {max(remaining):.1%} of other types' markers "
            f"remain, and up to {max(removed)} other genes are removed",
            flush=True,
        )


def measure_public_atlases():
    for path, cell_type in PUBLIC_ATLASES.items():
        profiles = cc.pseudobulk(PUBLIC_DATA / "atlas" / path, sample="sample", cell_type=cell_type)
        model = cc.fit_programs(cc.build_views(profiles))
        flags = find_ambient_factors(model.loadings, model.preparation)
        p_value = cc.associate(model, "condition")["p_adjusted"].min()
        print(
            f"{path}: {len(model.views)} of {profiles.obs['cell_type'].nunique()} cell types, "
            f"{sum(map(len, model.views.values()))} of {profiles.n_obs} profiles, "
            f"ISG15 in {sum('ISG15' in view for view in model.views.values())}; "
            f"condition at adjusted p = {p_value:.1g}; "
            f"of {len(flags)} factors these follow ambient RNA: {flags[flags != ''].to_dict()}",
            flush=True,
        )


def run():
    measure_shallow_profiles()
    measure_ambient_removal()
    if PUBLIC_DATA.is_dir():
        measure_public_atlases()
