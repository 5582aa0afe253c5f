"""`cellchoir programs` as a whole process, from the atlas file to the report, beside today's Python packages."""

import sys
import tempfile
from pathlib import Path

import numpy as np

import cellchoir as cc
from benchmarks.measure import CELLCHOIR, print_ratio, time_best_process

N_FACTORS = 10
PEER = Path(__file__).with_name("peer_stack.py")
IMPORTS = {
    "ours": "import cellchoir.cli, cellchoir.programs.workflow, cellchoir.report.page, cellchoir.report.programs",
    "stack": "import decoupler, scanpy, seaborn, mofapy2.run.entry_point",
    "bare": "import scanpy, mofapy2.run.entry_point",
}


def run():
    imports = {name: time_best_process([sys.executable, "-c", code], 3)[0] for name, code in IMPORTS.items()}
    with tempfile.TemporaryDirectory() as name:
        atlas, out = Path(name, "atlas.h5ad"), Path(name, "ours")
        sizes = {"n_samples": 120, "n_cell_types": 6, "n_genes": 6000, "n_programs": N_FACTORS}
        cells = cc.simulate.simulate_atlas(**sizes).atlas
        cells.X = cells.X.astype(np.float32)
        cells.write_h5ad(atlas)
        columns = "--sample=sample", "--cell-type=cell_type", "--covariate=condition"
        command = CELLCHOIR, "programs", atlas, *columns, "--out", out, "--force"
        ours, memory = time_best_process(command, 5)
        n_genes = len(cc.load(out).loadings) // sizes["n_cell_types"]
        work = f"programs, {cells.n_obs:,} cells, 120 samples x 6 views x {n_genes} of 6,000 genes"
        print(f"{work}: {memory:.2f} GB; imports take {imports['ours']:.2f} s")
        for peer, title, target in (("stack", "the Python stack", 5), ("bare", "scanpy and mofapy2 alone", 2.5)):
            seconds, used = time_best_process([sys.executable, PEER, peer, atlas, name, N_FACTORS, n_genes], 2)
            without = (seconds - imports[peer]) / (ours - imports["ours"])
            detail = f"its imports {imports[peer]:.2f} s, {without:.1f}x without imports; its memory {used:.2f} GB"
            print_ratio(work, ours=ours, peer=seconds, peer_name=title, target=target, detail=detail)
