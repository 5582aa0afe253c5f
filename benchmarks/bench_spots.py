"""Spot deconvolution beside FlashDeconv: accuracy on spots mixed from real cells, and a slide of 200,000 bins."""

import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad
from flashdeconv import FlashDeconv
from scipy import ndimage, sparse

import cellchoir as cc
from benchmarks.measure import CELLCHOIR, PUBLIC_DATA, format_verdict, time_call, time_process
from cellchoir.aggregation.reference import build_reference
from cellchoir.deconvolution.spots.estimate import align_reference, deconvolve_spots
from cellchoir.deconvolution.spots.model import Settings
from cellchoir.identifiers.maps import NameMaps
from cellchoir.io.single_cell.atlas import AtlasOptions

GENERATOR = PUBLIC_DATA.parent / "tools" / "make_cohort.py"
SIDE, CELLS_PER_SPOT, DEPTHS = 30, 6, (300, 3000)
LAYOUTS = ("independent", "smooth", "absent")  # The last is smooth, and lacks a third of the reference's types.
GRID = [Settings(*values) for values in product((0.0, 1.0, 2.0), (0.03, 0.3, 1.0))]
# Model-labelled translations into the labels of Kang 2018 and Velmeshev 2019.
LABELS = {
    **{"CD14 Mono": "Mono", "Monocyte": "Mono", "Monocytes": "Mono", "B cells": "B", "NK cells": "NK", "mDC": "DC"},
    **{"CD4T": "CD4 T", "T cells CD4 conv": "CD4 T", "CD8T": "CD8 T", "T cells CD8": "CD8 T"},
    **{"Astrocyte": "AST-FB", "Vascular": "Endothelial", "microglia": "Microglia"},
    **{"T cells": "T", "Tcell": "T", "Bcell": "B", "NKcell": "NK"},
}


def read_cells(name):
    cells = read_h5ad(PUBLIC_DATA / f"{name}.h5ad")
    cells.obs["cell_type"] = cells.obs["cell_type"].astype("str").replace(LABELS)
    return cells[~cells.obs["cell_type"].isin(["Eryth", "Mk"])]


def split_donors(cells):
    """Hold out every other donor, or every other cell if the file names no donors."""
    donors = cells.obs["donor"].factorize(sort=True)[0] if "donor" in cells.obs else np.arange(cells.n_obs)
    return cells[donors % 2 == 1], cells[donors % 2 == 0]


def list_pairs():
    """Return the reference and the cells to mix, by kind and name. A name lists the pair's studies."""
    kang, brain = read_cells("atlas/kang2018_ifnb/cells_16samples"), read_cells("atlas/velmeshev2019_asd_glia/cells")
    blood = {
        "Kang": kang[kang.obs["condition"] != "stim"],
        "Newman": read_cells("deconv/blood_newman/reference"),
        "Hao": read_cells("deconv/pbmc_sdy67/reference"),
    }
    return {
        ("held-out donors", "Kang"): split_donors(kang),
        ("held-out donors", "Velmeshev"): split_donors(brain),
        **{("another study", f"{a} to {b}"): (blood[a], blood[b]) for a, b in product(blood, blood) if a != b},
        ("another study", "Darmanis to Velmeshev"): (read_cells("deconv/brain_dlpfc_darmanis/reference"), brain),
    }


def list_confirmation_pairs():
    """Return pairs whose references had no part in the model's form or settings."""
    tissues = ("pancreas_baron_sim", "retina_guo", "heart_vscrnaseq", "rat_tissue_mix_array")
    others = ("ovarian_hippen", "mouse_organs_mca", "mouse_immune_petitprez", "cellbench_90cell", "pbmc_sdy67")
    cells = {name: read_cells(f"deconv/{name}/reference") for name in (*tissues, *others, "cell_lines_holik_pure")}
    cells["pbmc_sdy67"].obs["cell_type"] = cells["pbmc_sdy67"].obs["cell_type"].replace("CD4 T", "T")
    pairs = [others[::4], others[1:3], ("cell_lines_holik_pure", "cellbench_90cell")]
    return {("held-out cells", name): split_donors(cells[name]) for name in tissues} | {
        ("another study", f"{a} to {b}"): (cells[a], cells[b]) for a, b in pairs
    }


def draw_probabilities(layout, type_count, rng):
    if layout == "independent":
        return rng.dirichlet(np.full(type_count, 0.5), SIDE**2)
    fields = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE, type_count)), 2, axes=(0, 1)).reshape(-1, type_count)
    amounts = np.exp(1.5 * fields / fields.std(axis=0) + rng.normal(size=type_count))
    if layout == "absent":
        amounts[:, rng.permutation(type_count)[: type_count // 3]] = 0
    return amounts / amounts.sum(axis=1, keepdims=True)


def mix_spots(cells, cell_types, cell_counts, depth, rng):
    """Sum random cells into spots, and thin those with more than `depth` counts."""
    rows = [np.repeat(np.arange(SIDE**2), counts) for counts in cell_counts.T]
    columns = [
        rng.choice(np.flatnonzero(cells.obs["cell_type"] == name), len(r))
        for name, r in zip(cell_types, rows, strict=True)
    ]
    entries = np.concatenate(rows), np.concatenate(columns)
    counts = sparse.csr_array((np.ones(len(entries[0])), entries), (SIDE**2, cells.n_obs)) @ sparse.csr_array(cells.X)
    rates = np.repeat(np.minimum(1, depth / counts.sum(axis=1)), np.diff(counts.indptr))
    counts.data = rng.binomial(counts.data.astype(int), rates).astype(np.float32)
    counts.eliminate_zeros()
    return AnnData(counts, var=cells.var, obsm={"spatial": np.column_stack(np.divmod(np.arange(SIDE**2), SIDE)) * 1.0})


def run_peer(slide, reference):
    means = reference.to_df().div(reference.obs.get("n_cells", 1), axis=0).groupby(reference.obs["cell_type"]).mean()
    return FlashDeconv().fit_transform(sparse.csr_matrix(slide.X), means.to_numpy(), slide.obsm["spatial"])


def measure_errors(pairs, grid):
    """Return the RMSE of FlashDeconv, of a constant and of each of the settings in `grid`, by scenario."""
    rng, rows = np.random.default_rng(1), {}
    for key, pair in pairs.items():
        cell_types = sorted(set(pair[0].obs["cell_type"]) & set(pair[1].obs["cell_type"]))
        genes = pair[0].var_names.intersection(pair[1].var_names)
        reference, cells = (data[data.obs["cell_type"].isin(cell_types), genes].copy() for data in pair)
        with AtlasOptions().open(reference) as opened:
            summed = build_reference(opened, cell_type="cell_type")
        aligned = align_reference(summed, cells.var, maps=NameMaps(), name="slide")
        for layout, depth in product(LAYOUTS, DEPTHS):
            cell_counts = rng.multinomial(CELLS_PER_SPOT, draw_probabilities(layout, len(cell_types), rng))
            slide, truth = mix_spots(cells, cell_types, cell_counts, depth, rng), cell_counts / CELLS_PER_SPOT
            fit = partial(deconvolve_spots, [slide.X], slide.obsm["spatial"], aligned, smoothing=True, name="slide")
            estimates = {"flashdeconv": run_peer(slide, reference), "constant": truth.mean(axis=0)}
            estimates |= {str(settings): fit(settings=settings).estimates for settings in grid}
            rows[*key, layout, depth] = {name: np.sqrt(np.mean((x - truth) ** 2)) for name, x in estimates.items()}
    return pd.DataFrame(rows).T.rename_axis(["kind", "pair", "layout", "depth"])


def report_errors(title, errors, own):
    table = errors[["flashdeconv", "constant"]].assign(cellchoir=own, ratio=own / errors["flashdeconv"])
    print(f"\n{title}\n{table['ratio'].unstack(['layout', 'depth']).round(2).to_string()}")
    for (kind, depth), group in table.groupby(["kind", "depth"]):
        means, ratios = np.exp(np.log(group).mean()), group["ratio"]
        print(
            f"RMSE, {kind}, {depth} UMIs: {', '.join(f'{name} {value:.3f}' for name, value in means.items())} "
            f"({ratios.min():.2f} to {ratios.max():.2f}; target 0.75: {format_verdict(means['ratio'] <= 0.75)})"
        )


def measure_accuracy():
    errors = measure_errors(list_pairs(), GRID)
    logs, names = np.log(errors[list(map(str, GRID))]), errors.index.get_level_values("pair")
    print(f"Best on all pairs: {logs.mean().idxmin()}")
    chosen = {name: logs[~names.str.contains(name.replace(" to ", "|"))].mean().idxmin() for name in names.unique()}
    left_out = [row[chosen[name]] for name, (_, row) in zip(names, errors.iterrows(), strict=True)]
    report_errors("Settings chosen without the pair's studies", errors, pd.Series(left_out, errors.index))
    errors = measure_errors(list_confirmation_pairs(), [Settings()])
    report_errors("Default settings on other references", errors, errors[str(Settings())])


def measure_large_slide(directory):
    time_process(sys.executable, GENERATOR, directory, "--sample-count=40", "--spot-count=200000")
    atlas, slide_path, model, out = (directory / name for name in ("atlas.h5ad", "slide.h5ad", "model", "out"))
    time_process(CELLCHOIR, "programs", atlas, "--sample=sample", "--cell-type=cell_type", "--quiet", "--out", model)
    seconds, memory = time_process(
        CELLCHOIR, "map-spatial", model, slide_path, "--reference", atlas, "--quiet", "--out", out
    )
    size, result, slide = (out / "report.html").stat().st_size / 1e6, cc.load(out), read_h5ad(slide_path)
    print(
        f"map-spatial --reference, 200,000 bins x 25 types, {len(result.signatures)} signatures: {seconds:.3g} s, "
        f"{memory:.2f} GB, report {size:.1f} MB (target 90 s, 2.5 GB, 3 MB: "
        f"{format_verdict(seconds < 90 and memory < 2.5 and size < 3)})"
    )
    print(f"  Active area with no program: {result.areas['n_active'].sum() / result.areas['n_spots'].sum():.1%}")
    seconds, _ = time_call(partial(run_peer, slide, read_h5ad(atlas)))
    print(f"  flashdeconv's fit alone, on counts in memory: {seconds:.3g} s")


def run():
    if not PUBLIC_DATA.is_dir():
        print("Skipped: the public data sets are absent.")
        return
    measure_accuracy()
    with tempfile.TemporaryDirectory() as name:
        measure_large_slide(Path(name))
