"""`cellchoir pseudobulk` as a whole process, beside scripts that do the same with scanpy and decoupler."""

import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from anndata import read_h5ad

from benchmarks.large_atlas import large_atlas
from benchmarks.measure import CELLCHOIR, format_verdict, print_ratio, time_best_process

SCANPY = """
import sys, anndata, scanpy
sums = scanpy.get.aggregate(anndata.read_h5ad(sys.argv[1]), ["sample", "cell_type"], "sum")
anndata.AnnData(sums.layers["sum"], sums.obs, sums.var).write_h5ad(sys.argv[2])
"""
DECOUPLER = """
import sys, anndata, decoupler
sums = decoupler.pp.pseudobulk(anndata.read_h5ad(sys.argv[1]), "sample", "cell_type")
anndata.AnnData(sums.X, sums.obs, sums.var).write_h5ad(sys.argv[2])
"""


def time_pseudobulk(atlas, out, *, repeats=2):
    command = CELLCHOIR, "pseudobulk", atlas, "--out", out, "--force"
    return time_best_process([*command, "--sample", "sample", "--cell-type", "cell_type"], repeats)


def read_labelled_sums(path):
    profiles = read_h5ad(path)
    labels = [profiles.obs[name].astype(str) for name in ("sample", "cell_type")]
    return profiles.to_df().set_index(labels).sort_index().sort_index(axis="columns")


def run():
    atlas = large_atlas(200_000)
    with h5py.File(atlas) as file:
        work = f"pseudobulk, 200,000 cells with {file['X/data'].size:.2e} non-zeros"
    with tempfile.TemporaryDirectory() as name:
        out, peer_out = Path(name, "ours"), Path(name, "peer.h5ad")
        ours, memory = time_pseudobulk(atlas, out, repeats=3)
        print(f"{work}: peak memory {memory:.2f} GB (target under 1 GB: {format_verdict(memory < 1)})", flush=True)
        for peer_name, script, target, repeats in (("scanpy", SCANPY, 2, 3), ("decoupler", DECOUPLER, 10, 1)):
            peer, used = time_best_process([sys.executable, "-c", script, atlas, peer_out], repeats)
            is_same = np.array_equal(read_labelled_sums(out / "pseudobulk.h5ad"), read_labelled_sums(peer_out))
            detail = f"peer's memory {used:.1f} GB; the same sums: {format_verdict(is_same)}"
            print_ratio(work, ours=ours, peer=peer, peer_name=peer_name, target=target, detail=detail)
