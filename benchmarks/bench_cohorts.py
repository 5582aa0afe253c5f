"""Projection of held-out samples, and COVID-19 severity learnt in one cohort and predicted on another platform."""

from functools import partial
from itertools import permutations, product

import numpy as np
import pandas as pd

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA, time_call
from cellchoir.views.normalisation import Normalisation

COVID_DIRECTORY = PUBLIC_DATA / "atlas" / "covid_pbmc_two_cohorts"
METHODS = {"pinv": "the paper's pseudo-inverse", "posterior": "our posterior mean"}
HELD_OUT = {
    "covid_pbmc_two_cohorts/cohort1_pseudobulk.h5ad": ("lineage", "donor"),
    "covid_pbmc_two_cohorts/cohort2_pseudobulk.h5ad": ("lineage", "donor"),
    "kang2018_ifnb/cells_16samples.h5ad": ("cell_type", "donor"),
    "kuppe2022_mi_toy/pseudobulk.h5ad": ("cell_type", "sample"),
}


def measure_planted_scores():
    for n in (12, 25, 80):
        slopes, covered = [], []
        for seed in range(5):
            truth = cc.simulate.simulate_views(n_samples=n + 100, seed=seed)
            model = cc.fit_programs({name: view[:n] for name, view in truth.views.items()}, n_factors=3)
            result = cc.project(model, {name: view[n:] for name, view in truth.views.items()})
            design = truth.scores.assign(level=1)
            target = design.loc[result.scores.index].to_numpy() @ np.linalg.lstsq(design[:n], model.scores)[0]
            slopes += list((result.scores * target).sum() / (target**2).sum(axis=0))
            covered.append(((result.scores - target).abs() < 1.96 * result.score_sd).mean(axis=None))
        print(f"{n} reference samples: slope {min(slopes):.2f} to {max(slopes):.2f}, coverage {np.mean(covered):.0%}")


def measure_flags():
    """Hold out a third of the donors in turn: as they are, and with the two commonest cell types' labels swapped."""
    for path, (cell_type, donor) in HELD_OUT.items():
        profiles = cc.pseudobulk(COVID_DIRECTORY.parent / path, sample="sample", cell_type=cell_type)
        folds, counts = profiles.obs[donor].factorize()[0] % 3, np.zeros(4, dtype=int)
        a, b = profiles.obs.groupby("cell_type")["n_cells"].sum().nlargest(2).index
        for fold in range(3):
            model = cc.fit_programs(cc.build_views(profiles[folds != fold].copy()), n_factors=4)
            project = partial(cc.project, model, profiles[folds == fold].copy(), cell_type="cell_type")
            result, swapped = project(), project(label_map={a: b, b: a})
            flagged = [each.diagnostics["flagged"].sum() for each in (result, swapped)]
            counts += [len(result.scores), *flagged, result.cohorts["shifted"].sum()]
        print("{}: of {} held-out samples {} flagged, {} when swapped; {} shifts".format(path, *counts), flush=True)


def measure_planted_shift():
    """Multiply each gene of 40 new samples by a platform effect. Profiles have 3 to 300 cells."""
    rows = []
    for seed in range(3):
        truth = cc.simulate.simulate_atlas(n_samples=70, n_genes=500, n_cells=(3, 300), seed=seed)
        profiles = cc.pseudobulk(truth.atlas, sample="sample", cell_type="cell_type")
        is_fitted = profiles.obs["sample"].isin(truth.scores.index[:30])
        model, new = cc.fit_programs(cc.build_views(profiles[is_fitted].copy()), n_factors=3), profiles[~is_fitted]
        shifted, rng = new.copy(), np.random.default_rng(seed)
        shifted.X = np.round(new.X * rng.lognormal(0, 0.6, new.n_vars))
        clean, moved = (cc.project(model, data, classify="condition") for data in (new, shifted))
        errors = [result.scores - clean.scores for result in (moved, cc.project(model, shifted, centre=True))]
        areas = [result.performance.query("set == 'new'")["auroc"].mean() for result in (clean, moved)]
        offset = np.sqrt((errors[0].mean() ** 2).mean())
        rows.append([*areas, offset, *(error.std().mean() for error in errors), moved.diagnostics["flagged"].mean()])
    line = "Planted shift: AUROC {:.2f} to {:.2f}; offset {:.2f}, scatter {:.2f}, centred {:.2f}; flagged {:.0%}"
    print(line.format(*np.mean(rows, axis=0)), flush=True)


def measure_imputation():
    """Impute each cell type of held-out donors, from their other types."""
    path = PUBLIC_DATA / "atlas" / "velmeshev2019_asd_glia" / "cells.h5ad"
    profiles, rows = cc.pseudobulk(path, sample="sample", cell_type="cell_type"), []
    folds = profiles.obs["donor"].factorize()[0] % 3
    for fold in range(3):
        model = cc.fit_programs(cc.build_views(profiles[folds != fold].copy()), n_factors=4)
        for view in model.cell_types:
            is_view = profiles.obs["cell_type"] == view
            result, held = cc.project(model, profiles[(folds == fold) & ~is_view]), profiles[(folds == fold) & is_view]
            normalisation, genes = Normalisation.load(model.preparation, view, model.centres.columns[0])
            counts, imputed = held.to_df()[genes].to_numpy(float), result.imputed[view]
            sizes = normalisation.estimate_library_sizes(counts)
            actual = pd.DataFrame(normalisation.transform(counts, sizes), held.obs["sample"].astype("str"), genes)
            errors = ((imputed - actual[imputed.columns]) / result.imputed_sd[view]).loc[actual.index]
            depths = sizes / model.preparation["profiles"].loc[view, "library_size"].median()
            columns = {"coverage": (errors.abs() < 1.96).mean(axis="columns"), "highest": imputed.max(axis=None)}
            rows.append(pd.DataFrame(columns).assign(depth=pd.cut(depths, [0, 0.5, 2, np.inf])))
    table = pd.concat(rows)
    print(f"Imputed ln CPM up to {table['highest'].max():.1f}; 95% intervals by depth over the median:")
    print(table.groupby("depth")["coverage"].agg(["size", "mean"]).round(3).to_string(), flush=True)


def run():
    measure_planted_scores()
    measure_planted_shift()
    if COVID_DIRECTORY.is_dir():
        measure_flags()
        measure_imputation()
        measure_severity()


def measure_severity():
    profiles = {
        name: cc.pseudobulk(COVID_DIRECTORY / f"{name}_pseudobulk.h5ad", sample="sample", cell_type="lineage")
        for name in ("cohort1", "cohort2")
    }
    for (reference, new), n_factors in product(permutations(profiles), ("auto", 10)):
        model = cc.fit_programs(cc.build_views(profiles[reference]), n_factors=n_factors)
        print(f"{reference} ({model.scores.shape[1]} factors) to {new}, class 'severe', 95% intervals over donors:")
        atlas = COVID_DIRECTORY / f"{new}_pseudobulk.h5ad"
        for centre, method in ((False, "pinv"), (False, "posterior"), (True, "posterior")):
            seconds, result = time_call(
                partial(cc.project, model, atlas, classify="condition", donor="donor", method=method, centre=centre)
            )
            row = result.performance.set_index(["set", "class"]).loc["new", "severe"]
            areas = ", ".join(
                f"{area.upper()} {row[area]:.2f} ({row[area + '_lower']:.2f} to {row[area + '_upper']:.2f})"
                for area in ("auroc", "auprc")
            )
            shift = result.cohorts.iloc[0]
            print(
                f"  {METHODS[method]}{', centred' * centre}: {areas}; shift {shift['shift']:.1f}"
                f"{' (reported)' * bool(shift['shifted'])}; "
                f"classes {result.predictions['predicted'].value_counts().to_dict()}, "
                f"recall {result.performance.query('set == "new"')['recall'].mean():.2f}; {seconds:.1f} s",
                flush=True,
            )
        print(f"  chance AUPRC {row['n_class'] / row['n']:.2f}; out-of-bag error {result.out_of_bag_error:.2f}")
