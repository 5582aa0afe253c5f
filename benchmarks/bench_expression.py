"""Expression per cell type on held-out donors of five atlases, and the level and power of the tests within types."""

import anndata
import numpy as np
import pandas as pd

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA
from cellchoir.results.store import escape_hdf5_key
from cellchoir.stats.correlation import compute_correlation

ATLASES = {
    "COVID-19 PBMC, 10x": ("covid_pbmc_two_cohorts/cohort1_pseudobulk", "lineage"),
    "COVID-19 PBMC, Rhapsody": ("covid_pbmc_two_cohorts/cohort2_pseudobulk", "lineage"),
    "lupus PBMC": ("kang2018_ifnb/cells_16samples", "cell_type"),
    "heart": ("kuppe2022_mi_toy/pseudobulk", "cell_type"),
    "glia": ("velmeshev2019_asd_glia/cells", "cell_type"),
}
RARE_TYPES = ["other", "Eryth", "Mk", "DC", "megakaryocytes", "neutrophils", "plasmablasts"]
MIN_CELLS, MIN_COUNT, MIN_SAMPLES, PSEUDOCOUNT = 10, 3, 6, 10
PERMUTATION_COUNT = 8


def read_profiles(path, column):
    """Return the profiles by sample and type, on the genes that every common cell type has."""
    atlas = anndata.read_h5ad(PUBLIC_DATA / "atlas" / f"{path}.h5ad")
    atlas = atlas[~atlas.obs[column].isin(RARE_TYPES)].copy()
    if "measured" in atlas.varm:
        sizes = atlas.obs.groupby("cell_type")["n_cells"].sum()
        atlas = atlas[:, atlas.varm.pop("measured")[sizes.index[sizes > 0.01 * sizes.sum()]].all(axis=1)].copy()
    obs = atlas.obs[["sample", "donor"]].assign(cell_type=atlas.obs[column].astype("str"))
    atlas.obs = obs.assign(n_cells=atlas.obs["n_cells"]) if "n_cells" in atlas.obs else obs
    return cc.pseudobulk(atlas, sample="sample", cell_type="cell_type")


def split_donors(profiles, fold):
    """Use a third of the donors as the reference."""
    is_reference = profiles.obs["donor"].isin(sorted(profiles.obs["donor"].unique())[fold::3])
    return profiles[is_reference].copy(), profiles[~is_reference].copy()


def sum_samples(counts, held_out):
    return counts.groupby(held_out.obs["sample"].astype("str")).sum()


def score_expression(reference, held_out):
    """Return the mean r across samples and the RMSE of log CPM, for the layers and for the two baselines."""
    counts = held_out.to_df()
    result = cc.deconvolve(reference, sum_samples(counts, held_out), cell_type="cell_type", expression=True)
    bulk = result.expression.to_df()
    means = reference.to_df()[bulk.columns].groupby(reference.obs["cell_type"].astype("str")).sum()
    means += 0.5 * means.sum() / means.sum().mean()
    means = means.div(means.sum(axis="columns"), axis="index")
    ratios, scores = bulk / (result.rna_fractions @ means), []
    for name, obs in held_out.obs[held_out.obs["n_cells"] >= MIN_CELLS].groupby("cell_type"):
        if len(obs) >= MIN_SAMPLES:
            truth = counts.loc[obs.index, bulk.columns]
            genes = truth.columns[truth.mean() >= MIN_COUNT]
            truth = np.log(1e6 * truth[genes].div(truth.sum(axis="columns"), axis="index") + PSEUDOCOUNT).to_numpy().T
            estimates = result.expression.to_df(escape_hdf5_key(name)), bulk, ratios * means.loc[name]
            logs = np.log(np.array([table.loc[obs["sample"], genes].T for table in estimates]) + PSEUDOCOUNT)
            scores.append([compute_correlation(logs, truth).mean(axis=1), ((logs - truth) ** 2).mean(axis=(1, 2))])
    correlations, squared_errors = np.mean(scores, axis=0)
    return correlations, np.sqrt(squared_errors)


def count_rejections(reference, held_out, rng):
    """Assign donors to random groups. In one, triple a type's cells, and change a tenth of a type's genes threefold."""
    obs, counts = held_out.obs, held_out.to_df().astype(float)
    donors, (changed_type, expanded_type) = obs["donor"].unique(), rng.choice(obs["cell_type"].unique(), 2)
    is_case = obs["donor"].isin(rng.permutation(donors)[::2])
    folds = pd.Series(rng.choice([1, 3, 1 / 3], counts.shape[1], p=[0.9, 0.05, 0.05]), counts.columns)
    counts.loc[is_case & (obs["cell_type"] == changed_type)] *= folds
    counts.loc[is_case & (obs["cell_type"] == expanded_type)] *= 3
    metadata = obs.assign(group=np.where(is_case, "case", "control")).groupby("sample")[["group", "donor"]].first()
    bulk = sum_samples(counts, held_out).round()
    tests = cc.deconvolve(
        reference, bulk, cell_type="cell_type", metadata=metadata, covariate="group", expression=True
    ).expression_tests
    is_planted, is_own_type = tests["gene"].map(folds) != 1, tests["cell_type"] == changed_type
    subsets = ~is_planted, is_planted & ~is_own_type, is_planted & is_own_type
    return [[(tests.loc[rows, "p_value"] < 0.05).sum(), rows.sum()] for rows in subsets]


def run():
    rng = np.random.default_rng(0)
    for name, source in ATLASES.items() if PUBLIC_DATA.is_dir() else ():
        profiles = read_profiles(*source)
        correlations, errors = np.mean([score_expression(*split_donors(profiles, fold)) for fold in range(3)], axis=0)
        print(f"{name}: layers, bulk, bulk over mixture: r {correlations.round(3)}, RMSE {errors.round(3)}")
        counts = [count_rejections(*split_donors(profiles, n % 3), rng) for n in range(PERMUTATION_COUNT)]
        rates = np.divide(*np.sum(counts, axis=0).T)
        print("  p < 0.05: unchanged {:.1%}, changed in another type {:.1%}, changed {:.0%}".format(*rates), flush=True)
