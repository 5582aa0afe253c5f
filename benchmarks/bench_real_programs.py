"""What the programs of the public atlases are: their association, gene sets and agreement with fold changes."""

import numpy as np
from sklearn.metrics import roc_auc_score

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA
from cellchoir.programs.by_study import compare_studies

ATLASES = PUBLIC_DATA / "atlas"
COHORTS = (
    "velmeshev2019_asd_glia/cells",
    "kang2018_ifnb/cells_16samples",
    "kuppe2022_mi_toy/pseudobulk",
    "covid_pbmc_two_cohorts/cohort1_pseudobulk",
    "covid_pbmc_two_cohorts/cohort2_pseudobulk",
)


def describe(name):
    model = cc.find_programs(
        ATLASES / f"{name}.h5ad",
        sample="sample",
        cell_type="cell_type",
        covariate="condition",
        gene_sets=ATLASES / "gene_sets" / "h.all.v7.0.symbols.gmt",
        differential=True,
    )
    factor = model.analyses["associations"].nsmallest(1, "p_value")["factor"].item()
    print(f"{name}\n{model!r}")
    print(model.scores[factor].groupby(model.samples["condition"]).agg(["min", "max"]).round(2).to_string())
    sets = (
        model.analyses["enrichment"]
        .query("factor == @factor")
        .groupby("view")
        .head(4)
        .sort_values("view", kind="stable")
    )
    print(sets[["view", "gene_set", "score", "p_adjusted", "high_in"]].to_string(index=False))
    agreement = model.analyses["differential_agreement"].query("factor == @factor")
    print(agreement[["view", "n_genes", "correlation"]].round(3).to_string(index=False))


def compare_scaling():
    """Fit the two COVID-19 cohorts jointly, with their genes as they are and scaled to one variance in both."""
    paths = {name: ATLASES / "covid_pbmc_two_cohorts" / f"{name}_pseudobulk.h5ad" for name in ("cohort1", "cohort2")}
    views = cc.build_views(
        {name: cc.pseudobulk(path, sample="sample", cell_type="lineage") for name, path in paths.items()},
        weighting="none",
    )
    for name in ("unscaled", "scaled"):
        model = cc.fit_programs(views, n_factors=10, weighting="none")
        is_severe = model.samples["condition"] == "severe"
        by_study = model.scores.groupby(model.studies)
        auroc = np.array([[roc_auc_score(is_severe[z.index], z[factor]) for factor in z] for _, z in by_study])
        best = auroc[:, np.abs(auroc.mean(axis=0) - 0.5).argmax()]
        scope = compare_studies(model).factors.groupby("factor")["scope"].first()
        print(
            f"covid_pbmc_two_cohorts, {name}: {len(scope)} factors, {(scope == 'shared').sum()} shared; AUROC of the"
            f" best for severity, by cohort, {(best if best.mean() > 0.5 else 1 - best).round(2)}"
        )
        for view in views.mod.values():
            genes = view.to_df().groupby(model.studies)
            means, spread = genes.transform("mean"), genes.transform("std") / np.sqrt(genes.var().mean())
            view.X = (means + (view.to_df() - means) / spread.where(spread > 0, 1)).to_numpy()


def count_stable_factors():
    """Print how many factors `auto` selects on each cohort, and how many of them 50 other refits find stable."""
    sources = {name: ATLASES / f"{name}.h5ad" for name in COHORTS}
    profiles = {
        name: cc.pseudobulk(path, sample="sample", cell_type="lineage" if "covid" in name else "cell_type")
        for name, path in sources.items()
    }
    profiles["both COVID-19 cohorts"] = {name[-18:-11]: part for name, part in profiles.items() if "covid" in name}
    for name, part in profiles.items():
        model = cc.fit_programs(cc.build_views(part))
        stable = cc.assess_stability(model, seed=1).factors["stable"]
        print(f"{name}: {stable.sum()} of {len(stable)} factors are stable", flush=True)


def run():
    if not ATLASES.is_dir():
        print("Skipped: the public data sets are not beside the checkout.")
        return
    describe("kang2018_ifnb/cells_16samples")
    describe("kuppe2022_mi_toy/pseudobulk")
    compare_scaling()
    count_stable_factors()
