"""The factor model beside mofapy2: time, variance explained and recovery. Then how well `auto` counts the factors."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from anndata import AnnData

import cellchoir as cc
from benchmarks.measure import format_verdict, print_ratio, time_call
from benchmarks.peer_mofa import fit_mofa
from cellchoir.simulate.views import simulate_views

SMALL = {"n_samples": 27, "n_views": 7, "n_genes": 600}
MEDIUM = {"n_samples": 120, "n_views": 7, "n_genes": 2000}
LARGE = {"n_samples": 500, "n_views": 10, "n_genes": 2000}
FEW_VIEWS = {"active_views": 0.25, "gene_noise_spread": 0.7}

# What is special about the data, factors fitted, target ratio, and options of the simulation.
CASES = [
    ("complete", 6, 10, SMALL | {"n_factors": 6}),
    ("missing views", 6, 10, SMALL | {"n_factors": 6, "missing_views": 0.15}),
    ("factors in few views", 6, 10, SMALL | FEW_VIEWS | {"n_factors": 6, "missing_views": 0.1}),
    ("4 true factors", 6, 10, SMALL | {"n_factors": 4, "missing_views": 0.1}),
    ("20% of values missing", 6, 10, SMALL | {"n_factors": 6, "missing_values": 0.2}),
    ("missing views", 10, 50, MEDIUM | {"n_factors": 10, "missing_views": 0.15}),
    ("factors in few views", 10, 50, MEDIUM | FEW_VIEWS | {"n_factors": 10, "missing_views": 0.1}),
    ("6 true factors", 10, 50, MEDIUM | {"n_factors": 6, "missing_views": 0.1}),
    ("two studies", 10, 50, MEDIUM | {"n_factors": 10, "missing_views": 0.1, "n_studies": 2, "n_study_factors": 2}),
    ("missing views", 10, 100, LARGE | {"n_factors": 10, "missing_views": 0.1}),
]

# Samples per study and shared programs, and the options of `planted_counts`.
SHAPES = [(12, 0), (12, 2), (30, 0), (30, 2), (30, 5), (60, 9), (200, 2)]
TWO_STUDIES = {"n_studies": 2}
DESIGNS = {
    "plain": {},
    "weak programs": {"effect": 0.05},
    "few, strong genes": {"effect": 0.2, "density": 0.03},
    "shallow": {"depth": 2e4},
    "missing profiles": {"missing": 0.25},
    "two noisy samples": {"n_noisy": 2},
    "two studies": TWO_STUDIES,
    "two studies, stretched genes": TWO_STUDIES | {"stretch": 0.3},
}
N_SEEDS = 3


def centred(data):
    """Stack the views side by side, centred within study."""
    values = pd.concat(data.views, axis=1)
    studies = pd.Series(0, index=values.index) if data.studies is None else data.studies
    return values.to_numpy() - values.groupby(studies).mean().loc[studies].to_numpy()


def explained(values, scores, loadings):
    return 1 - np.nansum((values - scores @ loadings.T) ** 2) / np.nansum(values**2)


def recovery(planted, scores):
    """Return the mean over planted factors of the best |r| with a fitted factor."""
    k = planted.shape[1]
    return np.abs(np.corrcoef(planted.T, scores[:, scores.std(axis=0) > 0].T)[:k, k:]).max(axis=1).mean()


def compare(name, n_factors, target, options):
    data = simulate_views(**options)
    peer, (peer_scores, peer_loadings) = time_call(
        partial(fit_mofa, data.views, n_factors, studies=data.studies), repeats=3 if options["n_samples"] < 100 else 1
    )
    grouping = {} if data.studies is None else {"study": "study", "metadata": data.studies.to_frame()}
    ours, model = time_call(partial(cc.fit_programs, data.views, n_factors=n_factors, **grouping), repeats=5)

    values, planted = centred(data), data.scores.to_numpy()
    scores, loadings = model.scores.loc[data.scores.index].to_numpy(), model.loadings.loc[data.loadings.index]
    filled = np.nan_to_num(values)
    components = np.linalg.eigh(filled @ filled.T).eigenvectors[:, -n_factors:]
    r2, peer_r2 = explained(values, scores, loadings.to_numpy()), explained(values, peer_scores, peer_loadings)
    r, peer_r, pca_r = (recovery(planted, z) for z in (scores, peer_scores, components))
    print_ratio(
        "fit, {n_samples} x {n_views} x {n_genes}".format(**options) + f", {n_factors} factors, {name}",
        ours=ours,
        peer=peer,
        peer_name="mofapy2",
        target=target,
        detail=f"\n    variance explained {r2:.4f}, mofapy2 {peer_r2:.4f} ({format_verdict(r2 >= peer_r2 - 0.003)});"
        f" mean best |r| {r:.3f}, mofapy2 {peer_r:.3f} ({format_verdict(r >= peer_r - 0.02)}), PCA {pca_r:.3f}",
    )


def planted_counts(n, k, rng, *, effect=0.2, density=0.3, depth=3e5, missing=0, n_noisy=0, n_studies=1, stretch=0):
    """Draw profiles of 3 types x 1,000 genes by study, and their scores. Several studies add a program each."""
    n_programs = k + (n_studies > 1) * n_studies
    base = rng.normal(0, 1.3, 1000) + rng.normal(0, 0.2, (3, 1, 1000))
    acts = (rng.random((3, n_programs, 1)) < 0.4) | (np.arange(3)[:, None] == np.arange(n_programs) % 3)[..., None]
    shape = (3, n_programs, 1000)
    loadings = acts * rng.normal(0, effect / np.sqrt(density), shape) * (rng.random(shape) < density)
    studies, scores = {}, rng.normal(size=(n_studies, n, n_programs))
    for study, z in enumerate(scores):
        z[:, k:] *= np.arange(n_programs - k) == study
        noise = rng.normal(0, 0.2, (3, n, 1000)) * np.where(np.arange(n) < n_noisy, 4, 1)[:, None]
        rates = np.exp(base + rng.normal(0, 0.7, 1000) + z @ loadings * rng.lognormal(0, stretch, 1000) + noise)
        sizes = depth * 0.3**study * rng.lognormal(0, 0.7, (3, n, 1))
        counts = rng.poisson(sizes * rates / rates.sum(axis=2, keepdims=True)).reshape(-1, 1000)
        obs = pd.DataFrame({"sample": np.tile(study * n + np.arange(n), 3), "cell_type": np.repeat(list("ABC"), n)})
        kept = rng.random(3 * n) >= missing
        studies[f"study{study}"] = AnnData(counts[kept], obs[kept].assign(n_cells=100).rename(index=str))
    return studies, np.vstack(scores - scores.mean(axis=1, keepdims=True))


def count_factors(name, options):
    errors, shares = [], []
    for (n, k), seed in product(SHAPES, range(N_SEEDS)):
        if n > 100 and seed:
            continue
        studies, planted = planted_counts(n, k, np.random.default_rng([n, k, seed]), **options)
        scores = cc.fit_programs(cc.build_views(studies)).scores
        errors.append(scores.shape[1] - planted.shape[1])
        z, design = planted[scores.index.astype(int)], scores.assign(intercept=1.0).to_numpy()
        shares += list(1 - (z - design @ np.linalg.lstsq(design, z)[0]).var(axis=0) / z.var(axis=0))
    errors = np.array(errors)
    print(
        f"auto, {name}: exact in {(errors == 0).sum()} of {len(errors)}, too few in {(errors < 0).sum()},"
        f" too many in {(errors > 0).sum()}; mean R2 of the planted scores {np.mean(shares):.2f}"
    )


def run():
    for case in CASES:
        compare(*case)
    for design in DESIGNS.items():
        count_factors(*design)
