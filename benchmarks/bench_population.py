"""Whole commands on a population cohort, beside a bare read of its file."""

import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir

import numpy as np
import pandas as pd

from benchmarks.large_atlas import CACHE
from benchmarks.measure import CELLCHOIR, PUBLIC_DATA, format_verdict, time_best_process

GENERATOR = PUBLIC_DATA.parent / "tools" / "make_cohort.py"
COHORT = (1000, 25, 20_000)
READ = """
import sys, time, anndata
start = time.perf_counter()
anndata.read_h5ad(sys.argv[1])
print(time.perf_counter() - start)
"""
COLUMNS = "--sample sample --cell-type cell_type"
PROGRAMS = f"programs {{0}}/atlas.h5ad {COLUMNS} --donor donor --covariate condition --covariate age --out model"
DECONVOLVE = "deconvolve {0}/atlas.h5ad {0}/bulk.tsv --cell-type cell_type --donor donor --out fractions"
COMMANDS = {
    "pseudobulk": f"pseudobulk {{0}}/atlas.h5ad {COLUMNS} --out profiles",
    "project --classify": "project model {0}/atlas.h5ad --classify condition --out projection",
    "deconvolve --donor": DECONVOLVE,
    "deconvolve --donor --programs": f"{DECONVOLVE} --programs model",
}


def get_cohort(shape):
    """Return the directory of a simulated cohort of (samples, cell types, genes), with 100 bulk samples."""
    directory = CACHE / "cohort_{}_{}_{}".format(*shape)
    if not (directory / "bulk_fractions.tsv").exists():
        sizes = [f"--{name}-count={size}" for name, size in zip(("sample", "type", "gene"), shape, strict=True)]
        subprocess.run([sys.executable, GENERATOR, directory, *sizes, "--bulk-count=100"], check=True)
    return directory


def time_command(template, cohort, repeats=1):
    return time_best_process([CELLCHOIR, *shlex.split(template.format(shlex.quote(str(cohort)))), "--force"], repeats)


def compute_planted_r_squared(cohort):
    """Return the lowest R squared with which the fitted scores predict a planted one."""
    scores = pd.read_csv("model/scores.tsv", sep="\t", index_col=0).select_dtypes("number").assign(intercept=1.0)
    planted = pd.read_csv(cohort / "planted_scores.tsv", sep="\t", index_col=0).loc[scores.index]
    residuals = planted - scores.to_numpy() @ np.linalg.lstsq(scores, planted)[0]
    return (1 - residuals.var() / planted.var()).min()


def describe_memory(memory, target):
    return f"{memory:.2f} GB (target under {target} GB: {format_verdict(memory < target)})"


def measure_cohort():
    cohort = get_cohort(COHORT)
    read = min(float(subprocess.check_output([sys.executable, "-c", READ, cohort / "atlas.h5ad"])) for _ in range(3))
    seconds, memory = time_command(PROGRAMS, cohort, repeats=2)
    r_squared = compute_planted_r_squared(cohort)
    print(
        f"programs, {COHORT}: {seconds:.1f} s, read_h5ad {read:.1f} s, {seconds / read:.1f}x "
        f"(target at most 4x: {format_verdict(seconds <= 4 * read)}), {describe_memory(memory, 2)}, "
        f"planted R squared {r_squared:.3f} (target over 0.98: {format_verdict(r_squared > 0.98)})",
        flush=True,
    )
    for name, template in COMMANDS.items():
        seconds, memory = time_command(template, cohort)
        print(f"{name}, {COHORT}: {seconds:.1f} s, {describe_memory(memory, 2.5)}", flush=True)


def run_measurement(measure):
    if not GENERATOR.exists():
        print("Skipped: the cohort generator is not beside the checkout.")
        return
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        measure()


def run():
    run_measurement(measure_cohort)
