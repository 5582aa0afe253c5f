"""Speed and memory of `choir`."""

import sys
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

import cellchoir as cc
from benchmarks.large_atlas import large_atlas
from benchmarks.measure import PUBLIC_DATA, format_verdict, time_call, time_process


def run():
    for n_types, n_samples, target in ((8, 1000, 10), (40, 2000, 30)):
        data = cc.simulate.simulate_mixtures(
            content=np.linspace(1, 4, n_types), n_samples=n_samples, n_genes=20_000, n_cells=60, platform_spread=0.7
        )
        time_many_samples(f"{n_types} simulated types", data.reference, data.bulk, target=target)
    if (directory := PUBLIC_DATA / "deconv" / "blood_newman").is_dir():
        bulk = pd.read_csv(directory / "bulk.tsv.gz", sep="\t", index_col=0).T
        bulk = bulk.sample(1000, replace=True, random_state=0, ignore_index=True)
        time_many_samples("blood_newman repeated", anndata.read_h5ad(directory / "reference.h5ad"), bulk, target=10)
    time_large_reference()


def time_many_samples(name, reference, bulk, *, target):
    cc.deconvolve(reference, bulk.head(1), cell_type="cell_type")  # Compiles and imports.
    seconds, _ = time_call(lambda: cc.deconvolve(reference, bulk, cell_type="cell_type"))
    outcome = f" (target {target} s: {format_verdict(seconds <= target)})" if target else ""
    print(f"{len(bulk):,} samples x {bulk.shape[1]:,} genes, {name}: {seconds:.1f} s{outcome}", flush=True)


def time_large_reference():
    atlas = large_atlas(200_000)
    profiles = cc.pseudobulk(atlas, sample="sample", cell_type="cell_type")
    with tempfile.TemporaryDirectory() as temporary:
        bulk, out = Path(temporary, "bulk.tsv"), Path(temporary, "out")
        profiles.to_df().groupby(profiles.obs["sample"]).sum().head(12).T.to_csv(bulk, sep="\t")
        command = Path(sys.executable).with_name("cellchoir"), "deconvolve", atlas, bulk, "--cell-type", "cell_type"
        seconds, gigabytes = time_process(*command, "--donor", "sample", "--out", out, "--quiet")
    print(
        f"The whole command on 200,000 cells of 100 donors: {seconds:.1f} s, {gigabytes:.2f} GB "
        f"(target 1 GB: {format_verdict(gigabytes < 1)})"
    )
