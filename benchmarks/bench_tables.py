"""Reading expression tables, beside a bare pandas read that checks nothing, matching genes, and saving exclusions."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import time_call
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.genes import match_genes
from cellchoir.io.tables.bulk import read_bulk
from cellchoir.results.base import TableResult


def read_with_pandas(path):
    return pd.read_csv(path, sep="\t", index_col=0).to_numpy(dtype=float)


class ExclusionsOnly(TableResult):
    """A result with no fields of its own."""

    KIND = "exclusions"


def run():
    genes = pd.Index([f"ENSG{i:011d}" for i in range(20_000)])
    counts = pd.DataFrame(np.random.default_rng(0).negative_binomial(1, 0.005, (20_000, 1000)), genes).add_prefix("S")
    tables = {
        "20,000 genes x 1,000 samples": counts,
        "20,000 genes x 100 samples, transposed": counts.iloc[:, :100].T,
        "100 genes x 6 samples": counts.iloc[:100, :6],
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "bulk.tsv"
        for description, table in tables.items():
            table.to_csv(path, sep="\t")
            seconds, pandas_seconds = (
                time_call(partial(read, path), repeats=5)[0] for read in (read_bulk, read_with_pandas)
            )
            print(f"{description}: {seconds:.3g} s, pandas alone {pandas_seconds:.3g} s", flush=True)
    annotated = pd.DataFrame({"gene_ids": genes}, [f"G{i}" for i in range(len(genes))])
    seconds, _ = time_call(partial(match_genes, annotated, genes + ".1", names=("atlas", "bulk")), repeats=3)
    print(f"Matching 20,000 versioned ids through an annotation column: {seconds:.3g} s")
    parts = [tabulate_exclusions("gene", genes, "not variable", "not_variable", view=f"type {k}") for k in range(25)]
    result = ExclusionsOnly(dropped=concat_exclusions(*parts))
    with tempfile.TemporaryDirectory() as directory:
        seconds, _ = time_call(partial(result.save, Path(directory, "out"), force=True), repeats=3)
        sizes = ", ".join(f"{path.name} {path.stat().st_size / 1e6:.1f} MB" for path in Path(directory).glob("out/*"))
    print(f"Saving 500,000 exclusions: {seconds:.3g} s ({sizes})")
