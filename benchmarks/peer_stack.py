"""From an atlas file to factors with today's Python packages, as a script.

`python peer_stack.py stack|bare|cohort ATLAS OUT N_FACTORS N_GENES` keeps N_GENES a view, as many as cellchoir.
"stack" does the steps and plots of `cellchoir programs`; "bare" only sums with scanpy and fits with mofapy2;
"cohort" builds the views of an aggregated atlas and fits them.
"""

import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scanpy
from peer_mofa import fit_mofa

MIN_CELLS = 25


def compute_log_cpm(counts):
    return np.log1p(1e6 * counts.div(counts.sum(axis="columns"), axis="index"))


def run_bare(path, out, n_factors, n_genes):
    sums = scanpy.get.aggregate(anndata.read_h5ad(path), ["sample", "cell_type"], "sum")
    values = compute_log_cpm(sums.to_df("sum")).set_index(sums.obs["sample"])
    views = {
        name: own[own.var().nlargest(n_genes).index].reindex(values.index.unique())
        for name, own in values.groupby(sums.obs["cell_type"].to_numpy())
    }
    np.savetxt(out / "scores.tsv", fit_mofa(views, n_factors)[0])


def read_profiles(path):
    import decoupler

    profiles = decoupler.pp.pseudobulk(anndata.read_h5ad(path), "sample", "cell_type")
    decoupler.pp.filter_samples(profiles, min_cells=MIN_CELLS, min_counts=1)
    return profiles


def build_views(profiles, n_genes):
    import decoupler

    logged = anndata.AnnData(compute_log_cpm(profiles.to_df()), profiles.obs)
    scanpy.tl.rank_genes_groups(logged, "cell_type")
    markers = scanpy.get.rank_genes_groups_df(logged, None, pval_cutoff=0.01, log2fc_min=1)
    samples, views = profiles.obs.drop_duplicates("sample").set_index("sample"), {}
    for name in profiles.obs["cell_type"].unique():
        own = profiles[profiles.obs["cell_type"] == name].copy()
        decoupler.pp.filter_by_expr(own, min_count=5, min_prop=0.25)
        own = anndata.AnnData(compute_log_cpm(own.to_df()), own.obs)
        own = own[:, ~own.var_names.isin(markers.loc[markers["group"] != name, "names"])].copy()
        scanpy.pp.highly_variable_genes(own, n_top_genes=n_genes, subset=True)
        views[name] = own.to_df().set_index(own.obs["sample"]).reindex(samples.index)
    return samples, views


def run_cohort(path, out, n_factors, n_genes):
    profiles = anndata.read_h5ad(path)
    profiles = profiles[profiles.obs["n_cells"] >= MIN_CELLS].copy()
    profiles.X = profiles.X.toarray()
    np.savetxt(out / "peer_scores.tsv", fit_mofa(build_views(profiles, n_genes)[1], n_factors)[0])


def run_stack(path, out, n_factors, n_genes):
    import matplotlib.pyplot as plt
    import seaborn
    from scipy import stats

    samples, views = build_views(read_profiles(path), n_genes)
    z, w = fit_mofa(views, n_factors)
    scores, loadings = pd.DataFrame(z, samples.index), pd.DataFrame(w, pd.concat(views, axis="columns").columns)
    variance = {}
    for name, view in views.items():
        centred = view - view.mean()
        residuals = [np.nansum((centred - np.outer(scores[k], loadings.loc[name, k])) ** 2) for k in scores]
        variance[name] = 1 - np.array(residuals) / np.nansum(centred**2)
    variance = pd.DataFrame(variance).T
    p_values = stats.kruskal(*(own for _, own in scores.groupby(samples["condition"]))).pvalue
    tests, best = (
        pd.DataFrame({"p": p_values, "p_adjusted": stats.false_discovery_control(p_values)}),
        p_values.argmin(),
    )
    signatures = loadings.stack()[lambda values: values.abs() > 0.1]
    tables = {"scores": scores, "loadings": loadings, "variance": variance, "tests": tests, "signatures": signatures}
    for name, table in tables.items():
        table.to_csv(out / f"{name}.tsv", sep="\t")

    top = loadings[best].unstack(0).loc[loadings[best].abs().groupby(level=0).nlargest(5).index.unique(-1)]
    for name, draw in {
        "variance": lambda: seaborn.heatmap(variance, annot=True),
        "views": lambda: seaborn.heatmap(variance.T.corr()),
        "scores": lambda: seaborn.stripplot(x=samples["condition"], y=scores[best]),
        "samples": lambda: seaborn.clustermap(scores.T),
        "genes": lambda: seaborn.heatmap(top.T),
    }.items():
        plt.figure(layout="constrained")
        draw()
        plt.savefig(out / f"{name}.svg")


if __name__ == "__main__":
    work, atlas, directory, *sizes = sys.argv[1:]
    {"stack": run_stack, "bare": run_bare, "cohort": run_cohort}[work](atlas, Path(directory), *map(int, sizes))
