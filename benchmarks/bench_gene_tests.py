"""The false discovery rate and the power of the gene tests, on planted sparse programs."""

import anndata
import numpy as np
import pandas as pd

import cellchoir as cc

# Samples, samples per donor, and programs.
DESIGNS = [(10, 1, 1), (16, 1, 2), (16, 2, 1), (30, 1, 3), (30, 3, 2), (60, 1, 4), (120, 2, 4)]
TYPE_COUNT, GENE_COUNT, SEED_COUNT = 3, 1500, 6
FDR = 0.05


def simulate_profiles(sample_count, visit_count, program_count, rng):
    """Draw counts in which each program moves 5% of the genes. Each gene has its own variance and donor effect."""
    donors, shape = np.arange(sample_count) // visit_count, (TYPE_COUNT, program_count, GENE_COUNT)
    scores = rng.normal(size=(sample_count, program_count)) + rng.normal(size=(sample_count, program_count))[donors]
    strengths = rng.permuted(np.broadcast_to(np.geomspace(0.6, 0.25, program_count), shape[:2]), axis=1)[..., None]
    loadings = strengths * rng.uniform(0.6, 1.4, shape) * rng.choice([-1, 1], shape) * (rng.random(shape) < 0.05)
    shared = rng.uniform(0, 0.9, GENE_COUNT)
    own, of_donor = rng.normal(size=(2, TYPE_COUNT, sample_count, GENE_COUNT))
    noise = (np.sqrt(1 - shared) * own + np.sqrt(shared) * of_donor[:, donors]) * rng.lognormal(-1.6, 0.5, GENE_COUNT)
    rates = np.exp(rng.normal(0, 1.3, GENE_COUNT) + scores @ loadings + noise)
    cells = np.rint(10 * 100 ** rng.random((TYPE_COUNT, sample_count, 1)))
    counts = rng.poisson(2000 * cells * rates / rates.sum(axis=2, keepdims=True)).reshape(-1, GENE_COUNT)
    obs = pd.DataFrame({"sample": np.tile(np.arange(sample_count), TYPE_COUNT), "n_cells": cells.ravel().astype(int)})
    obs = obs.assign(cell_type=np.repeat(np.arange(TYPE_COUNT), sample_count), donor=donors[obs["sample"]])
    obs = obs.astype(dict.fromkeys(["sample", "cell_type", "donor"], "str")).rename(index=str)
    return anndata.AnnData(counts, obs), scores, loadings


def measure_design(design, seed):
    """Return the false discovery proportion, the power, and the share of null p-values under 0.001."""
    profiles, scores, loadings = simulate_profiles(*design, np.random.default_rng([seed, *design]))
    model = cc.find_programs(profiles, sample="sample", cell_type="cell_type", n_factors=design[2])
    tests, fitted = model.analyses["gene_tests"], model.scores.rename(index=int).sort_index()
    programs = np.abs(np.corrcoef(fitted.T, scores.T)[: design[2], design[2] :]).argmax(axis=1)
    indices = (
        tests["view"].astype(int),
        programs[fitted.columns.get_indexer(tests["factor"])],
        tests["feature"].astype(int),
    )
    is_null, is_called = loadings[indices] == 0, tests["p_adjusted"].to_numpy() < FDR
    false_share = (is_called & is_null).sum() / max(is_called.sum(), 1)
    return false_share, is_called[~is_null].mean(), (tests["p_value"][is_null] < 0.001).mean()


def run():
    for design in DESIGNS:
        results = np.array([measure_design(design, seed) for seed in range(SEED_COUNT)])
        (false_share, power, tail), worst = results.mean(axis=0), results[:, 0].max()
        print(
            "gene tests, {} samples, {} a donor, {} programs:".format(*design),
            f"false discoveries {false_share:.3f} (worst run {worst:.3f}) at {FDR}, power {power:.2f},",
            f"null p-values under 0.001: {tail:.4f}",
            flush=True,
        )
