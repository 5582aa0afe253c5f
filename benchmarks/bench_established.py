"""MuSiC, SCDC, Bisque and DWLS against the stored answers and times of their R packages, and `cellchoir benchmark`."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import anndata
import pandas as pd

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA, format_verdict, print_ratio, time_call, time_process
from cellchoir.aggregation.reference import build_reference
from cellchoir.deconvolution.method import METHODS, Problem
from cellchoir.io.single_cell.atlas import open_atlas
from cellchoir.io.tables.alignment import align_bulk

TARGETS = {"MuSiC": 20, "SCDC": 20, "Bisque": 20, "DWLS": 100}


def run():
    if not PUBLIC_DATA.is_dir():
        print("The public data sets are not beside the checkout.")
        return
    print("The R times are stored ones, from hardware that was not recorded. Ours are the best of 3 calls on loaded")
    print("data: a whole `cc.deconvolve`, and the method alone (from the cells to the fractions, without checking the")
    print("bulk, matching gene names or the diagnostics).")
    stored = pd.read_csv(PUBLIC_DATA / "deconv" / "peer_scores.tsv", sep="\t")
    for name, peers in stored[stored["method"].isin(TARGETS)].groupby("dataset"):
        compare_with_r(PUBLIC_DATA / "deconv" / name, peers)
    for name in ("blood_newman", "pancreas_baron_sim"):
        directory = PUBLIC_DATA / "deconv" / name
        files = (
            "--bulk",
            directory / "bulk.tsv.gz",
            "--truth",
            directory / "truth.tsv",
            "--label-map",
            directory / "mapping.tsv",
        )
        command(name, directory / "reference.h5ad", *files)
    kang = PUBLIC_DATA / "atlas" / "kang2018_ifnb" / "cells_16samples.h5ad"
    command("kang2018_ifnb, 8 donors held out in turn", kang, "--atlas", kang, "--sample", "sample")


def compare_with_r(directory, peers):
    reference = anndata.read_h5ad(directory / "reference.h5ad")
    bulk = pd.read_csv(directory / "bulk.tsv.gz", sep="\t", index_col=0).T
    aligned = align_bulk(bulk, reference.var)
    for peer in peers.itertuples():
        work = partial(cc.deconvolve, reference, bulk, cell_type="cell_type", donor="donor", method=peer.method.lower())
        seconds, result = time_call(partial(work, content="reference"), repeats=3)
        theirs = pd.read_csv(directory / "peers" / f"{peer.method}.tsv", sep="\t", index_col=0)
        gap = (result.cell_fractions - theirs).abs().max(axis=None, skipna=False)
        detail = f"largest gap to R {gap:.1e}"
        if peer.method == "DWLS":
            rmse = cc.score_fractions(result, directory / "truth.tsv", label_map=directory / "mapping.tsv").rmse
            detail += (
                f"; RMSE {rmse:.4f}, R {peer.rmse} (target within 0.01: {format_verdict(rmse <= peer.rmse + 0.01)})"
            )
        else:
            detail += f" (target 0.005: {format_verdict(gap <= 0.005)})"
        alone, _ = time_call(partial(time_method, reference, aligned, peer.method.lower()), repeats=3)
        detail = f"method alone {alone:.3f} s, {peer.seconds / alone:.0f}x; {detail}"
        title, target = f"{peer.method} on {directory.name}", TARGETS[peer.method]
        print_ratio(title, ours=seconds, peer=peer.seconds, peer_name="R (stored)", target=target, detail=detail)


def time_method(atlas, bulk, method):
    columns = {"cell_type": "cell_type", "donor": "donor"}
    with open_atlas(atlas) as cells:
        problem = Problem(reference=build_reference(cells, **columns), bulk=bulk, cells=cells, **columns)
        return METHODS[method].import_estimator()(problem)


def command(name, *arguments):
    program, columns = Path(sys.executable).with_name("cellchoir"), ("--cell-type", "cell_type", "--donor", "donor")
    with tempfile.TemporaryDirectory() as directory:
        seconds, memory = time_process(program, "benchmark", *arguments, *columns, "--out", Path(directory, "out"))
        errors = ", ".join(
            f"{method} {rmse:.3f}" for method, rmse in cc.load(Path(directory, "out")).metrics["rmse"].items()
        )
    print(
        f"cellchoir benchmark on {name}: {seconds:.1f} s (target 20 s: {format_verdict(seconds < 20)}), {memory:.2f} GB"
    )
    print(f"  RMSE: {errors}", flush=True)
