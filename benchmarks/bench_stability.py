"""Stability refits beside one mofapy2 fit."""

from functools import partial

import cellchoir as cc
from benchmarks.measure import print_ratio, time_call
from benchmarks.peer_mofa import fit_mofa


def run():
    for planted_count in (10, 6):
        views = cc.simulate.simulate_views(
            n_samples=120, n_views=7, n_genes=2000, n_factors=planted_count, missing_views=0.1
        ).views
        peer, _ = time_call(partial(fit_mofa, views, 10))
        ours, _ = time_call(partial(cc.assess_stability, cc.fit_programs(views, n_factors=10), n_refits=50))
        work = f"50 stability refits, 120 x 7 x 2000, 10 factors ({planted_count} planted)"
        print_ratio(work, ours=ours, peer=peer, peer_name="one mofapy2 fit", target=1)
