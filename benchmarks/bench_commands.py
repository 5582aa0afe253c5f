"""Every command as a whole process on the small public sets: as the first run after installing, and as a later one."""

import contextlib
import shlex
import sys
import tempfile
from pathlib import Path

import anndata
import pandas as pd

from benchmarks.measure import CELLCHOIR, PUBLIC_DATA, format_verdict, time_best_process, time_process

KANG, COVID = "data/atlas/kang2018_ifnb/cells_16samples.h5ad", "data/atlas/covid_pbmc_two_cohorts/cohort"
COLUMNS = "--sample sample --cell-type cell_type"
LINEAGES = "--sample sample --cell-type lineage --covariate condition"
PROGRAMS = f"{COLUMNS} --min-cells 10 --covariate condition"
HALLMARKS = "--gene-sets data/atlas/gene_sets/h.all.v7.0.symbols.gmt"
SLIDES = " ".join(f"data/atlas/st_breast_her2/section_{name}.h5ad" for name in ("G2", "H1"))
FIRST_RUN_EXTRA = 10


def format_inputs(name):
    return f"data/deconv/{name}/reference.h5ad data/deconv/{name}/bulk.tsv.gz --cell-type cell_type"


def format_truth_flags(name, flag):
    return f"{flag} data/deconv/{name}/truth.tsv --label-map data/deconv/{name}/mapping.tsv"


# The directory written, the target in seconds, and the command.
COMMANDS = [
    (None, 5, f"inspect {KANG}"),
    ("kang_sums", 5, f"pseudobulk {KANG} {COLUMNS}"),
    ("kang", 5, f"programs {KANG} {PROGRAMS} {HALLMARKS}"),
    ("kuppe", 5, f"programs data/atlas/kuppe2022_mi_toy/pseudobulk.h5ad {PROGRAMS}"),
    ("covid", 5, f"programs {COVID}1_pseudobulk.h5ad {LINEAGES}"),
    ("covid_joint", 5, f"programs {COVID}1_pseudobulk.h5ad {COVID}2_pseudobulk.h5ad {LINEAGES}"),
    ("covid_projected", 5, f"project covid {COVID}2_pseudobulk.h5ad --classify condition"),
    ("covid_blood", 5, "map-bulk kang data/atlas/covid_blood_bulk/bulk.h5ad --covariate condition"),
    ("magnet", 5, "map-bulk kuppe data/atlas/heart_bulk_magnet/bulk.h5ad"),
    ("breast", 5, f"map-spatial signatures.tsv {SLIDES} --proportions proportions"),
    ("kang_mofa", 5, "export-mofa kang"),
    ("imported", 5, "import-mofa data/atlas/foreign_files/mofacellular_testmodel.hdf5"),
    (
        "heart_weights",
        20,
        f"weights {format_inputs('heart_vscrnaseq')} {format_truth_flags('heart_vscrnaseq', '--fractions')}",
    ),
    (
        "blood_weights",
        20,
        f"weights {format_inputs('blood_newman')} {format_truth_flags('blood_newman', '--fractions')}",
    ),
    ("blood", 5, f"deconvolve {format_inputs('blood_newman')}"),
    ("retina", 5, f"deconvolve {format_inputs('retina_guo')}"),
    ("pancreas_music", 5, f"deconvolve {format_inputs('pancreas_baron_sim')} --donor donor --method music"),
    ("blood_dwls", 5, f"deconvolve {format_inputs('blood_newman')} --method dwls"),
    (
        "heart_sampled",
        2 * 5,
        f"deconvolve {format_inputs('heart_vscrnaseq')} --method vscrnaseq --weights heart_weights",
    ),
    ("blood_changes", 20, "compare-weights blood_weights --groups groups.tsv"),
    ("kang_ranking", 20, f"benchmark {KANG} {COLUMNS} --donor donor --atlas {KANG}"),
    ("demo", 20, "demo"),
]


def write_tables():
    samples = pd.read_csv("data/deconv/blood_newman/truth.tsv", sep="\t", index_col=0).index
    pd.DataFrame({"group": ["a", "b"] * (len(samples) // 2)}, samples).to_csv("groups.tsv", sep="\t")
    slide = anndata.read_h5ad(SLIDES.split()[0])
    genes = slide.to_df().sum().nlargest(2000).index
    sets = pd.DataFrame({"source": "Factor1", "target": genes, "weight": 1.0})
    sets.assign(cell_type=slide.obsm["proportions"].columns[sets.index % 4]).to_csv("signatures.tsv", sep="\t")


def run():
    if not PUBLIC_DATA.is_dir():
        print("The public data sets are not beside the checkout.")
        return
    for title, command in (
        ("import cellchoir (target 0.2 s)", [sys.executable, "-c", "import cellchoir"]),
        ("cellchoir --help (target 0.5 s)", [CELLCHOIR, "--help"]),
        ("the floor, importing anndata and Matplotlib", [sys.executable, "-c", "import anndata, matplotlib.figure"]),
    ):
        print(f"{title}: {time_best_process(command, 5)[0]:.2f} s", flush=True)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("data").symlink_to(PUBLIC_DATA)
        write_tables()
        for out, target, line in COMMANDS:
            command = [CELLCHOIR, *shlex.split(line), *(("--out", out, "--force") if out else ())]
            # Without their caches, numba compiles and Matplotlib lists the fonts.
            caches = dict.fromkeys(("NUMBA_CACHE_DIR", "MPLCONFIGDIR"), tempfile.mkdtemp(dir=directory))
            (first, _), (seconds, memory) = (
                time_process(*command, env=caches),
                time_best_process(command, 2, env=caches),
            )
            print(
                f"{command[1]} {out or ''}: {seconds:.1f} s (target {target} s: {format_verdict(seconds < target)}), "
                f"{memory:.2f} GB; first run {first - seconds:+.1f} s "
                f"({format_verdict(first - seconds <= FIRST_RUN_EXTRA)})",
                flush=True,
            )
