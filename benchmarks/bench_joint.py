"""Composition and state together, beside every other method, on donors that neither reference nor model has seen."""

import itertools
import warnings

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA, format_verdict
from cellchoir.design.associations import compute_associations
from cellchoir.design.composition import PSEUDO_FRACTION, compute_composition_tests
from cellchoir.design.options import DesignOptions
from cellchoir.design.specification import Design

PEERS = ("choir", "vscrnaseq", "music", "scdc", "bisque", "dwls")
KANG = PUBLIC_DATA / "atlas" / "kang2018_ifnb" / "cells_16samples.h5ad"


class Tissue:
    """Five cell types of unequal content, and three programs that each move a tenth of the genes and 40% of markers.

    A program moves most of a type's markers the same way, which is what passes for a change in composition.
    """

    def __init__(self, seed, *, platform):
        self.rng = rng = np.random.default_rng(seed)
        base = cc.simulate.simulate_mixtures(content=(4, 1, 2, 3, 1.5), n_genes=1500, n_cells=3, n_samples=1, seed=seed)
        self.types, self.genes = base.profiles.axes
        profiles = base.profiles.to_numpy()
        self.per_cell = 1000 * profiles * base.content.to_numpy()[:, None]
        is_marker = profiles > 4 * np.median(profiles, axis=0)
        shape = (3, *profiles.shape)
        is_moved = rng.random(shape) < np.where(is_marker, 0.4, 0.1)
        upward = np.where(is_marker, rng.choice([0.1, 0.9], (*shape[:2], 1)), 0.5)
        self.loadings = is_moved * np.where(rng.random(shape) < upward, 1, -1) * rng.uniform(0.3, 0.9, shape)
        self.efficiency = rng.lognormal(0, platform, len(self.genes))

    def draw_donors(self, n, activity):
        """Draw scores of standard deviation `activity`, and the mean counts of each donor's cells."""
        z = activity * self.rng.normal(size=(n, 3))
        noise = self.rng.normal(0, 0.15, (n, *self.per_cell.shape))
        return z, self.per_cell * np.exp(np.tensordot(z, self.loadings, 1) + noise)

    def draw_atlas(self, n, activity, n_cells=30):
        """Return the scores and the cells of new donors."""
        z, rates = self.draw_donors(n, activity)
        counts = self.rng.poisson(np.repeat(rates.reshape(-1, len(self.genes)), n_cells, axis=0))
        names = [f"d{number}" for number in range(n)]
        obs = pd.MultiIndex.from_product([names, self.types, range(n_cells)], names=["donor", "cell_type", "cell"])
        obs = obs.to_frame(index=False).rename(index=str)
        return pd.DataFrame(z, names), anndata.AnnData(sparse.csr_array(counts), obs, pd.DataFrame(index=self.genes))

    def draw_bulk(self, n, activity):
        """Return the scores, the cell fractions and the bulk counts of new donors."""
        z, rates = self.draw_donors(n, activity)
        truth = pd.DataFrame(self.rng.dirichlet([3] * len(self.types), n), columns=self.types).rename(index=str)
        mixed = np.vecmat(truth.to_numpy(), rates) * self.efficiency
        counts = self.rng.poisson(3e6 * mixed / mixed.sum(axis=1, keepdims=True))
        return z, truth, pd.DataFrame(counts, truth.index, self.genes)


class SparseTissue(Tissue):
    """A harder kind: 12 donors' summed profiles of 10 cells, in four types whose markers are only twelvefold.

    A program moves 60% of a type's markers in step, and any other gene at random, other types' markers included.
    """

    def __init__(self, seed, *, platform):
        self.rng = rng = np.random.default_rng(seed)
        self.types, self.genes = pd.Index(list("ABCD")), pd.Index([f"g{number}" for number in range(1200)])
        is_marker, shape = np.arange(1200) // 50 == np.arange(4)[:, None], (3, 4, 1200)
        levels = np.exp(rng.normal(size=1200) + rng.normal(0, 0.2, shape[1:]) + 2.5 * is_marker)
        self.per_cell = levels / levels.sum(axis=1, keepdims=True) * [[3000], [1500], [2000], [4000]]
        self.loadings = is_marker * (rng.random(shape) < 0.6) * rng.choice([-0.7, 0.7], (3, 4, 1))
        self.loadings += (rng.random(shape) < 0.08) * rng.normal(0, 0.7, shape)
        self.efficiency = rng.lognormal(0, platform, 1200)

    def draw_atlas(self, n, activity, n_cells=10):
        """Return the scores and the summed profiles of half as many donors."""
        z, cells = super().draw_atlas(n // 2, activity, n_cells)
        profiles = cc.pseudobulk(cells, sample="donor", cell_type="cell_type")
        profiles.obs["donor"] = profiles.obs["sample"]
        return z, profiles


def compute_rmse(errors):
    return float(np.sqrt(np.mean(np.square(np.asarray(errors)))))


def deconvolve(reference, bulk, **options):
    return cc.deconvolve(reference, bulk, cell_type="cell_type", donor="donor", **options)


def run_other_methods(reference, bulk, known_bulk, known_fractions):
    """Return each method's cell fractions. vscRNAseq needs weights, which it learns on other donors' mixtures."""
    weights = cc.cell_weights(reference, known_bulk, known_fractions, cell_type="cell_type")
    options = {"vscrnaseq": {"weights": weights, "draws": 100}}
    return {name: deconvolve(reference, bulk, method=name, **options.get(name, {})).fractions for name in PEERS}


def measure_simulated_tissue(tissue):
    known, atlas = tissue.draw_atlas(24, 1)
    model = cc.fit_programs(cc.build_views(cc.pseudobulk(atlas, sample="donor", cell_type="cell_type"), min_cells=10))
    # Factors are found up to a rotation, which is learnt on the model's own donors.
    rotation = np.linalg.lstsq(model.scores.assign(one=1), known.loc[model.scores.index])[0]
    z, truth, bulk = tissue.draw_bulk(30, 1)
    joint = deconvolve(atlas, bulk, programs=model)
    errors = joint.scores.assign(one=1).to_numpy() @ rotation - z
    sd = np.sqrt(joint.score_sd.to_numpy() ** 2 @ rotation[:-1] ** 2)
    limits = joint.intervals.join(truth.stack().rename("truth"), on=["sample", "cell_type"])
    row = {"joint": compute_rmse(joint.cell_fractions - truth)}
    row["worst R2"] = (1 - (errors**2).mean(axis=0) / z.var(axis=0)).min()
    row["scores covered"] = (np.abs(errors) < 1.645 * sd).mean()
    row["fractions covered"] = limits["truth"].between(limits["lower"], limits["upper"]).mean()
    (_, resting), (_, resting_truth, resting_bulk) = tissue.draw_atlas(8, 0), tissue.draw_bulk(30, 0)
    resting.obs["donor"] = resting.obs["sample"] = "other " + resting.obs["donor"].astype("str")
    for name, programs in (("joint", model), ("choir", None)):
        row[f"{name} at rest"] = compute_rmse(
            deconvolve(atlas, resting_bulk, programs=programs).cell_fractions - resting_truth
        )
        # If the reference is at rest too, the plain fit has just the right profiles.
        row[f"{name} all at rest"] = compute_rmse(
            deconvolve(resting, resting_bulk, programs=programs).cell_fractions - resting_truth
        )
    if "n_cells" in atlas.obs:  # Several methods need single cells.
        return {"choir": compute_rmse(deconvolve(atlas, bulk).cell_fractions - truth)} | row
    _, known_fractions, known_bulk = tissue.draw_bulk(12, 1)
    others = run_other_methods(atlas, bulk, known_bulk, known_fractions)
    return {name: compute_rmse(fractions - truth) for name, fractions in others.items()} | row


def measure_false_positives(n_studies=200):
    """Return the share of p-values under 0.05 in studies of 8 against 8 samples, drawn from a pool of fitted ones."""
    tissue, rates = Tissue(0, platform=0.5), {}
    (_, atlas), (z, _, bulk) = tissue.draw_atlas(24, 1), tissue.draw_bulk(400, 1)
    model = cc.fit_programs(cc.build_views(cc.pseudobulk(atlas, sample="donor", cell_type="cell_type")))
    fits = {"joint": deconvolve(atlas, bulk, programs=model), "choir": deconvolve(atlas, bulk)}
    pools = {"no difference": (bulk.index[:200], bulk.index[200:])}
    pools["state alone differs"] = bulk.index[z[:, 0] < -0.5], bulk.index[z[:, 0] > 0.5]
    for (design, groups), (method, fit) in itertools.product(pools.items(), fits.items()):
        tests = []
        for _ in range(n_studies):
            names = pd.Index(np.concatenate([tissue.rng.choice(group, 8, replace=False) for group in groups]))
            study = Design.from_samples(
                pd.DataFrame({"arm": list("a" * 8 + "b" * 8)}, names), DesignOptions(covariate="arm")
            )
            tests.append(
                compute_composition_tests(fit.fractions.loc[names], study, pseudocount=PSEUDO_FRACTION).assign(
                    kind="composition"
                )
            )
            if fit.scores is not None:
                tests.append(compute_associations(fit.scores.loc[names], study).assign(kind="state"))
        rates[design, method] = pd.concat(tests).groupby("kind")["p_value"].agg(lambda p: (p < 0.05).mean())
    return pd.DataFrame(rates).T


def sum_matched_mixtures(cells):
    """Sum each donor's stimulated and control cells at the same fractions: as many of each type as both have."""
    counts = pd.crosstab([cells.obs["donor"], cells.obs["condition"]], cells.obs["cell_type"])
    shared = counts.groupby("donor").transform("min")
    obs, rows = cells.obs.reset_index(drop=True), []
    for (donor, condition), sizes in shared.iterrows():
        own = obs[(obs["donor"] == donor) & (obs["condition"] == condition)]
        chosen = own.groupby("cell_type").cumcount() < own["cell_type"].astype(str).map(sizes)
        rows.append(np.ravel(cells.X[own.index[chosen]].sum(axis=0)))
    samples = shared.index.to_frame().set_axis([f"{donor}_{condition}" for donor, condition in shared.index])
    truth = shared.div(shared.sum(axis="columns"), axis="index").set_axis(samples.index)
    return pd.DataFrame(rows, samples.index, cells.var_names), truth, samples


def measure_interferon_response(reference_conditions):
    """Hold the donors out two at a time."""
    cells = anndata.read_h5ad(KANG)
    cells = cells[cells.obs["cell_type"] != "Eryth"].copy()  # No control sample has any.
    bulk, truth, samples = sum_matched_mixtures(cells)
    donors, fractions, scores = samples["donor"].unique(), {name: [] for name in ("joint", *PEERS)}, []
    for fold in range(4):
        held_out = list(donors[fold::4])
        known, is_new = cells[~cells.obs["donor"].isin(held_out)].copy(), samples["donor"].isin(held_out)
        profiles = cc.pseudobulk(known, sample="sample", cell_type="cell_type")
        model = cc.fit_programs(cc.build_views(profiles, min_cells=10))
        reference = known[known.obs["condition"].isin(reference_conditions)].copy()
        joint = deconvolve(reference, bulk[is_new], programs=model)
        fractions["joint"].append(joint.cell_fractions)
        # The interferon factor and its sign are chosen on the model's own donors.
        agreement = model.scores.corrwith(model.samples["condition"] == "stim")
        factor = agreement.abs().idxmax()
        scores.append(joint.scores[factor] * np.sign(agreement[factor]))
        is_known = ~is_new & samples["condition"].isin(reference_conditions)
        for name, estimate in run_other_methods(reference, bulk[is_new], bulk[is_known], truth[is_known]).items():
            fractions[name].append(estimate)
    is_stimulated, rows = (samples["condition"] == "stim").to_numpy(), {}
    for name, parts in fractions.items():
        estimate = pd.concat(parts).loc[samples.index]
        change = estimate[is_stimulated].to_numpy() - estimate[~is_stimulated].to_numpy()
        rows[name] = {
            "change": compute_rmse(change),
            "mean change": compute_rmse(change.mean(axis=0)),
            "RMSE": compute_rmse(estimate - truth),
        }
    return pd.DataFrame(rows).T, pd.concat(scores).groupby(samples["condition"]).agg(["min", "max"])


def run():
    warnings.simplefilter("ignore", cc.ConvergenceWarning)
    for kind, platform in itertools.product((SparseTissue, Tissue), (0, 0.5)):
        table = pd.DataFrame([measure_simulated_tissue(kind(seed, platform=platform)) for seed in range(2)])
        mean = table.mean()
        cut = 1 - mean["joint"] / mean["choir"]
        print(f"{kind.__name__}, platform effects of sd {platform}\n{table.round(4).to_string()}")
        print(mean.round(4).to_dict())
        print(
            f"RMSE cut by {cut:.0%} (target 30%: {format_verdict(cut >= 0.3)}); min R2 {table['worst R2'].min():.2f} "
            f"(target 0.8: {format_verdict(table['worst R2'].min() > 0.8)})"
        )
        for state in ("at rest", "all at rest"):
            cost = mean[f"joint {state}"] / mean[f"choir {state}"] - 1
            print(f"Cost {state}: {cost:+.1%} (target 5%: {format_verdict(cost <= 0.05)})", flush=True)
    print(f"Share of p-values under 0.05\n{measure_false_positives().round(3)}", flush=True)
    for conditions in (["ctrl"], ["ctrl", "stim"]) if KANG.exists() else ():
        table, scores = measure_interferon_response(conditions)
        print(f"Kang, a reference of {' and '.join(conditions)} cells\n{table.round(4).to_string()}")
        is_found = scores.loc["stim", "min"] > scores.loc["ctrl", "max"]
        print(f"Interferon scores {scores.round(2).to_dict('index')} (apart: {format_verdict(is_found)})")
        for column in ("change", "mean change"):
            print(
                f"Least {column}: {table[column].idxmin()} ({format_verdict(table[column].idxmin() == 'joint')})",
                flush=True,
            )
