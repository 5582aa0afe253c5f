"""`score_signatures` beside decoupler's univariate linear model, of which our score is a monotone function."""

import tracemalloc
from functools import partial

import decoupler
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

import cellchoir as cc
from benchmarks.measure import print_ratio, time_call

GENE_COUNT, SPOT_COUNT, SIGNATURE_COUNT = 15_000, 10_000, 14


def run():
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-2.8, 1.6, GENE_COUNT)  # About 2,000 detected genes a spot.
    blocks = [
        sparse.csr_matrix(np.log1p(rng.poisson(rates, (500, GENE_COUNT)), dtype="f4")) for _ in range(SPOT_COUNT // 500)
    ]
    spots = AnnData(sparse.vstack(blocks, format="csr"), var=pd.DataFrame(index=[f"G{g}" for g in range(GENE_COUNT)]))
    spots = spots[:, np.ravel(spots.X.sum(axis=0)) > 0].copy()  # decoupler omits empty genes, which changes the scores.
    targets = np.concatenate([rng.choice(spots.var_names, 300, replace=False) for _ in range(SIGNATURE_COUNT)])
    sets = pd.DataFrame({"source": (np.arange(len(targets)) // 300).astype(str), "target": targets})
    sets["weight"] = rng.normal(size=len(sets))

    peer, _ = time_call(partial(decoupler.mt.ulm, spots, sets), repeats=2)
    seconds, scores = time_call(partial(cc.score_signatures, spots, sets), repeats=3)
    # With r the correlation of expression and weights, z = r sqrt(G - 1), t = r sqrt((G - 2) / (1 - r^2)).
    t = spots.obsm["score_ulm"][scores.columns].to_numpy()
    difference = np.abs(scores.to_numpy() - t * np.sqrt((spots.n_vars - 1) / (spots.n_vars - 2 + t**2))).max()
    tracemalloc.start()
    cc.score_signatures(spots, sets)
    detail = f"largest difference {difference:.1g}, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB allocated"
    tracemalloc.stop()
    work = f"scores, {SPOT_COUNT:,} spots x {SIGNATURE_COUNT} signatures"
    print_ratio(work, ours=seconds, peer=peer, peer_name="decoupler's ulm", target=10, detail=detail)
