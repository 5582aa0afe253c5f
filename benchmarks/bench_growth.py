"""Every public function and command on simulated data, and at ten times the samples, the genes or the cell types.

A function is timed on loaded data, and a command as a whole process. `anndata.read_h5ad` of the atlas is the baseline.
"""

import contextlib
import shlex
import tempfile
import tracemalloc
import warnings
from functools import partial

import anndata
import numpy as np
import pandas as pd

import cellchoir as cc
from benchmarks.measure import CELLCHOIR, time_call, time_process

SMALL = {"n_samples": 30, "n_genes": 2000, "n_types": 3}
SHAPES = {"small": SMALL} | {f"10x {name[2:]}": SMALL | {name: 10 * size} for name, size in SMALL.items()}
TYPES, COLUMNS = {"cell_type": "cell_type"}, {"sample": "sample", "cell_type": "cell_type"}
_MIXTURES = "reference.h5ad bulk.tsv --cell-type cell_type"
COMMANDS = {
    "pseudobulk": "atlas.h5ad --sample sample --cell-type cell_type",
    "programs": "atlas.h5ad --sample sample --cell-type cell_type --covariate condition --gene-sets sets.tsv",
    "project": "programs atlas.h5ad --classify condition",
    "map-bulk": "programs sums.tsv --metadata samples.tsv --covariate condition",
    "map-spatial": "programs slides.h5ad --sample sample --proportions proportions",
    "export-mofa": "programs",
    "import-mofa": "model.hdf5",
    "weights": f"{_MIXTURES} --fractions truth.tsv",
    "deconvolve": _MIXTURES,
    "compare-weights": "weights --groups groups.tsv",
    "benchmark": "reference.h5ad --cell-type cell_type --donor donor --bulk bulk.tsv --truth truth.tsv",
}


def build_slides(atlas, rng):
    """Lay each sample's cells out as the spots of a slide."""
    types = atlas.obs["cell_type"].cat.categories
    slides = atlas[rng.random(atlas.n_obs) < 3 / len(types)].copy()
    slides.obsm["spatial"] = np.column_stack(np.divmod(slides.obs.groupby("sample").cumcount(), 10)).astype(float)
    shares = rng.dirichlet([1 / len(types)] * len(types), slides.n_obs)
    slides.obsm["proportions"] = pd.DataFrame(shares, slides.obs_names, types)
    return slides


def build_program_functions(rng, n_samples, n_genes, n_types):
    """Write the first pipeline's inputs into the current directory, and return its functions by name."""
    sizes = {"n_samples": n_samples, "n_genes": n_genes, "n_cell_types": n_types, "depth": n_genes / 2}
    atlas = cc.simulate.simulate_atlas(**sizes, n_cells=40, states=True, seed=rng).atlas
    profiles, slides = cc.pseudobulk(atlas, **COLUMNS), build_slides(atlas, rng)
    views = cc.build_views(profiles)
    model = cc.find_programs(atlas, **COLUMNS, covariate="condition")
    sets = pd.DataFrame({"source": np.arange(5000) // 100, "target": rng.choice(atlas.var_names, 5000), "weight": 1.0})
    sums, samples = profiles.to_df().groupby(profiles.obs["sample"]).sum(), model.samples[["condition"]]
    for name, table in (("sets", sets), ("sums", sums.T), ("samples", samples)):
        table.to_csv(f"{name}.tsv", sep="\t")
    atlas.write_h5ad("atlas.h5ad")
    slides.write_h5ad("slides.h5ad", compat="0.14")  # "T/NK" is a column of the proportions.
    cc.export_mofa(model, "model.hdf5")
    model.save("saved")
    return {
        "read_h5ad": partial(anndata.read_h5ad, "atlas.h5ad"),
        "inspect": partial(cc.inspect, "atlas.h5ad"),
        "pseudobulk": partial(cc.pseudobulk, "atlas.h5ad", **COLUMNS),
        "build_views": partial(cc.build_views, profiles),
        "fit_programs": partial(cc.fit_programs, views),
        "find_programs": partial(cc.find_programs, atlas, **COLUMNS, covariate="condition"),
        "associate": partial(cc.associate, model, ["condition", "age"]),
        "signatures, overlaps": lambda: cc.signature_overlaps(cc.signatures(model)),
        "diagnose": partial(cc.diagnose, model),
        "coordination": partial(cc.coordination, model, "Factor1"),
        "enrich": partial(cc.enrich, model, sets),
        "overrepresent": partial(cc.overrepresent, model, sets),
        "differential_expression": partial(cc.differential_expression, profiles, "condition"),
        "assess_stability": partial(cc.assess_stability, model, n_refits=10),
        "cell_states": partial(cc.cell_states, model, atlas, state="state"),
        "tucker": partial(cc.tucker, model, profiles),
        "silhouettes": partial(cc.silhouettes, {"ours": model.scores}, samples["condition"]),
        "score_signatures": partial(cc.score_signatures, atlas, sets),
        "score_cells": partial(cc.score_cells, model, atlas),
        "project": partial(cc.project, model, atlas, classify="condition"),
        "map_bulk": partial(cc.map_bulk, model, sums, metadata=samples, covariate="condition"),
        "map_spatial": partial(cc.map_spatial, model, slides, sample="sample", proportions="proportions"),
        "spatial_views": partial(cc.spatial_views, slides, sample="sample"),
        "export_mofa": partial(cc.export_mofa, model, "again.hdf5", force=True),
        "import_mofa": partial(cc.import_mofa, "model.hdf5"),
        "save": partial(model.save, "saved", force=True),
        "load": partial(cc.load, "saved"),
        "write_report": partial(cc.write_report, model, "report.html"),
    }


def build_deconvolution_functions(rng, n_samples, n_genes, n_types):
    """Write the second pipeline's inputs into the current directory, and return its functions by name."""
    sizes = {"n_samples": n_samples, "n_genes": n_genes, "n_cells": 100, "n_markers": 30}
    data = cc.simulate.simulate_mixtures(content=rng.uniform(1, 5, n_types), **sizes, platform_spread=0.3, seed=rng)
    reference, bulk, truth = data.reference, data.bulk, data.cell_fractions
    groups = pd.DataFrame({"group": ["a", "b"] * (n_samples // 2)}, bulk.index)
    reference.write_h5ad("reference.h5ad")
    for name, table in (("bulk", bulk.T), ("truth", truth), ("groups", groups)):
        table.to_csv(f"{name}.tsv", sep="\t")
    weights = cc.cell_weights(reference, bulk, truth, **TYPES)
    deconvolve = partial(cc.deconvolve, reference, **TYPES, donor="donor")
    return {
        "cell_weights": partial(cc.cell_weights, reference, bulk, truth, **TYPES),
        "compare_weights": partial(cc.compare_weights, weights, groups),
        **{name: partial(deconvolve, bulk, method=name) for name in ("choir", "music", "scdc", "bisque", "dwls")},
        "vscrnaseq, one sample": partial(deconvolve, bulk[:1], method="vscrnaseq", weights=weights),
        "benchmark": partial(cc.benchmark, reference, **TYPES, donor="donor", bulk=bulk, truth=truth),
    }


def measure_call(function):
    """Return the seconds and the megabytes allocated at the peak. The traced call also warms the caches."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return time_call(function)[0], peak / 1e6


def run():
    warnings.simplefilter("ignore", cc.ConvergenceWarning)
    figures = {}
    for shape, sizes in SHAPES.items():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            rng = np.random.default_rng(7)
            functions = build_program_functions(rng, **sizes) | build_deconvolution_functions(rng, **sizes)
            figures[shape] = {name: measure_call(function) for name, function in functions.items()}
            for name, arguments in COMMANDS.items():
                seconds, memory = time_process(CELLCHOIR, name, *shlex.split(arguments), "--out", name)
                figures[shape][f"cellchoir {name}"] = seconds, 1000 * memory
    print(f"Small is {SMALL}. Seconds and peak megabytes, and their growth.")
    for name, (seconds, memory) in figures.pop("small").items():
        grown = (
            f"{shape}: {own[name][0]:6.2f} s ({own[name][0] / seconds:4.1f}x) {own[name][1] / memory:4.1f}x memory"
            for shape, own in figures.items()
        )
        print(f"{name:26} {seconds:6.3f} s {memory:4.0f} MB", *grown, sep=" | ")
