"""`cellchoir programs` on a cohort, beside decoupler with mofapy2 on as many genes."""

import sys
from pathlib import Path

import pandas as pd

from benchmarks.bench_population import COHORT, PROGRAMS, get_cohort, run_measurement, time_command
from benchmarks.measure import print_ratio, time_process

PEER = Path(__file__).with_name("peer_stack.py")
PROGRAM_COUNT = 8


def measure_peer():
    cohort = get_cohort(COHORT)
    seconds, memory = time_command(PROGRAMS, cohort)
    gene_count = len(pd.read_csv("model/loadings.tsv", sep="\t", usecols=[0])) // COHORT[1]
    peer, peer_memory = time_process(
        sys.executable, PEER, "cohort", cohort / "atlas.h5ad", ".", PROGRAM_COUNT, gene_count
    )
    detail = f"{memory:.2f} GB, the peer {peer_memory:.2f} GB"
    work = f"programs, {COHORT}, {gene_count} genes a view"
    print_ratio(work, ours=seconds, peer=peer, peer_name="decoupler and mofapy2", target=10, detail=detail)


def run():
    run_measurement(measure_peer)
