"""Programs mapped to 1,000 bulk samples, and to 28 slides of 4,000 spots by the whole command."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import cellchoir as cc
from benchmarks.measure import format_verdict, time_call, time_process

N_GENES, N_SLIDES = 18_000, 28


def draw_signatures(genes, cell_types, rng):
    """Six programs, with 400 genes in each cell type."""
    sets = [(f"Factor{k + 1}", name) for k in range(6) for name in cell_types]
    table = pd.DataFrame(np.repeat(sets, 400, axis=0), columns=["source", "cell_type"])
    targets = np.concatenate([rng.choice(genes, 400, replace=False) for _ in sets])
    return table.assign(target=targets, weight=rng.normal(0, 0.3, len(table)))


def write_inputs(directory):
    rng = np.random.default_rng(0)
    slide = cc.simulate.simulate_slides(n_slides=1, n_spots=4000, n_genes=N_GENES, depth=4000).slides[0]
    for number in range(N_SLIDES):
        slide.obs["sample"], slide.obs["condition"] = f"S{number}", "ab"[number % 2]
        slide.write_h5ad(directory / f"slide{number}.h5ad")
    draw_signatures(slide.var_names, slide.obsm["proportions"].columns, rng).to_csv(
        directory / "signatures.tsv", sep="\t"
    )
    means = rng.lognormal(5, 2, (N_GENES, 1))
    counts = pd.DataFrame(rng.negative_binomial(5, 5 / (5 + means), (N_GENES, 1000)), slide.var_names).add_prefix("S")
    counts.to_csv(directory / "bulk.tsv", sep="\t")
    pd.DataFrame({"condition": ["a", "b"] * 500}, counts.columns).to_csv(directory / "samples.tsv", sep="\t")


def run():
    command = Path(sys.executable).with_name("cellchoir")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # In a process of its own, because a child's peak memory starts from its parent's.
        time_process(sys.executable, "-m", "benchmarks.bench_mapping", directory)
        model, bulk, samples = (directory / f"{name}.tsv" for name in ("signatures", "bulk", "samples"))
        slides = sorted(directory.glob("*.h5ad"))
        options = "--covariate", "condition", "--quiet", "--force", "--out", directory / "out"
        seconds, memory = time_process(command, "map-spatial", model, *slides, "--proportions=proportions", *options)
        print(
            f"map-spatial, {N_SLIDES} slides of 4,000 spots x {N_GENES:,} genes (3,400 detected per spot), "
            "72 signatures, with its report: "
            f"{seconds:.3g} s, {memory:.2f} GB (target 30 s and 1 GB: {format_verdict(seconds < 30 and memory < 1)})",
            flush=True,
        )
        seconds, _ = time_process(command, "map-bulk", model, bulk, "--metadata", samples, *options)
        scoring, _ = time_call(lambda: cc.map_bulk(model, bulk, metadata=samples, covariate="condition"), repeats=2)
        print(
            f"map-bulk, 1,000 samples x {N_GENES:,} genes in TSV, with its report: {seconds:.3g} s "
            f"(target 5 s: {format_verdict(seconds < 5)}); reading, scoring and testing alone {scoring:.3g} s"
        )


if __name__ == "__main__":
    write_inputs(Path(sys.argv[1]))
